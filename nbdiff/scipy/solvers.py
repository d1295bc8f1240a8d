"""`minimize` and `least_squares`, which work out what derivatives the method needs."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from nbdiff.scipy.problem import Function, Problem, bind
from nbdiff.transforms.functional import hessian, hvp, jacobian, value_and_grad
from nbdiff.transforms.trees import ravel_tree

_DERIVATIVE_FREE = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_TAKES_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr", "custom"}
_TAKES_MATRIX = {"dogleg", "trust-exact", "custom"}


def _raveled(gradient: Any) -> np.ndarray:
    return np.array(ravel_tree(gradient)[0], float)


def _first_order(problem: Problem, fun: Function, jac: Any, args: Any, method: str) -> tuple[Function, Any]:
    """SciPy's `fun` and `jac`."""
    if jac is None:
        objective = problem.scalar(fun)
        if method in _DERIVATIVE_FREE:
            return problem.for_scipy(objective), None
        return problem.for_scipy(value_and_grad(objective)), True
    value, gradient = problem.own(fun), problem.own(jac, args)
    if jac is True:
        return lambda x: ((pair := value(x))[0], _raveled(pair[1])), True
    return value, (lambda x: _raveled(gradient(x))) if callable(jac) else jac


def minimize(
    fun: Function,
    x0: Any,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Function | None = None,
    options: dict[str, Any] | None = None,
    *,
    jit: bool = True,
) -> optimize.OptimizeResult:
    """`scipy.optimize.minimize`, with exact derivatives of `fun` and of the constraints wherever none is given.

    `x0` is an array, a module, a Variable or a nested structure of these, and `fun`, `callback` and the result's `x`
    get the same structure. Variables end up holding the solution. With `jit=False` everything runs eagerly.
    """
    problem, args = Problem(x0, jit), args if isinstance(args, tuple) else (args,)
    fun, name = bind(fun, args), "custom" if callable(method) else str(method).lower()
    hess, hessp = problem.own(hess, args), problem.own(hessp, args)
    if hess is None and hessp is None:
        objective = problem.scalar((lambda x: fun(x)[0]) if jac is True else fun)
        hess = problem.for_scipy(hessian(objective)) if name in _TAKES_MATRIX else None
        hessp = problem.for_scipy(hvp(objective)) if name in _TAKES_PRODUCTS else None
    if isinstance(constraints, dict | optimize.NonlinearConstraint | optimize.LinearConstraint):
        constraints = [constraints]
    constraints = [problem.constraint(given, name == "trust-constr") for given in constraints or ()]
    fun, jac = _first_order(problem, fun, jac, args, name)
    bounds, callback = problem.bounds(bounds), problem.callback(callback)
    start = problem.initial
    found = optimize.minimize(fun, start, (), method, jac, hess, hessp, bounds, constraints, tol, callback, options)
    return problem.result(found)


def least_squares(
    fun: Function,
    x0: Any,
    jac: Any = None,
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    *settings: Any,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    jit: bool = True,
    **options: Any,
) -> optimize.OptimizeResult:
    """`scipy.optimize.least_squares`, with the exact Jacobian unless `jac` is given.

    `x0` and `jit` are as for `minimize`. The residuals may have any shape, or be a nested structure.
    """
    problem = Problem(x0, jit)
    residuals = problem.vector(bind(fun, args, kwargs))
    jac = problem.for_scipy(jacobian(residuals)) if jac is None else problem.own(jac, args, kwargs)
    if not isinstance(bounds, optimize.Bounds):
        bounds = [problem.per_element(side, "each bound") for side in bounds]
    if "x_scale" in options:
        options["x_scale"] = problem.per_element(options["x_scale"], "x_scale")
    if "callback" in options:
        options["callback"] = problem.callback(options["callback"])
    fun = problem.for_scipy(residuals)
    return problem.result(optimize.least_squares(fun, problem.initial, jac, bounds, method, *settings, **options))
