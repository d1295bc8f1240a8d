"""The matrix product: one single-threaded routine per precision, for any strides and any vector width.

A tile of the result stays in registers while a few rows of the left operand, from the first cache, meet one panel of
the right operand after another, from the second. A *panel* is a strip of columns as wide as the tile, packed by rows.

The left operand is read where it is, through a table of its rows' offsets and one of its columns'. So it need not be
a matrix in memory: the overlapping windows of a convolution will do. The idea is from Matthews's TBLIS (2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nbdiff.compiler.cpu import accelerate
from nbdiff.compiler.cpu.gemv import Gemv
from nbdiff.compiler.cpu.vectors import copy_ragged, prefetch, transposed
from nbdiff.core.protocols import NEST_LEVELS
from nbdiff.core.spec import FLOAT32, FLOAT64, DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Int, Unit, Value, element_type, mangled
from nbdiff.tuning import BLOCK_BYTES, BLOCK_DEPTH, BLOCK_ROWS, FAR_STRIDE_BYTES, TILE_ROWS

_LINE_BYTES = 64
_AHEAD = 12  # rows between the one that is read and the one that is prefetched
_STEPS_PER_ROW = 8  # of a tile's first steps, between the prefetches of two rows of the result
_NARROW_STEPS = 4  # that a tile of one vector's width takes at a time
_TABLE_STEP = 8  # offsets are written so many at a time, so a table has that many to spare


def panel_width(dtype: DType) -> int:
    """The columns of the widest tile."""
    return native.target().vector_bytes // dtype.itemsize * native.target().vector_registers // 8


class _Gemm:
    def __init__(self, dtype: DType) -> None:
        self.module, self.dtype, self.element, self.itemsize = Unit(), dtype, element_type(dtype), dtype.itemsize
        self.lanes, self.width = native.target().vector_bytes // dtype.itemsize, panel_width(dtype)
        self.is_wide = native.target().vector_bytes == _LINE_BYTES  # such cores have more cache, and loads to spare
        self.block_columns = (
            BLOCK_BYTES * (1 + self.is_wide) // (BLOCK_DEPTH * dtype.itemsize) // self.width * self.width
        )
        self.tiles = [(rows, n) for rows in (2, 4, TILE_ROWS) for n in range(self.lanes, self.width + 1, self.lanes)]
        for rows, columns in self.tiles:
            self._write_tile(rows, columns)
        self._write_edge()
        self._write_offsets()
        self._write_pack()
        self._write_gemm()

    def _at(self, f: Function, pointer: Value, index: Int) -> Value:
        return f.at(pointer, index, self.element)

    def _write_tile(self, rows: int, width: int) -> None:
        parameters = "i64", "i64", "i64", "ptr", "ptr", "ptr", "ptr", "i64", "ptr", "i64", "i1"
        f = self.module.define(f"tile{rows}x{width}", "void", *parameters, attributes="noinline")
        height, columns, depth, a, a_rows, a_columns, b, b_row, c, c_row, adding = f.arguments
        element, lanes, starts = self.element, self.lanes, range(0, width, self.lanes)
        present = [f.min(i, height - 1) for i in range(rows)]  # spare rows repeat the last
        sources = [self._at(f, a, f.field(a_rows, i)) for i in present]
        targets = {(i, j): self._at(f, c, row * c_row + j) for i, row in enumerate(present) for j in starts}
        totals = {place: f.cell(0, element, lanes) for place in targets}
        k, panel, fused = f.cell(0), f.cell(b), f"llvm.fmuladd.{mangled(element, lanes)}"

        def step() -> None:
            offset = f.field(a_columns, k.get())
            right = {j: f.load(self._at(f, panel.get(), j), element, lanes) for j in starts}
            for j in starts if self.is_wide and width > 2 * lanes else ():
                prefetch(f, self._at(f, panel.get(), j + _AHEAD * self.width))
            for (i, j), total in totals.items():
                if not j:
                    left = f.coerce(f.load(self._at(f, sources[i], offset), element), element, lanes)
                total.set(f.call(fused, element, left, right[j], total.get(), lanes=lanes))
            panel.set(self._at(f, panel.get(), b_row))
            k.set(k.get() + 1)

        fetched = f.cell(0)  # all of the result's lines at once would stall the loads of the operands
        with f.forever() as continue_if:
            for j in range(0, width, _LINE_BYTES // self.itemsize):
                prefetch(f, self._at(f, c, fetched.get() * c_row + j))
            fetched.set(fetched.get() + 1)
            stop = f.select(fetched.get() == height, depth, f.min(k.get() + _STEPS_PER_ROW, depth))
            if width == lanes:  # a step this short would feel the loop's own instructions
                with f.count(0, (stop - k.get() - 1) // _NARROW_STEPS):
                    for _ in range(_NARROW_STEPS):
                        step()
            with f.forever() as step_again_if:
                step()
                step_again_if(k.get() != stop)
            continue_if(k.get() != depth)
        with f.when(columns == width) as otherwise:
            with f.when(adding):
                for place, total in totals.items():
                    total.set(f.binary("fadd", f.load(targets[place], element, lanes), total.get()))
            for place, total in totals.items():
                f.store(total.get(), targets[place])
            otherwise()
            staged = f.allocate(f"[{rows * self.width} x {element}]")
            for (i, j), total in totals.items():
                f.store(total.get(), self._at(f, staged, i * self.width + j))
            f.call("edge", "void", height, columns, staged, c, c_row, adding)

    def _write_edge(self) -> None:
        """Store a tile that sticks out of the result."""
        f = self.module.define("edge", "void", "i64", "i64", "ptr", "ptr", "i64", "i1", attributes="noinline")
        height, columns, staged, c, c_row, adding = f.arguments
        with f.count(0, height) as i:
            target, source = self._at(f, c, i * c_row), self._at(f, staged, i * self.width)
            copy_ragged(f, target, source, columns, self.element, self.width, adding)

    def _write_offsets(self) -> None:
        """Fill a table with the offsets of `count` positions in a nest, from `first` on."""
        f = self.module.define("offsets", "void", "ptr noalias", "ptr", "i64", "i64", attributes="noinline")
        table, nest, first, count = f.arguments
        *outer, (extent, stride) = [(f.field(nest, 2 * i), f.field(nest, 2 * i + 1)) for i in range(NEST_LEVELS)]
        done = f.cell(0)
        with f.forever() as continue_if:
            position, base = f.cell(first + done.get()), f.cell(0)
            with f.when(position.get() >= extent):
                rest = position.get() // extent
                position.set(position.get() - rest * extent)
                for length, step in reversed(outer[1:]):
                    base.set(base.get() + rest % length * step)
                    rest = rest // length
                base.set(base.get() + rest * outer[0][1])
            run = f.min(extent - position.get(), count - done.get())
            with f.count(0, run, _TABLE_STEP) as i:
                places = f.vector(range(_TABLE_STEP), "i64") * stride + (base.get() + (position.get() + i) * stride)
                f.store(places, f.at(table, done.get() + i))
            done.set(done.get() + run)
            continue_if(done.get() < count)

    def _write_pack(self) -> None:
        parameters = "ptr noalias", "ptr", "i64", "i64", "i64", "i64"
        f = self.module.define("pack", "void", *parameters, attributes="noinline", public=True)
        panels, b, b_row, b_column, depth, columns = f.arguments
        element, width, side = self.element, self.width, self.lanes
        place = lambda k, j: self._at(f, panels, (j & -width) * depth + k * width + (j & width - 1))
        whole = columns & -width
        with f.when(b_column == 1):
            mask = f.vector(range(width)) < f.convert("trunc", columns - whole, "i32")
            with f.count(0, depth) as k:
                row = self._at(f, b, k * b_row)
                with f.count(0, whole, width) as j:
                    for line in range(0, width, _LINE_BYTES // self.itemsize):
                        prefetch(f, self._at(f, row, _AHEAD * b_row + j + line))
                    f.store(f.load(self._at(f, row, j), element, width), place(k, j))
                with f.when(whole < columns):
                    f.store(f.load(self._at(f, row, whole), element, width, mask), place(k, whole))
            f.ret()
        with f.when(whole < columns), f.count(0, depth) as k:
            f.store(f.constant(0, element, width), place(k, whole))
        squares, deep = f.select(b_row == 1, columns & -side, 0), depth & -side
        with f.count(0, squares, side) as j, f.count(0, deep, side) as k:
            starts = [self._at(f, b, (j + i) * b_column + k) for i in range(side)]
            for start in starts:
                prefetch(f, self._at(f, start, side * b_column))
            corner = place(k, j)
            for i, row in enumerate(transposed(f, [f.load(start, element, side) for start in starts])):
                f.store(row, self._at(f, corner, i * width))
        with f.count(0, columns) as j, f.count(f.select(j < squares, deep, 0), depth) as k:
            f.store(f.load(self._at(f, b, k * b_row + j * b_column), element), place(k, j))

    def _write_gemm(self) -> None:
        parameters = "i64", "i64", "i64", "ptr", "ptr", "i64", "ptr", "i64", "i64", "i1", "ptr", "i64"
        f = self.module.define("gemm", "void", *parameters, public=True)
        m, n, k, a, nests, top, b, b_row, b_column, is_packed, c, c_row = f.arguments
        if native.has_accelerate():
            accelerate.write_short_cut(f, self.dtype)
        width, depth_nest = self.width, f.at(nests, 2 * NEST_LEVELS)
        block = f.allocate(f"[{BLOCK_DEPTH * self.block_columns} x {self.element}]")
        a_columns = f.allocate(f"[{BLOCK_DEPTH + _TABLE_STEP} x i64]")
        depth_step = _even_step(k, BLOCK_DEPTH, self.lanes)
        Gemv(self.module, self.dtype).write_short_cut(f, depth_step)
        # A shallow block has room for more columns.
        column_step = _even_step(n, self.block_columns * f.select(depth_step <= BLOCK_DEPTH // 2, 2, 1), width)
        is_compact = (b_row * depth_step <= BLOCK_DEPTH * width) | (m <= TILE_ROWS)
        packs = ~is_packed & ((b_column != 1) | ((n & self.lanes - 1) != 0) | ~is_compact)
        with f.count(0, n, column_step) as j0, f.count(0, k, depth_step) as k0:
            columns, depth = f.min(column_step, n - j0), f.min(depth_step, k - k0)
            f.call("offsets", "void", a_columns, depth_nest, k0, depth)
            right = self._at(f, b, f.select(is_packed, j0 * k + k0 * width, k0 * b_row + j0 * b_column))
            with f.when(packs):
                f.call("pack", "void", block, right, b_row, b_column, depth, columns)
            right, right_row = f.select(packs, block, right), f.select(packs | is_packed, width, b_row)
            right_column = f.select(packs, depth, f.select(is_packed, k, 1))  # as far as panels' starts go
            with f.count(0, m, BLOCK_ROWS) as i0:
                height = f.min(BLOCK_ROWS, m - i0)
                left, a_rows, left_columns = self._left(f, a, nests, top + i0, height, a_columns, depth, columns)
                with f.count(0, height, TILE_ROWS) as i, f.count(0, columns, width) as j:
                    extents = f.min(TILE_ROWS, height - i), f.min(width, columns - j)
                    f.call(
                        self._tile(f, *extents),
                        "void",
                        *(*extents, depth),
                        *(left, f.at(a_rows, i), left_columns),
                        *(self._at(f, right, j * right_column), right_row),
                        *(self._at(f, c, (i0 + i) * c_row + j0 + j), c_row, k0 != 0),
                    )

    def _left(
        self, f: Function, a: Value, nests: Value, top: Value, height: Value, a_columns: Value, depth: Value, n: Value
    ) -> tuple[Value, Value, Value]:
        """Some rows of the left operand, and their two tables.

        If it is transposed, its columns may be so far apart that they crowd a few sets of the cache. Then it is copied.
        """
        a_rows = f.allocate(f"[{BLOCK_ROWS + _TABLE_STEP} x i64]")
        f.call("offsets", "void", a_rows, nests, top, height)
        run, row_stride = f.field(nests, 2 * NEST_LEVELS - 2), f.field(nests, 2 * NEST_LEVELS - 1)
        column_stride = f.field(nests, 4 * NEST_LEVELS - 1)
        is_far = column_stride >= FAR_STRIDE_BYTES // self.itemsize
        copies = f.cell((row_stride == 1) & is_far & (n > self.width))
        with f.when(copies.get()):
            copies.set(top % run + height <= run)
        element, pitch = self.element, BLOCK_DEPTH + 8  # so that the tiles' copies start in different sets
        copy, copy_columns = f.allocate(f"[{pitch * BLOCK_ROWS} x {element}]"), f.allocate(f"[{BLOCK_DEPTH} x i64]")
        with f.when(copies.get()):
            start, whole = self._at(f, a, f.field(a_rows, 0)), height - height % TILE_ROWS
            with f.count(0, depth) as k:
                source, target = self._at(f, start, f.field(a_columns, k)), self._at(f, copy, k * TILE_ROWS)
                f.store(k * TILE_ROWS, f.at(copy_columns, k))
                for line in range(0, BLOCK_ROWS + 1, _LINE_BYTES // self.itemsize):
                    prefetch(f, self._at(f, source, _AHEAD * column_stride + line))
                with f.count(0, whole, TILE_ROWS) as i:
                    f.store(f.load(self._at(f, source, i), element, TILE_ROWS), self._at(f, target, i * pitch))
                with f.count(whole, height) as i:
                    f.store(f.load(self._at(f, source, i), element), self._at(f, target, whole * (pitch - 1) + i))
            f.store(f.vector([i + (i - i % TILE_ROWS) * (pitch - 1) for i in range(BLOCK_ROWS)], "i64"), a_rows)
        return f.select(copies.get(), copy, a), a_rows, f.select(copies.get(), copy_columns, a_columns)

    def _tile(self, f: Function, rows: Value, columns: Value) -> Value:
        """The smallest tile that covers so many rows and columns."""
        chosen = f.symbol("tile{}x{}".format(*self.tiles[-1]))
        for height, width in reversed(self.tiles[:-1]):
            chosen = f.select((rows <= height) & (columns <= width), f.symbol(f"tile{height}x{width}"), chosen)
        return chosen


def _even_step(extent: Value, most: Int, multiple: int) -> Value:
    """The step that cuts `extent` into equal blocks of at most `most`."""
    f = extent.function
    step = f.cell(extent)
    with f.when(extent > most):
        blocks = (extent + (most - 1)) // most
        step.set((extent + blocks * multiple - 1) // (blocks * multiple) * multiple)
    return step.get()


def words(nests: Sequence[Sequence[tuple[int, int]]]) -> list[int]:
    """The extents and strides of the left operand's rows, and then of its columns, as the routine takes them."""
    return [word for nest in nests for level in (*[(1, 0)] * (NEST_LEVELS - len(nest)), *nest) for word in level]


def _source(dtype: DType) -> native.Source:
    return native.Source(("gemm", dtype), lambda: _Gemm(dtype).module)


@native.once
def library(dtype: DType) -> native.Library:
    """Its routines' strides count elements, and their extents are at least 1.

    `gemm(m, n, k, a, nests, top, b, b_row, b_column, is_packed, c, c_row)` sets `c` to the rows of `a @ b` from `top`
    on. `pack(panels, b, b_row, b_column, k, n)` makes a `b` that `is_packed`.
    """
    imports = accelerate.imports(dtype) if native.has_accelerate() else {}
    return native.library(_source(dtype), ["gemm", "pack"], imports)


native.basics.update({dtype: partial(_source, dtype) for dtype in (FLOAT32, FLOAT64)})
