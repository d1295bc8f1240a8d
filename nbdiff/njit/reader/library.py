"""Stand-ins for functions whose code in Numba we cannot read, or whose kinks the registry treats in its own way.

They are read like a user's code, so they need no rules.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import numpy as np
from numba.extending import register_jitable

from nbdiff.kernels import sorting

Array = np.ndarray
_Fit = tuple[Array, Array, int, Array]
_stable_order = sorting.argsort.kernel


@register_jitable
def with_value(value: float, slope: float) -> float:
    """The first argument, with the derivative of the second."""
    return value


def _greatest(items: Iterable[float]) -> float:
    return np.max(np.asarray(items))


def _least(items: Iterable[float]) -> float:
    return np.min(np.asarray(items))


def _extreme(extreme: float, a: Array) -> float:
    """Ties share the derivative equally."""
    total, count = 0.0, 0
    for element in a.flat:
        if element == extreme or (element != element and extreme != extreme):
            total += element
            count += 1
    return with_value(extreme, total / count)


def _prod(a: Array) -> float:
    product = 1.0
    for element in a.flat:
        product *= element
    return product


def _mean(a: Array) -> float:
    return np.sum(a) / a.size


@register_jitable
def _squared(x: Array) -> Array:
    return (x * np.conj(x)).real


def _var(a: Array) -> float:
    mean, total = np.mean(a), 0.0
    for element in a.flat:
        total += _squared(element - mean)
    return total / a.size


def _std(a: Array) -> float:
    return np.sqrt(np.var(a))


def _ptp(a: Array) -> float:
    return np.max(a) - np.min(a)


def _cumsum(a: Array) -> Array:
    totals, total = a.flatten(), 0.0
    for i in range(totals.size):
        total += totals[i]
        totals[i] = total
    return totals


def _cumprod(a: Array) -> Array:
    products, product = a.flatten(), 1.0
    for i in range(products.size):
        product *= products[i]
        products[i] = product
    return products


def _clip(a: Array, a_min: float | None, a_max: float | None) -> Array:
    raised = a + 0.0 if a_min is None else np.maximum(a, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


@register_jitable
def _order(a: Array) -> Array:
    order = np.empty(len(a), np.int64)
    _stable_order(np.ascontiguousarray(a), order)
    return order


def _sort(a: Array) -> Array:
    result = a.copy()
    rows = result.reshape(a.size // max(1, a.shape[-1]), a.shape[-1])
    for row in rows:
        row[:] = row[_order(row)]
    return result


def _sort_in_place(a: Array) -> None:
    a[...] = np.sort(a)


def _sorted(items: Iterable[float]) -> list[float]:
    return list(np.sort(np.asarray(items)))


def _median(median: float, a: Array) -> float:
    values = a.flatten()
    order, count = _order(values), np.sum(values == values)
    return with_value(median, (values[order[(count - 1) // 2]] + values[order[count // 2]]) / 2 if count else 0.0)


@register_jitable
def _between(ordered: Array, fraction: float) -> float:
    position = fraction * (len(ordered) - 1)
    below = max(0, min(int(position), len(ordered) - 2))
    return ordered[below] + (position - below) * (ordered[min(below + 1, len(ordered) - 1)] - ordered[below])


def _quantile(quantile: Array, a: Array, q: Array, scale: float = 1.0) -> Array:
    values = a.flatten()
    ordered, result = np.sort(values)[: max(1, np.sum(values == values))], np.asarray(quantile).copy()
    for i, fraction in enumerate(np.asarray(q).flat):
        result.flat[i] = with_value(result.flat[i], _between(ordered, fraction / scale))
    return result[()]


def _linspace(start: float, stop: float, num: int = 50) -> Array:
    return start + (stop - start) * np.linspace(0.0, 1.0, num)


def _arange(values: Array, start: float, stop: float | None = None, step: float = 1.0) -> Array:
    for i in range(len(values)):
        values[i] = with_value(values[i], (0.0 if stop is None else start) + i * step)
    return values


def _interp(x: Array, xp: Array, fp: Array) -> Array:
    points, knots, values = np.asarray(x), np.asarray(xp), np.asarray(fp)
    if len(knots) != len(values):
        raise ValueError("fp and xp are not of the same size.")
    found = np.empty(points.shape)
    for i, point in enumerate(points.flat):
        found.flat[i] = _interp_one(point, knots, values)
    return found[()]


@register_jitable
def _interp_one(x: float, xp: Array, fp: Array) -> float:
    """At a knot the slope is that to its right, except at the last."""
    if x < xp[0] or len(xp) == 1:
        return fp[0]
    if x > xp[-1]:
        return fp[-1]
    low, high = 0, len(xp) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xp[middle] <= x else (low, middle)
    if xp[high] == xp[low]:
        return fp[high]
    return fp[low] + (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low])


def _norm(a: Array, ord: float | None = None) -> float:
    if ord is None:
        return np.sqrt(np.sum(_squared(a)))
    if a.ndim == 2:
        if abs(ord) == 2:
            values = np.linalg.svd(a, False)[1]
        else:
            values = np.abs(a).sum(axis=0 if abs(ord) == 1 else 1)
        return values.max() if ord > 0 else values.min()
    if abs(ord) == np.inf:
        return np.abs(a).max() if ord > 0 else np.abs(a).min()
    return np.sum(np.abs(a) ** ord) ** (1 / ord) if ord else np.sum(a != 0)


@register_jitable
def reduced_svd(a: Array) -> tuple[Array, Array, Array]:
    return np.linalg.svd(a, False)


def _cond(a: Array, p: float | None = None) -> float | np.floating:
    if p is None or abs(p) == 2:
        values = np.linalg.svd(a, False)[1]
        return values[0] / values[-1] if p is None or p > 0 else values[-1] / values[0]
    return np.linalg.norm(a, p) * np.linalg.norm(np.linalg.inv(a), p)


@register_jitable
def _with_values(values: Array, slopes: Array) -> Array:
    result = values.copy()
    for i in range(values.size):
        result.flat[i] = with_value(values.flat[i], slopes.flat[i])
    return result


@register_jitable
def _check_rank(values: Array, rank: int) -> None:
    if rank < len(values) and values[rank] > len(values) * np.finfo(values.dtype).eps * values[0]:
        raise ValueError("in @njit code, pinv and lstsq have no derivative where `rcond` cuts off more than rounding")


def _pinv(inverse: Array, a: Array, rcond: float) -> Array:
    values = np.linalg.svd(a, False)[1]
    _check_rank(values, np.sum(values > rcond * values[0]))
    return _with_values(inverse, np.linalg.pinv(a))


def _lstsq(found: _Fit, a: Array, b: Array, rcond: float = -1.0) -> _Fit:
    x, residuals, rank, values = found
    _check_rank(values, rank)
    x = _with_values(x, np.linalg.pinv(a) @ b)
    errors = (b - a @ x).reshape(len(b), b.size // len(b))
    slopes = np.linalg.svd(a, False)[1]
    return x, _with_values(residuals, _squared(errors).sum(axis=0)), rank, _with_values(values, slopes)


def _dot_into(a: Array, b: Array, out: Array) -> Array:
    out[...] = np.dot(a, b)
    return out


def _real(a: Array) -> Array:
    return a.real


def _imag(a: Array) -> Array:
    return a.imag


def _angle(z: Array, deg: bool = False) -> Array:
    return np.arctan2(z.imag, z.real) * (180 / np.pi if deg else 1.0)


def _divmod(x: Array, y: Array) -> tuple[Array, Array]:
    return x // y, x % y


def _sinc(x: Array) -> Array:
    """Near 0 its series stands in, as the derivative of the quotient cancels there."""
    y = np.pi * x
    z = y * y
    series = 1 - z / 6 * (1 - z / 20 * (1 - z / 42 * (1 - z / 72 * (1 - z / 110))))
    return np.where(np.abs(z) < 0.01, series, np.sin(y) / y)[()]


STAND_INS: dict[Hashable, Callable[..., object]] = {
    max: _greatest, min: _least, sorted: _sorted, "sort": _sort_in_place, np.prod: _prod, np.mean: _mean, np.var: _var,
    np.std: _std, np.ptp: _ptp, np.cumsum: _cumsum, np.cumprod: _cumprod, np.clip: _clip, np.sort: _sort,
    np.linspace: _linspace, np.interp: _interp, np.linalg.norm: _norm, np.dot: _dot_into, np.real: _real,
    np.sinc: _sinc, divmod: _divmod, np.divmod: _divmod, np.linalg.cond: _cond, np.imag: _imag,
    np.angle: _angle,
}  # fmt: skip


def _percentile(percentile: Array, a: Array, q: Array) -> Array:
    return _quantile_of(percentile, a, q, 100.0)


_quantile_of = register_jitable(_quantile)

# These take Numba's result first, and give it a derivative.
SLOPES: dict[Hashable, Callable[..., object]] = {
    np.max: _extreme, np.amax: _extreme, np.min: _extreme, np.amin: _extreme, np.nanmax: _extreme, np.nanmin: _extreme,
    np.median: _median, np.nanmedian: _median, np.quantile: _quantile, np.nanquantile: _quantile,
    np.percentile: _percentile, np.nanpercentile: _percentile, np.arange: _arange, np.linalg.pinv: _pinv,
    np.linalg.lstsq: _lstsq,
}  # fmt: skip
