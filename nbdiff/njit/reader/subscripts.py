"""`x[index]`, read and assigned."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from numba import types

from nbdiff.njit.ir.builder import ONE, ZERO, Builder, array_like, constant
from nbdiff.njit.ir.statements import Role, Temp
from nbdiff.njit.ir.values import Value, is_reference, is_scalar, tuple_value
from nbdiff.njit.reader import arrays, iteration
from nbdiff.njit.reader.conversions import convert, definite, index_of, invoke
from nbdiff.njit.reader.frame import Virtual, real
from nbdiff.njit.reader.sites import Site


def _entries(b: Builder, index: Value) -> list[Value]:
    entries = [definite(b, x) for x in (index.items if isinstance(index.type, types.BaseTuple) else [index])]
    is_cell = lambda kind: isinstance(kind, types.Array) and not kind.ndim and isinstance(kind.dtype, types.Integer)
    return [Value.of(b.load(x.temp, [])) if is_cell(x.type) else x for x in entries]


def _element(b: Builder, target: Value | Virtual, index: Value) -> tuple[Temp, Sequence[Temp]] | None:
    """The array and the integers, if a subscript names one element."""
    if isinstance(target, iteration.Element):
        return target.array, target.index
    if isinstance(target, iteration.Flat) and target.array:
        position, size = index_of(b, index), target.count()
        arrays.require_inside(b, position, size)
        position = b.select(b.apply(operator.lt, position, ZERO), b.plus(position, size), position)
        return target.array, arrays.unravel(b, position, b.shape(target.array))
    if isinstance(target, Virtual) or not arrays.is_array(target.type):
        return None
    entries = [x for x in _entries(b, index) if x.type != types.ellipsis]
    if len(entries) != target.type.ndim or not all(isinstance(x.type, types.Integer) for x in entries):
        return None
    return target.temp, [index_of(b, x) for x in entries]


def _is_basic(entries: Sequence[Value]) -> bool:
    return not any(isinstance(x.type, types.Array | types.List) for x in entries)


def _check(b: Builder, array: Temp, entries: Sequence[Value]) -> None:
    """Numba checks the bounds of neither the arrays in an index nor the integers beside them."""
    widths = [x.type.ndim if _is_mask(x) else int(x.type not in (types.none, types.ellipsis)) for x in entries]
    shape, axis = b.shape(array), 0
    for x, width in zip(entries, widths):
        if _is_mask(x):
            for found, wanted in zip(b.shape(x.temp), shape[axis:]):
                b.require(b.apply(operator.eq, found, wanted), IndexError, "a boolean index does not match the array")
        elif isinstance(x.type, types.Array):
            with b.loops(b.shape(x.temp)) as index:
                arrays.require_inside(b, b.cast(b.load(x.temp, index), types.intp), shape[axis])
        elif isinstance(x.type, types.Integer):
            arrays.require_inside(b, index_of(b, x), shape[axis])
        axis += len(shape) - sum(widths) if x.type == types.ellipsis else width


def _is_mask(x: Value) -> bool:
    return isinstance(x.type, types.Array) and x.type.dtype == types.boolean


def _picks_rows(entries: Sequence[Value]) -> bool:
    return len(entries) == 1 and isinstance(entries[0].type, types.Array) and not _is_mask(entries[0])


def _numbers(b: Builder, array: Temp, index: Value) -> Temp:
    """Which elements an index picks, counted from 1."""
    return invoke(b, operator.getitem, [Value.of(arrays.numbered(b, array, ONE)), index], Role.CONSTANT).temp


def read(site: Site, target: Value | Virtual, index: Value) -> Value:
    b = site.b
    target = target if isinstance(target, Virtual) else definite(b, target)
    if is_scalar(site.result) and (place := _element(b, target, index)):
        return Value.of(b.load(*place))
    x = real(target)
    if isinstance(x.type, types.BaseTuple) and isinstance(index.type, types.Integer):
        return iteration.item(b, x, index_of(b, index))
    if isinstance(x.type, types.List):
        return invoke(b, operator.getitem, [x, index], Role.MOVE)
    if not arrays.is_array(x.type):
        return site.leave(Role.UNKNOWN)
    if _is_basic(entries := _entries(b, index)):
        return iteration.view(b, x, tuple_value(entries) if isinstance(index.type, types.BaseTuple) else entries[0])
    if _picks_rows(entries):
        rows, shape = entries[0].temp, [*b.shape(entries[0].temp), *b.shape(x.temp)[1:]]
        result, rank = b.allocate(array_like(site.result), shape), rows.type.ndim
        with b.loops(shape) as at:
            b.store(result, at, b.load(x.temp, [b.cast(b.load(rows, at[:rank]), types.intp), *at[rank:]]))
        return Value.of(result)
    _check(b, x.temp, entries)
    if not site.is_active:
        return site.leave(Role.FRESH)
    return Value.of(arrays.gather(b, site.result, _numbers(b, x.temp, index), [x.temp], [ONE]))


def write(site: Site, target: Value | Virtual, index: Value, value: Value) -> None:
    b = site.b
    target = target if isinstance(target, Virtual) else definite(b, target)
    if place := _element(b, target, index):
        value = definite(b, value)
        if is_scalar(value.type) or (arrays.is_array(value.type) and not value.type.ndim):
            return b.store(*place, arrays.element(b, value.temp, [], []))
    x = real(target)
    if isinstance(x.type, types.List):
        value = convert(b, value, x.type.dtype) if isinstance(index.type, types.Integer) else value
        invoke(b, operator.setitem, [x, index, value], Role.MOVE, x.leaves)
    elif arrays.is_array(x.type):
        _write_array(b, x, index, as_array(b, definite(b, value), x.type.dtype))
    else:
        site.leave(Role.UNKNOWN, tuple(leaf for leaf in x.leaves if is_reference(leaf.type)))
    return None


def _write_array(b: Builder, x: Value, index: Value, source: Temp) -> None:
    if _is_basic(entries := _entries(b, index)):
        part = iteration.view(b, x, tuple_value(entries)).temp
        return arrays.assign(b, part, source, b.is_untouched(source))
    source = b.copy(source) if arrays.is_array(source.type) else source  # which may overlap the target
    if _picks_rows(entries):
        rows, rank = entries[0].temp, entries[0].type.ndim
        arrays.require_fits(b, source, shape := [*b.shape(rows), *b.shape(x.temp)[1:]])
        with b.loops(shape) as at:
            place = [b.cast(b.load(rows, at[:rank]), types.intp), *at[rank:]]
            b.store(x.temp, place, arrays.element(b, source, at, shape))
        return None
    _check(b, x.temp, entries)
    numbers = _numbers(b, x.temp, index)
    arrays.require_fits(b, source, shape := b.shape(numbers))
    with b.loops(shape) as at:
        position = b.apply(operator.sub, b.cast(b.load(numbers, at), types.intp), ONE)
        b.store(x.temp, arrays.unravel(b, position, b.shape(x.temp)), arrays.element(b, source, at, shape))
    return None


def as_array(b: Builder, x: Value, dtype: types.Type) -> Temp:
    """A scalar or an array as it is, and nested lists and tuples as a new array."""
    if is_scalar(x.type) or arrays.is_array(x.type):
        return x.temp
    shape, inner = [], x
    while not is_scalar(inner.type):
        shape.append(iteration.length(b, inner) or ZERO)
        is_last = isinstance(inner.type, types.List) and is_scalar(inner.type.dtype)
        inner = Value(dtype) if is_last or shape[-1] is ZERO else iteration.item(b, inner, ZERO)
    result = b.allocate(types.Array(dtype, len(shape), "C"), shape)

    def fill(x: Value, index: list[Temp]) -> None:
        if is_scalar(x.type):
            return b.store(result, index, x.temp)
        count = shape[len(index)]
        b.require(
            b.apply(operator.eq, iteration.length(b, x) or ZERO, count), ValueError, "incompatible sequence shape"
        )
        if isinstance(x.type, types.BaseTuple):
            for k, item in enumerate(x.items):
                fill(item, [*index, constant(k)])
        else:
            with b.loop(count) as i:
                fill(iteration.item(b, x, i), [*index, i])
        return None

    fill(x, [])
    return result
