"""Functions of matrices. Their derivatives are right where eigenvalues or singular values repeat."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import complex_dtype
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand import divided_differences, schur
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.solvers import height, identity_for
from nbdiff.kernels.spectra import as_row
from nbdiff.kernels.toolkit.rule_helpers import adjoint, broadcast, cast, real_part
from nbdiff.linalg.arguments import matrices, squares
from nbdiff.linalg.structured import schur_form
from nbdiff.linalg.systems import solve
from nbdiff.ops.arguments import inexact
from nbdiff.ops.creation import asarray, ones_like, zeros_like
from nbdiff.ops.shapes import stack
from nbdiff.transforms.control_flow.functions import while_loop
from nbdiff.transforms.functional import jvp

# The Pade approximant of degree 13. Up to this norm, it and its derivative are exact (Al-Mohy and Higham, 2009).
_PADE, _PADE_NORM = [math.comb(13, k) / math.perm(26, k) for k in range(14)], 4.74
# Gauss's rule for the integral of `x / (1 + t * x)`, which up to this norm is `log(1 + x)` (Higham, 2001).
_LOG_NODES, _LOG_NORM, _MAX_ROOTS = 9, 0.25, 64


def _norms(a: Tensor) -> Tensor:
    return abs(ops.stop_gradient(a)).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)


def expm(A: TensorLike) -> Tensor:
    """The matrix exponential, by scaling and squaring."""
    a = squares(A)
    square = a @ a
    size = ops.sqrt(_norms(square))  # a far better bound than the norm of `a`, if that is nearly nilpotent
    halvings = ops.where(ops.isfinite(size), ops.maximum(ops.ceil(ops.log2(size / _PADE_NORM)), 0), 0)
    scale = ops.exp2(-halvings)
    powers = [identity_for(a), square * scale * scale]
    powers += [fourth := powers[1] @ powers[1], fourth @ powers[1]]

    def series(weights: list[float]) -> Tensor:
        terms = map(ops.multiply, weights, powers), map(ops.multiply, weights[4:], powers[1:])
        low, high = (reduce(ops.add, part) for part in terms)
        return powers[3] @ high + low

    even, odd = series(_PADE[::2]), (a * scale) @ series(_PADE[1::2])

    def squared(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, left = state
        return ops.where(left > 0, x @ x, x), left - 1

    return while_loop(lambda state: (state[1] > 0).any(), squared, (solve(even - odd, even + odd), halvings))[0]


def sqrtm(A: TensorLike) -> Tensor:
    """The principal square root. That of a real matrix is real, so one with a negative eigenvalue must be complex."""
    a = squares(A)
    return schur.square_root(a, schur_form(a))[0]


def logm(A: TensorLike) -> Tensor:
    """The principal logarithm, by repeated square roots. As for `sqrtm`, a real matrix must have a real one."""
    a = squares(A)
    identity, form = identity_for(a), schur_form(a)

    def is_far(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return (_norms(state[0] - identity) > _LOG_NORM) & (state[2] < _MAX_ROOTS)

    def step(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        root, of_root = schur.square_root(state[0], form._replace(triangle=state[1]))
        new = root, of_root.triangle, state[2] + 1
        first, second, third = (ops.where(is_far(state), x, old) for x, old in zip(new, state))
        return first, second, third

    root, _, count = while_loop(lambda state: is_far(state).any(), step, (a, form.triangle, zeros_like(_norms(a))))
    nodes, weights = (asarray(x[:, None, None] / 2, count.dtype) for x in np.polynomial.legendre.leggauss(_LOG_NODES))
    x = (root - identity)[..., None, :, :]
    scale = ops.where(count < _MAX_ROOTS, ops.exp2(count), math.nan)  # a singular matrix has no logarithm
    return (weights * solve(identity + (nodes + 0.5) * x, x)).sum(-3) * scale


def polar(a: TensorLike, side: str = "right") -> tuple[Tensor, Tensor]:
    """`u` and `p`, where `u` has orthonormal rows or columns and `a` is `u @ p`, or on the "left" side `p @ u`.

    Derivatives need `a` to have full rank.
    """
    if side not in ("left", "right"):
        raise ValueError(f'`side` must be "left" or "right", not {side!r}')
    a = matrices(a)
    is_wide = a.shape[-2] < a.shape[-1]
    tall, dtype = adjoint(a) if is_wide else a, complex_dtype(a.dtype)
    left, s, right = ops.svd(ops.stop_gradient(tall), full=False)
    diagonal = ops.where(height(right) == 0, as_row(s), 0)
    u = schur.polar_factor(tall, cast(diagonal, dtype), cast(adjoint(right), dtype), left @ right)
    u = adjoint(u) if is_wide else u
    p = adjoint(u) @ a if side == "right" else a @ adjoint(u)
    return u, (p + adjoint(p)) / 2


def funm(A: TensorLike, func: Callable[[Tensor], TensorLike]) -> Tensor:
    """An elementwise function of the eigenvalues of a Hermitian matrix, as a matrix. It may give complex numbers.

    The first and second derivatives exist, by `A` and by what `func` captures. Higher ones raise GradientError.
    """
    a = squares(A)
    is_skewed = abs(a - adjoint(a)) > 1e-3 * _norms(a)
    a = required((a + adjoint(a)) / 2, ~is_skewed, "funm needs a Hermitian matrix")
    values, vectors = ops.eigh(fixed := ops.stop_gradient(a))

    def with_slope(x: Tensor) -> tuple[Tensor, Tensor]:
        return jvp(lambda x: broadcast(inexact(func(x)), x.shape), (x,), (ones_like(x),))

    (heights, slopes), (_, curvatures) = jvp(with_slope, (values,), (ones_like(values),))
    # The change is zero, but its derivatives are those of `a`. So the series has the function's value and derivatives.
    dtype = np.promote_types(a.dtype, heights.dtype)
    change = cast(adjoint(vectors) @ (a - fixed) @ vectors, dtype)
    first = cast(divided_differences.first_differences(values, heights, slopes), dtype)
    table = stack([values, heights, slopes, curvatures], -2, dtype=dtype)
    series = ops.where(height(a) == 0, as_row(heights), 0) + ops.chain(first, change)
    series += divided_differences.second_order_term(table, first, change, change)
    rest = divided_differences.left_out(real_part(change.sum((-2, -1), keepdims=True) + as_row(heights)), order=2)
    return vectors @ (series + rest) @ adjoint(vectors)
