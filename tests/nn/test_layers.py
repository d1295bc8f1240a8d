from functools import partial

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff import nn
from nbdiff.random import default_rng
from support import DATA

REFERENCES = np.load(DATA / "layers.npz")
DOUBLE = {"dtype": np.float64}


class WholeLSTM(nn.LSTM):
    def call(self, x, *state):
        y, hidden, cell = super().call(x, state)
        return nd.concatenate([y, hidden[:, None], cell[:, None]], 1)


class MaskedAttention(nn.MultiHeadAttention):
    def call(self, query, value=None, mask=None):
        return super().call(query, value, attention_mask=mask, use_causal_mask=mask is None)


class Padded:
    def call(self, x, mask, *state):
        y, *state = super().call(x, state if len(state) > 1 else state[0], mask=mask)
        return nd.concatenate([y, *(s[:, None] for s in state)], 1)


class PaddedGRU(Padded, nn.GRU):
    pass


class PaddedLSTM(Padded, nn.LSTM):
    pass


class BiasedAttention(nn.MultiHeadAttention):
    def call(self, x, mask, padding, bias):
        return super().call(x, attention_mask=mask, key_padding_mask=padding, attention_bias=bias)


class CachedAttention(nn.MultiHeadAttention):
    def call(self, x):
        cache, outputs = self.init_cache(len(x), 7), []
        for part in x[:, :2], x[:, 2:3], x[:, 3:]:
            y, cache = super().call(part, cache=cache, use_causal_mask=True)
            outputs.append(y)
        return nd.concatenate(outputs, 1)


def weighted(reduction, **options):
    loss = partial(nn.cross_entropy, weight=[0.5, 2, 0, 1], reduction=reduction, label_smoothing=0.1, **options)
    return lambda rng: loss


REDUCTIONS = "mean", "sum", "none"
CASES = {
    "conv2d_transpose": lambda rng: nn.Conv2DTranspose(2, 3, (3, 2), rng, strides=2, **DOUBLE),
    "conv2d_transpose_same": lambda rng: nn.Conv2DTranspose(2, 3, 3, rng, strides=2, padding="same", **DOUBLE),
    "conv2d_transpose_grouped": lambda rng: nn.Conv2DTranspose(
        4,
        6,
        (2, 3),
        rng,
        strides=(3, 2),
        padding=(1, 2),
        output_padding=(2, 1),
        dilation_rate=(1, 2),
        groups=2,
        **DOUBLE,
    ),
    "conv2d_function": lambda rng: partial(nn.conv2d, strides=2, padding=1),
    "conv1d_function": lambda rng: nn.conv1d,
    "upsampling2d": lambda rng: nn.UpSampling2D((2, 3)),
    "upsampling2d_bilinear": lambda rng: nn.UpSampling2D((4, 3), "bilinear"),
    "upsampling1d_linear": lambda rng: nn.UpSampling1D(2, "linear"),
    "group_norm": lambda rng: nn.GroupNorm(6, 2, **DOUBLE),
    "rms_norm": lambda rng: nn.RMSNorm(3, **DOUBLE),
    "gru": lambda rng: PaddedGRU(3, 2, rng, return_sequences=True, return_state=True, **DOUBLE),
    "masked_lstm": lambda rng: PaddedLSTM(3, 2, rng, return_sequences=True, return_state=True, **DOUBLE),
    "biased_attention": lambda rng: BiasedAttention(6, 2, 3, rng, **DOUBLE),
    "cached_attention": lambda rng: CachedAttention(6, 2, 3, rng, **DOUBLE),
    "ignored_labels": lambda rng: partial(nn.cross_entropy, ignore_index=-100),
    **{f"weighted_labels_{name}": weighted(name, ignore_index=-100) for name in REDUCTIONS},
    **{f"weighted_probabilities_{name}": weighted(name) for name in REDUCTIONS},
    "dense": lambda rng: nn.Dense(4, 5, rng, activation="tanh", **DOUBLE),
    "embedding": lambda rng: nn.Embedding(5, 3, rng, **DOUBLE),
    "conv2d": lambda rng: nn.Conv2D(2, 3, (3, 2), rng, **DOUBLE),
    "conv2d_same": lambda rng: nn.Conv2D(2, 3, 3, rng, strides=2, padding="same", **DOUBLE),
    "conv2d_grouped": lambda rng: nn.Conv2D(
        4, 6, (2, 3), rng, strides=(1, 2), padding=(1, 3), dilation_rate=(3, 2), groups=2, **DOUBLE
    ),
    "conv1d_causal": lambda rng: nn.Conv1D(2, 3, 3, rng, padding="causal", dilation_rate=2, **DOUBLE),
    "conv1d_depthwise": lambda rng: nn.Conv1D(3, 3, 4, rng, strides=3, padding=2, groups=3, **DOUBLE),
    "max_pool2d": lambda rng: nn.MaxPool2D(),
    "max_pool2d_same": lambda rng: nn.MaxPool2D(3, 2, "same"),
    "max_pool1d": lambda rng: nn.MaxPool1D(3, 2),
    "avg_pool2d": lambda rng: nn.AvgPool2D((3, 2), (2, 1), 1),
    "avg_pool1d": lambda rng: nn.AvgPool1D(3),
    "layer_norm": lambda rng: nn.LayerNorm(3, **DOUBLE),
    "batch_norm": lambda rng: nn.BatchNorm(3, **DOUBLE),
    "batch_norm_eval": lambda rng: nn.BatchNorm(3, **DOUBLE).eval(),
    "lstm": lambda rng: WholeLSTM(3, 2, rng, return_sequences=True, return_state=True, **DOUBLE),
    "attention": lambda rng: MaskedAttention(6, 2, 3, rng, value_size=5, **DOUBLE),
    "causal_attention": lambda rng: MaskedAttention(6, 2, 3, rng, **DOUBLE),
    "gelu_approximate": lambda rng: lambda x: nn.gelu(x, approximate=True),
}


@pytest.fixture
def rng():
    return default_rng(0)


def marked(name):
    return pytest.param(name, marks=[pytest.mark.avx2_on_amd] * (name in ("biased_attention", "cached_attention")))


@pytest.mark.parametrize("name", [marked(name) for name in sorted({key.split("/")[0] for key in REFERENCES})])
def test_values_and_gradients_match_pytorch(name, mode, rng):
    stored = {key.split("/")[1]: REFERENCES[key] for key in REFERENCES if key.startswith(f"{name}/")}
    layer = CASES[name](rng) if name in CASES else getattr(nn, name)
    named = layer.named_variables() if isinstance(layer, nn.Module) else {}
    weights = {key: variable.assign(stored[key]) for key, variable in named.items() if variable.trainable}

    @mode
    def run(*inputs):
        floats = {f"x{i}": x for i, x in enumerate(inputs) if x.dtype.kind == "f"}
        with nd.GradientTape() as tape:
            tape.watch(floats)
            y = layer(*inputs)
        return y, tape.gradient(y, floats | weights, stored["cotangent"])

    y, gradients = run(*(nd.asarray(x) for key, x in stored.items() if key.startswith("x")))
    found = {"y": y} | {f"d:{key}": g for key, g in gradients.items()}
    assert set(found) == {key for key in stored if key.startswith(("y", "d:"))}
    for key, value in found.items():
        assert_allclose(value, stored[key], rtol=1e-10, atol=1e-12, strict=True, err_msg=key)


def test_layers_are_float32_and_cast_their_inputs(rng):
    x = np.arange(24).reshape(2, 4, 3)
    for layer in nn.Dense(3, 2, rng), nn.Conv1D(3, 2, 2, rng), nn.LayerNorm(3), nn.LSTM(3, 2, rng):
        expected = layer(x.astype("f4"))
        assert {x.dtype for x in (expected, *layer.variables)} == {np.dtype("f4")}
        for held in x.tolist(), np.asfortranarray(x, ">f8"):
            assert_array_equal(layer(held), expected, strict=True)


@pytest.mark.parametrize("dtype", ["i8", "u1"])
def test_cross_entropy_takes_integer_logits(dtype):
    logits, probabilities = np.array([[1, 2, 3]], dtype), np.array([[0.2, 0.3, 0.5]])
    surprise = -scipy.special.log_softmax([1.0, 2.0, 3.0])
    assert_allclose(nn.cross_entropy(logits, [0]), surprise[0], rtol=1e-6)
    assert_allclose(nn.cross_entropy(logits, probabilities), probabilities[0] @ surprise, rtol=1e-6)


def test_batch_axes_may_be_absent_empty_or_mapped(rng):
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    for layer in (
        nn.Conv1D(3, 2, 2, rng, **DOUBLE),
        nn.MaxPool1D(3, 1),
        nn.LSTM(3, 2, rng, **DOUBLE),
        nn.MultiHeadAttention(3, 2, 2, rng, **DOUBLE),
    ):
        y = layer(x)
        assert_allclose(layer(x[1]), y[1])
        assert_allclose(nd.vmap(layer)(x), y)
        assert layer(x[:0]).shape == (0, *y.shape[1:])


def test_ties_in_max_pooling_share_the_gradient(mode):
    x = np.array([[-1.0], [-1.0], [-3.0], [-2.0]])
    for pool, expected in (nn.MaxPool1D(), [0.5, 0.5, 0, 1]), (nn.MaxPool1D(3, 1, "same"), [1, 2, 0, 1]):
        assert_allclose(mode(nd.grad(lambda x, pool=pool: nd.sum(pool(x))))(x)[:, 0], expected)


def test_batch_norm_keeps_running_statistics_in_train_mode_only(mode):
    x, layer = np.random.default_rng(0).normal(3, 2, (9, 2)), nn.BatchNorm(2, momentum=0.75, **DOUBLE)
    run = mode(layer)
    run(x), run(x[:0])
    mean, variance = 0.25 * x.mean(0), 0.75 + 0.25 * x.var(0)
    layer.eval()
    assert_allclose(run(x), (x - mean) / np.sqrt(variance + 1e-3))
    assert_allclose([layer.moving_mean.numpy(), layer.moving_variance.numpy()], [mean, variance])
    assert [v.name for v in layer.trainable_variables] == ["gamma", "beta"]


def test_dropout_draws_anew_and_its_gradient_uses_the_same_mask(mode, rng):
    layer, ones = nn.Dropout(0.2, rng), np.ones(5000)
    run = mode(lambda x: nd.grad(lambda x: (nd.sum(y := layer(x)), y), has_aux=True)(x))
    gradient, y = run(ones)
    assert_array_equal(y, np.where(default_rng(0).random(5000, "f4").numpy() < 0.2, 0, 1.25))
    assert_array_equal(gradient, y)
    assert not np.array_equal(run(ones)[1], y)
    layer.eval()
    assert_array_equal(run(ones)[1], ones)
    assert nn.Dropout(1, rng)([np.inf]).tolist() == [0]


def test_a_sparse_embedding_has_a_sparse_gradient(rng):
    layer = nn.Embedding(1000, 2, rng, sparse=True)
    with nd.GradientTape() as tape:
        total = nd.sum(layer([[7, 3], [7, 9]]))
    gradient = tape.gradient(total, layer.embeddings)
    assert isinstance(gradient, nd.IndexedSlices)
    assert sorted(gradient.indices.tolist()) == [3, 7, 7, 9]
    assert_array_equal(gradient.values, np.ones((4, 2)))


def test_a_fully_masked_row_is_zero_forward_and_backward(mode):
    mask, weights = np.array([[True, True, False], [False] * 3]), np.arange(3.0)
    probabilities = lambda x: nn.softmax(x, mask=mask)
    y, gradient = mode(lambda x: (probabilities(x), nd.grad(lambda x: nd.sum(probabilities(x) * weights))(x)))(
        np.array([[1, 1, np.nan], [1, 2, 3]])
    )
    assert_array_equal(y, [[0.5, 0.5, 0], [0, 0, 0]])
    assert_array_equal(gradient, [[-0.25, 0.25, 0], [0, 0, 0]])


def test_a_query_that_sees_nothing_passes_no_gradient(rng):
    layer, x = nn.MultiHeadAttention(3, 2, 2, rng, **DOUBLE), np.ones((2, 4, 3))
    value, gradient = nd.value_and_grad(lambda x: nd.sum(layer(x, attention_mask=np.zeros(4, bool))))(x)
    assert value == 0
    assert_array_equal(gradient, 0 * x)


@pytest.mark.parametrize(("family", "variance"), [("glorot", 2 / 450), ("he", 2 / 180), ("lecun", 1 / 180)])
@pytest.mark.parametrize("law", ["uniform", "normal"])
def test_initializers_scale_with_the_fans(family, law, variance, rng):
    kernel = nn.Conv2D(20, 30, 3, rng, kernel_initializer=f"{family}_{law}").kernel.numpy()
    assert_allclose(np.mean(kernel**2), variance, rtol=0.06)


def test_an_lstm_starts_orthogonal_with_its_forget_gate_open(rng):
    layer = nn.LSTM(3, 2, rng)
    recurrent = layer.recurrent_kernel.numpy()
    assert_allclose(recurrent @ recurrent.T, np.eye(2), atol=1e-6)
    assert layer.bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda rng: nn.Dense(3, 2, rng)(np.ones((3, 4))), ValueError, r"\(..., 3\), not \(3, 4\)"),
        (lambda rng: nn.Dense(3, 0, rng), ValueError, "units"),
        (lambda rng: nn.Dense(3, 2, 0), TypeError, "rng"),
        (lambda rng: nn.Dense(3, 2, rng, dtype=int), TypeError, "dtype"),
        (lambda rng: nn.Dense(3, 2, rng, activation="rleu"), ValueError, "rleu"),
        (lambda rng: nn.Dense(3, 2, rng, kernel_initializer=lambda *_: [1.0]), ValueError, "initializer of kernel"),
        (lambda rng: nn.Conv2D(3, 4, 3, rng, groups=2), ValueError, "groups"),
        (lambda rng: nn.Conv2D(3, 4, 3, rng, padding="causal"), ValueError, "padding"),
        (lambda rng: nn.Conv2D(3, 4, 3, rng, padding=-1), ValueError, "negative"),
        (lambda rng: nn.Conv1D(1, 4, 3, rng)(np.ones((2, 1))), ValueError, "does not fit"),
        (lambda rng: nn.MaxPool2D(2, padding=2), ValueError, "nothing to pool"),
        (lambda rng: nn.Dropout(1.5, rng), ValueError, "rate"),
        (lambda rng: nn.Dropout(rng, 0.5), TypeError, "rate must be a number"),
        (lambda rng: nn.Dense(2, 2, rng, kernel_initializer=np.eye(2)), ValueError, "must be a function"),
        (lambda rng: nn.LSTM(1, 3, rng)(np.ones((2, 4, 1)), np.ones((2, 3))), TypeError, "pair"),
        (lambda rng: nn.Embedding(3, 2, rng)([0.5]), TypeError, "integer"),
        (lambda rng: nn.Embedding(3, 2, rng)([3]), IndexError, "out of range"),
        (lambda rng: nn.Embedding(3, 2, rng)([-1]), IndexError, "out of range"),
        (lambda rng: nn.softmax([1.0, 2.0], mask=[0.0, -np.inf]), TypeError, "booleans"),
        (lambda rng: nn.binary_cross_entropy_with_logits(np.ones((3, 1)), np.ones(3)), ValueError, "do not fit"),
        (lambda rng: nn.Sequential(nn.Flatten), TypeError, "layer 0"),
    ],
)
def test_mistakes_are_named(attempt, error, message, rng):
    with pytest.raises(error, match=message):
        attempt(rng)
