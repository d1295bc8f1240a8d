"""Diagonals and triangles."""

import operator

from numpy.typing import DTypeLike

from nbdiff.core.aliasing import freeze, view
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.ops.arguments import numpy_function, tensor
from nbdiff.ops.creation import arange, eye, zeros
from nbdiff.ops.shapes import moveaxis, swapaxes


@numpy_function()
def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


@numpy_function()
def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of a diagonal, which becomes the last axis."""
    a, offset = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    *batch, rows, columns = a.shape
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    flat = view(ops.reshape, a, shape=(*batch, rows * columns))
    start, step = offset if offset >= 0 else -offset * columns, columns + 1
    return freeze(flat[..., start : start + count * step : step], "it is a diagonal")


@numpy_function()
def trace(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Tensor:
    """The sum along a diagonal."""
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@numpy_function()
def diag(v: TensorLike, k: int = 0) -> Tensor:
    """The matrix with a vector on diagonal `k`, or that diagonal of a matrix."""
    v = tensor(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag needs an array of 1 or 2 dimensions, not {v.ndim}")
    if k:
        v = ops.concatenate(v, zeros(abs(k), v.dtype), axis=0)
    return ops.where(eye(len(v), k=k, dtype=bool), v[:, None] if k > 0 else v, False)


def _below(m: Tensor, k: int) -> Tensor:
    """Which elements are on or below diagonal `k`."""
    if not m.ndim:
        raise ValueError("a triangle needs an array of at least 1 dimension")
    rows, columns = m.shape[-2:] if m.ndim > 1 else m.shape * 2
    return arange(rows)[:, None] + min(max(operator.index(k), -rows), columns) >= arange(columns)


@numpy_function()
def tril(m: TensorLike, k: int = 0) -> Tensor:
    """The matrices with zeros above diagonal `k`."""
    m = tensor(m)
    return ops.where(_below(m, k), m, False)


@numpy_function()
def triu(m: TensorLike, k: int = 0) -> Tensor:
    """The matrices with zeros below diagonal `k`."""
    m = tensor(m)
    return ops.where(_below(m, k - 1), False, m)


@numpy_function()
def fill_diagonal(a: Tensor, val: TensorLike) -> None:
    """Write to the elements whose indices are all equal. Values that are too few repeat."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or axes of equal length, not shape {a.shape}")
    positions, values = arange(min(a.shape)), tensor(val)
    if values.size:
        a[(positions,) * a.ndim] = values.take(positions, mode="wrap") if values.ndim else values
