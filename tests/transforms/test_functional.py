"""Function transforms, alone and in every order."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support import oracles

X = np.array([0.5, -1.0, 2.0])
A = np.arange(6.0).reshape(2, 3) / 4

# Each keeps a function elementwise, and the first two differentiate it.
LAYERS = {
    "tape": lambda f: nd.grad(lambda x: nd.sum(f(x))),
    "accumulator": lambda f: lambda x: nd.jvp(f, (x,), (nd.ones_like(x),))[1],
    "jit": nd.jit,
    "vmap": nd.vmap,
}


@pytest.mark.parametrize("stack", list(itertools.product(LAYERS, repeat=3)), ids="-".join)
def test_any_stack(stack):
    gain = nd.Variable(2.0)
    f, x = lambda x: x * nd.exp(gain * x), np.arange(8.0).reshape(2, 2, 2) / 8
    for layer in stack:
        f = LAYERS[layer](f)
    order = sum(layer in ("tape", "accumulator") for layer in stack)
    for a in 2.0, -0.5:
        gain.assign(a)
        assert_allclose(f(x), (a * x + order) * a ** (order - 1) * np.exp(a * x), atol=1e-14)


def test_argnums_structures_and_aux(mode):
    def f(label, parameters, x, *, shift):
        return parameters["w"][0] * x * x + shift, {"label": label, "x": x}

    (value, aux), gradients = mode(nd.value_and_grad(f, (-1, 1), has_aux=True))("a", {"w": [2.0]}, 3.0, shift=1.0)
    assert (value, aux, gradients) == (19, {"label": "a", "x": 3}, (12, {"w": [9]}))


def test_transforms_work_on_handles_of_their_own(mode):
    x = nd.asarray(3.0)
    assert mode(lambda x: nd.grad(lambda y: y * x)(x))(x) == 3
    assert mode(nd.grad(lambda a, b: a * b * b, (0, 1)))(x, x) == (9, 18)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: nd.grad(nd.sin)(X), "scalar"),
        (lambda: nd.grad(nd.sin)(1), "int64"),
        (lambda: nd.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: nd.grad(nd.sin, has_aux=True)(1.0), "pair"),
        (lambda: nd.grad(nd.sin, 1)(1.0), "argnums"),
        (lambda: nd.jvp(nd.sin, X, X), "tuples"),
    ],
)
def test_misuse_is_named(run, words):
    with pytest.raises(TypeError, match=words):
        run()


def test_a_pullback_can_be_called_many_times():
    (y, total), pullback = nd.vjp(lambda a, x: (a @ x, nd.sum(x)), A, X)
    assert_allclose([*y, total], [*A @ X, 1.5])
    for g in np.eye(2):
        of_a, of_x = pullback((g, 1.0))
        assert_allclose(of_a, np.outer(g, X))
        assert_allclose(of_x, g @ A + 1)


@pytest.mark.parametrize("matrix", [A, A.T, A[:0]], ids=["wide", "tall", "empty"])
def test_jacobian_in_either_mode(matrix, mode):
    x = X[: matrix.shape[1]]
    found = mode(nd.jacobian(lambda x: nd.sin(matrix @ x)))(x)
    assert found.shape == matrix.shape
    assert_allclose(found, np.cos(matrix @ x)[:, None] * matrix)


@pytest.mark.parametrize("unused", [np.zeros(1), np.zeros(30)], ids=["forward", "reverse"])
def test_jacobian_blocks(unused):
    found = nd.jacobian(lambda x, scale, _: {"rows": A * x * scale, "sum": x.sum()}, (0, 1, 2))(X, 2.0, unused)
    expected = {
        "rows": (2 * A[:, :, None] * np.eye(3), A * X, np.zeros((2, 3, unused.size))),
        "sum": (np.ones(3), np.zeros(()), np.zeros_like(unused)),
    }
    for name, blocks in expected.items():
        for ours, theirs in zip(found[name], blocks, strict=True):
            assert_array_equal(np.asarray(ours), theirs, strict=True)


def test_jacobian_runs_the_function_once_and_lets_it_branch():
    calls = nd.Variable(0)

    def f(x):
        calls.assign_add(1)
        return x * x if x[0] > 0 else x

    assert_allclose(nd.jacobian(f)(X), np.diag(2 * X))
    assert calls == 1


def test_hessian_and_hvp(mode):
    f = lambda x, power: np.sum(np.tanh(A @ x) ** power) + x[0] * x[2]
    expected = oracles.hessian(lambda x: f(x, 3), X)
    assert_allclose(mode(nd.hessian(f))(X, 3), expected, rtol=1e-7)
    assert_allclose(mode(nd.hvp(f))(X, A[1], 3), expected @ A[1], rtol=1e-7)


def test_jacobians_of_a_tape(mode):
    w, idle = nd.Variable(X), nd.Variable(np.ones(2))

    @mode
    def run(rows):
        with nd.GradientTape(persistent=True) as tape:
            tape.watch(rows)
            y = (rows * rows * w)[:, :2]
        return *tape.jacobian(y, [w, idle]), tape.jacobian(y, idle, "zero"), tape.batch_jacobian(y, rows)

    by_w, by_idle, zeros, by_row = run(nd.asarray(A))
    assert by_idle is None
    assert_array_equal(np.asarray(zeros), np.zeros((2, 2, 2)), strict=True)
    assert_allclose(by_w, (A * A)[:, None] * np.eye(2, 3))
    assert_allclose(by_row, (2 * A * X)[:, None] * np.eye(2, 3))


def test_vmap_axes(mode):
    def f(pair, scale, *, shift):
        return {"each": pair[0] * pair[1] * scale + shift, "shared": pair[1] * 2, "spread": 1.0}

    mapped = nd.vmap(f, in_axes=((-1, None), None), out_axes={"each": 1, "shared": None, "spread": 0})
    found = mode(mapped)((A, X[:2]), 3, shift=X)
    assert_allclose(found["each"], A * X[:2, None] * 3 + X)
    assert_array_equal(found["shared"], 2 * X[:2])
    assert_array_equal(np.asarray(found["spread"]), np.ones(3), strict=True)


def test_nested_vmaps_capture_each_others_examples():
    assert_allclose(nd.vmap(lambda a: nd.vmap(lambda b: a * b)(X))(X[:2]), np.outer(X[:2], X))


def test_vmap_over_no_examples():
    assert nd.vmap(nd.grad(lambda x: nd.sum(x * x)))(A[:0]).shape == (0, 3)


def test_per_example_gradients_of_a_variable(mode):
    table = nd.Variable(A.T)

    def gradient(row, weight):
        return nd.implicit_value_and_grad(lambda: nd.sum(table[row] ** 2) * weight)()[1][0][0]

    rows = np.array([2, 0, 2])
    assert_allclose(mode(nd.vmap(gradient))(rows, X), X[:, None, None] * np.eye(3)[rows, :, None] * 2 * A.T)


def test_vmap_uses_batched_kernels():
    with nd.profile() as profile:
        nd.vmap(lambda x: nd.tanh(A @ x))(np.ones((50, 3)))
    assert {row.kernel: row.calls for row in profile.rows}.items() >= {"matmul": 1, "tanh": 1}.items()


@pytest.mark.parametrize(
    ("run", "error", "words"),
    [
        (lambda: nd.vmap(nd.add)(X, X[:2]), ValueError, "one size"),
        (lambda: nd.vmap(nd.add, None)(X, X), ValueError, "one size"),
        (lambda: nd.vmap(nd.add, (0,))(X, X), ValueError, "in_axes"),
        (lambda: nd.vmap(nd.sin, 1)(X), ValueError, "axis"),
        (lambda: nd.vmap(nd.sin, out_axes=None)(X), ValueError, "differs"),
        (lambda: nd.vmap(nd.Variable(0.0).assign_add)(X), nd.TracingError, "Variable"),
    ],
)
def test_misuse_of_vmap_is_named(run, error, words):
    with pytest.raises(error, match=words):
        run()


def test_ravel_tree_goes_there_and_back():
    flat, unravel = nd.ravel_tree({"a": A.astype("f4"), "b": [2.0]})
    assert_array_equal(flat, [*A.ravel(), 2])
    assert_array_equal(np.asarray(unravel(flat)["a"]), A.astype("f4"), strict=True)
    assert_array_equal(nd.grad(lambda flat: unravel(flat)["b"][0] ** 2)(flat), [0] * 6 + [4])


def test_recompute_grad_gives_the_same_derivatives_and_assigns_once(mode):
    w, calls = nd.Variable(2.0), nd.Variable(0)

    @nd.recompute_grad
    def block(x, power):
        calls.assign_add(1)
        return nd.sum(w * x**power)

    of_x, of_w = mode(nd.grad(lambda x, _: block(x, power=3), (0, 1)))(X, w)
    assert (of_w, calls) == (np.sum(X**3), 1)
    assert_allclose(of_x, 6 * X**2)
    assert_allclose(mode(nd.hvp(block))(X, np.ones(3), 3), 12 * X)


def test_recompute_grad_saves_only_inputs(peak_bytes):
    def block(x):
        for _ in range(6):
            x = nd.sin(x)
        return x

    def peak(f):
        return peak_bytes(lambda: nd.grad(lambda x: nd.sum(f(f(f(f(f(f(x))))))))(np.ones(50_000)))

    assert peak(nd.recompute_grad(block)) < peak(block) / 2


def test_recompute_grad_replays_its_random_draws(mode):
    rng = nd.random.default_rng(0)
    noisy = nd.recompute_grad(lambda x: x * rng.normal(size=3))
    run = mode(nd.grad(lambda x: (nd.sum(y := noisy(x)), y), has_aux=True))
    (gradient, y), (later, _) = run(X), run(X)
    assert_allclose(gradient * X, y)
    assert nd.all(gradient != later)


def test_a_jacobian_by_a_variable_gives_no_warning():
    np.testing.assert_allclose(nd.jacobian(nd.sin)(nd.Variable([1.0, 2.0])), np.diag(np.cos([1, 2])))


def test_results_are_handles_of_their_own():
    kept = nd.ones(2)
    result, _ = nd.jvp(lambda x: kept, (1.0,), (1.0,))
    result[0] = 5.0
    assert kept.tolist() == [1, 1]


def test_argnums_may_be_a_numpy_integer():
    assert nd.grad(lambda x, y: x * y, np.int64(1))(2.0, 3.0) == 2
