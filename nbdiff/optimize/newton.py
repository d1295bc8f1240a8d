"""Roots of systems, and fixed points."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.errors import ConvergenceError, name_of
from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.implicit.functions import as_root
from nbdiff.implicit.krylov import Operator, State, linearised, norm, solve_any
from nbdiff.implicit.layout import Layout, with_arrays
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.sparse.linearised import SparseJacobian, worthwhile_pattern
from nbdiff.transforms.closures import Closure, closure, compiled
from nbdiff.transforms.control_flow.functions import cond, while_loop
from nbdiff.transforms.wrappers import Function, as_function

_HALVINGS, _SUFFICIENT_DECREASE = 40, 1e-4  # of Armijo's line search
_STALLS = 3  # so many steps that fail to shrink are rounding
_PLAIN_ITERATIONS = 1000  # towards a fixed point, before Newton's method takes over


def _linear_solver(*sparse: Tensor) -> Callable[[Operator, Tensor], Tensor]:
    return (lambda A, b: SparseJacobian(*sparse).factorised(A, b)(b)) if sparse else solve_any


class _Newton(NamedTuple):
    x: Tensor
    value: Tensor
    last_step: Tensor  # its largest element
    stalls: Tensor
    is_done: Tensor
    can_go_on: Tensor
    steps: Tensor


def _newton(f: Operator, x0: Tensor, *sparse: Tensor, tol: float, max_steps: int) -> Tensor:
    """Every test is relative, so the units of the unknowns and of the equations do not matter."""
    solve, first, eps = _linear_solver(*sparse), f(x0), float(np.finfo(x0.dtype).eps)

    def iterate(now: _Newton) -> _Newton:
        x, size = now.x, norm(now.value)
        step = solve(linearised(f, x), -now.value)
        longest, largest = abs(step).max(), abs(x).max()
        is_last = (abs(step) <= tol * abs(x) + 4 * eps * largest).all() & (longest > 0)  # an infinite slope gives 0
        # An unknown that is zero at the root has no digits to gain. Near enough, we go on until steps stop shrinking.
        is_near = (longest <= tol * ops.maximum(largest, abs(x0).max())) & (size <= tol * norm(first))
        is_near |= (longest <= tol**1.5 * largest) & (longest > 0)

        def is_too_far(trial: State) -> Tensor:
            length, value = trial
            falls = norm(value) <= (1 - _SUFFICIENT_DECREASE * length) * size
            return (length > 1) | (~(falls | is_last | is_near) & (length > 0.5**_HALVINGS))

        length, value = while_loop(is_too_far, lambda t: (t[0] / 2, f(x + t[0] / 2 * step)), (size * 0 + 2, now.value))
        is_near &= ops.isfinite(value).all()
        stalls, steps = now.stalls + (is_near & (longest >= now.last_step)), now.steps + 1
        is_done = is_last | (value == 0).all() | (is_near & ((stalls >= _STALLS) | (steps == max_steps)))
        return _Newton(x + length * step, value, longest, stalls, is_done, is_near | (norm(value) < size), steps)

    zero = zeros(make_spec((), INT64))
    start = _Newton(x0, first, norm(x0) * 0 + np.inf, zero, (first == 0).all(), ops.isfinite(first).all(), zero)
    end = while_loop(lambda now: ~now.is_done & now.can_go_on & (now.steps < max_steps), iterate, start)
    message = "Newton's method did not converge. Start nearer to the solution, or raise max_steps."
    return required(end.x, end.is_done, message, ConvergenceError)


def _iterated(f: Operator, x0: Tensor, *sparse: Tensor, tol: float, max_steps: int) -> Tensor:
    """Here `f(x)` is the move to the next iterate."""

    def iterate(state: State) -> State:
        x, previous, _, count = state
        move = f(x)
        size = abs(move).max()
        # The moves of a contraction form a geometric series, whose sum is the error that is left.
        share = ops.maximum(64 * tol * tol, tol**1.5 * (1 - size / previous))
        is_done = (move == 0).all() | (abs(move) <= share * abs(x)).all()
        return x + move, size, is_done, count + 1

    goes_on = lambda state: ~state[2] & ops.isfinite(state[1]) & (state[3] < _PLAIN_ITERATIONS)
    x, size, is_done, _ = while_loop(goes_on, iterate, (x0, 0.0, False, 0))
    start = ops.where(size < abs(f(x0)).max(), x, x0)
    return cond(
        is_done & ops.isfinite(size), lambda: x, lambda: _newton(f, start, *sparse, tol=tol, max_steps=max_steps)
    )


def _solve(method: Callable[..., Tensor], f: Closure, x0: Tensor, tol: float, max_steps: int) -> Tensor:
    pattern = worthwhile_pattern(f, 0)
    if pattern is None:
        return as_root(compiled(method, f, x0, tol=tol, max_steps=operator.index(max_steps)), f)
    sparse, transposed = (SparseJacobian.of(x) for x in (pattern, pattern.transposed[0]))
    solvers = [lambda A, b, parts=parts: _linear_solver(*parts)(lambda v: A(v)[0], b) for parts in (sparse, transposed)]
    return as_root(compiled(method, f, x0, *sparse, tol=tol, max_steps=operator.index(max_steps)), f, *solvers)


def _on_vectors(f: Function, x0: Any, args: Any) -> tuple[Callable[[Tensor], Any], Tensor, Layout]:
    layout, args = Layout(x0 := with_arrays(x0)), args if isinstance(args, tuple) else (args,)
    bound = lambda x: as_function(f)(x, *args)
    return layout.on_vectors(bound, f"the result of {name_of(f)}"), layout.flat(x0, "x0"), layout


def root(f: Function, x0: Any, args: Any = (), *, tol: float | None = None, max_steps: int = 100) -> Any:
    """An `x` with `f(x, *args) == 0`, by Newton's method with a line search from `x0`.

    It stops after a step of relative size `tol`, by default the square root of the precision, which leaves an error
    of about `tol**2`. A large Jacobian that is sparse is factorised as such.
    """
    flat, start, layout = _on_vectors(f, x0, args)
    return layout.tree(_solve(_newton, closure(flat, start), start, tol or layout.eps**0.5, max_steps))


def fixed_point(f: Function, x0: Any, args: Any = (), *, tol: float | None = None, max_steps: int = 100) -> Any:
    """An `x` with `f(x, *args) == x`. It iterates `f` from `x0` and, if that does not settle, goes on as `root`."""
    flat, start, layout = _on_vectors(f, x0, args)
    move = closure(lambda x: [flat(x)[0] - x], start)
    return layout.tree(_solve(_iterated, move, start, tol or layout.eps**0.5, max_steps))
