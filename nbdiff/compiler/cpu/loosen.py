"""Moves out of a specialised part the numbers that change with a batch's size or a sequence's length.

What makes specialised code fast stays in it: which strides are zero, those along the vector axis, and that axis's
extent where it looks like a number of features. So another shape finds most of its loops compiled already.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache

import numpy as np

from nbdiff.compiler.cpu.code import (
    Address,
    Axis,
    Instruction,
    LoopCode,
    Number,
    PackingCode,
    PartCode,
    Slot,
    TranspositionCode,
)
from nbdiff.tuning import FEATURE_MULTIPLE, MAX_FEATURES, SHORT_ROW, TINY_LOOP

_ARITHMETIC = {"fadd", "fsub", "fmul", "fdiv", "add", "sub", "mul", "freeze"}


class _Table(list[int]):
    def slot(self, number: Number) -> Slot:
        assert isinstance(number, int)
        self.append(number)
        return Slot(len(self) - 1)

    def slots(self, numbers: tuple[Number, ...]) -> tuple[Slot, ...]:
        return tuple(map(self.slot, numbers))

    def axis(self, axis: Axis) -> Axis:
        return Axis(*self.slots(axis))

    def view(self, address: Address) -> Address:
        return address._replace(offset=self.slot(address.offset), strides=self.slots(address.strides))


@lru_cache(512)
def loosened(code: PartCode, repeats: bool) -> tuple[PartCode, list[int]]:
    """The code with slots, and their numbers. In a program that `repeats` steps, tiny loops keep their extents."""
    table = _Table()
    if isinstance(code, LoopCode):
        return _loop(code, table, repeats), table
    if isinstance(code, TranspositionCode):
        views = tuple(map(table.view, code.views))
        return code._replace(shape=table.slots(code.shape), strips=table.axis(code.strips), views=views), table
    depth = table.slot(code.depth)
    if isinstance(code, PackingCode):
        return PackingCode(code.dtype, table.axis(code.columns), depth, table.view(code.right)), table
    axes, views = tuple(map(table.axis, code.axes)), tuple(map(table.view, code.views))
    batch, nests, is_packed = table.slots(code.batch), table.slots(code.nests), table.slot(code.is_packed)
    return code._replace(axes=axes, depth=depth, views=views, batch=batch, nests=nests, is_packed=is_packed), table


def _loop(code: LoopCode, table: _Table, repeats: bool) -> LoopCode:
    # A constant that only arithmetic meets, such as the count in a mean, gains nothing from being known.
    folded = {i for x in code.instructions if not _is_arithmetic(x) for i in x.args}

    def instruction(position: int, x: Instruction) -> Instruction:
        if x.opcode == "Constant" and x.dtype.kind != "b" and position not in folded:
            return Instruction("Given", x.dtype, (), extent=table.slot(_bits(x)))
        return x._replace(extent=table.slot(x.extent)) if x.opcode == "CheckedIndex" else x

    instructions = tuple(itertools.starmap(instruction, enumerate(code.instructions)))
    extents = [axis.extent for axis in code.axes if isinstance(axis.extent, int)]
    if math.prod(extents) <= (TINY_LOOP if repeats else 1):
        return code._replace(instructions=instructions)
    vector_axis, length = code.vector_axis, extents[code.vector_axis]
    is_features = len(extents) > 1 and (
        length <= SHORT_ROW or (length <= MAX_FEATURES and not length % FEATURE_MULTIPLE)
    )
    is_kept = is_features or any(x.opcode == "Within" and x.address.strides[vector_axis] for x in instructions)
    shared: dict[Number, Number] = {0: 0, 1: 1}  # equal strides take one register

    def loose(number: Number) -> Number:
        return shared[number] if number in shared else shared.setdefault(number, table.slot(number))

    def address(x: Address) -> Address:
        strides = tuple(stride if axis == vector_axis else loose(stride) for axis, stride in enumerate(x.strides))
        return x._replace(offset=x.offset and table.slot(x.offset), strides=strides)

    return code._replace(
        axes=tuple(x if i == vector_axis and is_kept else table.axis(x) for i, x in enumerate(code.axes)),
        instructions=tuple(x._replace(address=address(x.address)) for x in instructions),
        outputs=tuple(x._replace(address=address(x.address), chunk_stride=loose(x.chunk_stride)) for x in code.outputs),
    )


def _is_arithmetic(instruction: Instruction) -> bool:
    return instruction.kernel is not None and all(x.opcode in _ARITHMETIC for x in instruction.kernel.instructions)


def _bits(constant: Instruction) -> int:
    word = np.zeros(1, np.int64)
    word.view(constant.dtype)[0] = constant.value
    return int(word[0])
