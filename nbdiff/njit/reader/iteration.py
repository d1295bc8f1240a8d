"""Ranges, iterators, and the items of sequences."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numba
import numpy as np
from numba import types

from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import ONE, ZERO, Builder, constant
from nbdiff.njit.ir.statements import Role, Temp
from nbdiff.njit.ir.values import Value, tuple_value
from nbdiff.njit.reader import arrays
from nbdiff.njit.reader.conversions import convert, definite, foreign, index_of, invoke, pick
from nbdiff.njit.reader.frame import Cursor, Iterable, Virtual, real
from nbdiff.njit.reader.sites import Site


@dataclass(eq=False)
class Flat(Iterable):
    array: Temp | None = None


@dataclass(eq=False)
class Element(Virtual):
    """The array without axes that `np.nditer` gives."""

    array: Temp
    index: Sequence[Temp]


def view(b: Builder, array: Value, index: Value) -> Value:
    return foreign(b, operations.call(operator.getitem, [array.type, index.type]), [array, index], Role.SUBSCRIPT)


def length(b: Builder, x: Value) -> Temp | None:
    if isinstance(x.type, types.BaseTuple):
        return constant(len(x.type))
    if isinstance(x.type, types.Array):
        return b.shape(x.temp)[0]
    if isinstance(x.type, types.RangeType):
        return arrays.range_length(b, *(b.cast(bound, types.intp) for bound in x.leaves))
    return invoke(b, len, [x], Role.CONSTANT).temp if isinstance(x.type, types.List) else None


def item(b: Builder, x: Value, position: Temp) -> Value:
    if isinstance(x.type, types.RangeType):
        start, _, step = (b.cast(bound, types.intp) for bound in x.leaves)
        return Value.of(b.cast(b.plus(start, b.apply(operator.mul, position, step)), x.type.dtype))
    if isinstance(x.type, types.BaseTuple):
        if isinstance(position.constant, int):
            return x.items[position.constant]
        return pick(b, x.items, position, types.unliteral(x.type[0]))
    if isinstance(x.type, types.List):
        return invoke(b, operator.getitem, [x, Value.of(position)], Role.MOVE)
    return Value.of(b.load(x.temp, [position])) if x.type.ndim == 1 else view(b, x, Value.of(position))


def iterable(b: Builder, x: Value | Virtual) -> Iterable | None:
    if isinstance(x, Virtual):
        return x if isinstance(x, Iterable) else None
    value = definite(b, x)
    kind = value.type
    if arrays.is_array(kind) or isinstance(kind, types.RangeType | types.UniTuple | types.NamedUniTuple | types.List):
        count: Callable[[], Temp] = lambda: length(b, value) or ZERO
        return Iterable(lambda: value, count, lambda k: item(b, value, k), not isinstance(kind, types.List))
    return None


def cursor(b: Builder, x: Value | Virtual, realise: Callable[[], Value]) -> Cursor | None:
    if isinstance(x, Cursor):
        return x
    return Cursor(realise, over, b.cell(ZERO)) if (over := iterable(b, x)) else None


def advance(b: Builder, cursor: Cursor) -> tuple[Temp, Temp]:
    """The position of an iterator's next item, and whether there is one."""
    if cursor.step:
        return cursor.step
    position = b.get(cursor.position)
    b.set(cursor.position, b.plus(position, ONE))
    return position, b.apply(operator.lt, position, cursor.over.count())


def flat(b: Builder, array: Temp, realise: Callable[[], Value]) -> Flat:
    if array.type.layout == "C" and array.type.ndim > 1:
        array = invoke(b, np.ravel, [Value.of(array)], Role.VIEW).temp
    shape = b.shape(array)
    return Flat(
        realise, lambda: b.size(shape), lambda k: Value.of(b.load(array, arrays.unravel(b, k, shape))), array=array
    )


def make_range(site: Site) -> Value | Virtual:
    b, kind = site.b, site.result
    bounds = [convert(b, x, kind.dtype).temp for x in site.args]
    start, stop, step = [constant(0, kind.dtype), *bounds][len(bounds) > 1 :][:3] + [constant(1, kind.dtype)] * (
        len(bounds) < 3
    )
    b.require(b.apply(operator.ne, b.cast(step, types.intp), ZERO), ValueError, "range() arg 3 must not be zero")
    return Value(kind, (start, stop, step))


def _fresh(b: Builder, x: Value | Virtual) -> Iterable | None:
    """What is left of an iterator, if that is all of it."""
    if isinstance(x, Cursor):
        return x.over if b.get(x.position) is ZERO else None
    return iterable(b, x)


def make_iterator(site: Site, realise: Callable[[], Value]) -> Cursor | None:
    """`enumerate`, `zip`, and NumPy's iterators."""
    b, function = site.b, site.function
    if function in (zip, enumerate):
        given = site.held if function is zip else site.held[:1]
        parts = [part for x in given if (part := _fresh(b, x))]
        if not parts or len(parts) != len(given):
            return None
        if function is enumerate:
            start = index_of(b, real(site.held[1])) if site.held[1:] else ZERO
            parts.insert(0, Iterable(realise, parts[0].count, lambda k: Value.of(b.plus(start, k))))

        def count() -> Temp:
            shortest, *others = dict.fromkeys(part.count() for part in parts)
            for other in others:
                shortest = b.least(shortest, other)
            return shortest

        is_fixed = all(part.has_fixed_count for part in parts)
        over = Iterable(realise, count, lambda k: tuple_value([real(part.item(k)) for part in parts]), is_fixed)
        return Cursor(realise, over, b.cell(ZERO))
    first = real(site.held[0])
    if function is np.ndindex:
        shape = [b.cast(leaf, types.intp) for x in site.held for leaf in real(x).leaves]
    elif arrays.is_array(first.type):
        shape = b.shape(first.temp)
    else:
        return None

    def item(k: Temp) -> Value | Virtual:
        index = arrays.unravel(b, k, shape, first.type.layout if function is np.nditer else "C")
        position = tuple_value(list(map(Value.of, index)))
        if function is np.nditer:
            cell = operations.element_view(first.type, position.type)
            return Element(lambda: foreign(b, cell, [first, position], Role.VIEW), first.temp, index)
        return position if function is np.ndindex else tuple_value([position, Value.of(b.load(first.temp, index))])

    return Cursor(realise, Iterable(realise, lambda: b.size(shape), item), b.cell(ZERO))


RANGES = range, numba.prange
ITERATORS = zip, enumerate, np.ndindex, np.ndenumerate, np.nditer
