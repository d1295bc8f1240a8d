"""Scalar expressions over the axes of a loop, and the memory that they read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.spec import BOOL, INT64, DType

_numbers = itertools.count()


class Buffer:
    """A flat piece of memory. Each is written by one step, until placement lets some share their storage."""

    __slots__ = ("dtype", "is_scalar", "merged_into", "number", "size")

    def __init__(self, dtype: DType, size: int, is_scalar: bool = False) -> None:
        self.dtype, self.size = dtype, size
        self.is_scalar = is_scalar  # 0-d, which even generic code may rely on
        self.merged_into: Buffer | None = None
        self.number = next(_numbers)  # an order that is the same in every process, as cache keys must be

    @property
    def storage(self) -> Buffer:
        while self.merged_into is not None:
            self = self.merged_into
        return self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Affine(NamedTuple):
    """`offset + sum(stride * position along axis)`."""

    offset: int = 0
    strides: tuple[tuple[int, int], ...] = ()  # (axis, stride), by axis

    def stride(self, axis: int) -> int:
        return next((stride for own, stride in self.strides if own == axis), 0)

    def depends_on(self, other: Affine) -> bool:
        return any(self.stride(axis) for axis, _ in other.strides)


def combination(offset: int, terms: Iterable[tuple[Affine, int]]) -> Affine:
    strides: dict[int, int] = {}
    for affine, factor in terms:
        offset += factor * affine.offset
        for axis, stride in affine.strides:
            strides[axis] = strides.get(axis, 0) + factor * stride
    return Affine(offset, tuple(sorted(item for item in strides.items() if item[1])))


def along(axis: int) -> Affine:
    return Affine(0, ((axis, 1),))


Index = tuple[Affine, ...]  # one position per axis of an array


class Access(NamedTuple):
    """An element's address: an affine part, plus looked-up positions times their strides."""

    buffer: Buffer
    affine: Affine
    lookups: tuple[tuple[Expr, int], ...] = ()


class Site(NamedTuple):
    """A place where a program can fail. `error(detail)` makes the exception."""

    error: Any
    source: str | None


class Expr:
    """A node of an expression. Nodes are interned, so equal ones are computed once in a loop.

    kind      args            detail
    constant                  the number
    load      lookups, guard  an Access; with a guard, read only where that holds
    index                     an Affine
    within                    (Affine, extent): whether the position is in range
    cast      x
    select    condition, a, b
    both      a, b
    call      operands        the scalar kernel's op
    position  x               (extent, Site): a checked index, with negative ones counted from the end
    require   x, condition    a Site
    """

    __slots__ = ("args", "detail", "dtype", "kind")

    def __init__(self, kind: str, dtype: DType, args: tuple[Expr, ...], detail: Any) -> None:
        self.kind, self.dtype, self.args, self.detail = kind, dtype, args, detail

    @property
    def cost(self) -> int:
        """Roughly, vector instructions."""
        if self.kind == "load":
            return 8 if self.detail.lookups else 1
        return self.detail.cost if self.kind == "call" else int(self.kind != "constant")


Conditions = tuple[Expr, ...]  # `within` conditions under which an expression is used


class Expressions:
    """Makes and interns expressions."""

    def __init__(self) -> None:
        self._interned: dict[Any, Expr] = {}

    def make(self, kind: str, dtype: DType, args: Sequence[Expr] = (), detail: Any = None) -> Expr:
        key = kind, dtype, tuple(args), repr(detail) if kind == "constant" else detail
        if (expr := self._interned.get(key)) is None:
            expr = self._interned[key] = Expr(kind, dtype, tuple(args), detail)
        return expr

    def constant(self, number: Any, dtype: DType) -> Expr:
        with np.errstate(all="ignore"):
            return self.make("constant", dtype, (), np.asarray(number).astype(dtype).item())

    def cast(self, x: Expr, dtype: DType) -> Expr:
        if x.dtype == dtype:
            return x
        return self.constant(x.detail, dtype) if x.kind == "constant" else self.make("cast", dtype, [x])

    def call(self, op: Any, dtype: DType, *operands: Expr) -> Expr:
        return self.make("call", dtype, operands, op)

    def index(self, affine: Affine) -> Expr:
        return self.make("index", INT64, (), affine) if affine.strides else self.constant(affine.offset, INT64)

    def all(self, conditions: Sequence[Expr]) -> Expr:
        first, *rest = conditions
        return self.make("both", BOOL, [first, self.all(rest)]) if rest else first

    def load(self, access: Access, guard: Conditions = ()) -> Expr:
        # A condition on other axes is left out: the address is then that of some element that passes it.
        relevant = [condition for condition in guard if access.affine.depends_on(condition.detail[0])]
        args = [position for position, _ in access.lookups] + ([self.all(relevant)] if relevant else [])
        return self.make("load", access.buffer.dtype, args, access)


def walk(roots: Iterable[Expr], replaced: dict[Expr, Expr] | None = None) -> Iterator[Expr]:
    """Each expression once, after its arguments."""
    replaced = replaced or {}
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
            continue
        while expr in replaced:
            expr = replaced[expr]
        if expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack += [(arg, False) for arg in reversed(expr.args)]
