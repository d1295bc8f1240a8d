"""`check_gradients`, `detect_anomaly` and `profile`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.debug import anomaly

X = np.array([0.5, 1.0, 2.0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_checker_accepts_what_is_right(dtype):
    def f(tree, unused, power, label):
        return {"y": nd.sin(tree["x"]) ** power, "index": nd.argmax(tree["x"]), "label": label}

    assert nd.check_gradients(f, ({"x": X.astype(dtype)}, 1.0, 2, "a")) is None


def sine_with(slope):
    return nd.custom_gradient(lambda x: (nd.sin(x), lambda g: g * slope(x)))


@pytest.mark.parametrize("way", ["forward", "reverse"])
@pytest.mark.parametrize("error", [1.001, np.nan])
def test_the_checker_catches_a_wrong_rule(way, error):
    with pytest.raises(AssertionError, match=f"in {way} mode"):
        nd.check_gradients(sine_with(lambda x: nd.cos(x) * error), (X,), modes=[way])


def test_the_checker_catches_a_rule_that_is_wrong_only_at_second_order():
    f = sine_with(lambda x: nd.stop_gradient(nd.cos(x)))
    nd.check_gradients(f, (X,), order=1)
    with pytest.raises(AssertionError, match="forward over forward"):
        nd.check_gradients(f, (X,))


def test_small_values_are_checked_with_a_small_atol():
    nd.check_gradients(lambda x: 1e-9 * nd.sin(x), (X,), atol=0)
    with pytest.raises(AssertionError):
        nd.check_gradients(lambda x: 1e-9 * sine_with(nd.sin)(x), (X,), atol=0)


def test_the_checker_accepts_large_values_and_flat_functions():
    assert nd.check_gradients(lambda x: 1e6 + nd.sin(x), (X,)) is None
    assert nd.check_gradients(lambda x: nd.sin(x) ** 2 + nd.cos(x) ** 2, (X,)) is None


def test_large_arguments_are_checked_like_others():
    nd.check_gradients(nd.sin, (X * 1e9,))
    nd.check_gradients(lambda x: x**3, (X * 1e15,))
    with pytest.raises(AssertionError, match="disagrees"):
        nd.check_gradients(lambda x: x * nd.stop_gradient(x), (X * 1e15,))


@pytest.mark.parametrize("way", ["forward", "reverse"])
def test_a_steep_argument_hides_no_mistake_in_another(way):
    with pytest.raises(AssertionError, match="disagrees"):
        nd.check_gradients(lambda a, b: nd.sum(1e6 * a + nd.stop_gradient(b)), (X, X), modes=[way])


def test_the_checker_does_not_blame_a_derivative_for_leaving_the_domain():
    with pytest.raises(AssertionError, match="not finite"):
        nd.check_gradients(nd.log, (X * 1e-8,))
    nd.check_gradients(nd.exp, (np.array([1.0, -np.inf]),))


def test_the_checker_takes_a_variable_by_reference():
    w = nd.Variable(X)
    nd.check_gradients(lambda _: nd.sin(w), (w,))
    with pytest.raises(AssertionError):
        nd.check_gradients(lambda _: sine_with(nd.sin)(w), (w,))
    assert_allclose(w, X, rtol=0)


def test_the_checker_never_passes_for_want_of_anything_to_check():
    with pytest.raises(TypeError, match="argument"):
        nd.check_gradients(nd.sin, (1,))
    with pytest.raises(TypeError, match="result"):
        nd.check_gradients(nd.argmax, (X,))
    with pytest.raises(TypeError, match="tuple"):
        nd.check_gradients(nd.sin, X)
    with pytest.raises(ValueError, match="order"):
        nd.check_gradients(nd.sin, (X,), order=0)


def risky(x):
    y = nd.sqrt(x)
    return nd.sum(nd.exp(y))


def line_of_risky(offset):
    return rf"test_debugging.py\D+{risky.__code__.co_firstlineno + offset}\b"


@pytest.mark.parametrize("wrap", [lambda f: f, nd.jit, nd.recompute_grad], ids=["eager", "jit", "recomputed"])
@pytest.mark.parametrize(
    ("x", "words", "offset"),
    [(-1.0, "^sqrt made a NaN", 1), (1e6, "^exp made an infinity", 2), (0.0, "backward pass of sqrt made an inf", 1)],
)
def test_the_first_anomaly_is_named_with_its_line(wrap, x, words, offset):
    with pytest.raises(FloatingPointError, match=f"{words}.*{line_of_risky(offset)}"), nd.detect_anomaly():
        nd.grad(lambda x: nd.sum(wrap(risky)(x)))(np.array([1.0, x]))


def test_under_vmap_the_op_is_named():
    with pytest.raises(FloatingPointError, match=r"sqrt made a NaN.*test_debugging.py"), nd.detect_anomaly():
        nd.vmap(risky)(-X)


def test_an_anomaly_in_a_tangent_is_found():
    with pytest.raises(FloatingPointError, match=line_of_risky(1)), nd.detect_anomaly():
        nd.jvp(risky, (0.0,), (1.0,))


def test_an_anomaly_inside_a_loop_is_found():
    f = nd.jit(lambda xs: nd.scan(lambda c, x: (c + risky(x), None), 0.0, xs)[0])
    with pytest.raises(FloatingPointError, match=line_of_risky(1)), nd.detect_anomaly():
        f(np.array([1.0, -1.0]))


def test_a_custom_rule_is_named_by_its_function():
    @nd.custom_gradient
    def careless(x):
        return x, lambda g: g / x

    with pytest.raises(FloatingPointError, match="backward pass of careless"), nd.detect_anomaly():
        nd.grad(careless)(0.0)


def test_a_long_run_keeps_only_the_recent_lines(monkeypatch):
    monkeypatch.setattr(anomaly, "MAX_ORIGINS", 20)
    with pytest.raises(FloatingPointError, match=line_of_risky(1)), nd.detect_anomaly() as detector:
        for x in np.linspace(1, 0, 30):
            nd.grad(risky)(x)
    assert len(detector.origins) <= 21


def test_a_limit_that_the_zero_convention_hides_is_reported():
    with pytest.raises(FloatingPointError, match="sqrt"), nd.detect_anomaly():
        nd.grad(lambda x: nd.cos(nd.sqrt(x)))(0.0)


def test_healthy_code_and_given_infinities_pass():
    with nd.detect_anomaly():
        gradient = nd.grad(lambda x: nd.sum(nd.exp(nd.where(x > 0.7, x, -np.inf))))(X)
    assert_allclose(gradient, np.exp(X) * [0, 1, 1])


@pytest.mark.parametrize("tool", [nd.detect_anomaly, nd.profile])
def test_neither_tool_opens_inside_a_trace(tool):
    with pytest.raises(nd.TracingError, match="outside"):
        nd.jit(lambda: tool().__enter__())()


def test_a_profile_counts_forward_and_backward_kernels():
    with nd.profile() as profile:
        gradient = nd.grad(lambda x: nd.sum(nd.sin(nd.sin(x))))(X)
    assert_allclose(gradient, np.cos(np.sin(X)) * np.cos(X))
    assert [row.calls for row in profile.rows if "sin" in row.kernel] == [2, 2]
    assert all(row.seconds > 0 and row.kernel in str(profile) for row in profile.rows)


def test_a_profile_gives_shapes_and_lines(mode):
    product = lambda a, b: a @ b
    with nd.profile() as profile:
        mode(product)(nd.ones((30, 20)), nd.ones((20, 10)))
    (row,) = (row for row in profile.rows if "20" in row.shapes and "30" in row.shapes and "10" in row.shapes)
    assert row.line == f"{__file__}:{product.__code__.co_firstlineno}"
    assert row.shapes in str(profile)


def test_a_profile_looks_inside_compiled_functions():
    w = nd.Variable(X)

    @nd.jit
    def step():
        w.assign(nd.tanh(w) * 2)

    with nd.profile() as profile:
        step()
        step()
    assert_allclose(w, np.tanh(np.tanh(X) * 2) * 2)
    assert [row.calls for row in profile.rows if "step" in row.kernel and "tanh" in row.kernel] == [2]
