"""NumPy's array functions as plain loops. They are rewritten like a user's code, so they need no derivative rules."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = Any


def _sum(a: Array, axis: Any = None) -> Any:
    if axis is None:
        total = 0.0
        for element in a.flat:
            total += element
        return total
    if a.ndim == 1:
        return np.sum(a)
    if a.ndim == 2:
        rows = a.T if axis % 2 == 0 else a
        totals = np.zeros(rows.shape[0])
        for i in range(rows.shape[0]):
            for j in range(rows.shape[1]):
                totals[i] += rows[i, j]
        return totals
    return _sum_along(a, axis % a.ndim)


def _sum_along(a: Array, axis: int) -> Array:
    result = np.zeros(np.sum(np.zeros(a.shape, np.bool_), axis=axis).shape)
    inner = 1
    for i in range(axis + 1, a.ndim):
        inner *= a.shape[i]
    totals, terms = result.reshape(result.size), a.flatten()
    for i in range(terms.size):
        totals[i // (inner * a.shape[axis]) * inner + i % inner] += terms[i]
    return result


def _fold(items: Any, total: Any = 0.0) -> Any:
    for item in items:
        total = total + item
    return total


def _prod(a: Array) -> Any:
    product = 1.0
    for element in a.flat:
        product *= element
    return product


def _max(a: Array) -> Any:
    return _tied(a, np.max(np.real(a)))


def _min(a: Array) -> Any:
    return _tied(a, np.min(np.real(a)))


def _tied(a: Array, extreme: float) -> Any:
    """Ties share the derivative equally."""
    total, count = 0.0, 0
    for element in a.flat:
        if element == extreme or element != element:
            total += element - extreme if abs(extreme) < np.inf else 0.0
            count += 1
    return extreme + total / count


def _mean(a: Array) -> Any:
    return np.sum(a) / a.size


def _var(a: Array) -> Any:
    shifted = a - np.real(a.flatten()[0])
    return np.mean((shifted - np.mean(shifted)) ** 2)


def _std(a: Array) -> Any:
    return np.sqrt(np.var(a))


def _cumsum(a: Array) -> Array:
    totals = a.flatten()
    for i in range(1, totals.size):
        totals[i] += totals[i - 1]
    return totals


def _diff(a: Array) -> Array:
    return a[..., 1:] - a[..., :-1]


def _clip(a: Array, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(a, low), high)


def _inner(a: Array, b: Array) -> Any:
    if len(a) != len(b):
        raise ValueError("incompatible array sizes for np.dot")
    total = 0.0
    for k in range(0, len(a) - 1, 2):  # two terms to an entry on the trail
        total += a[k] * b[k] + a[k + 1] * b[k + 1]
    if len(a) % 2:
        total += a[-1] * b[-1]
    return total


def _dot(a: Array, b: Array) -> Any:
    if a.ndim == 1:
        if b.ndim == 1:
            return _inner(a, b)
        return np.dot(b.T, a)
    if b.ndim == 1:
        vector = np.zeros(a.shape[0])
        for i in range(a.shape[0]):
            vector[i] = _inner(a[i], b)
        return vector
    matrix = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            matrix[i, j] = _inner(a[i], b[:, j])
    return matrix


def _outer(a: Array, b: Array) -> Array:
    return a.flatten().reshape(a.size, 1) * b.flatten()


def _trace(a: Array) -> Any:
    return np.sum(np.diag(a))


def _norm(a: Array) -> Any:
    return np.sqrt(np.sum(a * a))


def _eliminate(a: Array, b: Array) -> float:
    """Gaussian elimination with pivoting, in place on both. Returns the sign of the row swaps."""
    n, sign = a.shape[0], 1.0
    if a.shape[1] != n or b.shape[0] != n:
        raise np.linalg.LinAlgError("the matrix must be square, and fit the right-hand side")
    for k in range(n):
        pivot = k
        for i in range(k + 1, n):
            if abs(np.real(a[i, k])) > abs(np.real(a[pivot, k])):
                pivot = i
        if a[pivot, k] == 0:
            raise np.linalg.LinAlgError("Matrix is singular to machine precision.")
        if pivot != k:
            sign = -sign
            for j in range(n):
                a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
            for j in range(b.shape[1]):
                b[k, j], b[pivot, j] = b[pivot, j], b[k, j]
        for i in range(k + 1, n):
            factor = a[i, k] / a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]
            for j in range(b.shape[1]):
                b[i, j] -= factor * b[k, j]
    return sign


def _solve(a: Array, b: Array) -> Array:
    upper, solution = a.copy(), b.copy()
    columns = solution.reshape(b.shape[0], b.size // max(1, b.shape[0]))
    _eliminate(upper, columns)
    for k in range(a.shape[0] - 1, -1, -1):
        for j in range(columns.shape[1]):
            for i in range(k + 1, a.shape[0]):
                columns[k, j] -= upper[k, i] * columns[i, j]
            columns[k, j] /= upper[k, k]
    return solution


def _inv(a: Array) -> Array:
    return _solve(a, np.eye(a.shape[0]))


def _det(a: Array) -> Any:
    upper = a.copy()
    product = _eliminate(upper, np.zeros((a.shape[0], 0)))
    for k in range(a.shape[0]):
        product *= upper[k, k]
    return product


def _slogdet(a: Array) -> Any:
    upper, total = a.copy(), 0.0
    sign = _eliminate(upper, np.zeros((a.shape[0], 0)))
    for k in range(a.shape[0]):
        sign *= np.sign(np.real(upper[k, k]))
        total += np.log(abs(upper[k, k]))
    return sign, total


def _cholesky(a: Array) -> Array:
    lower = np.zeros(a.shape)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            rest = a[i, j] - _inner(lower[i, :j], lower[j, :j])
            if i == j and not rest > 0:
                raise np.linalg.LinAlgError("Matrix is not positive definite.")
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


LOOPS: dict[Any, Any] = {
    np.sum: _sum, sum: _fold, np.prod: _prod, np.max: _max, np.amax: _max, max: _max, np.min: _min, np.amin: _min,
    min: _min, np.mean: _mean, np.var: _var, np.std: _std, np.cumsum: _cumsum, np.diff: _diff, np.clip: _clip,
    np.dot: _dot, np.vdot: _dot, np.outer: _outer, np.trace: _trace, np.linalg.norm: _norm, np.linalg.solve: _solve,
    np.linalg.inv: _inv, np.linalg.det: _det, np.linalg.slogdet: _slogdet, np.linalg.cholesky: _cholesky,
}  # fmt: skip
