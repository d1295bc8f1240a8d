"""Long sequences take other routes: attention goes in blocks, and a recurrent layer in compiled stretches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd

LENGTH = 531  # no multiple of a block
RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(2, 2, LENGTH, 6))
ROWS = RNG.random((LENGTH, LENGTH)) < 0.5
ROWS[7] = False
MASKS = {
    "causal": {"use_causal_mask": True},
    "keys": {"attention_mask": RNG.random((2, 1, LENGTH)) < 0.8},
    "rows": {"attention_mask": ROWS, "use_causal_mask": True},
}


def attention(**options):
    return nd.nn.MultiHeadAttention(6, 2, 4, nd.random.default_rng(0), dtype=float, **options)


def value_and_gradients(f, layer, x):
    with nd.GradientTape() as tape:
        tape.watch(x := nd.asarray(x))
        y = f(x)
        loss = (y * np.resize(WEIGHTS, y.shape)).sum()
    return y, *tape.gradient(loss, [x, *layer.trainable_variables])


@pytest.mark.parametrize("name", MASKS)
def test_attention_in_blocks_is_attention_with_all_its_scores(name, mode):
    layer, options = attention(), MASKS[name]
    expected = value_and_gradients(lambda x: layer(x, return_attention_scores=True, **options)[0], layer, X)
    found = mode(lambda x: value_and_gradients(lambda x: layer(x, **options), layer, x))(X)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.avx2_on_amd
def test_tiles_whose_logits_are_hidden_or_far_apart():
    """The first keys are hidden, and the later ones have logits far below zero that grow by hundreds."""
    layer, ramp = attention(), np.linspace(-3000, -1000, LENGTH)
    options = {"attention_bias": ramp, "attention_mask": (np.arange(LENGTH) > 300)[None, None]}
    expected = value_and_gradients(lambda x: layer(x, return_attention_scores=True, **options)[0], layer, X)
    for ours, theirs in zip(value_and_gradients(lambda x: layer(x, **options), layer, X), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-9, equal_nan=False)
    with nd.detect_anomaly():
        assert_allclose(nd.grad(lambda x: (layer(x, **options) * WEIGHTS).sum())(X), expected[1], atol=1e-9)


@pytest.mark.avx2_on_amd
@pytest.mark.parametrize("queries, keys", [(300, 1000), (900, 301)])
def test_every_derivative_of_attention_by_tiles(queries, keys):
    layer, rng = attention(), np.random.default_rng(1)
    points, steps = ([rng.normal(size=s) for s in [(queries, 6), (keys, 6), (queries, keys)]] for _ in range(2))

    def derivatives(**options):
        def loss(x):
            y = layer(x[0], x[1], attention_bias=x[2], use_causal_mask=True, **options)
            return nd.sin(y[0] if options else y).sum()

        return *nd.grad(loss)(points), nd.jvp(loss, (points,), (steps,))[1], *nd.hvp(loss)(points, steps)

    for ours, theirs in zip(derivatives(), derivatives(return_attention_scores=True), strict=True):
        assert_allclose(ours, theirs, atol=1e-10, equal_nan=False)


def test_attention_by_tiles_draws_anew_in_each_call():
    layer = attention(dropout=0.5)
    layer.train()
    assert abs(layer(X) - layer(X)).max() > 1e-3


def test_the_backward_pass_of_attention_drops_what_the_forward_pass_did():
    def loss(x):
        layer = attention(dropout=0.5)
        layer.train()
        return (layer(x) * WEIGHTS).sum()

    step = 1e-5 * np.cos(X)
    assert_allclose((nd.grad(loss)(X) * step).sum(), (loss(X + step) - loss(X - step)) / 2, rtol=1e-6)
    assert abs(loss(X) - (attention()(X) * WEIGHTS).sum()) > 1e-3


def test_attention_takes_memory_linear_in_the_length(capsys):
    layer = attention()

    def workspace(length):
        nd.explain_jit(nd.grad(lambda x: layer(x).sum()), np.ones((1, length, 6)))
        return int(capsys.readouterr().out.split()[-2])

    assert 0 < workspace(4096) < 5 * workspace(1024)


def reference_lstm(layer, x):
    hidden = cell = nd.zeros((len(x), 20), float)
    outputs = []
    for t in range(x.shape[1]):
        admit, forget, new, emit = nd.split(x[:, t] @ layer.kernel + hidden @ layer.recurrent_kernel + layer.bias, 4, 1)
        cell = nd.nn.sigmoid(forget) * cell + nd.nn.sigmoid(admit) * nd.tanh(new)
        outputs.append(hidden := nd.nn.sigmoid(emit) * nd.tanh(cell))
    return nd.stack(outputs, 1)


@pytest.mark.parametrize("length", [4, 43])
def test_a_long_lstm_is_its_equations_step_by_step(length, mode):
    layer, x = nd.nn.LSTM(6, 20, nd.random.default_rng(0), return_sequences=True, dtype=float), X[:, :length]
    expected = value_and_gradients(lambda x: reference_lstm(layer, x), layer, x)
    for ours, theirs in zip(mode(lambda x: value_and_gradients(layer, layer, x))(x), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-11)
