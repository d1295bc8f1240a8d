import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nbdiff as nd


def test_a_callback_takes_and_gives_structures(mode):
    def python(pair, label):
        assert label == "both" and type(pair["x"]) is np.ndarray
        return np.sort(pair["x"]), {"count": len(pair["x"]) * pair["scale"]}

    f = mode(lambda x, s: nd.pure_callback(python, (x, {"count": 0.0}), {"x": x * 2, "scale": s}, "both"))
    for scale in 1.5, 2.5:
        ordered, rest = f(nd.asarray([3.0, 1.0]), scale)
        assert ordered.tolist() == [2, 6] and rest["count"] == 2 * scale


def test_a_callback_gets_derivatives_from_a_rule(mode):
    @nd.custom_jvp
    def sine_integral(x):
        return nd.pure_callback(lambda x: scipy.special.sici(x)[0], x, x)

    sine_integral.defjvp(lambda x, t: (sine_integral(*x), t[0] * nd.sin(x[0]) / x[0]))
    x = np.array([0.5, 2.0])
    values, slopes = mode(nd.vmap(nd.value_and_grad(sine_integral)))(x)
    assert_allclose(values, scipy.special.sici(x)[0])
    assert_allclose(slopes, np.sin(x) / x)


def test_a_callback_without_a_rule_has_no_derivative(mode):
    f = lambda x: nd.pure_callback(np.sin, x, x)
    with pytest.raises(nd.GradientError, match="custom_jvp"):
        mode(nd.grad(f))(1.0)
    with pytest.raises(nd.GradientError, match="custom_jvp"):
        mode(lambda x: nd.jvp(f, (x,), (x,)))(1.0)


@pytest.mark.parametrize(
    "python, kind, words",
    [
        (lambda x: x[:1], TypeError, "result_like has"),
        (lambda x: x * 1j, TypeError, "complex"),
        (lambda x: {}[3], KeyError, "3"),
    ],
)
def test_what_goes_wrong_in_a_callback_is_raised_and_updates_nothing(mode, python, kind, words):
    total = nd.Variable(np.zeros(2))
    with pytest.raises(kind, match=words):
        mode(lambda x: total.assign_add(nd.pure_callback(python, x, x)))(nd.ones(2))
    assert total.tolist() == [0, 0]


def talkative(x):
    nd.debug_print("start {x:.1f}", x=x)

    def one_round(carry, i):
        nd.cond(i == 1, lambda: nd.debug_print("odd"), lambda: None)
        nd.debug_print("round {}", i)
        return carry * x, None

    def doubled(state):
        nd.debug_print("count {}", state[1])
        return state[0] * x, state[1] + 1

    y, _ = nd.while_loop(lambda state: state[1] < 2, doubled, (nd.scan(one_round, x, nd.arange(2))[0], 0))
    nd.debug_print("end")
    return y


@pytest.mark.parametrize(
    "way",
    [
        lambda f: f,
        nd.jit,
        lambda f: nd.jit(nd.grad(f)),
        lambda f: nd.grad(nd.jit(f)),
        lambda f: nd.jit(nd.hessian(f)),
        lambda f: nd.grad(nd.recompute_grad(f)),
        lambda f: lambda x: nd.jvp(nd.jit(f), (x,), (1.0,)),
    ],
)
def test_prints_happen_once_at_each_call_and_in_order(way, capsys):
    f = way(talkative)
    for x in 2.0, 3.0:
        f(x)
        assert capsys.readouterr().out.split("\n") == [
            f"start {x}",
            "round 0",
            "odd",
            "round 1",
            "count 0",
            "count 1",
            "end",
            "",
        ]


def test_prints_of_a_batch_and_of_a_rule(mode, capsys):
    @nd.custom_gradient
    def watched(x):
        return x, lambda g: (nd.debug_print("gradient {}", g), g)[1]

    def f(x):
        nd.vmap(lambda row: nd.debug_print("row {}", row))(x)
        return (watched(x) ** 2).sum()

    mode(nd.grad(f))(np.array([1.0, 2.0]))
    assert capsys.readouterr().out == "row 1.0\nrow 2.0\ngradient [2. 4.]\n"


def test_an_assertion_runs_though_nothing_uses_it(mode, capsys):
    @mode
    def f(x):
        nd.debug_print("before")
        nd.debug_assert(x > 0, "x must be positive")
        nd.debug_print("after")

    f(np.ones(2))
    with pytest.raises(AssertionError, match="must be positive"):
        f(np.array([1.0, -1.0]))
    assert capsys.readouterr().out == "before\nafter\nbefore\n"


def test_an_assertion_inside_a_solver():
    def slope(t, y):
        nd.debug_assert(y > 0, "empty")
        return -1.0

    assert_allclose(nd.integrate.solve_ivp(slope, (0, 0.5), [1.0]).y[0, -1], 0.5)
    with pytest.raises(AssertionError, match="empty"):
        nd.integrate.solve_ivp(slope, (0, 2), [1.0])
