"""Solving by a sparse factorisation, which all derivatives share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.implicit.functions import custom_linear_solve
from nbdiff.ops.creation import asarray
from nbdiff.sparse.arrays import csr_array, is_matrix, pattern_of
from nbdiff.sparse.superlu import Factorisation


def square(A: Any) -> csr_array:
    matrix = csr_array(A)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"a linear system needs a square matrix, not one of shape {matrix.shape}")
    return matrix if matrix.data.spec.has_derivative else matrix.astype(float)


def _right_side(b: Any) -> Tensor:
    return csr_array(b).toarray() if is_matrix(b) else asarray(b)


def factorized(A: Any) -> Callable[[TensorLike], Tensor]:
    """Factorise a sparse matrix once, and return a function that solves `A @ x = b` in its precision."""
    matrix = square(A)
    factors = Factorisation(*pattern_of(matrix).tensors, ops.stop_gradient(matrix.data)) if matrix.shape[0] else None

    def solve(b: TensorLike) -> Tensor:
        b = _right_side(b)
        if b.ndim not in (1, 2) or len(b) != matrix.shape[0]:
            raise ValueError(f"a right side of shape {b.shape} does not fit a matrix of shape {matrix.shape}")
        if b.spec.is_complex and not matrix.data.spec.is_complex:
            return ops.pair(solve(b.real), solve(b.imag))
        if factors is None or not b.size:
            return b.astype(matrix.dtype)
        solvers = lambda _, b: factors(b), lambda _, b: factors(b, transposed=True)
        return custom_linear_solve(matrix.__matmul__, b.astype(matrix.dtype), *solvers)

    return solve


def spsolve(A: Any, b: TensorLike) -> Tensor:
    """The solution of `A @ x = b` by SuperLU. It is dense, of the shape of `b`. A singular matrix raises."""
    matrix, b = square(A), _right_side(b)
    return factorized(matrix.astype(np.promote_types(matrix.dtype, b.real.dtype)))(b)
