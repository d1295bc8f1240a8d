import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

import nbdiff as nd
from support.derivatives import assert_same_derivatives


def bisect(f, _):
    def halve(ends, _):
        middle = (ends[0] + ends[1]) / 2
        return (nd.where(f(middle) > 0, ends[0], middle), nd.where(f(middle) > 0, middle, ends[1])), None

    return nd.scan(halve, (np.float64(0), np.float64(10)), length=60)[0][0]


@numba.njit
def bisect_in_numba(f, x0):
    low, high = 0.0, 10.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if f(middle) > 0 else (middle, high)
    return low


@pytest.mark.parametrize(
    "solve, tangent_solve",
    [
        (bisect, None),
        (bisect_in_numba, lambda g, y: y / g(1.0)),
        (lambda f, x0: scipy.optimize.brentq(f, 0, 10, xtol=1e-14), lambda g, y: float(y) / float(g(1.0))),
    ],
    ids=["arrays", "njit", "scipy"],
)
def test_a_custom_root_has_the_derivatives_of_the_solution(solve, tangent_solve):
    f = lambda p: nd.custom_root(lambda x: x**3 * p[0] - p[1], 1.0, solve, tangent_solve)
    assert_same_derivatives(f, lambda p: (p[1] / p[0]) ** (1 / 3), [2.0, 5.0])


MATRIX = np.array([[4.0, 1, 0], [-2, 5, 1], [1, 0, 3]])
system = lambda p: (MATRIX + nd.outer(p, p[::-1] ** 2), nd.sin(p))
loss = lambda x: (x**2 * np.arange(1, 4)).sum()


@pytest.mark.parametrize("transposes", [True, False])
def test_a_linear_solver_of_scipys_may_capture_its_matrix(transposes):
    def f(p):
        a, b = system(p)
        back = (lambda _, b: scipy.linalg.solve(a.T, b)) if transposes else None
        return loss(nd.custom_linear_solve(lambda x: a @ x, b, lambda _, b: scipy.linalg.solve(a, b), back))

    assert_same_derivatives(f, lambda p: loss(nd.linalg.solve(*system(p))), [0.3, 0.5, 0.7])


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_complex_linear_system(symmetric):
    def parts(p):
        a, b = system(p)
        return (a + a.T if symmetric else a) * (1 + 1j * p[0]) + 1j * np.eye(3), b + 1j

    def f(p):
        a, b = parts(p)
        solve = lambda matvec, b: nd.linalg.solve(nd.vmap(matvec, out_axes=1)(np.eye(3) + 0j), b)
        return loss(nd.custom_linear_solve(lambda x: a @ x, b, solve, None if symmetric else solve, symmetric)).imag

    p = np.array([0.3, 0.5, 0.7])
    assert_allclose(nd.grad(f)(p), nd.grad(lambda p: loss(nd.linalg.solve(*parts(p))).imag)(p))


def test_a_tangent_solver_that_ignores_its_map_is_transposed_or_refused():
    root = lambda solve: (
        lambda b: loss(nd.custom_root(lambda x: MATRIX @ x - b, b, lambda *_: nd.linalg.solve(MATRIX, b), solve))
    )
    expected = nd.grad(lambda b: loss(nd.linalg.solve(MATRIX, b)))(np.ones(3))
    assert_allclose(nd.grad(root(lambda g, y: nd.linalg.solve(MATRIX, y)))(np.ones(3)), expected)
    with pytest.raises(nd.GradientError, match="transposed"):
        nd.grad(root(lambda g, y: scipy.linalg.solve(MATRIX, y)))(np.ones(3))


@pytest.mark.parametrize("matvec", [lambda x: x * x, lambda x: x + 1])
def test_a_map_that_is_not_linear_is_refused(matvec):
    with pytest.raises(ValueError, match="must be linear"):
        nd.custom_linear_solve(matvec, np.ones(2), lambda _, b: b)


KEPLER = {
    "root": lambda f, mean, e: nd.optimize.root(f, 0.0, args=(mean, e)),
    "root_scalar": lambda f, mean, e: nd.optimize.root_scalar(f, (0, np.pi), args=(mean, e)),
    "fixed_point": lambda f, mean, e: nd.optimize.fixed_point(lambda x: mean + e * nd.sin(x), 0.0),
}


@pytest.mark.parametrize("solve", KEPLER.values(), ids=KEPLER)
def test_keplers_equation(solve):
    """The mean anomaly is made from an eccentric one, which the solver must then give back."""
    kepler = lambda x, mean, e: x - e * nd.sin(x) - mean
    f = lambda p: nd.exp(solve(kepler, p[0] - p[1] * nd.sin(p[0]), p[1]) * p[1])
    assert_same_derivatives(f, lambda p: nd.exp(p[0] * p[1]), [1.2, 0.6])


def test_the_unknowns_may_be_a_structure_with_complex_parts(mode):
    def f(a):
        equations = lambda x: {"z": x["z"] ** 2 - a * 1j, "v": x["v"] * abs(x["z"]) - np.array([1.0, 2.0])}
        found = nd.optimize.root(equations, {"z": 1 + 1j, "v": [1, 1]})
        return found["z"].imag + found["v"].sum()

    assert_allclose(mode(nd.value_and_grad(f))(2.0), nd.value_and_grad(lambda a: nd.sqrt(a / 2) + 3 / nd.sqrt(a))(2.0))


def test_a_large_sparse_system_is_solved_as_one():
    n = 20_000
    exact = np.sin(np.arange(n) / 50)
    left = lambda u: 3 * u - nd.roll(u, 1) - 0.5 * nd.roll(u, -1) + u**3
    f = lambda a: nd.optimize.root(lambda u: left(u) - left(a * exact), np.zeros(n)) @ exact
    assert_allclose(nd.value_and_grad(f)(1.5), np.array([1.5, 1]) * (exact @ exact))


@pytest.mark.parametrize(
    "solve, expected",
    [
        (lambda: nd.optimize.root(nd.arctan, 20.0), 0),
        (lambda: nd.optimize.root(lambda x: nd.exp(x) - 1 + x * 0.1, 1.0), 0),
        (lambda: nd.optimize.root(lambda x: x * x - 1e-20, 1e-11) * 1e10, 1),
        (lambda: nd.optimize.root(lambda x: x * x - 1e-40, 1.0) * 1e20, 1),
        (lambda: nd.optimize.root(lambda x: x * x - np.array([2, 1e-22]), [1, 1e-12]) * [1, 1e11], [2**0.5, 1]),
        (
            lambda: nd.optimize.root(lambda x: [nd.exp(x[0] + x[1]) - 3, 3 * x[1] + nd.exp(x[0]) - 3], [np.log(3), 0]),
            [np.log(3), 0],
        ),
        (lambda: nd.optimize.root(lambda x: x**3, 1.0), 0),
        (lambda: nd.optimize.root(lambda x: nd.log(x) - 1, 50.0), np.e),
        (lambda: nd.optimize.root(lambda x: x * x - 2, np.float32(1)), np.float32(2**0.5)),
        (lambda: nd.optimize.root_scalar(lambda x: x**3, (-1, 2)), 0),
        (lambda: nd.optimize.root_scalar(lambda x: x - 1, (1, 2)), 1),
        (lambda: nd.optimize.root_scalar(lambda x: nd.cbrt(x - 0.3), (2, 0)), 0.3),
        (lambda: nd.optimize.fixed_point(lambda x: 0.99999 * x + 1, 0.0), 1e5),
    ],
)
def test_awkward_roots(solve, expected):
    assert_allclose(solve(), expected, rtol=1e-7, atol=1e-14)


@pytest.mark.parametrize(
    "solve, kind",
    [
        (lambda a: nd.optimize.root(lambda x: x * x + a, 0.7), (nd.ConvergenceError, np.linalg.LinAlgError)),
        (lambda a: nd.optimize.root(lambda x: nd.exp(x * a), 0.0), nd.ConvergenceError),
        (lambda a: nd.optimize.root(lambda x: nd.sqrt(x) + a, 1.0), nd.ConvergenceError),
        (lambda a: nd.optimize.root(lambda x: nd.log(x - a), 0.0), nd.ConvergenceError),
        (lambda a: nd.optimize.root_scalar(lambda x: x + a, (0, 1)), ValueError),
        (lambda a: nd.optimize.root_scalar(lambda x: nd.tan(x * a), (1, 2)), nd.ConvergenceError),
        (lambda a: nd.optimize.root_scalar(lambda x: nd.where(x < a, -1.0, 1.0), (0, 3)), nd.ConvergenceError),
        (lambda a: nd.optimize.fixed_point(lambda x: x + a, 0.0), np.linalg.LinAlgError),
    ],
)
def test_no_solution_is_an_error_even_if_only_the_gradient_is_wanted(solve, kind):
    with pytest.raises(kind):
        nd.jit(nd.grad(solve))(1.0)
