"""Conjugate gradients and GMRES on vectors, and the solver for a system of which nothing is known."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nbdiff.autodiff.derived import push_forward
from nbdiff.core.errors import ConvergenceError
from nbdiff.core.op import ops
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import conj, real_part, squared_size, zeros
from nbdiff.linalg.systems import solve, solve_triangular
from nbdiff.ops.creation import eye
from nbdiff.transforms.control_flow.functions import while_loop
from nbdiff.transforms.vmap import map_vectors
from nbdiff.tuning import DENSE_UNKNOWNS

Operator = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]


def norm(x: Tensor) -> Tensor:
    return ops.sqrt(squared_size(x).sum())


def _unit_of(b: Tensor) -> Tensor:
    """A number to divide a right side by, so that squares neither overflow nor vanish."""
    largest = abs(b).max()
    return ops.where(largest > 0, largest, 1)


def cg(A: Operator, b: Tensor, x0: Tensor, M: Operator, rtol: TensorLike, atol: TensorLike, maxiter: int) -> Tensor:
    """Hestenes and Stiefel's method, for a Hermitian positive definite matrix."""
    unit = _unit_of(b)
    b, x0 = b / unit, ops.where((b != 0).any(), x0 / unit, 0)
    goal = ops.maximum(rtol * norm(b), atol / unit)

    def iterate(state: State) -> State:
        x, r, p, previous, _, count = state
        z = M(r)
        product = real_part((conj(r) * z).sum())
        p = z + product / previous * p
        q = A(p)
        length = product / (conj(p) * q).sum()
        r = r - length * q
        return x + length * p, r, p, product, norm(r), count + 1

    start = x0, (r := b - A(x0)), zeros(b.spec), 1.0, norm(r), 0
    x, *_, error, _ = while_loop(lambda state: (state[-2] > goal) & (state[-1] < maxiter), iterate, start)
    advice = "Raise maxiter, give a preconditioner, or use gmres if the matrix is not positive definite."
    return required(x * unit, error <= goal, f"cg did not converge. {advice}", ConvergenceError)


def _cycle(A: Operator, r: Tensor, size: Tensor, goal: Tensor, restart: int) -> Tensor:
    """The best solution of `A @ x = r` in a Krylov space. Rotations keep the Hessenberg matrix triangular."""

    def extend(state: State) -> State:
        basis, rotations, triangle, _, j = state
        w = A(basis[j])
        column = conj(basis) @ w
        w = w - column @ basis
        again = conj(basis) @ w  # Gram-Schmidt twice is as accurate as its modified form, and is all products
        w = w - again @ basis
        column, below = rotations @ (column + again), norm(w)
        basis[j + 1] = w / ops.where(below > 0, below, 1)
        diagonal = ops.sqrt(squared_size(column[j]) + below * below)
        divisor = ops.where(diagonal > 0, diagonal, 1)
        cosine, sine = ops.where(diagonal > 0, column[j] / divisor, 1), below / divisor
        upper, lower = rotations[j].copy(), rotations[j + 1].copy()
        rotations[j], rotations[j + 1] = conj(cosine) * upper + sine * lower, cosine * lower - sine * upper
        triangle[j] = ops.where(ops.iota(size=restart) == j, divisor, column[:-1])
        return basis, rotations, triangle, size * abs(sine * upper[0]), j + 1

    basis = ops.concatenate((r / size)[None], zeros(make_spec((restart, len(r)), r.dtype)), axis=0)
    start = basis, eye(restart + 1, dtype=r.dtype), eye(restart, dtype=r.dtype), size, 0
    basis, rotations, triangle, _, count = while_loop(lambda x: (x[-2] > goal) & (x[-1] < restart), extend, start)
    right = ops.where(ops.iota(size=restart) < count, size * rotations[:-1, 0], 0)
    return solve_triangular(triangle, right, trans="T", lower=True) @ basis[:-1]


def gmres(
    A: Operator, b: Tensor, x0: Tensor, M: Operator, rtol: TensorLike, atol: TensorLike, maxiter: int, restart: int
) -> tuple[Tensor, Tensor]:
    """Saad and Schultz's method, preconditioned on the right. Also gives the residual as a multiple of the goal."""
    unit, restart = _unit_of(b), min(restart, len(b))
    b, x0 = b / unit, ops.where((b != 0).any(), x0 / unit, 0)
    goal = ops.maximum(rtol * norm(b), atol / unit)

    def iterate(state: State) -> State:
        x, r, error, _, count = state
        x = x + M(_cycle(lambda v: A(M(v)), r, error, goal, restart))
        r = b - A(x)
        return x, r, norm(r), error, count + 1

    def goes_on(state: State) -> Tensor:
        *_, error, previous, count = state
        return (error > goal) & (error < previous) & (count < maxiter)

    x, _, error, *_ = while_loop(goes_on, iterate, (x0, (r := b - A(x0)), norm(r), np.inf, 0))
    return x * unit, ops.where(error == 0, 0, error / goal)


def linearised(f: Operator, x: Tensor) -> Operator:
    """The product with the Jacobian of `f` at `x`."""

    def product(vector: Tensor) -> Tensor:
        (out,), (tangent,) = push_forward(lambda inputs: [f(*inputs)], [x], [vector])
        return zeros(out.spec) if tangent is None else tangent

    return product


def matrix_of(A: Operator, like: Tensor) -> Tensor:
    return map_vectors(A, out_axes=1)(eye(len(like), dtype=like.dtype))


def solve_any(A: Operator, b: Tensor) -> Tensor:
    """Solve to nearly full precision, or raise."""
    if len(b) == 1:
        return required(b / (slope := A(b * 0 + 1)), slope != 0, "Singular matrix", np.linalg.LinAlgError)
    if len(b) <= DENSE_UNKNOWNS:
        return solve(matrix_of(A, b), b)
    eps = float(np.finfo(b.dtype).eps)
    x, excess = gmres(A, b, zeros(b.spec), lambda v: v, eps**0.75, 0, 200, 60)
    message = "GMRES did not converge on a large linear system. Pass a tangent_solve or transpose_solve that suits it."
    return required(x, excess <= eps**-0.25, message, ConvergenceError)
