"""Writes the steps that work on whole matrices, or on a batch of them: products, transpositions and array kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbdiff.compiler.cpu.code import Address, KernelCode, Number, PackingCode, ProductCode, TranspositionCode
from nbdiff.compiler.cpu.emit_loop import Frame
from nbdiff.compiler.cpu.routines import routine_name
from nbdiff.compiler.cpu.vectors import prefetch, transposed
from nbdiff.runtime import abi, native
from nbdiff.runtime.ir import Int, Value, element_type
from nbdiff.tuning import SQUARE_SIDE, STRIP_ROWS


def _batch_offsets(frame: Frame, flat: Int, batch: Sequence[Number], addresses: Sequence[Address]) -> list[Int]:
    """Where each array's part is, for a position in the flattened batch."""
    offsets = [frame.number(address.offset) for address in addresses]
    for axis in reversed(range(len(batch))):
        extent = frame.number(batch[axis])
        position, flat = (flat % extent, flat // extent) if axis else (flat, 0)
        offsets = [offset + position * frame.number(x.strides[axis]) for offset, x in zip(offsets, addresses)]
    return offsets


def write_product(frame: Frame, code: ProductCode, pointers: Sequence[Value]) -> None:
    f, element = frame.f, element_type(code.dtype)
    batches, (top, bottom), (left, right) = map(frame.bounds, code.axes)
    (b_row, b_column), (c_row, _) = (map(frame.number, view.strides[-2:]) for view in code.views[1:])
    corners, nests = (0, left * b_column, top * c_row + left), map(frame.number, code.nests)
    extents, rows = (bottom - top, right - left, frame.number(code.depth)), (f.record(list(nests)), top)
    is_packed = f.coerce(frame.number(code.is_packed) != 0, "i1")
    with f.count(*batches) as flat:
        offsets = _batch_offsets(frame, flat, code.batch, code.views)
        a, b, c = (
            f.at(pointers[x.pointer], offset + corner, element)
            for x, offset, corner in zip(code.views, offsets, corners)
        )
        b = f.select(is_packed, f.at(pointers[3], left * extents[2], element), b)
        f.call(code.routine, "void", *extents, a, *rows, b, b_row, b_column, is_packed, c, c_row)


def write_packing(frame: Frame, code: PackingCode, pointers: Sequence[Value]) -> None:
    f, element, (left, right) = frame.f, element_type(code.dtype), frame.bounds(code.columns)
    (b_row, b_column), depth = map(frame.number, code.right.strides), frame.number(code.depth)
    b = f.at(pointers[0], frame.number(code.right.offset) + left * b_column, element)
    panels = f.at(pointers[1], left * depth, element)
    f.call(routine_name("pack", code.dtype), "void", panels, b, b_row, b_column, depth, right - left)


def write_kernel_calls(frame: Frame, code: KernelCode, pointers: Sequence[Value]) -> None:
    f, number = frame.f, frame.number
    count, chunks = math.prod(map(number, code.batch)), number(code.chunks)
    with f.count(count * frame.chunk // chunks, count * (frame.chunk + 1) // chunks) as flat:
        arguments, offsets = [], _batch_offsets(frame, flat, code.batch, [array.address for array in code.arrays])
        for pointer, offset, array in zip(pointers, offsets, code.arrays):
            data = f.at(pointer, offset * array.itemsize, "i8")
            arguments += abi.array_arguments(f, data, list(map(number, array.core_shape)), array.itemsize)
        outcome = abi.call_numba(f, code.symbol, *arguments, *map(number, code.integers))
        with f.when(outcome.has_raised, rarely=True):
            frame.fail(code.site, f.load(outcome.exception))


def write_transposition(frame: Frame, code: TranspositionCode, pointers: Sequence[Value]) -> None:
    """The last square along an axis overlaps the one before. If two threads meet there, they store the same bits."""
    f, element = frame.f, {4: "float", 8: "double"}[code.itemsize]
    side = min(SQUARE_SIDE, native.target().vector_bytes // code.itemsize)
    rows, columns = map(frame.number, code.shape[-2:])
    source_column, target_row = frame.number(code.views[0].strides[-1]), frame.number(code.views[1].strides[-2])
    per_matrix = (rows + (STRIP_ROWS - 1)) // STRIP_ROWS
    with f.count(*frame.bounds(code.strips)) as strip:
        offsets = _batch_offsets(frame, strip // per_matrix, code.shape[:-2], code.views)
        source, target = (f.at(pointer, offset, element) for pointer, offset in zip(pointers, offsets))
        top = strip % per_matrix * STRIP_ROWS
        with f.count(0, columns, side) as j, f.count(top, f.min(top + STRIP_ROWS, rows), side) as i:
            row, column = f.min(i, rows - side), f.min(j, columns - side)
            lines = [f.at(source, (column + k) * source_column + row, element) for k in range(side)]
            for line in lines:
                prefetch(f, f.at(line, side * source_column, element))
            for k, turned in enumerate(transposed(f, [f.load(line, element, side) for line in lines])):
                f.store(turned, f.at(target, (row + k) * target_row + column, element))
