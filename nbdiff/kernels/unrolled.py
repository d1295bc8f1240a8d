"""Factorisations of tiny matrices, written out entry by entry.

Each entry is an array over the batch, so vectors run across the matrices. In a loop, a lone matrix stays in registers.
These are the `simplify` rules of the ops that they are named for, and give the same results to rounding.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import ops
from nbdiff.core.protocols import Check
from nbdiff.core.spec import FLOAT64, Shape, broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.families import Elementwise
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, filled, reshape, swapped
from nbdiff.kernels.toolkit.scalar import kernel, like, select
from nbdiff.runtime.abi import Dispatcher
from nbdiff.tuning import UNROLLED_FACTOR

SINGULAR, INDEFINITE = "Singular matrix", "Matrix is not positive definite"
Rows = list[list[Tensor]]


def _step(function: Dispatcher, operands: int, check: Check | None = None) -> Elementwise:
    """An op for use after differentiation, whose result has the dtype of its first operand."""
    promotion = lambda *specs: ([x.dtype for x in specs], specs[0].dtype)
    return Elementwise(function, promotion, *[None] * operands, cost=operands, check=check, register=False)


@kernel
def pivot(x: float, is_zero: bool) -> float:
    return x


@kernel
def root(x: float, is_finite: bool) -> float:
    return select(is_finite, math.sqrt(x), like(x, math.nan))


@kernel
def _by_size(x: float, y: float) -> tuple[float, float]:
    return select(abs(x) < abs(y), y, x), select(abs(x) < abs(y), x, y)


@kernel
def product(a: float, b: float, c: float, d: float) -> float:
    """In an order that overflows only if the result does."""
    (a, b), (c, d) = _by_size(a, b), _by_size(c, d)
    (a, c), (b, d) = _by_size(a, c), _by_size(b, d)
    large, small = _by_size(b, c)
    ends = a * d
    return select(abs(ends) > 1, ends * small * large, ends * large * small) + 0.0


_pivot = _step(pivot, 2, Check(kernel(lambda x, is_zero: not is_zero), "f", LinAlgError, SINGULAR))
_root = _step(root, 2, Check(kernel(lambda x, is_finite: (x > 0) | (not is_finite)), "f", LinAlgError, INDEFINITE))
_product = _step(product, 4)


def _entries(a: Tensor) -> Rows:
    return [[a[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-2])]


def _stacked(entries: Sequence[Tensor], core: Shape, batch: Shape) -> Tensor:
    parts = [reshape(broadcast(x, batch), (*batch, 1)) for x in entries]
    return reshape(ops.concatenate(*parts, axis=len(batch)), (*batch, *core))


def _matrix(rows: Rows, batch: Shape) -> Tensor:
    return _stacked([x for row in rows for x in row], (len(rows), len(rows[0])), batch)


def _swap(rows: Rows, k: int, other: Tensor) -> None:
    """Exchange row k with the `other`, which counts from 1 and is not before it."""
    old = rows[k]
    for i in range(k + 1, len(rows)):
        rows[k] = [ops.where(other == i + 1, x, y) for x, y in zip(rows[i], rows[k])]
        rows[i] = [ops.where(other == i + 1, x, y) for x, y in zip(old, rows[i])]


def _lu(a: Tensor) -> tuple[Rows, list[Tensor]]:
    rows, pivots, n = _entries(a), [], a.shape[-1]
    size = lambda x: abs(ops.real(x)) + abs(ops.imag(x)) if x.spec.is_complex else abs(x)
    for k in range(n):
        best, largest = filled(make_spec((), np.dtype("i4")), k + 1), size(rows[k][k])
        for i in range(k + 1, n):
            is_better = (size(rows[i][k]) > largest) | (rows[i][k] != rows[i][k])
            best, largest = ops.where(is_better, i + 1, best), ops.where(is_better, size(rows[i][k]), largest)
        _swap(rows, k, best)
        pivots.append(best)
        for row in rows[k + 1 :]:
            row[k] = row[k] / ops.where(largest == 0, 1, rows[k][k])
            row[k + 1 :] = [x - row[k] * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :])]
    return rows, pivots


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    (rows, pivots), batch = _lu(a), a.shape[:-2]
    return _matrix([list(column) for column in zip(*rows)], batch), _stacked(pivots, (len(pivots),), batch)


def _substitute(a: Rows, x: Rows, lower: bool, unit: bool) -> None:
    order = range(len(a)) if lower else range(len(a))[::-1]
    for step, i in enumerate(order):
        for k in order[:step]:
            x[i] = [y - a[i][k] * z for y, z in zip(x[i], x[k])]
        if not unit:
            divisor = a[i][i]
            if divisor.spec.is_complex:
                divisor = ops.pair(_pivot(ops.real(divisor), divisor == 0), ops.imag(divisor))
            else:
                divisor = _pivot(divisor, divisor == 0)
            x[i] = [y / divisor for y in x[i]]


def _batch(a: Tensor, b: Tensor) -> Shape:
    return broadcast_shapes(a.shape[:-2], b.shape[:-2])


def triangular_solve(a: Tensor, b: Tensor, *, lower: bool, transposed: bool, unit: bool) -> Tensor | None:
    if b.shape[-1] > UNROLLED_FACTOR:
        return None
    x = _entries(b)
    _substitute(_entries(swapped(a) if transposed else a), x, lower != transposed, unit)
    return _matrix(x, _batch(a, b))


def lu_solve(a: Tensor, factors: Tensor, pivots: Tensor, b: Tensor, *, transposed: bool) -> Tensor | None:
    if b.shape[-1] > UNROLLED_FACTOR:
        return None
    x, rows = _entries(b), _entries(factors if transposed else swapped(factors))
    for k in () if transposed else range(len(x)):
        _swap(x, k, pivots[..., k])
    _substitute(rows, x, lower=True, unit=not transposed)
    _substitute(rows, x, lower=False, unit=transposed)
    for k in reversed(range(len(x))) if transposed else ():
        _swap(x, k, pivots[..., k])
    return _matrix(x, broadcast_shapes(_batch(a, b), factors.shape[:-2], pivots.shape[:-1]))


def _signed_pivots(rows: Rows, pivots: Sequence[Tensor]) -> list[Tensor]:
    return [cast(ops.where(x == k + 1, rows[k][k], -rows[k][k]), FLOAT64) for k, x in enumerate(pivots)]


def determinant(a: Tensor) -> Tensor | None:
    if a.spec.is_complex or a.shape[-1] > 4:
        return None
    ones = [filled(make_spec((), FLOAT64), 1)] * (4 - a.shape[-1])
    return cast(_product(*_signed_pivots(*_lu(a)), *ones), a.dtype)


def log_determinant(a: Tensor, factors: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor] | None:
    if a.spec.is_complex or not a.shape == factors.shape == (*pivots.shape, a.shape[-1]):
        return None
    diagonal = _signed_pivots(_entries(factors), [pivots[..., k] for k in range(a.shape[-1])])
    sign, logarithm = (
        reduce(ops.multiply, map(ops.sign, diagonal)),
        reduce(ops.add, (ops.log(abs(x)) for x in diagonal)),
    )
    return cast(sign + 0.0, a.dtype), cast(logarithm, a.dtype)


def cofactors(a: Tensor) -> Tensor | None:
    """Larger minors would need pivoting to be as accurate."""
    x, n = _entries(a), a.shape[-1]
    if n == 2:
        return _matrix([[x[1][1], -x[1][0]], [-x[0][1], x[0][0]]], a.shape[:-2])
    minor = lambda i, j: x[i - 2][j - 2] * x[i - 1][j - 1] - x[i - 2][j - 1] * x[i - 1][j - 2]
    return _matrix([[minor(i, j) for j in range(3)] for i in range(3)], a.shape[:-2]) if n == 3 else None


def cholesky(a: Tensor) -> Tensor | None:
    if a.spec.is_complex:
        return None
    rows, zero = _entries(a), filled(make_spec((), a.dtype), 0)
    is_finite = reduce(ops.logical_and, (ops.isfinite(x) for i, row in enumerate(rows) for x in row[: i + 1]))
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = reduce(ops.subtract, (row[k] * rows[j][k] for k in range(j)), row[j])
            row[j] = _root(rest, is_finite) if i == j else rest / rows[j][j]
        row[i + 1 :] = [zero] * (len(row) - i - 1)
    return _matrix(rows, a.shape[:-2])
