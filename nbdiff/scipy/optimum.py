"""Derivatives of what SciPy's optimizers find, as the root of the gradient on the unknowns that no bound holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import Bounds, NonlinearConstraint, OptimizeResult

from nbdiff.core.errors import ConvergenceError, GradientError, warn
from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import BOOL, INT64, make_spec
from nbdiff.core.tensor import Tensor, from_array, operand
from nbdiff.implicit.functions import as_root
from nbdiff.implicit.krylov import linearised, solve_any
from nbdiff.kernels.on_demand.callback import call_python
from nbdiff.kernels.on_demand.checks import required
from nbdiff.ops.creation import asarray
from nbdiff.ops.shapes import broadcast_to
from nbdiff.scipy.problem import Function, Problem
from nbdiff.transforms.closures import Closure, closure, closures, detached
from nbdiff.transforms.functional import grad, hessian

_STATIONARY = 1e-3  # the longest Newton step, relative to the solution, at which that counts as converged
_ACTIVE = 1e-6  # how near to its limit a constraint counts as active
_REPORTED = {"success": BOOL, "status": INT64, "nfev": INT64}
_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (ops.sqrt(1 + z) - 1),
    "huber": lambda z: ops.where(z <= 1, z, 2 * ops.sqrt(ops.maximum(z, 1)) - 1),
    "cauchy": lambda z: ops.log1p(z),
    "arctan": lambda z: ops.arctan(z),
}


def robust_cost(loss: Any, scale: float, residuals: Tensor) -> Tensor:
    if callable(loss):
        raise GradientError("a fit with a loss of your own has no derivative. Write the cost out, and use minimize.")
    return scale * scale * _LOSSES[loss]((residuals / scale) ** 2).sum() / 2


class Optimum:
    """The minimum of `cost(f(vector))` between the `sides`, under constraints on the vector."""

    def __init__(
        self,
        problem: Problem,
        f: Function,
        cost: Callable[[Tensor], Tensor],
        sides: tuple[Any, Any] | None,
        constraints: Sequence[NonlinearConstraint],
    ) -> None:
        self.problem, self.f, self.cost, self.constraints = problem, f, cost, constraints
        self.sides = [broadcast_to(asarray(x, float), (problem.size,)) for x in sides or ()]

    def find(self, solve: Callable[[], OptimizeResult], solve_flat: Function) -> tuple[OptimizeResult, Tensor | None]:
        """The result and, if it depends on anything tracked or traced, its vector as a tensor.

        `solve()` runs SciPy on the user's own arguments. In a trace their values are not known yet, so
        `solve_flat(problem, f, bounds, *constraints)` is called later, with functions of the vector.
        """
        if current().tracer:
            found, x = self._traced(solve_flat)
        else:
            with under(EAGER):
                found = solve()
            x = asarray(found["x"])
            reached = [self.f(x), *self.sides, *(limit.fun(x) for limit in self.constraints)]
            if not any(map(current().tracks, reached)):
                return self.problem.result(found), None
            if any(segment.variable is not None for segment in self.problem.segments):
                warn(
                    "the solution is assigned to Variables, which stops its gradient. To keep that, pass arrays as x0."
                )
        x = self._differentiable(x)
        return OptimizeResult(found, x=self.problem.holding(x)), x

    def _traced(self, solve_flat: Function) -> tuple[OptimizeResult, Tensor]:
        start, constraints = self.problem.initial_tensor(), self.constraints
        traced = closures([lambda x, f=f: [f(x)] for f in (self.f, *(x.fun for x in constraints))], start)
        graphs, specs = [x.graph for x in traced], [x.spec for x in traced[0].parameters]

        def run(start: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            parameters = [x.item() if spec.weak else from_array(x) for x, spec in zip(arrays, specs)]
            f, *limits = (partial(_one_result, Closure(graph, parameters)) for graph in graphs)
            limits = [NonlinearConstraint(g, x.lb, x.ub) for g, x in zip(limits, constraints)]
            sides = arrays[len(specs) :]
            found = solve_flat(Problem(start, True), f, Bounds(*sides) if sides else None, *limits)
            return [found["x"], *(np.array(found.get(name, 0)) for name in _REPORTED)]

        results = [start.spec.dense, *(make_spec((), dtype) for dtype in _REPORTED.values())]
        x, *reports = call_python(
            "SciPy's solver", run, results, *map(detached, [start, *traced[0].parameters, *self.sides])
        )
        return OptimizeResult(zip(_REPORTED, reports)), x

    def _differentiable(self, x: Tensor) -> Tensor:
        objective = lambda x: self.cost(self.f(x))
        residual = gradient = grad(objective)
        if self.sides:
            # A bound holds an unknown if a Newton step in that alone would cross it. This needs no scale.
            (low, high), slope = self.sides, ops.stop_gradient(gradient(x))
            curvature = abs(ops.stop_gradient(hessian(objective)(x)).diagonal())
            at_low, at_high = (slope > 2 * curvature * (x - low)) | (low == high), -slope > 2 * curvature * (high - x)
            residual = lambda x: ops.where(at_low, x - low, ops.where(at_high, x - high, gradient(x)))
        is_free = asarray(True)
        for limit in self.constraints:
            values = limit.fun(x)
            is_free &= (ops.minimum(values - limit.lb, limit.ub - values) > _ACTIVE).all()
        # Adding nothing that depends on the constraints makes a derivative by them reach the checks below.
        touch = lambda x: sum(0 * limit.fun(x).sum() for limit in self.constraints)
        traced = closure(lambda x: [residual(x) + touch(x)], x)

        def solve(matvec: Closure, b: Tensor) -> Tensor:
            message = "a solution has no derivative here while a constraint is active. Bounds may be active."
            b = required(b, is_free, message, GradientError)
            step = solve_any(
                linearised(lambda x: traced(x)[0], x), required(traced(x)[0], is_free, message, GradientError)
            )
            message = (
                "SciPy has stopped at a point that is not stationary, so that has no derivative. Lower its tolerance."
            )
            is_stationary = abs(step).max() <= _STATIONARY * ops.maximum(abs(x).max(), 1)
            return solve_any(lambda v: matvec(v)[0], required(b, is_stationary, message, ConvergenceError))

        return as_root(x, traced, solve)


def _one_result(f: Closure, x: Tensor) -> Tensor:
    return Closure(f.graph, list(map(operand, f.parameters)))(x)[0]
