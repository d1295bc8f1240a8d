"""Products of vectors and matrices."""

import math
import operator
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import conj
from nbdiff.ops import sparse
from nbdiff.ops.arguments import numpy_function, tensor
from nbdiff.ops.shapes import moveaxis, ravel, stack, transpose


@numpy_function()
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product, over broadcast batches. One operand may be a sparse matrix."""
    if sparse.multiplies_itself(x1) or sparse.multiplies_itself(x2):
        return operator.matmul(x1, x2)
    if sparse.is_sparse(x1) or sparse.is_sparse(x2):
        return sparse.product(x1, x2)
    return ops.matmul(x1, x2)


@numpy_function()
def tensordot(a: TensorLike, b: TensorLike, axes: Any = 2) -> Tensor:
    """Sum products over pairs of axes: the last `axes` of `a` and the first of `b`, or those in two lists."""
    a, b = tensor(a), tensor(b)
    of_a, of_b = axes if hasattr(axes, "__len__") else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    if (summed := [a.shape[i] for i in of_a]) != [b.shape[i] for i in of_b]:
        raise ValueError(f"shape-mismatch for sum: axes {of_a} of {a.shape} and axes {of_b} of {b.shape}")
    a = transpose(a, [*(i for i in range(a.ndim) if i not in of_a), *of_a])
    b = transpose(b, [*of_b, *(i for i in range(b.ndim) if i not in of_b)])
    rows, columns, depth = a.shape[: a.ndim - len(summed)], b.shape[len(summed) :], math.prod(summed)
    product = ops.matmul(a.reshape(math.prod(rows), depth), b.reshape(depth, math.prod(columns)))
    return ops.reshape(product, shape=rows + columns)


@numpy_function()
def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Sum products over the last axis of `a` and the last but one of `b`, or its only one.

    One operand may be a sparse matrix, and then it is `matmul`.
    """
    if any(sparse.is_sparse(x) or sparse.multiplies_itself(x) for x in (a, b)):
        return matmul(a, b)
    a, b = tensor(a), tensor(b)
    if not a.ndim or not b.ndim:
        return a * b
    return ops.matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@numpy_function()
def inner(a: TensorLike, b: TensorLike, /) -> Tensor:
    """Sum products over the last axis of both."""
    a, b = tensor(a), tensor(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@numpy_function()
def vdot(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The dot product of the flattened arrays, with the first conjugated."""
    return ops.matmul(conj(ravel(a)), ravel(b))


@numpy_function()
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix of all products of the flattened arrays."""
    return ravel(a)[:, None] * ravel(b)


@numpy_function()
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Dot products along one axis, with the first conjugated. The other axes broadcast."""
    x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"vecdot: the vectors have lengths {x1.shape[-1]} and {x2.shape[-1]}")
    products = conj(x1) * x2
    return products.sum(-1, products.dtype)


@numpy_function()
def matvec(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Matrices times vectors, over broadcast batches."""
    return ops.matmul(x1, tensor(x2)[..., None]).squeeze(-1)


@numpy_function()
def vecmat(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Conjugated vectors times matrices, over broadcast batches."""
    return ops.matmul(conj(tensor(x1))[..., None, :], x2).squeeze(-2)


@numpy_function()
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    """The Kronecker product."""
    a, b = tensor(a), tensor(b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    blocks = a.reshape([k for n, _ in pairs for k in (n, 1)]) * b.reshape([k for _, m in pairs for k in (1, m)])
    return blocks.reshape([n * m for n, m in pairs])


@numpy_function()
def cross(
    a: TensorLike, b: TensorLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """The cross product. Unlike NumPy's, it takes only vectors of three elements."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = moveaxis(a, axisa, 0), moveaxis(b, axisb, 0)
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"cross needs vectors of 3 elements, not {len(a)} and {len(b)}")
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
