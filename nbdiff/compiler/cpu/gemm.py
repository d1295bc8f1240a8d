"""The matrix product: one single-threaded routine per precision, for any strides and any vector width.

A tile of the result stays in registers while a panel of the right operand, packed to stay in the first cache,
and some rows of the left one stream past. Transposed operands are read where they are.
"""

from __future__ import annotations

from nbdiff.compiler.cpu.vectors import copy_ragged
from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Int, Unit, Value, element_type, mangled
from nbdiff.tuning import BLOCK_BYTES, FAR_STRIDE_BYTES, MIN_PANEL_DEPTH, PANEL_BYTES, TILE_ROWS


class _Gemm:
    def __init__(self, dtype: DType) -> None:
        self.module, self.element, self.itemsize = Unit(), element_type(dtype), dtype.itemsize
        self.lanes = native.target().vector_bytes // dtype.itemsize
        self.vectors = 2 if native.target().vector_registers == 16 else 4
        self.width = self.lanes * self.vectors
        self.depth = max(MIN_PANEL_DEPTH, PANEL_BYTES // (self.width * dtype.itemsize))
        self.block_rows = BLOCK_BYTES // (self.depth * dtype.itemsize) // TILE_ROWS * TILE_ROWS
        self.tiles = [(rows, vectors) for rows in (2, 4, TILE_ROWS) for vectors in (1, 2, 4) if vectors <= self.vectors]
        for rows, vectors in self.tiles:
            self._write_tile(rows, vectors)
        self._write_pack_right()
        self._write_gemm()

    def _at(self, f: Function, pointer: Value, index: Int) -> Value:
        return f.at(pointer, index, self.element)

    def _write_tile(self, rows: int, vectors: int) -> None:
        parameters = "i64", "i64", "i64", "ptr", "i64", "i64", "ptr", "i64", "ptr", "i64", "i1"
        f = self.module.define(f"tile{rows}x{vectors}", "void", *parameters, attributes="noinline")
        height, columns, depth, a, a_row, a_column, b, b_row, c, c_row, adding = f.arguments
        element, width = self.element, self.lanes * vectors
        starts = [self._at(f, a, f.min(i, height - 1) * a_row) for i in range(rows)]  # spare rows repeat the last
        totals = [f.cell(0, element, width) for _ in range(rows)]
        step, k = f.cell(0), f.cell(depth)
        panel = f.cell(b)
        with f.forever() as continue_if:
            right, offset = f.load(panel.get(), element, width), step.get()
            for start, total in zip(starts, totals):
                left = f.coerce(f.load(self._at(f, start, offset), element), element, width)
                total.set(
                    f.call(f"llvm.fmuladd.{mangled(element, width)}", element, left, right, total.get(), lanes=width)
                )
            step.set(offset + a_column)
            panel.set(self._at(f, panel.get(), b_row))
            k.set(k.get() - 1)
            continue_if(k.get() != 0)
        with f.when(columns == width) as otherwise:
            for i, total in enumerate(totals):
                with f.when(i < height):
                    target = self._at(f, c, i * c_row)
                    with f.when(adding):
                        total.set(f.binary("fadd", f.load(target, element, width), total.get()))
                    f.store(total.get(), target)
            otherwise()
            staged = f.allocate(f"[{rows * width} x {element}]")
            for i, total in enumerate(totals):
                f.store(total.get(), self._at(f, staged, i * width))
            with f.count(0, height) as i:
                copy_ragged(
                    f, self._at(f, c, i * c_row), self._at(f, staged, i * width), columns, element, width, adding
                )

    def _write_pack_right(self) -> None:
        f = self.module.define("pack", "void", "ptr noalias", "ptr", "i64", "i64", "i64", "i64", attributes="noinline")
        panel, b, b_row, b_column, depth, columns = f.arguments
        element, width, square = self.element, self.width, 16 // self.itemsize
        with f.when(b_column == 1):
            with f.when(columns == width) as otherwise:
                with f.count(0, depth) as k:
                    row = self._at(f, b, k * b_row)
                    hints = (f.constant(x, "i32") for x in (0, 2, 1))  # the next panel, to the second cache
                    f.call("llvm.prefetch.p0", "void", self._at(f, row, 2 * width - 1), *hints)
                    f.store(f.load(row, element, width), self._at(f, panel, k * width))
                otherwise()
                mask = f.vector(range(width)) < f.convert("trunc", columns, "i32")
                with f.count(0, depth) as k:
                    f.store(f.load(self._at(f, b, k * b_row), element, width, mask), self._at(f, panel, k * width))
            f.ret()
        with f.when(columns != width), f.count(0, depth) as k:
            f.store(f.constant(0, element, width), self._at(f, panel, k * width))
        squares, deep = f.select(b_row == 1, columns & -square, 0), depth & -square
        with f.count(0, squares, square) as j, f.count(0, deep, square) as k:
            block = [f.load(self._at(f, b, (j + i) * b_column + k), element, square) for i in range(square)]
            for i, row in enumerate(_transposed(f, block)):
                f.store(row, self._at(f, panel, (k + i) * width + j))
        with f.count(0, columns) as j, f.count(f.select(j < squares, deep, 0), depth) as k:
            f.store(f.load(self._at(f, b, k * b_row + j * b_column), element), self._at(f, panel, k * width + j))

    def _write_gemm(self) -> None:
        parameters = "i64", "i64", "i64", "ptr", "i64", "i64", "ptr", "i64", "i64", "ptr", "i64"
        f = self.module.define("gemm", "void", *parameters, public=True)
        m, n, k, a, a_row, a_column, b, b_row, b_column, c, c_row = f.arguments
        element, width = self.element, self.width
        panel = f.allocate(f"[{self.depth * width} x {element}]")
        packed_left = f.allocate(f"[{self.depth * self.block_rows} x {element}]")
        depth_step, row_step = _even_step(k, self.depth, 4), _even_step(m, self.block_rows, TILE_ROWS)
        far = FAR_STRIDE_BYTES // self.itemsize
        pack_left = (a_row == 1) & (a_column >= far) & (n > 2 * width)
        pack_right = (b_column != 1) | ((m > 2 * TILE_ROWS) & (b_row * f.min(k, self.depth) > 2 * self.depth * width))
        with f.count(0, k, depth_step) as k0, f.count(0, m, row_step) as i0:
            depth, height = f.min(depth_step, k - k0), f.min(row_step, m - i0)
            left = self._at(f, a, i0 * a_row + k0 * a_column)
            packed_rows = f.select(pack_left, height - height % TILE_ROWS, 0)
            with f.when(pack_left), f.count(0, depth) as kk, f.count(0, packed_rows, TILE_ROWS) as i:
                column = f.load(self._at(f, left, kk * a_column + i), element, TILE_ROWS)
                f.store(column, self._at(f, packed_left, i * depth + kk * TILE_ROWS))
            with f.count(0, n, width) as j:
                columns, right = f.min(width, n - j), self._at(f, b, k0 * b_row + j * b_column)
                packing = pack_right | ((columns != width) & (columns != self.lanes))
                with f.when(packing):
                    f.call("pack", "void", panel, right, b_row, b_column, depth, columns)
                source = f.select(packing, panel, right), f.select(packing, width, b_row)
                with f.count(0, height, TILE_ROWS) as i:
                    rows, packed = f.min(TILE_ROWS, height - i), i < packed_rows
                    start = f.select(packed, self._at(f, packed_left, i * depth), self._at(f, left, i * a_row))
                    strides = f.select(packed, 1, a_row), f.select(packed, TILE_ROWS, a_column)
                    target = self._at(f, c, (i0 + i) * c_row + j), c_row
                    tile = self._tile(f, rows, columns)
                    f.call(tile, "void", rows, columns, depth, start, *strides, *source, *target, k0 != 0)

    def _tile(self, f: Function, rows: Value, columns: Value) -> Value:
        """The smallest tile that covers so many rows and columns."""
        chosen = f.symbol("tile{}x{}".format(*self.tiles[-1]))
        for height, vectors in reversed(self.tiles[:-1]):
            fits = (rows <= height) & (columns <= vectors * self.lanes)
            chosen = f.select(fits, f.symbol(f"tile{height}x{vectors}"), chosen)
        return chosen


def _even_step(extent: Value, most: int, multiple: int) -> Value:
    """The step that cuts `extent` into equal blocks of at most `most`."""
    f = extent.function
    step = f.cell(most)
    with f.when(extent > most):
        blocks = (extent + (most - 1)) // most
        step.set((extent + blocks * multiple - 1) // (blocks * multiple) * multiple)
    return step.get()


def _transposed(f: Function, rows: list[Value]) -> list[Value]:
    size, half = len(rows), len(rows) // 2
    for _ in range(size.bit_length() - 1):
        orders = [[start + i // 2 + size * (i % 2) for i in range(size)] for start in (0, half)]
        rows = [f.shuffle(rows[i], rows[i + half], order) for i in range(half) for order in orders]
    return rows


@native.once
def _library(dtype: DType) -> native.Library:
    return native.library(("gemm", dtype), lambda: _Gemm(dtype).module, ["gemm"], {})


def gemm_address(dtype: DType) -> int:
    """`gemm(m, n, k, a, a_row, a_column, b, b_row, b_column, c, c_row)` sets c = a @ b. Strides count elements."""
    return _library(dtype)["gemm"]
