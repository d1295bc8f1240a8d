"""Averages, quantiles, covariances, counts, and reductions that skip NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, INT64, real_dtype
from nbdiff.core.tensor import Tensor, TensorLike, is_concrete, operand
from nbdiff.kernels.reductions import nan_max, nan_min
from nbdiff.kernels.toolkit.rule_helpers import broadcast, by_parts, cast, conj, move_axis, squared_size
from nbdiff.ops import reductions
from nbdiff.ops.arguments import Axes, all_axes, doubled, inexact, numpy_function, shaping, tensor
from nbdiff.ops.assembly import atleast_2d
from nbdiff.ops.creation import asarray, full, zeros
from nbdiff.ops.indexing import index_array, take_along_axis
from nbdiff.ops.scaling import sum_of_squares
from nbdiff.ops.searching import positions_of_ranks, sort
from nbdiff.ops.shapes import concatenate, expand_dims, moveaxis
from nbdiff.tuning import SELECTED_LENGTH, SELECTED_RANKS


@numpy_function()
def ptp(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element minus the smallest."""
    a = tensor(a)
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@numpy_function()
def average(
    a: TensorLike,
    axis: Axes = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean. Unlike NumPy's, it gives NaN or infinity if the weights add up to zero."""
    a = inexact(a)
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        scale = asarray(a.size / max(result.size, 1), a.dtype)
    else:
        weights = tensor(weights)
        if weights.shape != a.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            axes = normalize_axis_tuple(axis, a.ndim)
            if weights.shape != tuple(a.shape[i] for i in axes):
                raise ValueError(f"weights of shape {weights.shape} do not fit axes {axes} of shape {a.shape}")
            weights = moveaxis(weights[(..., *[None] * (a.ndim - len(axes)))], range(len(axes)), axes)
        scale = weights.sum(axis, np.promote_types(a.dtype, weights.dtype), keepdims=keepdims)
        result = (a * weights).sum(axis, keepdims=keepdims) / scale
    return (result, broadcast(scale, result.shape)) if returned else result


class _Samples:
    """The samples of each result of a median or quantile."""

    def __init__(self, a: TensorLike, axis: Axes, keepdims: bool) -> None:
        a = inexact(a)
        axes = all_axes(axis, a.ndim)
        moved, kept = moveaxis(a, axes, range(-len(axes), 0)), a.ndim - len(axes)
        rows = moved.reshape((*moved.shape[:kept], math.prod(moved.shape[kept:])))
        self.rows = rows if rows.shape[-1] else full(rows.shape[:-1] + (1,), math.nan, a.dtype)
        self.count, self.new_axes = self.rows.shape[-1], axes if keepdims else ()

    def ranked(self, ranks: Tensor) -> Tensor:
        """Those with a vector of ranks, along a new first axis. One NaN makes all of them NaN."""
        rows = self.rows
        if self.count < SELECTED_LENGTH or len(ranks) > SELECTED_RANKS or rows.spec.is_complex:
            ordered = sort(rows)
            found, last = ordered.take(ranks, -1), ordered[..., -1:]
        else:
            found = take_along_axis(rows, positions_of_ranks(rows, ranks))
            last = take_along_axis(rows, reductions.argmax(rows, -1, keepdims=True))
        return expand_dims(
            move_axis(ops.where(ops.isnan(last), last, found), -1, 0), tuple(i + 1 for i in self.new_axes)
        )


@numpy_function()
def median(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the two middle ones. Among equal elements, `sort` decides which that is."""
    samples = _Samples(a, axis, keepdims)
    return samples.ranked(ops.iota(size=2 - samples.count % 2) + (samples.count - 1) // 2).mean(0)


@numpy_function()
def quantile(a: TensorLike, q: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Quantiles by NumPy's default method, "linear". A traced `q` outside [0, 1] gives NaN."""
    samples, q = _Samples(a, axis, keepdims), operand(q)
    rows, last = samples.rows, samples.count - 1
    if rows.spec.is_complex:
        raise TypeError("quantiles need real numbers, not complex ones")
    if is_concrete(q) and not ((q.payload >= 0) & (q.payload <= 1)).all():
        raise ValueError("Quantiles must be in the range [0, 1]")
    dtype = rows.dtype if q.spec.weak else np.promote_types(rows.dtype, q.dtype)
    position = ops.where((q >= 0) & (q <= 1), cast(q, FLOAT64) * last, math.nan)
    below = cast(ops.where(position > 0, ops.minimum(position, max(last - 1, 0)), 0), INT64)
    found = samples.ranked(ops.minimum(below.reshape(q.size, 1) + ops.iota(size=2), last).reshape(2 * q.size))
    low, high = (found[i::2].reshape((*q.shape, *found.shape[1:])) for i in range(2))
    fraction = cast(position - below, dtype)[(..., *[None] * (found.ndim - 1))]
    return ops.where(fraction < 0.5, low + (high - low) * fraction, high - ops.chain(high - low, 1 - fraction))


@numpy_function()
def percentile(a: TensorLike, q: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return quantile(a, (q if isinstance(q, Tensor | float | int) else np.asarray(q)) / 100, axis, keepdims=keepdims)


@numpy_function()
def cov(
    m: TensorLike,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The covariance matrix of variables in rows, or in columns unless `rowvar`. Weights must not be negative."""
    given = [x for x in (m, y) if x is not None]
    tables = [asarray(x, doubled(*given) if dtype is None else dtype) for x in given]
    if any(x.ndim > 2 for x in tables):
        raise ValueError("cov takes arrays of at most 2 dimensions")
    data = concatenate([atleast_2d(x if rowvar else x.T) for x in tables])
    if any(w is not None and tensor(w).shape != data.shape[1:] for w in (fweights, aweights)):
        raise ValueError(f"cov needs one weight for each of {data.shape[1]} observations")
    ddof = int(not bias) if ddof is None else ddof
    counts, trust = (asarray(1 if w is None else w, real_dtype(data.dtype)) for w in (fweights, aweights))
    weights = broadcast(counts * trust, data.shape[1:])
    total = weights.sum()
    centred = data - (data * weights).sum(1, keepdims=True) / total
    freedom = total - ddof * (weights * trust).sum() / total
    return ((centred * weights) @ conj(centred.T) / ops.maximum(freedom, 0)).squeeze()


@numpy_function()
def corrcoef(
    x: TensorLike, y: TensorLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Pearson's correlation coefficients."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = ops.sqrt(covariance.diagonal().real)
    return by_parts(lambda part: (part / deviations[:, None] / deviations).clip(-1, 1), covariance)


@numpy_function()
def bincount(x: TensorLike, /, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs, or the sum of its weights.

    For a traced `x`, the result has exactly `minlength` bins, and a value beyond them raises.
    """
    x = index_array(x)
    if x.dtype.kind == "f":
        raise TypeError(f"bincount counts integers, not {x.dtype}")
    if x.ndim != 1 or minlength < 0:
        raise ValueError("bincount needs a vector, and a `minlength` that is not negative")
    if is_concrete(x) or not minlength:
        values = shaping(x, "`x` (unless `minlength` is given)")
        if values.min(initial=0) < 0:
            raise ValueError("bincount cannot count negative integers")
        minlength = max(minlength, int(values.max()) + 1 if values.size else 0)
    amounts = full(x.shape, 1) if weights is None else cast(tensor(weights), FLOAT64)
    if amounts.shape != x.shape:
        raise ValueError(f"weights of shape {amounts.shape} do not fit values of shape {x.shape}")
    return ops.scatter_add(zeros(minlength, amounts.dtype), amounts, ops.checked_label(x, minlength), axis=0)


@numpy_function()
def nansum(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The sum of the elements that are not NaN. Those that are get no gradient."""
    a = tensor(a)
    return a.sum(axis, dtype, keepdims=keepdims, where=a == a)


@numpy_function()
def nanmean(a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the elements that are not NaN."""
    a = tensor(a)
    return a.mean(axis, dtype, keepdims=keepdims, where=a == a)


@numpy_function()
def nanvar(
    a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The variance of the elements that are not NaN. The largest is subtracted first, so a constant gives exactly 0."""
    deviations, freedom = _nan_centred(a, axis, dtype, ddof, keepdims)
    return squared_size(deviations).sum(axis, keepdims=keepdims) / freedom


def _nan_centred(
    a: TensorLike, axis: Axes, dtype: DTypeLike | None, ddof: float, keepdims: bool
) -> tuple[Tensor, Tensor]:
    """The deviations from the mean, with 0 for NaN, and the degrees of freedom."""
    a = inexact(asarray(a, dtype))
    present = a == a
    if a.size:
        a = a - ops.stop_gradient(nanmax(a, axis, keepdims=True))
    freedom = present.sum(axis, real_dtype(a.dtype), keepdims=keepdims) - ddof
    deviations = ops.where(present, a - a.mean(axis, keepdims=True, where=present), 0)
    return deviations, ops.where(freedom > 0, freedom, math.nan)


@numpy_function()
def nanstd(
    a: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation of the elements that are not NaN."""
    deviations, freedom = _nan_centred(a, axis, dtype, ddof, keepdims)
    squares = sum_of_squares(deviations, all_axes(axis, deviations.ndim), keepdims)
    return squares.unscaled(ops.sqrt(squares.total / freedom))


def _nan_extreme(extreme: Callable[..., Tensor], worst: float, a: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    a = tensor(a)
    if not a.spec.has_derivative:
        return extreme(a, axis, keepdims=keepdims)
    if a.spec.real_floating and a.size:
        return (nan_max if worst < 0 else nan_min)(a, axes=all_axes(axis, a.ndim), keepdims=bool(keepdims))
    found = extreme(ops.where(a == a, a, worst), axis, keepdims=keepdims)
    return ops.where((a == a).any(axis, keepdims=keepdims), found, math.nan)


@numpy_function()
def nanmax(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element that is not NaN."""
    return _nan_extreme(reductions.max, -math.inf, a, axis, keepdims)


@numpy_function()
def nanmin(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element that is not NaN."""
    return _nan_extreme(reductions.min, math.inf, a, axis, keepdims)
