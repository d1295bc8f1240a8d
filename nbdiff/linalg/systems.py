"""Linear systems, inverses and determinants."""

import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.solvers import identity_for
from nbdiff.kernels.toolkit.rule_helpers import adjoint, broadcast, conj, reshape, squared_size
from nbdiff.linalg.arguments import linalg_function, matrices, squares, system
from nbdiff.linalg.decompositions import svdvals
from nbdiff.ops.arguments import tensor
from nbdiff.runtime.abi import SlogdetResult

_TRANSPOSES = {0: False, "N": False, 1: True, "T": True, 2: True, "C": True}


def _as_given(x: Tensor, was_vector: bool) -> Tensor:
    return reshape(x, x.shape[:-1]) if was_vector else x


@linalg_function
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The solution of `a @ x = b`. As in NumPy 2, `b` is a vector only if it has one axis."""
    a, b, is_vector = system(squares(a), b)
    return _as_given(ops.lu_solve(a, *ops.lu_factor(a), b, transposed=False), is_vector)


@linalg_function
def inv(a: TensorLike) -> Tensor:
    """The inverse."""
    a = squares(a)
    return solve(a, identity_for(a))


def solve_triangular(
    a: TensorLike,
    b: TensorLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The solution of `a @ x = b`, or with `trans` of `a.mT @ x = b`, as in SciPy. It reads one triangle of `a`.

    `overwrite_b` and `check_finite` have no effect.
    """
    if trans not in _TRANSPOSES:
        raise ValueError(f"trans must be one of {list(_TRANSPOSES)}, not {trans!r}")
    a, b, is_vector = system(squares(a), b)
    a = conj(a) if trans in (2, "C") else a
    x = ops.triangular_solve(a, b, lower=bool(lower), transposed=_TRANSPOSES[trans], unit=bool(unit_diagonal))
    return _as_given(x, is_vector)


def cho_solve(
    c_and_lower: tuple[Any, bool], b: TensorLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    """The solution of `a @ x = b` from a Cholesky factor, as in SciPy: `cho_solve((cholesky(a), True), b)`.

    `overwrite_b` and `check_finite` have no effect.
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError("cho_solve takes a pair first: the factor, and whether it is the lower one")
    factor, lower = c_and_lower
    factor, x, is_vector = system(squares(factor), b)
    for transposed in not lower, bool(lower):
        x = solve_triangular(factor, x, "C" if transposed else "N", lower)
    return _as_given(x, is_vector)


@linalg_function
def det(a: TensorLike) -> Tensor:
    """The determinant. Its derivatives are right at singular matrices too, at a cost of n**4 for the second."""
    return ops.determinant(squares(a))


@linalg_function
def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size. At a singular matrix, the derivative raises."""
    a = squares(a)
    return SlogdetResult(*ops.log_determinant(a, *ops.lu_factor(a)))


def _precision(a: Tensor) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _significant(s: Tensor, rtol: Any) -> Tensor:
    return s > tensor(rtol)[..., None] * s[..., :1]


def _components(a: Tensor, chosen: Tensor) -> Tensor:
    """The part of `a` that belongs to some of its singular values.

    The SVD's derivatives may be NaN, so they are let in only for those values, and for matrices that have any.
    """
    columns, rows = chosen[..., None, :], chosen[..., None]
    u, s, vh = ops.svd(ops.where(rows.any(-2, keepdims=True), a, 0), full=False)
    return ops.where(columns, u * s[..., None, :], 0) @ ops.where(rows, vh, 0)


class _PseudoInverse:
    """The pseudo-inverse `matrix` of `a`, with the singular values `s` and which of them are `kept`."""

    def __init__(self, a: Tensor, rtol: Any) -> None:
        self._u, self.s, vh = ops.svd(a, full=False)
        self.kept = above_rounding = _significant(self.s, _precision(a))
        if rtol is not None:  # the derivatives are then those of the inverse of what the cut leaves
            self.kept = _significant(self.s, rtol)
            a = a - _components(a, above_rounding & ~self.kept)
        self._scaled = adjoint(vh) * ops.where(self.kept, 1 / self.s, 0)[..., None, :]
        self.matrix = ops.pseudo_inverse(a, self._scaled @ adjoint(self._u))

    def times(self, b: Tensor) -> Tensor:
        """`matrix @ b`. Its value comes from the factors, which fit far better when `a` is badly conditioned."""
        product = self.matrix @ b
        return ops.reassigned(self._scaled @ (adjoint(self._u) @ b), product)


@linalg_function
def pinv(a: TensorLike, rcond: Any = None, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol`, or `rcond`, times the largest count as 0.

    The default is the array API's, `max(M, N) * eps`, and not NumPy's 1e-15. Derivatives hold the rank fixed. If `rtol`
    cuts off more than rounding errors, they raise where the values that it cuts off repeat.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    return _PseudoInverse(matrices(a), rcond if rtol is None else rtol).matrix


@linalg_function
def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least-squares solution of least norm, the squared residuals, the rank and the singular values.

    Unlike NumPy's, the residuals of a tall matrix are given whatever its rank. Derivatives are those of `pinv`.
    """
    a, b, is_vector = system(matrices(a), b)
    if a.ndim > 2 or b.ndim > 2:
        raise LinAlgError("lstsq takes one two-dimensional matrix. Map it over a batch with vmap.")
    rtol = None if rcond is None else ops.where(rcond < 0, float(np.finfo(a.dtype).eps), rcond)
    inverse = _PseudoInverse(a, rtol)
    x = inverse.times(b)
    residuals = squared_size(b - a @ x).sum(0) if a.shape[0] > a.shape[1] else operand(np.empty(0, inverse.s.dtype))
    return _as_given(x, is_vector), residuals, inverse.kept.sum(dtype="i4"), inverse.s


@linalg_function
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Tensor:
    """The number of singular values above `tol`, or above `rtol` times the largest. NaN in a matrix gives 0."""
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    a = operand(A)
    a = matrices(reshape(a, (1, a.size)) if a.ndim < 2 else a)
    s = svdvals(a)
    if tol is not None:
        return (s > tensor(tol)[..., None]).sum(-1)
    return _significant(s, _precision(a) if rtol is None else rtol).sum(-1)


@linalg_function
def matrix_power(a: TensorLike, n: int) -> Tensor:
    """An integer power, by repeated squaring."""
    a, n = operand(a), operator.index(n)
    squares(a)
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return ops.alias(a if n else broadcast(identity_for(a), a.shape))
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even
