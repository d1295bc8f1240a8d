"""Numba's values as temps. A tuple is held as its leaves, so that each can be active or not on its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.types import Type

from nbdiff.njit.ir.statements import Temp, Temps
from nbdiff.runtime.abi import BaseContext

_KNOWN_BY_TYPE = (
    types.NoneType, types.Omitted, types.Module, types.Function, types.Dispatcher, types.RecursiveCall, types.DTypeSpec,
    types.StringLiteral, types.NamedTupleClass, types.ExceptionClass, types.EllipsisType, types.TypeRef, types.Phantom,
    types.MakeFunctionLiteral, types.EnumClass,
)  # fmt: skip
_PLAIN = types.Number, types.Boolean, types.SliceType, types.UnicodeType, types.EnumMember, types.NPDatetime

INEXACT = types.Float, types.Complex  # which have derivatives


class Value(NamedTuple):
    type: Type
    leaves: Temps = ()

    @classmethod
    def of(cls, temp: Temp) -> Value:
        return cls(temp.type, (temp,))

    @classmethod
    def join(cls, kind: Type, items: Sequence[Value]) -> Value:
        return cls(kind, tuple(leaf for item in items for leaf in item.leaves))

    @classmethod
    def new(cls, kind: Type) -> Value:
        return cls(kind, tuple(map(Temp, leaf_types(kind))))

    @property
    def temp(self) -> Temp:
        (temp,) = self.leaves
        return temp

    @property
    def items(self) -> list[Value]:
        leaves = iter(self.leaves)
        return [Value(part, tuple(next(leaves) for _ in leaf_types(part))) for part in parts_of(self.type) or ()]


def tuple_value(items: Sequence[Value]) -> Value:
    return Value.join(types.BaseTuple.from_types([item.type for item in items]), items)


def parts_of(kind: Type) -> Sequence[Type] | None:
    """The fields of a type, in the order of Numba's layout. None for a leaf."""
    if isinstance(kind, types.BaseTuple):
        return kind.types
    if isinstance(kind, types.Optional):
        return kind.type, types.boolean
    if isinstance(kind, types.RangeType):
        return [kind.dtype] * 3
    if isinstance(kind, types.Pair):
        return kind.first_type, kind.second_type
    if isinstance(kind, types.BoundFunction):
        return [kind.this]
    return () if isinstance(kind, _KNOWN_BY_TYPE) else None


def leaf_types(kind: Type) -> list[Type]:
    if (parts := parts_of(kind)) is None:
        return [types.unliteral(kind) if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral) else kind]
    return [leaf for part in parts for leaf in leaf_types(part)]


def is_scalar(kind: Type) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def is_reference(kind: Type) -> bool:
    """Whether a leaf may point at memory that can change."""
    return not isinstance(kind, _PLAIN)


def holds_floats(kind: Type) -> bool:
    """Whether a derivative might travel in it. Of a type that we do not know, we assume so."""
    if (parts := parts_of(kind)) is not None:
        return any(map(holds_floats, parts))
    if isinstance(kind, types.Array | types.List):
        return holds_floats(kind.dtype)
    return isinstance(kind, INEXACT) or is_reference(kind)


def pack(context: BaseContext, builder: ir.IRBuilder, kind: Type, leaves: Iterator[ir.Value]) -> ir.Value:
    if (parts := parts_of(kind)) is None:
        return next(leaves)
    if isinstance(kind, types.BoundFunction):
        return pack(context, builder, kind.this, leaves)
    whole = context.get_constant_null(kind)
    for i, part in enumerate(parts):
        whole = builder.insert_value(whole, pack(context, builder, part, leaves), i)
    return whole


def unpack(builder: ir.IRBuilder, kind: Type, whole: ir.Value) -> list[ir.Value]:
    if (parts := parts_of(kind)) is None:
        return [whole]
    if isinstance(kind, types.BoundFunction):
        return unpack(builder, kind.this, whole)
    return [leaf for i, part in enumerate(parts) for leaf in unpack(builder, part, builder.extract_value(whole, i))]
