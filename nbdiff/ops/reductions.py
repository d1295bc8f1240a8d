"""Reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import Op, ops
from nbdiff.core.spec import BOOL, FLOAT64, INT64, Shape, supported
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.sorting import position_of_extreme
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, reshape, squared_size
from nbdiff.ops.arguments import Axes, all_axes, inexact, numpy_function, one_axis, tensor
from nbdiff.ops.scaling import sum_of_squares
from nbdiff.tuning import SEARCHED_LENGTH


def widened(a: Tensor, dtype: DTypeLike | None) -> Tensor:
    """An array in the dtype that NumPy gives its sum or product."""
    if dtype is not None:
        return cast(a, supported(dtype))
    return a if a.spec.has_derivative else cast(a, np.dtype("u8") if a.dtype.kind == "u" else INT64)


def _selected(op: Any, a: Tensor, where: Any) -> Tensor:
    """An array in which the elements left out make no difference to a reduction."""
    return ops.where(broadcast(tensor(where), a.shape), a, op.identity(a.dtype))


def _accumulate(
    op: Op, a: TensorLike, axis: Axes, dtype: DTypeLike | None, keepdims: bool, where: TensorLike = True
) -> Tensor:
    a = a if type(a) is Tensor else operand(a, borrow=True)
    if dtype is not None or not a.spec.has_derivative:
        if dtype is None and where is True and a.dtype.kind in "bi":  # widened on the way, with no copy
            return op(a, axes=all_axes(axis, a.ndim), keepdims=bool(keepdims), dtype=INT64)
        a = widened(a, dtype)
    if where is not True:
        a = _selected(op, a, where)
    return op(a, axes=all_axes(axis, a.spec.ndim), keepdims=bool(keepdims))


def _extreme(
    op: Op, a: TensorLike, axis: Axes, keepdims: bool, initial: TensorLike | None = None, where: TensorLike = True
) -> Tensor:
    a = a if type(a) is Tensor else operand(a, borrow=True)
    axes = all_axes(axis, a.spec.ndim)
    if initial is not None:
        found = _accumulate(op, a, axes, a.dtype, keepdims, where)
        return (ops.maximum if op is ops.max else ops.minimum)(found, cast(operand(initial), a.dtype))
    if where is not True:
        raise ValueError(f"{op.name} has no identity, so `where` needs `initial`")
    if not a.spec.size and 0 in [a.shape[axis] for axis in axes]:
        raise ValueError(f"zero-size array to reduction operation {op.name}imum which has no identity")
    return op(a, axes=axes, keepdims=bool(keepdims))


def _count(a: Tensor, axis: Axes) -> int:
    return a.spec.size if axis is None else math.prod([a.shape[i] for i in all_axes(axis, a.ndim)])


@numpy_function()
def sum(
    a: TensorLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    """The sum over some axes. float32 is added up in float64."""
    return _accumulate(ops.sum, a, axis, dtype, keepdims, where)


@numpy_function()
def prod(
    a: TensorLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    """The product over some axes. Its derivatives are right where elements are zero."""
    return _accumulate(ops.prod, a, axis, dtype, keepdims, where)


@numpy_function("amax")
def max(
    a: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """The largest element over some axes. Ties share the gradient equally."""
    return _extreme(ops.max, a, axis, keepdims, initial, where)


@numpy_function("amin")
def min(
    a: TensorLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """The smallest element over some axes. Ties share the gradient equally."""
    return _extreme(ops.min, a, axis, keepdims, initial, where)


@numpy_function()
def any(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element is nonzero."""
    return _accumulate(ops.max, a, axis, BOOL, keepdims)


@numpy_function()
def all(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether all elements are nonzero."""
    return _accumulate(ops.min, a, axis, BOOL, keepdims)


@numpy_function()
def mean(
    a: TensorLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    """The arithmetic mean over some axes."""
    a = operand(a, borrow=True)
    total = sum(
        a, axis, FLOAT64 if dtype is None and not a.spec.has_derivative else dtype, keepdims=keepdims, where=where
    )
    if where is True:
        return cast(total / float(_count(a, axis)), total.dtype)
    return cast(total / sum(broadcast(tensor(where), a.shape), axis, total.dtype, keepdims=keepdims), total.dtype)


@numpy_function()
def var(
    a: TensorLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Tensor:
    """The variance over some axes. The first element is subtracted first, so that a constant gives exactly 0."""
    deviations, axes, freedom = _centred(a, axis, dtype, ddof, correction)
    return sum(squared_size(deviations), axes, keepdims=keepdims) / freedom


def _centred(
    a: TensorLike, axis: Axes, dtype: DTypeLike | None, ddof: float, correction: float
) -> tuple[Tensor, Shape, float]:
    """The deviations from the mean, its axes, and the degrees of freedom."""
    if ddof and correction:
        raise ValueError("`ddof` and `correction` are two names for one argument: give only one")
    a = operand(a, borrow=True)
    a = inexact(a) if dtype is None else cast(a, supported(dtype))
    axes = all_axes(axis, a.ndim)
    if a.size:
        first = tuple(range(1 if i in axes else extent) for i, extent in enumerate(a.shape))
        a = a - ops.stop_gradient(ops.window(a, index=first))
    freedom = _count(a, axes) - (ddof or correction)
    return a - mean(a, axes, keepdims=True), axes, float(freedom) if freedom > 0 else 0.0


@numpy_function()
def std(
    a: TensorLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float = 0,
) -> Tensor:
    """The standard deviation over some axes. Its gradient at a constant is 0."""
    deviations, axes, freedom = _centred(a, axis, dtype, ddof, correction)
    squares = sum_of_squares(deviations, axes, keepdims)
    return squares.unscaled(ops.sqrt(squares.total / freedom))


def _position_of(extreme: Op, a: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    a = operand(a, borrow=True)
    if axis is None or not all_axes(axis, a.ndim):
        return reshape(_position_of(extreme, reshape(a, (a.size,)), 0, False), (1,) * a.ndim * keepdims)
    axis = one_axis(axis, a.ndim)
    if axis == a.ndim - 1 and a.shape[axis] >= SEARCHED_LENGTH and not a.spec.is_complex:
        return reshape(position_of_extreme(a, largest=extreme is ops.max), (*a.shape[:-1], *[1] * keepdims))
    hits = (a == _extreme(extreme, a, axis, True)) | (a != a)
    positions = reshape(ops.iota(size=a.shape[axis]), (a.shape[axis], *(1,) * (a.ndim - 1 - axis)))
    return min(ops.where(hits, positions, a.shape[axis]), axis, keepdims=keepdims)


@numpy_function()
def argmax(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element."""
    return _position_of(ops.max, a, axis, keepdims)


@numpy_function()
def argmin(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element."""
    return _position_of(ops.min, a, axis, keepdims)


@numpy_function()
def count_nonzero(a: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are nonzero."""
    return sum(cast(tensor(a), BOOL), axis, keepdims=keepdims)
