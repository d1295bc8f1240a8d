"""Linear systems and determinants.

An op that uses the LU factors of a matrix takes the matrix too, only to be differentiated by it.
So the factors need no derivative, and derivatives of every order share one factorization.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import Gradients, ops
from nbdiff.core.spec import Spec, make_spec, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.kernels import unrolled
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.toolkit import elimination, lapack
from nbdiff.kernels.toolkit.elimination import substitute
from nbdiff.kernels.toolkit.lapack import helper
from nbdiff.kernels.toolkit.opaque import Cores, opaque
from nbdiff.kernels.toolkit.rule_helpers import adjoint, cast, conj, reshape, swapped, total
from nbdiff.kernels.toolkit.scalar import kernel, widened
from nbdiff.kernels.unrolled import SINGULAR

SQUARE: Cores = lambda n: [(n, n)]
MATRIX: Cores = lambda m, n: [(m, n)]


def height(x: Tensor) -> Tensor:
    """How far above the diagonal each element of the matrices is."""
    rows, columns = x.shape[-2:]
    return ops.iota(size=columns) - reshape(ops.iota(size=rows), (rows, 1))


def identity_for(a: Tensor) -> Tensor:
    """One identity matrix, of the size and dtype of those in `a`."""
    return cast(height(a) == 0, a.dtype)


def _per_matrix(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape, 1, 1))


def like_last(*specs: Spec, **_: object) -> Spec:
    return specs[-1]


def _scalar(a: Spec, *_: Spec) -> Spec:
    return make_spec((), a.dtype)


def _matrix_gradient(of_b: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """The gradient by the matrix of a linear system, from that by its right side."""
    return -x @ swapped(of_b) if transposed else -of_b @ swapped(x)


@helper
def _require_nonzero_diagonal(a: np.ndarray) -> None:
    for i in range(len(a)):
        if a[i, i] == 0:
            raise LinAlgError(SINGULAR)


def _triangular_rule_b(g: Tensor, x: Tensor, a: Tensor, b: Tensor, lower: bool, transposed: bool, unit: bool) -> Tensor:
    return triangular_solve(a, g, lower=lower, transposed=not transposed, unit=unit)


def _triangular_rule_a(g: Tensor, x: Tensor, a: Tensor, b: Tensor, lower: bool, transposed: bool, unit: bool) -> Tensor:
    is_read = height(a) <= -unit if lower else height(a) >= int(unit)
    of_b = _triangular_rule_b(g, x, a, b, lower, transposed, unit)
    return ops.where(is_read, _matrix_gradient(of_b, x, transposed), 0)


@opaque(
    like_last,
    _triangular_rule_a,
    _triangular_rule_b,
    cores=lambda n, k: [(n, n), (n, k)],
    unrolled=unrolled.triangular_solve,
    holomorphic=True,
)
def triangular_solve(a: np.ndarray, b: np.ndarray, x: np.ndarray, lower: int, transposed: int, unit: int) -> None:
    if not unit:
        _require_nonzero_diagonal(a)
    lapack.copy(b, x)
    substitute(a, x, lower != 0, transposed != 0, unit != 0)


@helper
def _factor(a: np.ndarray, factors: np.ndarray, pivots: np.ndarray) -> None:
    lapack.copy_transposed(a, factors)
    elimination.lu(factors, pivots)


@opaque(
    lambda a: (a, make_spec(a.shape[:1], np.dtype("i4"))),
    None,
    cores=SQUARE,
    multiple=True,
    unrolled=unrolled.lu_factor,
    takes_complex=True,
)
def lu_factor(a: np.ndarray, factors: np.ndarray, pivots: np.ndarray) -> None:
    """`a = P @ L @ U`. `factors` holds `U.T` and, above its diagonal, `L.T`. `pivots` count from 1."""
    _factor(a, factors, pivots)


@helper
def _permute(x: np.ndarray, pivots: np.ndarray, inverse: bool) -> None:
    """Overwrite x with `P @ x`, or `P.T @ x`."""
    n = len(x)
    for step in range(n):
        i = step if inverse else n - 1 - step
        other = min(max(pivots[i] - 1, 0), n - 1)
        for j in range(x.shape[1]):
            x[i, j], x[other, j] = x[other, j], x[i, j]


def _solve_rule_b(g: Tensor, x: Tensor, *inputs: Tensor, transposed: bool) -> Tensor:
    return lu_solve(*inputs[:3], g, transposed=not transposed)


def _solve_rule_a(g: Tensor, x: Tensor, *inputs: Tensor, transposed: bool) -> Tensor:
    return _matrix_gradient(_solve_rule_b(g, x, *inputs, transposed=transposed), x, transposed)


def _solve_tangent(tangents: Gradients, x: Tensor, *inputs: Tensor, transposed: bool) -> Tensor:
    da, _, _, db = tangents
    moved = None if da is None else -((swapped(da) if transposed else da) @ x)
    return lu_solve(*inputs[:3], total([db, moved]), transposed=transposed)


@opaque(
    like_last,
    _solve_rule_a,
    None,
    None,
    _solve_rule_b,
    cores=lambda n, k: [(n, n), (n, n), (n,), (n, k)],
    jvp=_solve_tangent,
    unrolled=unrolled.lu_solve,
    holomorphic=True,
)
def lu_solve(
    a: np.ndarray, factors: np.ndarray, pivots: np.ndarray, b: np.ndarray, x: np.ndarray, transposed: int
) -> None:
    _require_nonzero_diagonal(factors)
    lapack.copy(b, x)
    plain = transposed == 0  # passed where a literal would do, as Numba compiles a helper again for each literal
    if plain:
        _permute(x, pivots, plain)
    # `factors` is stored transposed. This solves by L and then U, or by U.T and then L.T.
    substitute(factors, x, not plain, plain, plain)
    substitute(factors, x, plain, plain, not plain)
    if not plain:
        _permute(x, pivots, plain)


@kernel
def _phase(x: complex) -> complex:
    if isinstance(x, complex):
        return x / abs(x) if x else x
    return np.sign(x)


def _log_determinant_rule(g: Gradients, out: Sequence[Tensor], a: Tensor, *factorization: Tensor) -> Tensor:
    inverse = lu_solve(a, *factorization, identity_for(a), transposed=True)
    of_phase = ops.pair(0, ops.imag(conj(out[0]) * g[0])) if a.spec.is_complex and g[0] is not None else None
    of_logarithm = total([g[1], of_phase])
    return chain(0 if of_logarithm is None else _per_matrix(of_logarithm), conj(inverse))


@opaque(
    lambda a, *_: (_scalar(a), make_spec((), real_dtype(a.dtype))),
    _log_determinant_rule,
    None,
    None,
    cores=lambda n: [(n, n), (n, n), (n,)],
    multiple=True,
    unrolled=unrolled.log_determinant,
    takes_complex=True,
)
def log_determinant(
    a: np.ndarray, factors: np.ndarray, pivots: np.ndarray, sign: np.ndarray, logarithm: np.ndarray
) -> None:
    product, summed = 1.0, 0.0
    for i in range(len(factors)):
        pivot = widened(factors[i, i])
        product *= _phase(pivot) if pivots[i] == i + 1 else -_phase(pivot)
        summed += math.log(abs(pivot))
    sign[()], logarithm[()] = product + 0.0, summed


@kernel
def _shifted(x: complex, exponent: int) -> complex:
    if isinstance(x, complex):
        return complex(math.ldexp(x.real, exponent), math.ldexp(x.imag, exponent))
    return math.ldexp(x, exponent)


@opaque(
    _scalar,
    lambda g, out, a: chain(_per_matrix(g), ops.cofactors(a)),
    cores=SQUARE,
    unrolled=unrolled.determinant,
    holomorphic=True,
)
def determinant(a: np.ndarray, out: np.ndarray) -> None:
    factors, pivots = np.empty_like(a), np.empty(len(a), np.int32)
    _factor(a, factors, pivots)
    mantissa, exponent = widened(a.dtype.type(1)), 0  # apart, so that only a result out of range overflows
    for i in range(len(a)):
        mantissa *= factors[i, i] if pivots[i] == i + 1 else -factors[i, i]
        _, shift = math.frexp(abs(mantissa))
        mantissa, exponent = _shifted(mantissa, -shift), exponent + shift
    out[()] = _shifted(mantissa, exponent) + 0.0


def _cofactors_rule(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    """A determinant is linear in each row, so its slope along `g` is a sum of determinants with one row from `g`."""
    *batch, n, _ = a.shape
    replaced = reshape(height(a) == 0, (n, n, 1))
    variants = ops.where(replaced, reshape(g, (*batch, 1, n, n)), reshape(a, (*batch, 1, n, n)))
    return ops.sum(ops.where(replaced, 0, cofactors(variants)), axes=(len(batch),), keepdims=False)


@opaque(like_last, _cofactors_rule, cores=SQUARE, unrolled=unrolled.cofactors, holomorphic=True)
def cofactors(a: np.ndarray, out: np.ndarray) -> None:
    """`det(a) * inv(a).T`, with no division by a pivot, so that it is right for a singular matrix too."""
    n = len(a)
    factors, pivots = np.empty_like(a), np.empty(n, np.int32)
    _factor(a, factors, pivots)
    # Row k of U's cofactors is `-adj(U[:k, :k]) @ U[:k, k]` and then `det(U[:k, :k])`, times all later pivots.
    out.fill(0)
    leading = 1.0
    for i in range(n):
        leading = leading if pivots[i] == i + 1 else -leading
    for k in range(n):
        for i in range(k):
            for j in range(i + 1):
                out[k, j] -= factors[k, i] * out[i, j]
                out[i, j] *= factors[k, k]
        out[k, k] = leading
        leading *= factors[k, k]
    substitute(factors, out, False, False, True)
    _permute(out, pivots, False)


def _pseudo_inverse_rule(g: Tensor, p: Tensor, a: Tensor, value: Tensor) -> Tensor:
    """Golub and Pereyra's formula, in an order that forms no matrix with two long sides."""
    if a.shape[-2] < a.shape[-1]:
        return adjoint(_pseudo_inverse_rule(adjoint(g), adjoint(p), adjoint(a), value))
    left, right = adjoint(g) @ (p @ adjoint(p)), adjoint(p) @ (p @ adjoint(g))
    return left - a @ (p @ left) + right - right @ (p @ a) - adjoint(p) @ (g @ adjoint(p))


@opaque(like_last, _pseudo_inverse_rule, None, cores=lambda m, n: [(m, n), (n, m)], takes_complex=True)
def pseudo_inverse(a: np.ndarray, value: np.ndarray, out: np.ndarray) -> None:
    """`value`, differentiated as the pseudo-inverse of `a`. The rule of the SVD would fail at equal singular values."""
    lapack.copy(value, out)
