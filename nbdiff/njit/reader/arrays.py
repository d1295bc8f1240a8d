"""Whole-array statements as loops over elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from numba import types
from numba.types import Type

from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import ONE, ZERO, Builder, array_like, constant
from nbdiff.njit.ir.statements import Temp
from nbdiff.njit.ir.values import is_scalar


def is_array(kind: Type) -> bool:
    """Whether it is an array of numbers, and not of records or text."""
    return isinstance(kind, types.Array) and is_scalar(kind.dtype)


def shape_of(b: Builder, x: Temp) -> list[Temp]:
    return b.shape(x) if is_array(x.type) else []


def broadcast_shape(b: Builder, operands: Sequence[Temp]) -> list[Temp]:
    shapes, result = [shape_of(b, x) for x in operands], []
    for axis in range(-max(map(len, shapes)), 0):
        extent, *others = dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis)
        for other in others:
            fits = b.either(b.apply(operator.eq, extent, other), b.apply(operator.eq, b.least(extent, other), ONE))
            fits = b.either(fits, b.apply(operator.eq, b.plus(extent, other), ONE))
            b.require(fits, ValueError, "operands could not be broadcast together")
            extent = b.select(b.apply(operator.eq, extent, ONE), other, extent)
        result.append(extent)
    return result


def require_fits(b: Builder, x: Temp, shape: Sequence[Temp]) -> None:
    """That an operand broadcasts to a shape. As in NumPy's assignments, it may have more leading axes of length 1."""
    own = shape_of(b, x)
    for extent, wanted in zip(own[::-1], [*shape[::-1], *[ONE] * len(own)]):
        if extent is not wanted:
            fits = b.either(b.apply(operator.eq, extent, wanted), b.apply(operator.eq, extent, ONE))
            b.require(fits, ValueError, "cannot assign an array to one of a shape that it does not broadcast to")


def element(b: Builder, x: Temp, index: Sequence[Temp], shape: Sequence[Temp]) -> Temp:
    """Of an operand that is broadcast to `shape`."""
    if not is_array(x.type):
        return x
    position = [
        i if own is wanted else b.compute(operations.SPREAD, [i, own], "spread").temp
        for own, i, wanted in zip(b.shape(x)[::-1], index[::-1], shape[::-1])
    ]
    return b.load(x, [*[ZERO] * (x.type.ndim - len(position)), *position[::-1]])


def map_into(b: Builder, out: Temp, function: Callable[..., Temp], operands: Sequence[Temp], layout: str = "") -> None:
    shape = b.shape(out)
    with b.loops(shape, layout or out.type.layout) as index:
        b.store(out, index, function(*(element(b, x, index, shape) for x in operands)))


def mapped(b: Builder, kind: Type, function: Callable[..., Temp], operands: Sequence[Temp]) -> Temp:
    out = b.allocate(array_like(kind), broadcast_shape(b, operands))
    map_into(b, out, function, operands)
    return out


def update(b: Builder, out: Temp, function: Callable[..., Temp], operands: Sequence[Temp]) -> None:
    """A ufunc with `out`. Numba's overwrites as it goes, in the order that most of the operands are laid out in."""
    for x in operands:
        require_fits(b, x, b.shape(out))
    layouts = [x.type.layout for x in (*operands, out) if is_array(x.type)]
    map_into(b, out, function, operands, "F" if layouts.count("F") > layouts.count("C") else "C")


def assign(b: Builder, target: Temp, source: Temp, is_new: bool = False) -> None:
    """`target[...] = source`, which sees all the old values even where the two overlap."""
    require_fits(b, source, b.shape(target))

    def move(source: Temp) -> None:
        map_into(b, target, lambda x: x, [source])

    if is_new or not is_array(source.type):
        move(source)
    else:
        b.branch(b.overlap(target, source), lambda: move(b.copy(source)), lambda: move(source))


def unravel(b: Builder, position: Temp, shape: Sequence[Temp], layout: str = "C") -> list[Temp]:
    """The index at a flat position. If that is out of range, so is the index."""
    if layout == "F":
        return unravel(b, position, shape[::-1])[::-1]
    index = []
    for extent in shape[:0:-1]:
        index.append(b.apply(operator.mod, position, extent))
        position = b.apply(operator.floordiv, position, extent)
    return [position, *index[::-1]] if shape else []


def ravel(b: Builder, index: Sequence[Temp], shape: Sequence[Temp]) -> Temp:
    position = ZERO
    for i, extent in zip(index, shape):
        position = b.plus(b.apply(operator.mul, position, extent), i)
    return position


def require_inside(b: Builder, position: Temp, extent: Temp) -> None:
    above = b.apply(operator.ge, b.plus(position, extent), ZERO)
    b.require(b.both(above, b.apply(operator.lt, position, extent)), IndexError, "index is out of bounds")


def numbered(b: Builder, array: Temp, first: Temp) -> Temp:
    """A float64 array of the same shape, whose elements count up from `first` in C order."""
    shape = b.shape(array)
    result = b.allocate(array_like(array.type.copy(dtype=types.float64)), shape)
    with b.loops(shape) as index:
        b.store(result, index, b.plus(first, ravel(b, index, shape)))
    return result


def gather(b: Builder, kind: Type, numbers: Temp, sources: Sequence[Temp], firsts: Sequence[Temp]) -> Temp:
    """The elements of the `numbered` sources that `numbers` names. Where that has 0, so has the result."""
    result = b.allocate(array_like(kind), shape := b.shape(numbers), zeroed=True)
    with b.loops(shape) as index:
        number = b.cast(b.load(numbers, index), types.intp)
        for source, first in zip(sources, firsts):
            position, own = b.apply(operator.sub, number, first), shape_of(b, source)

            def fetch(source: Temp = source, position: Temp = position, own: list[Temp] = own) -> None:
                b.store(result, index, b.load(source, unravel(b, position, own)) if is_array(source.type) else source)

            b.branch(b.both(b.apply(operator.ge, position, ZERO), b.apply(operator.lt, position, b.size(own))), fetch)
    return result


def range_length(b: Builder, start: Temp, stop: Temp, step: Temp) -> Temp:
    is_rising = b.apply(operator.gt, step, ZERO)
    distance = b.select(is_rising, b.apply(operator.sub, stop, start), b.apply(operator.sub, start, stop))
    if step.constant not in (1, -1):
        stride = b.apply(abs, step)
        distance = b.apply(operator.floordiv, b.plus(distance, b.plus(stride, constant(-1))), stride)
    return b.select(b.apply(operator.gt, distance, ZERO), distance, ZERO)
