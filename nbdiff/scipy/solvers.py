"""`minimize` and `least_squares`, which work out what derivatives the method needs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from nbdiff.core.recorder import EAGER, current
from nbdiff.scipy.optimum import Optimum, robust_cost
from nbdiff.scipy.problem import Function, Problem, bind
from nbdiff.sparse.derivatives import sparse_jacobian
from nbdiff.transforms.functional import hessian, hvp, jacobian, value_and_grad
from nbdiff.transforms.trees import ravel_tree

_DERIVATIVE_FREE = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_TAKES_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr", "custom"}
_TAKES_MATRIX = {"dogleg", "trust-exact", "custom"}
_LATER_ARGUMENTS = (
    "ftol xtol gtol x_scale loss f_scale diff_step tr_solver tr_options jac_sparsity max_nfev verbose".split()
)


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


def _minimized(
    problem: Problem,
    fun: Function,
    args: Any,
    method: Any,
    derivatives: tuple[Any, Any, Any],
    bounds: Any,
    constraints: Sequence[Any],
    *settings: Any,
) -> optimize.OptimizeResult:
    """SciPy's own result. `fun` has its arguments bound, and the settings are `tol`, `callback` and `options`."""
    (jac, hess, hessp), (tol, callback, options) = derivatives, settings
    name = "custom" if callable(method) else str(method).lower()
    hess, hessp = problem.own(hess, args), problem.own(hessp, args)
    if hess is None and hessp is None:
        objective = problem.scalar((lambda x: fun(x)[0]) if jac is True else fun)
        hess = problem.for_scipy(hessian(objective)) if name in _TAKES_MATRIX else None
        hessp = problem.for_scipy(hvp(objective)) if name in _TAKES_PRODUCTS else None
    constraints = [problem.constraint(given, name == "trust-constr") for given in constraints]
    fun, jac = _first_order(problem, fun, jac, args, name)
    bounds, callback = problem.bounds(bounds), problem.callback(callback)
    start = problem.initial
    return optimize.minimize(fun, start, (), method, jac, hess, hessp, bounds, constraints, tol, callback, options)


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
    The result's `x` and `fun` are differentiable by all that `fun` and the bounds depend on.
    """
    args = args if isinstance(args, tuple) else (args,)
    if isinstance(constraints, dict | optimize.NonlinearConstraint | optimize.LinearConstraint):
        constraints = [constraints]
    problem, fun, constraints = Problem(x0, jit), bind(fun, args), list(constraints or ())
    solve = partial(
        _minimized, problem, fun, args, method, (jac, hess, hessp), bounds, constraints, tol, callback, options
    )
    if current() is EAGER:
        return problem.result(solve())

    def solve_flat(inner: Problem, objective: Function, box: Any, *limits: Any) -> optimize.OptimizeResult:
        return _minimized(inner, objective, (), method, (None,) * 3, box, limits, tol, None, options)

    objective = problem.scalar((lambda x: fun(x)[0]) if jac is True else fun)
    limits = list(map(problem.limit, constraints))
    found, x = Optimum(problem, objective, lambda value: value, problem.sides(bounds), limits).find(solve, solve_flat)
    return found if x is None else optimize.OptimizeResult(found, fun=objective(x))


def _fitted(
    problem: Problem, residuals: Function, jac: Any, bounds: Any, method: str, **options: Any
) -> optimize.OptimizeResult:
    sparsity, is_dense = options.get("jac_sparsity"), method == "lm" or options.get("tr_solver") == "exact"
    if jac is None and sparsity is not None and not is_dense:
        compressed = sparse_jacobian(residuals, sparsity=sparsity)
        jac = lambda vector: compressed(vector).to_scipy()
    jac = jac or problem.for_scipy(jacobian(residuals))
    return optimize.least_squares(problem.for_scipy(residuals), problem.initial, jac, bounds, method, **options)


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
    named = dict(zip(_LATER_ARGUMENTS, settings, strict=False)) | options
    if len(named) < len(settings) + len(options):
        raise TypeError("least_squares got too many arguments, or one of them twice")
    if "x_scale" in named:
        named["x_scale"] = problem.per_element(named["x_scale"], "x_scale")

    def solve() -> optimize.OptimizeResult:
        box = bounds if isinstance(bounds, optimize.Bounds) else [problem.per_element(x, "each bound") for x in bounds]
        followed = {"callback": problem.callback(named["callback"])} if "callback" in named else {}
        return _fitted(problem, residuals, problem.own(jac, args, kwargs), box, method, **named | followed)

    def solve_flat(inner: Problem, flat: Function, box: Any) -> optimize.OptimizeResult:
        others = {name: value for name, value in named.items() if name != "callback"}
        return _fitted(inner, flat, None, box or (-np.inf, np.inf), method, **others)

    if current() is EAGER:
        return problem.result(solve())
    cost = partial(robust_cost, named.get("loss", "linear"), named.get("f_scale", 1.0))
    found, x = Optimum(problem, residuals, cost, problem.two_sides(bounds), []).find(solve, solve_flat)
    if x is None:
        return found
    found.update(fun=(values := residuals(x)), cost=cost(values))
    if named.get("loss", "linear") == "linear" and named.get("jac_sparsity") is None:
        found.update(jac=jacobian(residuals)(x))
    return found
