"""A matrix times a vector, as a short cut of the matrix product, whose tiles would be mostly empty."""

from __future__ import annotations

from nbdiff.core.protocols import NEST_LEVELS
from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Int, Unit, Value, element_type, mangled
from nbdiff.tuning import MANY_IN_FLIGHT

# Rows and depth; the matrix and its stride that is not 1; the vector and its stride; the result; whether to add to it
_PARAMETERS = "i64", "i64", "ptr", "i64", "ptr", "i64", "ptr", "i1"


def plain_strides(f: Function, nests: Value) -> tuple[Value, Value, Value]:
    """Whether the left operand of `gemm` is a matrix in memory, and if so, the strides of its rows and columns."""
    outer = [f.field(nests, 2 * (NEST_LEVELS * which + level)) for which in (0, 1) for level in range(NEST_LEVELS - 1)]
    is_plain = f.constant(True, "i1")
    for extent in outer:
        is_plain &= extent == 1
    return is_plain, f.field(nests, 2 * NEST_LEVELS - 1), f.field(nests, 4 * NEST_LEVELS - 1)


class Gemv:
    def __init__(self, module: Unit, dtype: DType) -> None:
        self.element, self.lanes = element_type(dtype), native.target().vector_bytes // dtype.itemsize
        self._write_by_rows(module.define("by_rows", "void", *_PARAMETERS, attributes="noinline"))
        self._write_by_columns(module.define("by_columns", "void", *_PARAMETERS, attributes="noinline"))

    def _at(self, pointer: Value, index: Int) -> Value:
        return pointer.function.at(pointer, index, self.element)

    def _fused(self, x: Value, y: Value, total: Value) -> Value:
        name = f"llvm.fmuladd.{mangled(self.element, self.lanes)}"
        return x.function.call(name, self.element, x, y, total, lanes=self.lanes)

    def _first(self, count: Value) -> Value:
        """A mask of so many lanes."""
        f = count.function
        return f.vector(range(self.lanes)) < f.convert("trunc", f.max(f.min(count, self.lanes), 0), "i32")

    def _put(self, sums: Value, place: Value, count: Value, adding: Value) -> None:
        f, mask = sums.function, self._first(count)
        f.store(f.binary("fadd", f.load(place, self.element, self.lanes, mask & adding), sums), place, mask)

    def _write_by_rows(self, f: Function) -> None:
        """The dot products of as many rows as a vector has lanes, which then add up to one vector."""
        rows, depth, matrix, stride, vector, _, result, adding = f.arguments
        element, lanes, whole = self.element, self.lanes, depth & -self.lanes
        rest = self._first(depth - whole)
        with f.count(0, rows, lanes) as top:
            starts = [self._at(matrix, f.min(top + i, rows - 1) * stride) for i in range(lanes)]
            totals = [f.cell(0, element, lanes) for _ in starts]

            def step(k: Value, mask: Value | None) -> None:
                factor = f.load(self._at(vector, k), element, lanes, mask)
                for start, total in zip(starts, totals):
                    total.set(self._fused(f.load(self._at(start, k), element, lanes, mask), factor, total.get()))

            with f.count(0, whole, lanes) as k:
                step(k, None)
            with f.when(whole < depth):
                step(whole, rest)
            sums = [total.get() for total in totals]
            while len(sums) > 1:
                sums = [self._halved(x, y, lanes // len(sums)) for x, y in zip(sums[::2], sums[1::2])]
            self._put(sums[0], self._at(result, top), rows - top, adding)

    def _halved(self, x: Value, y: Value, run: int) -> Value:
        """Add up neighbouring runs of lanes in each of two vectors, and interleave the sums."""
        f, lanes = x.function, self.lanes
        lower = [(i & ~run) + lanes * bool(i & run) for i in range(lanes)]
        return f.binary("fadd", f.shuffle(x, y, lower), f.shuffle(x, y, [i + run for i in lower]))

    def _write_by_columns(self, f: Function) -> None:
        """A sum of columns, of which a few vectors at a time stay in registers."""
        rows, depth, matrix, stride, vector, step, result, adding = f.arguments
        element, lanes = self.element, self.lanes
        with f.count(0, rows, lanes * MANY_IN_FLIGHT) as top:
            starts = [top + i * lanes for i in range(MANY_IN_FLIGHT)]
            totals = [f.cell(0, element, lanes) for _ in starts]

            def add_up(masks: list[Value] | list[None]) -> None:
                with f.count(0, depth) as k:
                    factor = f.coerce(f.load(self._at(vector, k * step), element), element, lanes)
                    for start, total, mask in zip(starts, totals, masks):
                        column = f.load(self._at(matrix, k * stride + start), element, lanes, mask)
                        total.set(self._fused(column, factor, total.get()))

            with f.when(top + lanes * MANY_IN_FLIGHT <= rows) as otherwise:
                add_up([None] * MANY_IN_FLIGHT)
                otherwise()
                add_up([self._first(rows - start) for start in starts])
            for start, total in zip(starts, totals):
                with f.when(start < rows):
                    self._put(total.get(), self._at(result, start), rows - start, adding)

    def write_short_cut(self, f: Function, depth_step: Value) -> None:
        """At the start of `gemm`, do a product whose whole result is one row or one column, and return."""
        m, n, k, a, nests, top, b, b_row, b_column, is_packed, c, c_row = f.arguments
        is_plain, a_row, a_column = plain_strides(f, nests)
        is_column, is_row = (n == 1) & (c_row == 1), f.field(nests, 2 * NEST_LEVELS - 2) == 1
        with f.when(is_plain & ~is_packed & (is_column | is_row)):
            of_column = m, self._at(a, top * a_row), a_row, a_column, b, b_row
            of_row = n, b, b_column, b_row, a, a_column
            rows, matrix, across, along, vector, step = (f.select(is_column, *pair) for pair in zip(of_column, of_row))
            by_rows = (along == 1) & (step == 1)
            with f.when(by_rows | (across == 1)):
                routine = f.select(by_rows, f.symbol("by_rows"), f.symbol("by_columns"))
                stride, stretch = f.select(by_rows, across, along), depth_step * f.select(by_rows, self.lanes, 1)
                with f.count(0, k, stretch) as done:  # short sums are more accurate
                    operands = self._at(matrix, done * along), stride, self._at(vector, done * step), step
                    f.call(routine, "void", rows, f.min(stretch, k - done), *operands, c, done != 0)
                f.ret()
