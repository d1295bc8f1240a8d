"""Constants, casts and calls on whole values, which may be tuples."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence

import numpy as np
from numba import types
from numba.types import Type

from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import FALSE, TRUE, ZERO, Builder, constant
from nbdiff.njit.ir.statements import Cell, Foreign, Operation, Origin, Role, Rule, Temp, Temps
from nbdiff.njit.ir.values import Value, is_reference, is_scalar, leaf_types, parts_of
from nbdiff.runtime.abi import as_dtype


def foreign(
    b: Builder,
    operation: Operation,
    args: Sequence[Value],
    role: Role,
    origin: Origin = Origin(),  # noqa: B008
    writes: Temps = (),
    has_effects: bool = False,
    rule: Rule | None = None,
) -> Value:
    result = Value.new(operation.result)
    leaves = tuple(leaf for x, kind in zip(args, operation.parameters) for leaf in convert(b, x, kind).leaves)
    b.add(Foreign(leaves, result.leaves, operation, role, writes, has_effects, rule, origin))
    return result


def invoke(b: Builder, function: Hashable, args: Sequence[Value], role: Role, writes: Temps = ()) -> Value:
    return foreign(b, operations.call(function, [x.type for x in args]), args, role, writes=writes)


def literal(b: Builder, kind: Type, value: object) -> Value:
    """A constant or a global."""
    if isinstance(kind, types.BaseTuple) and isinstance(value, tuple):
        return Value.join(kind, [literal(b, *entry) for entry in zip(kind.types, value)])
    if not (leaves := leaf_types(kind)):
        return Value(kind)
    if is_scalar(kind) and isinstance(value, int | float | complex | np.number | np.bool_):
        return Value(kind, (constant(np.array(value).astype(as_dtype(leaves[0])).item(), leaves[0]),))
    if not any(map(is_reference, leaves)) and not isinstance(kind, types.UnicodeType):
        return b.compute(operations.constant(kind, value), [], repr(value))
    return foreign(b, operations.constant(kind, value), [], Role.CONSTANT)


def convert(b: Builder, value: Value, kind: Type) -> Value:
    """As Numba does in an assignment. An array keeps its temp, and with it what is known of its layout."""
    source = value.type
    if source == kind or not leaf_types(kind):
        return Value(kind, value.leaves if source == kind else ())
    if isinstance(source, types.Omitted):
        return convert(b, literal(b, operations.type_of(source.value), source.value), kind)
    if isinstance(kind, types.Optional):
        if source == types.none:
            return Value(kind, (*(constant(0, leaf) for leaf in leaf_types(kind.type)), FALSE))
        inner, present = value.items if isinstance(source, types.Optional) else (value, Value.of(TRUE))
        return Value.join(kind, [convert(b, inner, kind.type), present])
    if isinstance(source, types.Optional):
        return convert(b, definite(b, value), kind)
    if (parts := parts_of(kind)) and parts_of(source):
        return Value.join(kind, [convert(b, *entry) for entry in zip(value.items, parts, strict=True)])
    if is_scalar(source) and is_scalar(kind):
        return Value(kind, (b.cast(value.temp, kind),))
    if any(
        isinstance(source, family) and isinstance(kind, family) for family in (types.Array, types.List, types.SliceType)
    ):
        return Value(kind, value.leaves)
    return foreign(b, operations.cast(source, kind), [value], Role.UNKNOWN, Origin(f"a conversion to {kind}"))


def definite(b: Builder, value: Value) -> Value:
    """What an optional value holds, or the integer that a member of an `IntEnum` is."""
    if isinstance(value.type, types.IntEnumMember):
        return Value.of(b.cast(value.temp, value.type.dtype))
    if not isinstance(value.type, types.Optional):
        return value
    inner, present = value.items
    b.require(present.temp, TypeError, f"expected {inner.type}, got None")
    return inner


def index_of(b: Builder, value: Value) -> Temp:
    return b.cast(value.temp, types.intp)


def pick(b: Builder, items: Sequence[Value], position: Temp, kind: Type) -> Value:
    """An item of a tuple, by a position that is known only at run time."""
    count = constant(len(items))
    position = b.select(b.apply(operator.lt, position, ZERO), b.plus(position, count), position)
    inside = b.both(b.apply(operator.ge, position, ZERO), b.apply(operator.lt, position, count))
    b.require(inside, IndexError, "tuple index out of range")
    cells = [Cell(leaf) for leaf in leaf_types(kind)]
    for k, item in enumerate(items):

        def choose(item: Value = item) -> None:
            for cell, leaf in zip(cells, convert(b, item, kind).leaves):
                b.set(cell, leaf)

        b.branch(b.apply(operator.eq, position, constant(k)) if k else TRUE, choose)
    return Value(kind, tuple(map(b.get, cells)))
