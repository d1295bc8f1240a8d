"""Points where the chain rule meets zero times infinity, and rules that cannot be transposed."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nbdiff as nd

norm = np.linalg.norm
SQUARES = {
    "norm": (lambda x: np.exp(-(norm(x) ** 2)), -2 * np.eye(2)),
    "scaled norm": (lambda x: np.exp(-np.square(norm(x) / 2)), -np.eye(2) / 2),
    "product": (lambda x: 3 * (r := np.sqrt(x @ x)) * r + r**4, 6 * np.eye(2)),
    "hypot": (lambda x: np.hypot(x[0], x[1]) ** 2, 2 * np.eye(2)),
    "abs": (lambda x: np.sum(np.power(abs(x), 2)), 2 * np.eye(2)),
    "one of many": (lambda x: norm(x[None, :] * [[1], [2]], axis=1)[1:].T[0] ** 2, 8 * np.eye(2)),
    "std": (lambda x: x.std() ** 2, [[0.5, -0.5], [-0.5, 0.5]]),
}


@pytest.mark.parametrize(("f", "expected"), SQUARES.values(), ids=SQUARES)
def test_the_square_of_a_length_curves_at_zero(mode, f, expected):
    assert_allclose(mode(nd.hessian(f))(np.zeros(2)), expected, atol=1e-15)
    assert_allclose(nd.hvp(mode(f))(np.zeros(2), np.array([1.0, 0.0])), np.array(expected)[0], atol=1e-15)
    nd.check_gradients(mode(f), (np.array([0.3, -0.7]),), order=2)


def logits(x):
    return nd.stack([x, 0 * x], -1)


def written_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


LOGARITHMS = {
    "1 + exp": (lambda x: np.log(1 + np.exp(x)), scipy.special.expit),
    "log1p": (lambda x: np.log1p(np.exp(x)), scipy.special.expit),
    "sigmoid": (lambda x: np.log(nd.nn.sigmoid(x)), lambda x: scipy.special.expit(-x)),
    "by hand": (lambda x: np.log(1 - 1 / (1 + np.exp(-x))), lambda x: -scipy.special.expit(x)),
    "softmax": (lambda x: np.log(nd.nn.softmax(logits(x)))[..., 0], lambda x: scipy.special.expit(-x)),
    "a column": (lambda x: np.log(nd.nn.softmax(logits(x), -1)[:, 0]), lambda x: scipy.special.expit(-x)),
    "by labels": (lambda x: np.log(written_softmax(logits(x))[range(4), [1] * 4]), lambda x: -scipy.special.expit(x)),
    "elements": (lambda x: nd.stack([np.log(p) for p in nd.nn.sigmoid(x)]), lambda x: scipy.special.expit(-x)),
}


@pytest.mark.parametrize(("f", "slope"), LOGARITHMS.values(), ids=LOGARITHMS)
def test_the_logarithm_of_an_exponential_keeps_its_slope(mode, f, slope):
    x = np.float32([-200, -1, 2, 200])
    assert_allclose(mode(nd.grad(lambda x: f(x).sum()))(x), slope(x), 1e-6, 1e-30)
    value, tangent = mode(lambda x: nd.jvp(f, (x,), (np.ones(4),)))(x)
    assert_allclose(tangent, slope(x), 1e-6, 1e-30)
    assert_allclose(value, f(nd.asarray(x)), 1e-6)


@pytest.mark.parametrize("name", ["1 + exp", "log1p"])
def test_a_written_softplus_has_higher_derivatives(mode, name):
    f, x = LOGARITHMS[name][0], np.array([-800, -1, 2, 800.0])
    curvature = scipy.special.expit(x) * scipy.special.expit(-x)
    assert_allclose(mode(nd.vmap(nd.grad(nd.grad(f))))(x), curvature, 1e-14)
    assert_allclose(mode(nd.hessian(lambda x: nd.vmap(f)(x).sum()))(x), np.diag(curvature), 1e-14)


def test_the_exponential_in_a_written_softplus_can_be_a_source(mode):
    @mode
    def slopes(x):
        with nd.GradientTape() as tape:
            tape.watch(x)
            y = nd.log1p(power := nd.exp(x))
        return tape.gradient(y, [power, x])

    assert_allclose(slopes(nd.asarray(1.0)), [1 / (1 + np.e), np.e / (1 + np.e)])


def test_a_step_of_a_smooth_form_can_still_be_a_source_or_be_cut_off(mode):
    @mode
    def slopes(x):
        with nd.GradientTape(persistent=True) as tape:
            tape.watch(x)
            root = nd.sqrt(x)
            square = root**2
            with tape.stop_recording():
                hidden = nd.sqrt(x)
            mixed = hidden**2 + 5 * x
        return *tape.gradient(square, [root, x]), tape.gradient(mixed, x)

    assert [x.item() for x in slopes(nd.asarray(9.0))] == [6, 1, 5]


def test_a_write_between_the_steps_counts(mode):
    def f(x):
        root = nd.sqrt(x)
        root[0] = 1.0
        return nd.sum(root**2)

    assert mode(nd.grad(f))(np.array([4.0, 4.0])).tolist() == [0, 1]

    def through_a_view(x):
        root = nd.sqrt(x)
        part = root[:2]
        root[0] = 1.0
        return nd.sum(part**2) + nd.sum(root[:2] ** 2)

    assert mode(nd.grad(through_a_view))(np.full(3, 4.0)).tolist() == [0, 2, 0]


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e200), ("f8", 1e-200)])
def test_norms_and_deviations_scale_before_they_square(mode, dtype, size):
    unit = np.array([3.0, -4.0, 1.0])
    x = (unit * size).astype(dtype)
    for f in norm, np.std, np.nanstd, lambda x: norm(x, 3):
        value, gradient = mode(nd.value_and_grad(f))(x)
        assert_allclose(value, f(unit) * size, 1e-6)
        assert_allclose(gradient, [(f(unit + h) - f(unit - h)) / 2e-6 for h in 1e-6 * np.eye(3)], 1e-5)
    layers = nd.nn.LayerNorm(3, epsilon=0, dtype=dtype), nd.nn.BatchNorm(1, epsilon=0, dtype=dtype)
    for layer, given in zip(layers, (x, x[:, None])):
        assert_allclose(mode(layer)(given).ravel(), unit / unit.std(), 1e-6)


def test_the_slope_of_tanh_in_its_tails(mode):
    x = np.array([-300.0, -20, 0.5, 25])
    assert_allclose(mode(nd.grad(lambda x: np.tanh(x).sum()))(x), np.cosh(x) ** -2, 1e-13)


TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4))


def through_eigh(a, f=np.exp, weights=WEIGHTS):
    values, vectors = np.linalg.eigh(a)
    return np.sum(weights * ((vectors * f(values)) @ vectors.T))


def through_svd(a):
    u, s, vh = np.linalg.svd(a)
    return np.sum(WEIGHTS * ((u * s**2) @ vh))


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (through_eigh, TURN * [1, 2, 2, 3] @ TURN.T),
        (lambda a: through_eigh(a, np.log, 1.0), np.diag([1.0, 1, 2, 3])),
        (through_svd, TURN * [1, 2, 2, 3]),
        (lambda a: np.sum(WEIGHTS * np.linalg.qr(a)[0]), TURN[:, [0, 1, 0, 3]]),
    ],
    ids=["eigh", "a weight of zero", "svd", "qr"],
)
def test_a_factorization_without_a_derivative_raises_in_both_modes(mode, f, a):
    for derivative in nd.grad(f), lambda a: nd.jvp(f, (a,), (WEIGHTS,))[1]:
        with pytest.raises(nd.GradientError, match="matrix function"):
            mode(derivative)(a)


@pytest.mark.parametrize(
    "leading",
    [
        lambda a: np.linalg.eigh(a)[1][:, -1] ** 2,
        lambda a: np.linalg.svd(a)[0][:, 0] ** 2,
        lambda a: np.linalg.qr(a)[0][:, 0],
    ],
    ids=["eigh", "svd", "qr"],
)
def test_the_leading_vector_of_a_matrix_of_low_rank_has_a_derivative(mode, leading):
    nd.check_gradients(mode(lambda v: leading(np.outer(v, v))), (WEIGHTS[0],), order=1)


AFFINE_RULES = {
    "no upstream": lambda g, x: 2 * x,
    "a constant term": lambda g, x: g * x + 1,
    "a constant branch": lambda g, x: nd.where(x > 5, g, x),
    "in a cond": lambda g, x: nd.cond(x > 5, lambda: g, lambda: x),
    "a loop's start": lambda g, x: nd.scan(lambda total, _: (total / 2 + g, None), x, length=3)[0],
}


@pytest.mark.parametrize("rule", AFFINE_RULES.values(), ids=AFFINE_RULES)
def test_a_rule_with_a_constant_part_is_not_transposed(mode, rule):
    f = nd.custom_gradient(lambda x: (x * x, lambda g: rule(g, x)))
    assert mode(nd.jacobian(f))(3.0) == nd.grad(f)(3.0)
    with pytest.raises(nd.GradientError, match="only in the mode"):
        mode(lambda x: nd.jvp(f, (x,), (1.0,)))(3.0)
