"""nbdiff inside SciPy's solvers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize

import nbdiff as nd
from support.derivatives import assert_same_derivatives

START = np.array([-1.2, 1.0, 0.5])
X = np.random.default_rng(0).normal(size=(12, 2))
Y = X @ [2.0, -1.0] + 0.5 + 0.1 * np.sin(np.arange(12))
*SLOPES, INTERCEPT = np.linalg.lstsq(np.c_[X, np.ones(12)], Y)[0]

eager_and_compiled = pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])


def rosenbrock(x):
    return nd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def misfit(p):
    return X @ p["w"] + p["b"] - Y


def squared_misfit(p):
    return nd.sum(misfit(p) ** 2)


@pytest.mark.parametrize(
    "method",
    "BFGS CG L-BFGS-B TNC SLSQP Newton-CG trust-ncg trust-krylov trust-constr trust-exact dogleg Nelder-Mead".split(),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_each_method_takes_the_path_that_analytic_derivatives_give(method):
    exact = {} if method == "Nelder-Mead" else {"jac": optimize.rosen_der}
    if method in ("trust-exact", "dogleg"):
        exact["hess"] = optimize.rosen_hess
    elif method.startswith(("trust", "Newton")):
        exact["hessp"] = optimize.rosen_hess_prod
    start, options = np.array([0.8, 0.6, 0.3]), {"maxfun" if method == "TNC" else "maxiter": 4}
    found = nd.scipy.minimize(rosenbrock, start, method=method, options=options)
    expected = optimize.minimize(optimize.rosen, start, method=method, options=options, **exact)
    assert isinstance(found, optimize.OptimizeResult)
    assert type(found.x) is np.ndarray
    assert found.fun < optimize.rosen(start)
    assert_allclose(found.x, expected.x, rtol=1e-7)


def test_a_custom_method_is_offered_every_derivative():
    def inspect(fun, x, jac, hess, hessp, **_):
        return optimize.OptimizeResult(x=x, seen=(fun(x), jac(x), hess(x), hessp(x, np.ones(3, np.int8))))

    value, gradient, matrix, product = nd.scipy.minimize(rosenbrock, START, method=inspect).seen
    assert_allclose(value, optimize.rosen(START), rtol=1e-13)
    assert_allclose(gradient, optimize.rosen_der(START), rtol=1e-13)
    assert_allclose(matrix, optimize.rosen_hess(START), rtol=1e-13)
    assert_allclose(product, matrix.sum(1), rtol=1e-13)


@pytest.mark.parametrize(
    "x0",
    [
        [0, 0],
        (0.0, 0.0),
        np.zeros(2, ">f4"),
        np.zeros(4)[::2],
        pd.Series([0.0, 0.0]),
        nd.asarray(np.zeros(2)),
        np.zeros((2, 1), order="F"),
        [[0], [0]],
        0,
    ],
    ids=lambda x0: type(x0).__name__,
)
def test_a_start_in_any_form(x0):
    found = nd.scipy.minimize(lambda x: nd.sum((x - 3) ** 2), x0, jit=False).x
    assert (found.shape, found.dtype) == (np.shape(x0) or (1,), np.float64)
    assert_allclose(found, 3)


@eager_and_compiled
def test_arguments_stay_ordinary_python_values(jit):
    def loss(x, data, power):
        return nd.sum((x - data[data > 0]) ** 2, keepdims=True) if power == 2.0 else None

    assert_allclose(nd.scipy.minimize(loss, 0.0, (np.array([1.0, -5, 3]), 2.0), jit=jit).x, [2])
    assert_allclose(nd.scipy.minimize(lambda x, centre: (x - centre) ** 2, 0.0, 4.0, jit=jit).x, [4])


@eager_and_compiled
def test_pandas_columns_as_data(jit):
    found = nd.scipy.least_squares(lambda p, y: y - p[0], 0.0, args=(pd.Series(Y),), jit=jit)
    assert_allclose(found.x, [Y.mean()])


@eager_and_compiled
def test_nested_parameters(jit):
    x0 = {"w": [0, 0], "b": 0.0}
    for found in nd.scipy.minimize(squared_misfit, x0, tol=1e-9, jit=jit), nd.scipy.least_squares(misfit, x0, jit=jit):
        assert_allclose(found.x["w"], SLOPES, rtol=1e-7)
        assert_allclose(found.x["b"], INTERCEPT, rtol=1e-7)
    assert_allclose(found.jac, np.c_[np.ones(12), X])
    assert x0 == {"w": [0, 0], "b": 0.0}


def test_bounds_in_the_structure_of_the_parameters():
    x0, high = {"w": np.zeros(2), "b": 0.0}, np.array([1.0, np.inf])
    reference = optimize.lsq_linear(np.c_[X, np.ones(12)], Y, (-np.inf, [1, np.inf, np.inf]), "bvls").x
    for found in (
        nd.scipy.minimize(squared_misfit, x0, bounds={"w": (None, high), "b": None}, tol=1e-14),
        nd.scipy.minimize(squared_misfit, x0, bounds=optimize.Bounds(ub=[np.inf, *high]), tol=1e-14),
        nd.scipy.least_squares(misfit, x0, bounds=(-np.inf, {"w": high, "b": np.inf}), x_scale={"w": 1, "b": 2}),
        nd.scipy.least_squares(misfit, x0, bounds=(-np.inf, [np.inf, *high]), x_scale="jac"),
    ):
        assert_allclose([*found.x["w"], found.x["b"]], reference, rtol=1e-5)
    with pytest.raises(ValueError, match="bounds must have the structure of x0"):
        nd.scipy.minimize(squared_misfit, x0, bounds={"w": (0, 1)})


def test_one_pair_bounds_a_lone_leaf():
    loss = lambda x: nd.sum((x - np.array([-2.0, 2.0])) ** 2)
    for x0 in np.zeros(2), nd.Variable(np.zeros(2)):
        assert_allclose(nd.scipy.minimize(loss, x0, bounds=(None, 1), jit=False).x, [-2, 1], rtol=1e-5)
    assert_allclose(nd.scipy.minimize(loss, np.zeros(2), bounds=[(-1, 0), (0, 3)], jit=False).x, [-1, 2], rtol=1e-5)


def test_residuals_that_were_never_returned_are_no_perfect_fit():
    with pytest.raises(ValueError, match="not None"):
        nd.scipy.least_squares(lambda x: None, START)


@eager_and_compiled
@pytest.mark.parametrize("method", ["BFGS", "trust-ncg", "trust-exact"])
def test_variables_end_up_holding_the_solution(jit, method):
    w, frozen = nd.Variable(np.zeros(2)), nd.Variable(1.0, trainable=False)
    predict = nd.jit(lambda: X @ w)

    def loss(p):
        return nd.sum((predict() * frozen + p["b"] - Y) ** 2)

    x0 = {"w": w, "tied": w, "frozen": frozen, "b": 0.0}
    found = nd.scipy.minimize(loss, x0, method=method, tol=1e-9, jit=jit)
    assert found.x["w"] is w
    assert found.jac.shape == (3,)
    assert frozen.item() == 1
    assert_allclose([*w.numpy(), found.x["b"]], [*SLOPES, INTERCEPT], rtol=1e-7)


@eager_and_compiled
def test_a_module(jit):
    layer = nd.nn.Dense(2, 1, rng=nd.random.default_rng(0))
    found = nd.scipy.least_squares(lambda model: model(X)[:, 0] - Y, layer, jit=jit)
    assert found.x is layer
    assert layer.kernel.dtype == np.float32
    assert_allclose([*layer.kernel.numpy()[:, 0], layer.bias.item()], [*SLOPES, INTERCEPT], rtol=1e-4)


@eager_and_compiled
def test_a_variable_read_inside_scan(jit):
    rate, observed = nd.Variable(0.5), 0.8 ** np.arange(5)
    nd.scipy.least_squares(lambda _: nd.scan(lambda y, _: (rate * y, y), 1.0, length=5)[1] - observed, rate, jit=jit)
    assert_allclose(rate.item(), 0.8)


def test_an_error_leaves_the_variables_alone():
    w, calls = nd.Variable(START), []

    def loss(w):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return rosenbrock(w)

    with pytest.raises(KeyboardInterrupt):
        nd.scipy.minimize(loss, w, jit=False)
    with pytest.raises(nd.GradientError, match="assigns to a Variable that SciPy is optimizing"):
        nd.scipy.minimize(lambda w: rosenbrock(w.assign(w / 2)), w)
    assert_array_equal(w.numpy(), START)


@pytest.mark.parametrize("method", [None, "trust-constr", "COBYLA"])
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "circle",
    [
        {"type": "ineq", "fun": lambda x, radius: radius**2 - nd.sum(x * x), "args": (1.0,)},
        [optimize.NonlinearConstraint(lambda x: nd.sum(x * x), -np.inf, 1), optimize.LinearConstraint([1, 1], -9, 9)],
    ],
    ids=["dict", "objects"],
)
def test_constraints(method, circle):
    found = nd.scipy.minimize(lambda x: 3 * x[0] + 4 * x[1], [0.1, 0], method=method, constraints=circle, tol=1e-10)
    assert_allclose(found.x, [-0.6, -0.8], atol=1e-4)


def test_constraints_get_exact_derivatives():
    def curve(x):
        return [x[0] * x[1] - 1, x[2] ** 3 - x[0]]

    analytic = optimize.NonlinearConstraint(
        curve,
        0,
        0,
        lambda x: [[x[1], x[0], 0], [-1, 0, 3 * x[2] ** 2]],
        lambda x, v: np.array([[0, v[0], 0], [v[0], 0, 0], [0, 0, 6 * x[2] * v[1]]]),
    )
    settings = {"x0": [2.0, 1.0, 0.5], "method": "trust-constr", "options": {"maxiter": 5}}
    exact = {"jac": optimize.rosen_der, "hessp": optimize.rosen_hess_prod}
    expected = optimize.minimize(optimize.rosen, constraints=analytic, **exact, **settings)
    for constraint in {"type": "eq", "fun": curve}, analytic:
        assert_allclose(nd.scipy.minimize(rosenbrock, constraints=constraint, **settings).x, expected.x, rtol=1e-9)


def test_derivatives_that_are_given_are_used():
    def with_gradient(p):
        return optimize.rosen(p["x"]), {"x": optimize.rosen_der(p["x"])}

    expected = optimize.minimize(optimize.rosen, START, jac=optimize.rosen_der).x
    assert_array_equal(nd.scipy.minimize(optimize.rosen, START, jac=optimize.rosen_der).x, expected)
    assert_array_equal(nd.scipy.minimize(with_gradient, {"x": START}, jac=True).x["x"], expected)
    doubled = nd.scipy.least_squares(lambda x, shift: x - shift, [1.0], lambda x, shift: [[2.0]], kwargs={"shift": 1})
    assert doubled.jac == 2


def test_callbacks_see_the_structure_and_can_stop_the_search():
    seen, x0 = [], {"w": np.zeros(2), "b": 0.0}
    found = nd.scipy.minimize(squared_misfit, x0, callback=lambda p: seen.append(p))
    assert len(seen) == found.nit
    assert_array_equal(seen[-1]["w"], found.x["w"])

    def stop(intermediate_result):
        assert_allclose(squared_misfit(intermediate_result.x), intermediate_result.fun)
        raise StopIteration

    assert nd.scipy.minimize(squared_misfit, x0, callback=stop).nit == 1


@pytest.mark.parametrize("method", ["trf", "dogbox", "lm"])
def test_least_squares_with_structured_residuals(method):
    def residuals(x):
        return {"a": 10 * (x[1:] - x[:-1] ** 2), "b": (1 - x[:-1]).reshape(2, 1)}

    found = nd.scipy.least_squares(residuals, START, method=method)
    assert_allclose(found.x, 1)
    assert_allclose(found.jac, [[-20, 10, 0], [0, -20, 10], [-1, 0, 0], [0, -1, 0]])


@pytest.mark.parametrize("solve", [nd.scipy.minimize, nd.scipy.least_squares])
def test_a_tracing_error_offers_the_eager_way(solve):
    def branching(x):
        return (x[0] - 2) ** 2 if x[0] > 0 else 4 - 4 * x[0]

    with pytest.raises(nd.TracingError, match="jit=False"):
        solve(branching, [-1.0])
    assert_allclose(solve(branching, [-1.0], jit=False).x, 2, atol=1e-2)


@pytest.mark.parametrize(
    ("fun", "x0", "options", "error", "message"),
    [
        (lambda x: x, START, {}, ValueError, r"must return a scalar, not an array of shape \(3,\)"),
        (lambda x: None, START, {}, ValueError, "must return a scalar, not NoneType"),
        (rosenbrock, [], {}, ValueError, "nothing to optimize"),
        (rosenbrock, [1j], {}, TypeError, "complex128"),
        (rosenbrock, {"name": "text"}, {}, TypeError, "cannot optimize parameters"),
        (rosenbrock, nd.Variable([1, 2], name="n"), {}, TypeError, "Variable 'n' of dtype int64"),
        (3, START, {}, TypeError, "expected a function"),
        (rosenbrock, START, {"constraints": {"fun": abs}}, ValueError, "'eq' or 'ineq'"),
        (rosenbrock, START, {"constraints": {"fun": lambda x: None, "type": "eq"}}, ValueError, "not None"),
        (rosenbrock, START, {"method": "guess"}, ValueError, "Unknown solver"),
    ],
)
def test_bad_problems_are_named(fun, x0, options, error, message):
    with pytest.raises(error, match=message):
        nd.scipy.minimize(fun, x0, **options)


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "CG", "TNC", "SLSQP", "Newton-CG", "trust-constr"])
def test_scipy_itself_takes_a_compiled_gradient(method):
    bowl = nd.jit(nd.value_and_grad(lambda x: nd.sum(np.array([1.0, 3]) * (x - np.array([1.0, -2])) ** 2)))
    assert_allclose(optimize.minimize(bowl, np.zeros(2), jac=True, method=method).x, [1, -2], atol=1e-4)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_solve_ivp_takes_a_compiled_jacobian(method):
    stiff = np.array([[-1000.0, 999], [0, -1]])

    def slope(t, y):
        return stiff @ y

    jac = nd.jit(nd.jacobian(slope, argnums=1))
    found = integrate.solve_ivp(nd.jit(slope), (0, 1), [2.0, 1.0], method, jac=jac, rtol=1e-7, atol=1e-9)
    assert found.njev > 0
    assert_allclose(found.y[:, -1], np.exp(-1), rtol=1e-5)


def assert_same_slopes(f, reference, p):
    assert_same_derivatives(f, reference, p, rtol=1e-5, atol=1e-6)


def test_a_minimum_has_derivatives():
    def f(p):
        found = nd.scipy.minimize(
            lambda x: nd.exp(x["a"]) - p[0] * x["a"] + (x["b"] - p[1] * x["a"]) ** 2, {"a": 0.0, "b": 0.0}, tol=1e-10
        )
        return found.x["b"] * found.fun

    assert_same_slopes(f, lambda p: p[1] * nd.log(p[0]) * (p[0] - p[0] * nd.log(p[0])), [2.0, 3.0])


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP"])
def test_a_minimum_moves_with_the_bound_that_holds_it(method):
    def f(p):
        bowl = lambda x: (x[0] - 5 * p[0]) ** 2 + (x[1] - p[0] * x[0]) ** 2
        return nd.scipy.minimize(bowl, [0.0, 0.0], method=method, bounds=[(None, p[1]), (0, None)], tol=1e-14).x[1]

    assert_same_slopes(f, lambda p: p[0] * p[1], [2.0, 3.0])


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf)])
def test_a_fit_has_derivatives_by_its_data(bounds):
    t = np.arange(1.0, 4)
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)

    def f(y):
        found = nd.scipy.least_squares(lambda x, y: nd.exp(x) * t - y, 1.0, bounds=bounds, args=(y,), **tight)
        return found.x[0] + found.cost + found.jac.sum()

    def exact(y):
        slope = y @ t / (t @ t)
        return nd.log(slope) + ((slope * t - y) ** 2).sum() / 2 + slope * t.sum()

    assert_same_slopes(f, exact, [2.0, 3.0, 7.0])


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_fit_has_the_derivative_of_its_own_loss(loss):
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    f = lambda y: nd.scipy.least_squares(
        lambda x: x - y * np.array([0, 0.3, 0.5, 4]), 0.3, loss=loss, f_scale=0.7, **tight
    ).x[0]
    assert_allclose(nd.grad(f)(1.0), (f(1.001) - f(0.999)) / 0.002, rtol=1e-3)


def test_a_solution_that_is_not_stationary_has_no_derivative():
    def f(a, **options):
        return nd.scipy.minimize(lambda x: (x[0] - a) ** 4 + (x[0] - a) ** 2, [9.0], **options).x[0]

    assert_allclose(nd.grad(f)(2.0, constraints={"type": "ineq", "fun": lambda x: x[0]}), 1, rtol=1e-5)
    for options in {"constraints": {"type": "ineq", "fun": lambda x: x[0] - 3}}, {"options": {"maxiter": 1}}:
        with pytest.raises(nd.Error, match=r"constraint|stationary"):
            nd.grad(f)(2.0, **options)
    with pytest.raises(nd.GradientError, match="constraint"):
        nd.grad(lambda a: f(2.0, constraints={"type": "eq", "fun": lambda x: x[0] - a}))(2.0)


def test_a_solve_that_nothing_tracked_reaches_gives_plain_arrays():
    with nd.GradientTape():
        assert type(nd.scipy.minimize(lambda x: x @ x, np.ones(2)).x) is np.ndarray


def test_jac_sparsity_gives_a_sparse_jacobian():
    n = 2000
    sparsity = scipy.sparse.diags_array([1, 1], offsets=[0, 1], shape=(n - 1, n), dtype=int)
    found = nd.scipy.least_squares(lambda x: x[1:] ** 3 + x[:-1] - 2, np.full(n, 1.2), jac_sparsity=sparsity)
    assert scipy.sparse.issparse(found.jac) and found.cost < 1e-12
