"""Sums, products and extremes."""

import math
from collections.abc import Callable

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import DType, Shape, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import add, chain, multiply
from nbdiff.kernels.logic import maximum, minimum
from nbdiff.kernels.toolkit.families import Elementwise, Reduction, in_parts
from nbdiff.kernels.toolkit.rule_helpers import cast, filled, reshape
from nbdiff.kernels.toolkit.scalar import kernel, select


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


def _rows(x: Tensor, axes: Shape) -> tuple[Tensor, Shape]:
    """The elements of each result along the last axis, and the transposition that led there."""
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    moved, kept = ops.transpose(x, axes=order), x.ndim - len(axes)
    return reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:]))), order


def _product_rule(vector: Tensor, out: Tensor, x: Tensor, axes: Shape) -> Tensor:
    rows, order = _rows(x, axes)
    others = reshape(_product_of_others(rows), tuple(x.shape[axis] for axis in order))
    return chain(vector, ops.transpose(others, axes=tuple(map(order.index, range(x.ndim)))))


def _complex_sum(z: Tensor, axes: Shape) -> Tensor:
    return ops.pair(*(sum(part, axes=axes, keepdims=False) for part in in_parts(z)))


def _complex_product(z: Tensor, axes: Shape) -> Tensor:
    rows, _ = _rows(z, axes)
    return ops.cumprod(rows)[..., -1] if rows.size else filled(make_spec(rows.shape[:-1], z.dtype), 1)


def _complex_extreme(op: Reduction, z: Tensor, axes: Shape) -> Tensor:
    """By the real part, and among equal ones by the imaginary part."""
    re, im = in_parts(z)
    best = op(ops.where(ops.isnan(im), im, re), axes=axes, keepdims=True)
    return ops.pair(
        best, op(ops.where((re == best) | ops.isnan(best), im, op.identity(im.dtype)), axes=axes, keepdims=True)
    )


def _extreme(name: str, op: Elementwise, is_least: bool) -> Reduction:
    of_complex = lambda z, axes: _complex_extreme(getattr(ops, name), z, axes)
    return Reduction(name, op.kernel, lambda dtype: _limit(dtype, is_least), _extreme_rule, of_complex)


sum = Reduction(
    "sum", add.kernel, lambda dtype: dtype.type(0).item(), lambda g, out, x, axes: g, _complex_sum, wide=True
)
prod = Reduction("prod", multiply.kernel, lambda dtype: dtype.type(1).item(), _product_rule, _complex_product)
max, min = _extreme("max", maximum, False), _extreme("min", minimum, True)


def _skipping_nan(name: str, combine: Callable[[float, float], float]) -> Reduction:
    """An extreme of real floats, which is NaN only if all are."""
    op = Reduction(name, kernel(combine), lambda dtype: math.nan, _extreme_rule, _complex_sum, register=False)
    op.is_unique = True
    return op


nan_max = _skipping_nan("nanmax", lambda x, y: select((x != x) | (y > x), y, x))
nan_min = _skipping_nan("nanmin", lambda x, y: select((x != x) | (y < x), y, x))
