"""The array API's spellings of functions that NumPy also has outside `linalg`."""

from numpy.typing import DTypeLike

from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.linalg.arguments import linalg_function
from nbdiff.ops import matrices, products
from nbdiff.ops.arguments import tensor

matmul, tensordot, vecdot = map(linalg_function, (products.matmul, products.tensordot, products.vecdot))
matrix_transpose = linalg_function(matrices.matrix_transpose)


@linalg_function
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements."""
    return products.cross(x1, x2, axis=axis)


@linalg_function
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The outer product of two vectors."""
    x1, x2 = tensor(x1), tensor(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, not shapes {x1.shape} and {x2.shape}")
    return products.outer(x1, x2)


@linalg_function
def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes."""
    return matrices.diagonal(x, offset, -2, -1)


@linalg_function
def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum along a diagonal of the last two axes."""
    return matrices.trace(x, offset, -2, -1, dtype)
