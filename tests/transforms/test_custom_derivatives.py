"""`custom_gradient` and `custom_jvp`. Most rules here are wrong on purpose, to show that they are what runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

X = np.array([0.5, -1.0, 2.0])


def forward(f):
    return lambda x: nd.jvp(f, (x,), (nd.ones_like(x),))[1]


def reverse(f):
    return nd.grad(lambda x: nd.sum(f(x)))


either_way = pytest.mark.parametrize("derivative", [forward, reverse])
any_outer = pytest.mark.parametrize("outer", [forward, reverse])


@nd.custom_gradient
def sevenfold_gradient(x):
    return x, lambda g: 7 * g


@nd.custom_jvp
def sevenfold_jvp(x):
    return x


sevenfold_jvp.defjvp(lambda primals, tangents: (primals[0], 7 * tangents[0]))


@nd.custom_gradient
def exp_from_its_output(x):
    y = nd.exp(x)
    return y, lambda g: g * y


@nd.custom_gradient
def exp_from_an_intermediate(x):
    root = nd.exp(x / 2)
    return root * root, lambda g: g * root * root


@nd.custom_gradient
def exp_from_itself(x):
    return nd.exp(x), lambda g: g * exp_from_itself(x)


@nd.custom_jvp
def exp_with_jvp(x):
    return nd.exp(x)


@exp_with_jvp.defjvp
def _(primals, tangents):
    y = exp_with_jvp(*primals)
    return y, y * tangents[0]


SURROUNDINGS = {
    "alone": lambda f: f,
    "jit": nd.jit,
    "vmap": nd.vmap,
    "jit of vmap": lambda f: nd.jit(nd.vmap(f)),
    "recomputed": nd.recompute_grad,
    "scan": lambda f: nd.jit(lambda x: nd.scan(lambda _, row: (None, f(row)), None, x)[1]),
    "cond": lambda f: nd.jit(lambda x: nd.cond(x[0] > 0, f, lambda x: x, x)),
    "while": lambda f: nd.jit(lambda x: nd.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]),
}


@either_way
@pytest.mark.parametrize("f", [sevenfold_gradient, sevenfold_jvp])
@pytest.mark.parametrize("inside", SURROUNDINGS)
def test_the_rule_holds_wherever_the_function_is_called(f, inside, derivative):
    assert_allclose(derivative(SURROUNDINGS[inside](lambda x: f(x) * x))(X), 8 * X)


@either_way
@any_outer
@pytest.mark.parametrize("f", [exp_from_its_output, exp_from_an_intermediate, exp_from_itself, exp_with_jvp])
def test_second_derivatives(f, outer, derivative, mode):
    assert_allclose(outer(derivative(mode(f)))(X), np.exp(X))


@pytest.mark.parametrize("f", [exp_from_its_output, exp_from_itself, exp_with_jvp])
def test_under_the_transforms_that_batch(f, mode):
    per_example, curvature = mode(lambda x: (nd.vmap(nd.grad(f))(x), nd.hessian(lambda x: nd.sum(f(x)))(x)))(X)
    assert_allclose(per_example, np.exp(X))
    assert_allclose(curvature, np.diag(np.exp(X)))


def test_every_positional_argument_arrives_as_a_tensor(mode):
    @nd.custom_gradient
    def product(a, b, c):
        assert type(a) is type(b) is type(c) is nd.Tensor
        return nd.sum(a * b * c), lambda g: (None, g * a * nd.sum(c), None)

    w = nd.Variable(3.0)
    value, [(gradient, variable)] = mode(nd.implicit_value_and_grad(lambda: product(2.0, w, X)))()
    assert (value, gradient) == (9, 3) and variable is w


def test_a_python_scalar_argument_does_not_widen_float32(mode):
    @nd.custom_gradient
    def scaled(x, factor):
        return x * factor, lambda g: (g * factor, nd.sum(g * x))

    @nd.custom_jvp
    def shifted(x, shift):
        return x + shift

    shifted.defjvp(lambda p, t: (p[0] + p[1], t[0] + t[1]))
    f = mode(lambda x: shifted(scaled(x, 2.0), 1.0))
    for derivative in reverse(f), forward(f), reverse(nd.vmap(f)), forward(nd.vmap(f)):
        assert_array_equal(np.asarray(derivative(X.astype("f4"))), np.full(3, 2, "f4"), strict=True)
    assert f(X.astype("f4")).dtype == np.float32


@either_way
def test_structures_several_results_and_keywords(derivative, mode):
    @nd.custom_gradient
    def split(parts, count, *, gain):
        def rule(of_sum, of_named, of_index):
            return {"a": gain * of_sum, "b": [of_named["b"]]}, None

        return (parts["a"] + parts["b"][0], {"b": parts["b"][0]}, count + 1), rule

    def f(x):
        total, named, _ = split({"a": x, "b": (x,)}, 3, gain=5.0)
        return total + 100 * named["b"]

    assert_allclose(derivative(mode(f))(X), 105)


def test_an_unused_result_gets_zeros(mode):
    @nd.custom_gradient
    def pair(x):
        return (x * 2, x * 3), lambda first, second: first * 2 + second * 3

    assert_allclose(reverse(mode(lambda x: pair(x)[1]))(X), 3)


def test_one_tensor_given_twice(mode):
    @nd.custom_gradient
    def lopsided(a, b):
        return a + b, lambda g: (g, 10 * g)

    assert_allclose(reverse(mode(lambda x: lopsided(x, x)))(X), 11)
    assert_allclose(forward(mode(lambda x: lopsided(x, x)))(X), 11)


def test_a_rule_may_be_nonlinear_in_reverse_mode(mode):
    @nd.custom_gradient
    def clipped(x):
        return x, lambda g: nd.clip(g, -1.5, 1.5)

    assert_allclose(reverse(mode(lambda x: clipped(x) ** 2))(X), [1, -1.5, 1.5])


@pytest.mark.parametrize("rule", [lambda g: nd.sign(g), lambda g: nd.clip(g, -1, 1), lambda g: g / nd.max(g)])
def test_a_nonlinear_rule_has_no_forward_mode(rule, mode):
    @nd.custom_gradient
    def normalised(x):
        return x, rule

    with pytest.raises(nd.GradientError, match=r"normalised.*linear"):
        forward(mode(normalised))(X)


def test_variables_that_the_body_reads(mode):
    w, frozen = nd.Variable(2.0), nd.Variable(3.0, trainable=False)

    @nd.custom_gradient
    def layer(x):
        def rule(g, variables):
            assert len(variables) == 1 and variables[0] is w
            return g * w, [10 * nd.sum(g * x)]

        return x * w * frozen, rule

    x = nd.asarray(X)
    with nd.GradientTape() as tape, nd.ForwardAccumulator(w, 1.0) as accumulator:
        tape.watch(x)
        y = mode(layer)(x)
    of_x, of_w = tape.gradient(y, [x, w])
    assert_allclose(of_x, 2)
    assert_allclose(of_w, 15)
    assert_allclose(accumulator.jvp(y), 10 * X)


def test_a_rule_sees_the_weights_that_its_body_saw(mode):
    w = nd.Variable(2.0)

    @nd.custom_gradient
    def layer(x):
        return x * w, lambda g, variables: (g * w, [g * x])

    def loss(x):
        y = layer(x)
        w.assign(5.0)
        return y

    assert mode(nd.grad(loss))(1.0) == 2
    assert nd.grad(lambda _: nd.grad(mode(layer))(1.0))(w) == 1


def test_a_rule_that_ignores_a_trainable_variable_raises(mode):
    w = nd.Variable(2.0)

    @nd.custom_gradient
    def layer(x):
        return nd.sum(x * w), lambda g: g * w * nd.ones(3)

    with pytest.raises(nd.GradientError, match="layer"):
        nd.implicit_value_and_grad(mode(layer))(X)


@either_way
def test_a_captured_tracked_tensor_raises(derivative, mode):
    def f(x):
        @nd.custom_gradient
        def leaky(y):
            return x * y, lambda g: g * x

        return leaky(nd.ones(3))

    with pytest.raises(nd.GradientError, match="leaky"):
        derivative(mode(f))(X)


def test_a_captured_constant_is_fine(mode):
    scale = nd.asarray(X)

    @nd.custom_gradient
    def scaled(y):
        return y * scale, lambda g: 2 * g * scale

    assert_allclose(reverse(mode(scaled))(X), 2 * X)


@nd.custom_gradient
def sine_in_numpy(x):
    values = x.numpy()
    return np.sin(values), lambda g: g * np.cos(values)


@either_way
def test_a_body_in_numpy_has_a_first_derivative(derivative):
    assert_allclose(derivative(sine_in_numpy)(X), np.cos(X))


@either_way
@any_outer
def test_a_body_in_numpy_has_no_second_derivative(outer, derivative):
    with pytest.raises(nd.GradientError, match="sine_in_numpy"):
        outer(derivative(sine_in_numpy))(X)


def test_a_rule_in_numpy_gives_a_jacobian():
    @nd.custom_gradient
    def running_sum(x):
        return np.cumsum(x.numpy()), lambda g: np.cumsum(g.numpy()[::-1])[::-1]

    assert_allclose(nd.jacobian(running_sum)(X), np.tri(3))


@pytest.mark.parametrize(
    "answer",
    [
        lambda g: [],
        lambda g: g,
        lambda g: (g, g, g),
        lambda g: (g, g[:1]),
        lambda g: (g, g.astype("f4")),
        lambda g: (g, "g"),
    ],
)
def test_a_bad_answer_names_the_function(answer, mode):
    @nd.custom_gradient
    def careless(a, b):
        return a * b, answer

    f = mode(lambda x: careless(x, x))
    assert_allclose(f(X), X * X)
    with pytest.raises(nd.GradientError, match="careless"):
        reverse(f)(X)


def test_a_rule_may_call_the_transforms(mode):
    @nd.custom_gradient
    def doubled(x):
        y, pullback = nd.vjp(lambda x: nd.tanh(x) / nd.sum(nd.maximum(x, 0)), x)
        return y, lambda g: 2 * pullback(g)[0]

    plain = lambda x: nd.tanh(x) / nd.sum(nd.maximum(x, 0))
    for derivative in forward, reverse:
        assert_allclose(derivative(mode(doubled))(X), 2 * derivative(plain)(X))


def test_a_body_must_return_its_rule():
    with pytest.raises(TypeError, match="pair"):
        nd.custom_gradient(lambda x: x)(X)


def test_a_later_write_to_an_argument_or_result_does_not_reach_the_rule(mode):
    def f(x):
        given = x * 1.0
        y = exp_from_its_output(given)
        total = nd.sum(y)
        given[0] = y[1] = 100.0
        return total

    assert_allclose(nd.grad(mode(f))(X), np.exp(X))


def test_custom_jvp_with_two_arguments_transposes_to_each(mode):
    @nd.custom_jvp
    def product(a, b):
        return a * b

    product.defjvp(lambda p, t: (p[0] * p[1], 2 * t[0] * p[1] + 3 * p[0] * t[1]))
    of_a, of_b = nd.grad(mode(lambda a, b: nd.sum(product(a, b))), (0, 1))(X, 2.0)
    assert_allclose(of_a, 4)
    assert_allclose(of_b, 3 * X.sum())


def test_custom_jvp_without_a_rule_computes_but_has_no_derivative(mode):
    f = mode(nd.custom_jvp(lambda x: x * 2))
    assert_allclose(f(X), 2 * X)
    with pytest.raises(nd.GradientError, match="defjvp"):
        reverse(f)(X)


def test_decorated_methods_get_their_instance(mode):
    class Gate:
        gain = 3.0

        @nd.custom_gradient
        def backward_only(self, x):
            return x, lambda g: g * self.gain

        @nd.custom_jvp
        def forward_only(self, x):
            return x

        @forward_only.defjvp
        def _(self, primals, tangents):
            return primals[0], tangents[0] * self.gain

    gate = Gate()
    assert_allclose(reverse(mode(lambda x: gate.forward_only(gate.backward_only(x))))(X), 9)


NONLINEAR = {
    "clip": lambda g: nd.clip(g, -1, 1),
    "where": lambda g: nd.where(g > 0, g, 0.0) / 3,
    "stop_gradient": lambda g: nd.stop_gradient(g) / 3,
    "cond": lambda g: nd.cond(g > 0, lambda: g / 3, lambda: g),
    "matmul": lambda g: g[None] @ g[None] / 9,
    "jit": nd.jit(lambda g: g * g / 9),
    "scan": lambda g: nd.scan(lambda c, _: (c * g / 3, None), 1.0, length=2)[0],
}


@pytest.mark.parametrize("rule", NONLINEAR.values(), ids=NONLINEAR)
def test_a_nonlinear_rule_is_never_transposed(mode, rule):
    f = mode(lambda x: 3 * nd.custom_gradient(lambda y: (y, rule))(x))
    assert nd.grad(f)(2.0) == nd.jacobian(f)(2.0) == 1
    with pytest.raises(nd.GradientError, match="nonlinear"):
        nd.jvp(f, (2.0,), (1.0,))


def test_a_forward_rule_around_numpy_code_works_in_reverse():
    sine = nd.custom_jvp(lambda x: np.sin(x.numpy()))
    sine.defjvp(lambda primals, tangents: (sine(*primals), np.cos(primals[0].numpy()) * tangents[0]))
    assert_allclose(reverse(sine)(X), np.cos(X))


def test_a_rule_that_takes_the_values_of_its_gradient_is_not_transposed():
    f = nd.custom_gradient(lambda x: (x * 2, lambda g: g.numpy() * 2))
    with pytest.raises(nd.GradientError, match="only in the mode"):
        forward(f)(X)


def test_a_rule_sees_the_frozen_variables_that_its_body_saw(mode):
    scale = nd.Variable(3.0, trainable=False)

    def f(x):
        y = nd.custom_gradient(lambda y: (y * scale, lambda g: g * scale))(x)
        scale.assign(7.0)
        return y

    assert mode(nd.grad(f))(2.0) == 3


@pytest.mark.parametrize("rule", [lambda g: nd.nan_to_num(g) / 2, lambda g: nd.linalg.lstsq(2 * np.eye(3), g)[0]])
def test_rules_that_are_linear_on_finite_values_are_transposed(rule):
    assert_allclose(forward(nd.custom_gradient(lambda x: (x, rule)))(X), 0.5)


def _halve_by_iterating(t):
    return nd.while_loop(lambda y: abs(2 * y - t) > 1e-12, lambda y: y / 2 + t / 4, 0.0 * t)


@pytest.mark.parametrize("solve", [_halve_by_iterating, lambda t: nd.cumprod(nd.stack([t, t]))[1]])
def test_a_tangent_rule_that_is_not_known_to_be_linear_is_not_transposed(solve):
    half = nd.custom_jvp(lambda x: x / 2)
    half.defjvp(lambda primals, tangents: (primals[0] / 2, solve(tangents[0])))
    with pytest.raises(nd.GradientError, match="linear"):
        nd.jit(nd.grad(half))(1.0)
