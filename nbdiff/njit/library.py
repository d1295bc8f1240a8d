"""NumPy's array functions as plain loops. They are rewritten like a user's code, so they need no derivative rules."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Array = Any


def _sum(a: Array, axis: Any = None) -> Any:
    if axis is None:
        total = 0.0
        for element in a.flat:
            total += element
        return total
    if not -a.ndim <= axis < a.ndim:
        raise ValueError("axis is out of bounds for the array")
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


def _greatest(items: Any) -> Any:
    """The builtin `max`, which takes lists and tuples too."""
    return np.max(np.asarray(items))


def _least(items: Any) -> Any:
    return np.min(np.asarray(items))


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


def _cumprod(a: Array) -> Array:
    products = a.flatten()
    for i in range(1, products.size):
        products[i] *= products[i - 1]
    return products


def _diff(a: Array) -> Array:
    return a[..., 1:] - a[..., :-1]


def _clip(a: Array, a_min: Any, a_max: Any) -> Any:
    raised = a.astype(float) if a_min is None else np.maximum(a, a_min)
    return raised.astype(float) if a_max is None else np.minimum(raised, a_max)


def _sort(a: Array) -> Array:
    return a[np.argsort(a)]


def _linspace(start: Any, stop: Any, num: int = 50) -> Array:
    return start + (stop - start) * np.linspace(0.0, 1.0, num)


def _interp(x: Any, xp: Array, fp: Array) -> Any:
    if len(xp) != len(fp):
        raise ValueError("fp and xp are not of the same size.")
    points = np.asarray(x)
    found = np.zeros(points.shape)
    for index in np.ndindex(points.shape):
        found[index] = _interp_one(points[index], xp, fp)
    return found[()]


def _interp_one(x: Any, xp: Array, fp: Array) -> Any:
    if x < xp[0] or len(xp) == 1:
        return fp[0]
    if x >= xp[-1]:
        return fp[-1]
    i = min(np.searchsorted(xp, x, side="right"), len(xp) - 1)
    return fp[i - 1] + (fp[i] - fp[i - 1]) / (xp[i] - xp[i - 1]) * (x - xp[i - 1])


def _gamma(x: float) -> float:
    return math.gamma(np.real(x)) * math.exp(math.lgamma(x) - math.lgamma(np.real(x)))


def _fill_diagonal(a: Array, val: Any) -> None:
    for i in range(min(a.shape[0], a.shape[1])):
        a[i, i] = val


def _cross(a: Array, b: Array) -> Array:
    if a.shape != (3,) or b.shape != (3,):
        raise ValueError("the derivative of np.cross is known only for two vectors of length 3")
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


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
    if a.shape[0] != a.shape[1]:
        raise np.linalg.LinAlgError("the matrix must be square")
    lower = np.zeros(a.shape)
    for i in range(a.shape[0]):
        for j in range(i + 1):
            rest = a[i, j] - _inner(lower[i, :j], lower[j, :j])
            if i == j and not rest > 0:
                raise np.linalg.LinAlgError("Matrix is not positive definite.")
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


LOOPS: dict[Any, Any] = {
    sum: _fold, max: _greatest, min: _least, np.sum: _sum, np.prod: _prod, np.max: _max, np.amax: _max, np.min: _min,
    np.amin: _min, np.mean: _mean, np.var: _var, np.std: _std, np.cumsum: _cumsum, np.cumprod: _cumprod, np.diff: _diff,
    np.clip: _clip, np.sort: _sort, np.linspace: _linspace, np.interp: _interp, np.fill_diagonal: _fill_diagonal,
    np.cross: _cross, np.dot: _dot, np.vdot: _dot, np.outer: _outer, np.trace: _trace, np.linalg.norm: _norm,
    np.linalg.solve: _solve, np.linalg.inv: _inv, np.linalg.det: _det, np.linalg.slogdet: _slogdet,
    np.linalg.cholesky: _cholesky, math.gamma: _gamma,
}  # fmt: skip
