"""Scalar expressions over the axes of a loop, and the memory that they read."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from nbdiff.core.protocols import ElementwiseOp, Position, ScalarFunction
from nbdiff.core.spec import BOOL, INT64, DType, real_dtype
from nbdiff.tuning import LOOKUP_COST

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

    @classmethod
    def of(cls, position: Position) -> Affine:
        return cls(position.offset, () if position.axis is None else ((position.axis, position.step),))

    def stride(self, axis: int) -> int:
        for own, stride in self.strides:
            if own == axis:
                return stride
        return 0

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

    error: Callable[[int | None], Exception]
    source: str | None


class Expr:
    """A node of an expression, computed from its `args`. Nodes are interned, so equal ones are computed once."""

    __slots__ = ("args", "dtype")
    cost = 1  # roughly, vector instructions
    can_fail = False

    def __init__(self, dtype: DType, args: Sequence[Expr] = ()) -> None:
        self.dtype, self.args = dtype, tuple(args)

    def key(self) -> Hashable:
        """What tells it from other nodes of its class with the same arguments."""
        return None

    def with_args(self, args: Sequence[Expr]) -> Self:
        twin = copy.copy(self)
        twin.args = tuple(args)
        return twin


class Constant(Expr):
    cost = 0

    def __init__(self, dtype: DType, value: float) -> None:
        super().__init__(dtype)
        self.value = value

    def key(self) -> Hashable:
        return repr(self.value)  # so that -0.0 differs from 0.0, and NaN equals NaN


class Load(Expr):
    """Its arguments are the access's lookups, and then perhaps a condition: it reads only where that holds."""

    def __init__(self, access: Access, args: Sequence[Expr], part: int | None = None) -> None:
        super().__init__(real_dtype(access.buffer.dtype), args)
        self.access, self.cost = access, LOOKUP_COST if access.lookups else 1
        self.part = part  # of a complex element

    def key(self) -> Hashable:
        return self.access, self.part

    def part_of(self, element: Expr) -> Expr:
        """What it gives if the element in memory is this one."""
        return element if self.part is None else element.args[self.part]


class Pair(Expr):
    """From its two parts, a complex number. All other expressions are real, and only a write takes this one."""

    cost = 0


class Ramp(Expr):
    """A function of the loop's position, as a number."""

    def __init__(self, affine: Affine) -> None:
        super().__init__(INT64)
        self.affine = affine

    def key(self) -> Hashable:
        return self.affine


class Within(Expr):
    """Whether a function of the loop's position is in `range(extent)`."""

    def __init__(self, affine: Affine, extent: int) -> None:
        super().__init__(BOOL)
        self.affine, self.extent = affine, extent

    def key(self) -> Hashable:
        return self.affine, self.extent


class Cast(Expr):
    """Its argument in another dtype."""


class Select(Expr):
    """From `(condition, a, b)`, `a if condition else b`."""


class Both(Expr):
    """Whether two conditions hold."""


class Apply(Expr):
    """A scalar kernel's result."""

    def __init__(self, function: ScalarFunction, dtype: DType, args: Sequence[Expr]) -> None:
        super().__init__(dtype, args)
        self.kernel, self.cost = function.kernel, function.cost
        self.short_cut = function.short_cut if isinstance(function, ElementwiseOp) else None

    def key(self) -> Hashable:
        return self.kernel


class CheckedIndex(Expr):
    """Its argument as a position in `range(extent)`, with a negative one counted from the end."""

    can_fail = True

    def __init__(self, index: Expr, extent: int, site: Site) -> None:
        super().__init__(INT64, [index])
        self.extent, self.site = extent, site

    def key(self) -> Hashable:
        return self.extent, self.site


class Require(Expr):
    """From `(x, condition)`, `x`. The program fails where the condition does not hold."""

    can_fail = True

    def __init__(self, x: Expr, condition: Expr, site: Site) -> None:
        super().__init__(x.dtype, [x, condition])
        self.site = site

    def key(self) -> Hashable:
        return self.site


E = TypeVar("E", bound=Expr)
Conditions = tuple[Within, ...]  # under which an expression is used


class Expressions:
    """Makes and interns expressions."""

    def __init__(self) -> None:
        self._interned: dict[tuple[object, ...], Any] = {}

    def intern(self, expr: E) -> E:
        return self._interned.setdefault((type(expr), expr.dtype, expr.args, expr.key()), expr)

    def constant(self, number: complex | np.ndarray, dtype: DType) -> Expr:
        if dtype.kind == "c":
            return self.pair(dtype, (self.constant(x, real_dtype(dtype)) for x in (np.real(number), np.imag(number))))
        with np.errstate(all="ignore"):
            return self.intern(Constant(dtype, np.asarray(number).astype(dtype).item()))

    def pair(self, dtype: DType, parts: Iterable[Expr]) -> Pair:
        return self.intern(Pair(dtype, list(parts)))

    def cast(self, x: Expr, dtype: DType) -> Expr:
        if x.dtype == dtype:
            return x
        return self.constant(x.value, dtype) if isinstance(x, Constant) else self.intern(Cast(dtype, [x]))

    def call(self, function: ScalarFunction, dtype: DType, *operands: Expr) -> Expr:
        """Of complex operands, part by part. That is right for the sums in updates, and no other call has any."""
        if dtype.kind == "c":
            return self.pair(dtype, (self.call(function, x[0].dtype, *x) for x in zip(*(z.args for z in operands))))
        return self.intern(Apply(function, dtype, operands))

    def select(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        if isinstance(a, Pair):
            return self.pair(a.dtype, (self.select(condition, *parts) for parts in zip(a.args, b.args)))
        return self.intern(Select(a.dtype, [condition, a, b]))

    def index(self, affine: Affine) -> Expr:
        return self.intern(Ramp(affine)) if affine.strides else self.constant(affine.offset, INT64)

    def all(self, conditions: Sequence[Expr]) -> Expr:
        first, *rest = conditions
        return self.intern(Both(BOOL, [first, self.all(rest)])) if rest else first

    def load(self, access: Access, guard: Conditions = ()) -> Expr:
        # A condition on other axes is left out: the address is then that of some element that passes it.
        relevant = [condition for condition in guard if access.affine.depends_on(condition.affine)]
        args = [position for position, _ in access.lookups] + ([self.all(relevant)] if relevant else [])
        if access.buffer.dtype.kind == "c":
            return self.pair(access.buffer.dtype, (self.intern(Load(access, args, part)) for part in (0, 1)))
        return self.intern(Load(access, args))


def walk(roots: Iterable[Expr], replaced: dict[Expr, Expr] | None = None) -> Iterator[Expr]:
    """Each expression once, after its arguments."""
    replaced = replaced or {}
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            while expr in replaced:
                expr = replaced[expr]
            if expr not in seen:
                seen.add(expr)
                if expr.args:
                    stack.append((expr, iter(expr.args)))
                    break
                yield expr
        else:
            if (done := stack.pop()[0]) is not None:
                yield done
