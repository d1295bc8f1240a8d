"""Sylvester's equation, and the matrix functions whose derivatives solve one.

Like the LU factors in `solvers.py`, a Schur form has no derivative. It gives the value. Another op hands that on, and
is differentiated as the function of the matrix. So nothing depends on whether eigenvalues repeat.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.solvers import SQUARE, like_last
from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.lapack import ADJOINT, NO, VECTORS, helper
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import adjoint, projected


class Schur(NamedTuple):
    """`vectors @ triangle @ adjoint(vectors)`, in complex numbers."""

    triangle: Tensor
    vectors: Tensor

    def product(self) -> Tensor:
        return self.vectors @ self.triangle @ adjoint(self.vectors)


@helper
def _schur(a: np.ndarray, triangle: np.ndarray, vectors: np.ndarray) -> int:
    n, count = len(a), np.zeros(len(a), np.int32)  # LAPACK wants room for sorting even if it sorts nothing
    columns, rows, values = np.empty_like(a), np.empty_like(a), np.empty(n, a.dtype)
    work, reals = np.empty(66 * n, a.dtype), np.empty(n, values.real.dtype)
    lapack.copy_transposed(a, columns)
    info = lapack.gees(VECTORS, NO, count, n, columns, n, count, values, rows, n, work, len(work), reals, count)
    lapack.copy_transposed(columns, triangle)
    lapack.copy_transposed(rows, vectors)
    return info


@opaque(lambda a: (a, a), None, cores=SQUARE, multiple=True, takes_complex=True)
def schur(a: np.ndarray, triangle: np.ndarray, vectors: np.ndarray) -> None:
    if not lapack.is_finite(a, False):
        triangle.fill(math.nan)
        vectors.fill(math.nan)
    elif a.size and _schur(a, triangle, vectors):
        raise LinAlgError("The Schur form did not converge")


@helper
def _substitute(a: np.ndarray, b: np.ndarray, q: np.ndarray, x: np.ndarray, how: int) -> bool:
    """Whether the solution is unique."""
    (m, n), scale = q.shape, np.ones(1, q.real.dtype)
    left, right, columns = np.empty_like(a), np.empty_like(b), np.empty((n, m), q.dtype)
    lapack.copy_transposed(a, left)
    lapack.copy_transposed(b, right)
    lapack.copy_transposed(q, columns)
    info = lapack.trsyl(how, how, 1, m, n, left, m, right, n, columns, m, scale)
    lapack.copy_transposed(columns, x)
    return info == 0 and scale[0] == 1


@opaque(like_last, None, None, None, cores=lambda m, n: [(m, m), (n, n), (m, n)], takes_complex=True)
def triangular_sylvester(a: np.ndarray, b: np.ndarray, q: np.ndarray, x: np.ndarray, of_adjoints: int) -> None:
    if q.size and not _substitute(a, b, q, x, ADJOINT if of_adjoints else NO):
        raise LinAlgError("Singular Sylvester equation. Derivatives of sqrtm, logm and polar need full rank.")


def solve(a: Tensor, b: Tensor, q: Tensor, of_a: Schur, of_b: Schur, of_adjoints: bool = False) -> Tensor:
    """The solution of `a @ x + x @ b = q`, or of the same with the adjoints of `a` and `b`."""
    turned = adjoint(of_a.vectors) @ q @ of_b.vectors
    x = triangular_sylvester(of_a.triangle, of_b.triangle, turned, of_adjoints=of_adjoints)
    value = projected(of_a.vectors @ x @ adjoint(of_b.vectors), q.dtype)
    return sylvester_solution(a, b, q, *of_a, *of_b, value, of_adjoints=of_adjoints)


def _by_q(g: Tensor, x: Tensor, a: Tensor, b: Tensor, q: Tensor, *forms: Tensor, of_adjoints: bool) -> Tensor:
    return solve(a, b, g, Schur(*forms[:2]), Schur(*forms[2:4]), not of_adjoints)


def _by_a(g: Tensor, x: Tensor, *inputs: Tensor, of_adjoints: bool) -> Tensor:
    gradient = -_by_q(g, x, *inputs, of_adjoints=of_adjoints) @ adjoint(x)
    return adjoint(gradient) if of_adjoints else gradient


def _by_b(g: Tensor, x: Tensor, *inputs: Tensor, of_adjoints: bool) -> Tensor:
    gradient = -adjoint(x) @ _by_q(g, x, *inputs, of_adjoints=of_adjoints)
    return adjoint(gradient) if of_adjoints else gradient


@opaque(
    like_last,
    _by_a,
    _by_b,
    _by_q,
    *[None] * 5,
    cores=lambda m, n: [(m, m), (n, n), (m, n), (m, m), (m, m), (n, n), (n, n), (m, n)],
    takes_complex=True,
)
def sylvester_solution(
    a: np.ndarray,
    b: np.ndarray,
    q: np.ndarray,
    a_triangle: np.ndarray,
    a_vectors: np.ndarray,
    b_triangle: np.ndarray,
    b_vectors: np.ndarray,
    value: np.ndarray,
    out: np.ndarray,
) -> None:
    lapack.copy(value, out)


@opaque(like_last, None, cores=SQUARE, takes_complex=True)
def triangular_root(t: np.ndarray, root: np.ndarray, must_be_real: int) -> None:
    """The principal square root of an upper triangle (Bjorck and Hammarling, 1983)."""
    n, noise = len(t), 0.0
    for i in range(n):
        noise = max(noise, abs(t[i, i]) * n * 16 * np.finfo(t.real.dtype).eps)
    root.fill(0)
    for i in range(n - 1, -1, -1):
        if must_be_real and t[i, i].real < -noise and abs(t[i, i].imag) <= noise:
            raise LinAlgError("A negative eigenvalue has no real root or logarithm. Make the matrix complex.")
        on_cut = t[i, i].real < 0 and abs(t[i, i].imag) <= noise  # so that rounding does not choose the side
        root[i, i] = cmath.sqrt(complex(t[i, i].real, 0) if on_cut else t[i, i])
        for j in range(i + 1, n):
            rest, divisor = t[i, j] + root[i, j], root[i, i] + root[j, j]
            if abs(divisor) ** 2 <= noise and abs(rest) <= noise:
                root[i, j] = 0
                continue
            if divisor == 0:
                raise LinAlgError("This singular matrix has no square root")
            root[i, j] = rest / divisor
            for k in range(j + 1, n):
                root[i, k] -= root[i, j] * root[j, k]


def square_root(a: Tensor, of_a: Schur) -> tuple[Tensor, Schur]:
    of_root = of_a._replace(triangle=triangular_root(of_a.triangle, must_be_real=not a.spec.is_complex))
    return matrix_root(a, *of_root, projected(of_root.product(), a.dtype)), of_root


@opaque(
    like_last,
    lambda g, out, a, *rest: solve(out, out, g, Schur(*rest[:2]), Schur(*rest[:2]), of_adjoints=True),
    *[None] * 3,
    cores=lambda n: [(n, n)] * 4,
    takes_complex=True,
)
def matrix_root(a: np.ndarray, triangle: np.ndarray, vectors: np.ndarray, value: np.ndarray, out: np.ndarray) -> None:
    lapack.copy(value, out)


def _polar_rule(g: Tensor, u: Tensor, a: Tensor, triangle: Tensor, vectors: Tensor, value: Tensor) -> Tensor:
    p, inside, of_p = adjoint(u) @ a, adjoint(u) @ g, Schur(triangle, vectors)
    gradient = u @ solve(p, p, inside - adjoint(inside), of_p, of_p)
    if a.shape[-2] == a.shape[-1]:
        return gradient
    return gradient + adjoint(ops.lu_solve(p, *ops.lu_factor(p), adjoint(g - u @ inside), transposed=False))


@opaque(like_last, _polar_rule, *[None] * 3, cores=lambda m, n: [(m, n), (n, n), (n, n), (m, n)], takes_complex=True)
def polar_factor(a: np.ndarray, triangle: np.ndarray, vectors: np.ndarray, value: np.ndarray, out: np.ndarray) -> None:
    """The unitary factor of a matrix that is not wide, given the Schur form of the other factor."""
    lapack.copy(value, out)
