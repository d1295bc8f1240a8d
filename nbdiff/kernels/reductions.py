"""Sums, products and extremes."""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import DType, Shape
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import add, chain, multiply
from nbdiff.kernels.logic import maximum, minimum
from nbdiff.kernels.toolkit.families import Reduction
from nbdiff.kernels.toolkit.rule_helpers import cast, filled, reshape


def _limit(dtype: DType, highest: bool) -> float:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)
    return highest if dtype.kind == "b" else math.inf if highest else -math.inf


def _extreme_rule(vector: Tensor, out: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """Ties share equally."""
    hits = x == out
    return chain(vector / ops.sum(cast(hits, x.dtype), axes=axes, keepdims=True), cast(hits, x.dtype))


def _product_of_others(x: Tensor) -> Tensor:
    """Along the last axis, by halving. Nothing is divided, so zeros are right at every order."""
    length = x.shape[-1]
    if length <= 1:
        return filled(x.spec, 1)
    if length % 2:
        return _product_of_others(ops.concatenate(x, filled(x[..., :1].spec, 1), axis=x.ndim - 1))[..., :length]
    left, right = x[..., : length // 2], x[..., length // 2 :]
    outside = _product_of_others(left * right)
    return ops.concatenate(outside * right, outside * left, axis=x.ndim - 1)


def _product_rule(vector: Tensor, out: Tensor, x: Tensor, axes: Shape) -> Tensor:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    moved, kept = ops.transpose(x, axes=order), x.ndim - len(axes)
    others = _product_of_others(reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:]))))
    return chain(vector, ops.transpose(reshape(others, moved.shape), axes=tuple(map(order.index, range(x.ndim)))))


sum = Reduction("sum", add.kernel, lambda dtype: dtype.type(0).item(), lambda vector, out, x, axes: vector, wide=True)
prod = Reduction("prod", multiply.kernel, lambda dtype: dtype.type(1).item(), _product_rule)
max = Reduction("max", maximum.kernel, lambda dtype: _limit(dtype, False), _extreme_rule)
min = Reduction("min", minimum.kernel, lambda dtype: _limit(dtype, True), _extreme_rule)
