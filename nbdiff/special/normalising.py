"""Sums of exponentials, shifted so that they neither overflow nor vanish."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from nbdiff.core.aliasing import set_origin
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand, snapshot
from nbdiff.kernels.smooth_forms import KnownLogarithm
from nbdiff.kernels.toolkit.rule_helpers import reshape
from nbdiff.ops.arguments import Axes, all_axes, ufunc_float


def _shift(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The largest element, if it is finite. No result depends on the shift, so no gradient need pass through it."""
    largest = ops.max(ops.stop_gradient(x), axes=axes, keepdims=True)
    return ops.where(ops.isfinite(largest), largest, 0)


def _normaliser(weights: Tensor, axes: tuple[int, ...]) -> Tensor:
    total = ops.sum(weights, axes=axes, keepdims=True)
    return ops.where(total == 0, 1, total)


def logsumexp(
    a: TensorLike, axis: Axes = None, b: TensorLike | None = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))` without overflow. Where the result is infinite, its gradient is 0."""
    a = ufunc_float(a)
    if b is not None:
        b = operand(b)
    counted = a if b is None else ops.where(b == 0, -math.inf, a)
    axes = all_axes(axis, counted.ndim)
    shift = _shift(counted, axes)
    terms = ops.exp(a - shift) if b is None else ops.chain(b, ops.exp(a - shift))
    total = ops.sum(terms, axes=axes, keepdims=keepdims)
    result = ops.log(abs(total) if return_sign else total) + reshape(shift, total.shape)
    return (result, ops.sign(total)) if return_sign else result


def softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`exp(x) / sum(exp(x))`. A row that is all `-inf` gives zeros and a zero gradient, where SciPy gives NaN."""
    x = ufunc_float(x)
    axes = all_axes(axis, x.ndim)
    weights = ops.exp(x - _shift(x, axes))
    return set_origin(weights / _normaliser(weights, axes), KnownLogarithm(partial(log_softmax, snapshot(x), axes)))


def log_softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`log(softmax(x))`, accurate where `softmax` underflows. A row that is all `-inf` stays so."""
    x = ufunc_float(x)
    axes = all_axes(axis, x.ndim)
    shifted = x - _shift(x, axes)
    return shifted - ops.log(_normaliser(ops.exp(shifted), axes))
