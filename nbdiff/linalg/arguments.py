"""The reading of matrices."""

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops.arguments import inexact, numpy_function

linalg_function = numpy_function(namespace="linalg")


def matrices(a: TensorLike) -> Tensor:
    a = inexact(a)
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    return a


def squares(a: TensorLike) -> Tensor:
    a = matrices(a)
    if a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, not {a.shape[-2:]}")
    return a


def system(a: Tensor, b: TensorLike) -> tuple[Tensor, Tensor, bool]:
    """A matrix and its right sides as columns, in one dtype, and whether `b` was a vector."""
    b = inexact(b)
    if not b.ndim or b.shape[-min(2, b.ndim)] != a.shape[-2]:
        raise ValueError(f"a right side of shape {b.shape} does not fit matrices of shape {a.shape}")
    dtype = np.promote_types(a.dtype, b.dtype)
    return cast(a, dtype), cast(b[:, None] if b.ndim == 1 else b, dtype), b.ndim == 1
