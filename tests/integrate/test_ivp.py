import numba
import numpy as np
import pytest
import scipy.integrate
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.integrate import solve_ivp
from support.derivatives import assert_same_derivatives

TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def lotka_volterra(t, y, a, b):
    return [a * y[0] - y[0] * y[1] + 0.1 * np.sin(t), y[0] * y[1] - b * y[1]]


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau"])
def test_each_method_agrees_with_scipy_in_both_directions(method):
    for span in (0, 6), (6, 1):
        given = {"t_eval": np.linspace(*span, 41), "args": (1.5, 3.0)}
        expected = scipy.integrate.solve_ivp(lotka_volterra, span, [1, 2], "DOP853", **given, rtol=1e-12, atol=1e-12)
        found = solve_ivp(lotka_volterra, span, [1, 2], method, **given, **TIGHT)
        assert_allclose(found.t, expected.t)
        assert_allclose(found.y, expected.y, rtol=3e-7)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_derivatives_by_the_start_the_parameters_and_the_times(method):
    def logistic(p):
        slope = lambda t, y: p[1] * t * y * (1 - y)
        return solve_ivp(slope, (p[2], 3), p[:1], method, nd.stack([p[3], 2 * p[3]]), **TIGHT).y.prod()

    exact = lambda p: (
        1 / (1 + (1 / p[0] - 1) * nd.exp(-p[1] * ((p[3] * np.array([1, 2])) ** 2 - p[2] ** 2) / 2))
    ).prod()
    assert_same_derivatives(logistic, exact, [0.2, 0.9, 0.3, 1.1], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("method", ["RK45", "DOP853", "Radau"])
def test_derivatives_are_accurate_where_the_solution_rests(method):
    def f(p):
        slope = lambda t, y: [y[1], -25 * nd.sin(y[0]) + p[1] * nd.cos(9 * t)]
        return solve_ivp(slope, (0, 10), [p[0], 0.0], method, rtol=1e-8, atol=1e-10).y[0, -1]

    expected = [np.cos(50), (np.cos(50) - np.cos(90)) / 56]
    assert_allclose(nd.grad(f)(np.zeros(2)), expected, rtol=1e-5)
    assert_allclose([nd.jvp(f, (np.zeros(2),), (1e-20 * v,))[1] * 1e20 for v in np.eye(2)], expected, rtol=1e-5)


def robertson(t, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [c - a, a - b - c, b]


def van_der_pol(t, y, k):
    return [y[1], k[0] * (1 - y[0] ** 2) * y[1] - y[0]]


def by_sensitivity_equations(f, times, y0, k):
    """The derivatives of the first unknown by the logarithms of `k`. Complex steps give the products."""

    def both(t, z):
        y, *tangents = z.reshape(-1, len(y0))
        moved = [np.imag(f(t, y + 1e-30j * v, k * (1 + 1e-30j * e))) * 1e30 for v, e in zip(tangents, np.eye(len(k)))]
        return np.concatenate([f(t, y, k), *moved])

    start = np.r_[y0, np.zeros(len(k) * len(y0))]
    # At any tolerance, LSODA's derivatives are off by up to 3e-5 after one of van der Pol's jumps.
    found = scipy.integrate.solve_ivp(both, (0, times[-1]), start, "Radau", times, rtol=1e-10, atol=1e-14)
    return found.y[len(y0) :: len(y0)].T


@pytest.mark.parametrize(
    "f, times, y0, k",
    [
        (robertson, np.logspace(-2, 6, 5), [1.0, 0, 0], np.array([0.04, 3e7, 1e4])),
        (van_der_pol, np.array([500.0, 1200, 2000]), [2.0, 0], np.array([1000.0])),
    ],
)
def test_stiff_problems_match_their_sensitivity_equations(f, times, y0, k):
    first = lambda logs: solve_ivp(
        f, (0, times[-1]), y0, "Radau", times, args=(nd.exp(logs),), rtol=1e-8, atol=1e-12
    ).y[0]
    expected = by_sensitivity_equations(f, times, y0, k)
    assert_allclose(nd.jacobian(first)(np.log(k)), expected, rtol=1e-5, atol=1e-9)
    assert_allclose(nd.grad(lambda logs: first(logs).sum())(np.log(k)), expected.sum(0), rtol=1e-5)


def test_a_stiff_solution_is_accurate_between_its_steps():
    times = np.linspace(0, 10, 101)
    found = solve_ivp(
        lambda t, y: -1e7 * (y - nd.sin(t)) + nd.cos(t), (0, 10), [0.0], "Radau", times, rtol=1e-6, atol=1e-6
    )
    assert_allclose(found.y[0], np.sin(times), atol=1e-5)


@pytest.mark.parametrize("n", [12, 400])
def test_the_method_of_lines_with_a_dense_and_a_sparse_jacobian(n):
    mode = np.exp(2j * np.pi * np.arange(n) / n)

    def f(p):
        slope = lambda t, u: p[0] * n * n * (nd.roll(u, 1) - 2 * u + nd.roll(u, -1)) + p[1] * n * (nd.roll(u, 1) - u)
        return solve_ivp(slope, (0, 0.1), mode.real, "Radau", rtol=1e-7, atol=1e-9).y[1, -1]

    rate = lambda p: p[0] * n * n * (2 * mode[1].real - 2) + p[1] * n * (1 / mode[1] - 1)
    p = np.array([0.2, 1.0])
    assert_allclose(nd.grad(f)(p), nd.grad(lambda p: (mode[1] * nd.exp(0.1 * rate(p))).real)(p), rtol=1e-5)


def test_a_long_run_is_reversed_from_checkpoints():
    f = lambda w: (
        solve_ivp(lambda t, y: [y[1], -w * w * y[0]], (0, 600), [1.0, 0], t_eval=[0, 0, 250, 600], **TIGHT).y[0].sum()
    )
    assert_allclose(nd.grad(f)(1.5), -250 * np.sin(375) - 600 * np.sin(900), rtol=1e-5)


def ball(p, end=10.0):
    ground = lambda t, y: y[0] - p[2]
    ground.terminal, ground.direction = True, -1
    return solve_ivp(lambda t, y: [y[1], -p[1]], (0, end), [p[0], 1.0], events=ground, **TIGHT)


def test_the_impact_of_a_ball():
    speed = lambda p: nd.sqrt(1 + 2 * p[1] * (p[0] - p[2]))
    f = lambda p: (found := ball(p)).t_events[0][0] * found.y_events[0][0, 1] + found.t[-1]
    assert_same_derivatives(f, lambda p: (1 + speed(p)) / p[1] * (1 - speed(p)), [5.0, 9.8, 0.5], 1e-6, 1e-8)


def test_an_event_that_does_not_happen():
    found = ball([5.0, 9.8, 0.5], 0.5)
    assert found.status == 0 and np.isnan(found.t_events[0]).all()
    assert_allclose(nd.grad(lambda end: ball([5.0, 9.8, 0.5], end).y[0, -1])(0.5), 1 - 4.9)


def test_the_earliest_event_ends_the_run_at_its_count():
    crossing, late = lambda t, y: y[0], lambda t, y: t - 5
    crossing.terminal, late.terminal = 2, True
    found = solve_ivp(lambda t, y: [y[1], -y[0]], (0, 9), [1, 0], t_eval=[1, 8], events=[late, crossing], **TIGHT)
    assert_allclose(found.t, [1, 1.5 * np.pi])
    assert_allclose(nd.concat(found.t_events), [np.nan, 1.5 * np.pi])


def test_structures_complex_numbers_and_float32():
    def f(w):
        slope = lambda t, y: {"z": 1j * w * y["z"], "m": -y["m"] * w.real}
        y = solve_ivp(slope, (0, 1), {"z": 1 + 0j, "m": np.ones((2, 3), "f4")}, rtol=1e-5, atol=1e-7).y
        assert (y["m"].shape, y["m"].dtype, y["z"].shape) == ((2, 3, 2), "f4", (2,))
        return y["z"][-1].imag + y["m"][0, 0, -1]

    assert_allclose(nd.grad(f)(2 + 1j), nd.grad(lambda w: nd.exp(1j * w).imag + nd.exp(-w.real))(2 + 1j), rtol=1e-3)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_the_slope_may_be_njit_code(method):
    decay = numba.njit(lambda t, y, k: -k * y * y)
    f = lambda k: solve_ivp(decay, (0, 2), [1.0], method, args=(k,), **TIGHT).y[0, -1]
    assert_allclose(nd.jit(nd.value_and_grad(f))(1.5), [1 / 4, -2 / 16], rtol=1e-6)


def test_a_kink_is_differentiated_and_a_jump_is_refused():
    end = lambda slope: lambda a: solve_ivp(slope(a), (0, 2), [0.0], **TIGHT).y[0, -1]
    assert_allclose(nd.grad(end(lambda a: lambda t, y: nd.where(t > a, t - a, 0)))(0.5), -1.5, rtol=1e-5)
    assert_allclose(nd.grad(end(lambda a: lambda t, y: nd.where(t > 0.7, a, 0)))(0.5), 1.3, rtol=1e-5)
    for jumps in (
        end(lambda a: lambda t, y: nd.where(t > a, 1.0, 0)),
        end(lambda a: lambda t, y: nd.where(y > 0.3, 1.0, a)),
    ):
        with pytest.raises(nd.GradientError, match="jumps"):
            nd.grad(jumps)(0.5)
        with pytest.raises(nd.GradientError, match="jumps"):
            nd.jvp(jumps, (0.5,), (1.0,))


def test_an_empty_span():
    assert nd.value_and_grad(lambda y: solve_ivp(lambda t, y: y, (1, 1), y).y.sum())(2.0) == (4, 2)


@pytest.mark.parametrize(
    "changed, kind, words",
    [
        ({"t_span": (0, 2)}, nd.ConvergenceError, "too short"),
        ({"y0": [np.nan]}, nd.ConvergenceError, "NaN"),
        ({"max_steps": 1}, nd.ConvergenceError, "max_steps"),
        ({"t_eval": [0.2, 0.1]}, ValueError, "in order"),
        ({"t_eval": [0.7]}, ValueError, "within"),
        ({"t_span": (0, np.nan)}, ValueError, "finite"),
        ({"atol": -1.0}, ValueError, "negative"),
        ({"method": "Euler"}, ValueError, "RK45"),
        ({"events": lambda t, y: y[0]}, ValueError, "terminal"),
        ({"f": lambda t, y: np.ones(3)}, ValueError, "shape"),
        ({"f": lambda t, y: 1j * y}, TypeError, "complex"),
    ],
)
def test_failures_are_errors(changed, kind, words):
    with pytest.raises(kind, match=words):
        solve_ivp(**{"f": lambda t, y: y * y, "t_span": (0, 0.5), "y0": [1.0]} | changed)


def test_a_sweep_over_a_float_compiles_once(monkeypatch):
    from nbdiff.compiler import executable

    end = lambda k: solve_ivp(lambda t, y: -k * y, (0, 1), [1.0], **TIGHT).y[0, -1]
    found = []
    for k in 0.5, 0.6, 0.7:
        found.append(end(k))
        monkeypatch.setattr(executable, "Schedule", None)
    assert_allclose(found, np.exp([-0.5, -0.6, -0.7]))


def test_an_event_may_end_an_endless_span():
    half = lambda t, y: y[0] - 0.5
    half.terminal = True
    f = lambda k: solve_ivp(lambda t, y: -k * y, (0, np.inf), [1.0], "Radau", events=half, **TIGHT).t[-1]
    assert_allclose(nd.value_and_grad(f)(1.0), [np.log(2), -np.log(2)], rtol=1e-7)
