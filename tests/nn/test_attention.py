"""Masks and caches. `test_layers.py` compares the numbers with PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff import nn

pytestmark = pytest.mark.avx2_on_amd
X = np.random.default_rng(0).normal(size=(3, 3, 4))


@pytest.fixture
def layer():
    return nn.MultiHeadAttention(4, 2, 2, nd.random.default_rng(0), dtype=float)


def test_a_padded_sequence_gets_the_result_of_the_short_one(layer):
    y = layer(X, key_padding_mask=np.arange(3) >= np.array([[3], [1], [2]]))
    for i, length in enumerate([3, 1, 2]):
        assert_allclose(y[i, :length], layer(X[i, :length]))


def test_a_mask_that_could_be_for_padding_warns(layer):
    with pytest.warns(UserWarning, match="key_padding_mask"):
        layer(X, attention_mask=np.ones((3, 3), bool))


def test_decoding_is_traced_once_and_a_full_cache_raises(layer):
    traces, cache = [], layer.init_cache(3, 3)
    step = nd.jit(lambda x, cache: traces.append(1) or layer(x, cache=cache))
    for i in range(3):
        y, cache = step(X[:, i : i + 1].copy(), cache)
        assert_allclose(y[:, 0], layer(X, use_causal_mask=True)[:, i])
    assert len(traces) == 1
    with pytest.raises(IndexError):
        step(X[:, :1].copy(), cache)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"attention_mask": np.zeros((3, 3))}, TypeError, "attention_bias"),
        ({"attention_mask": np.ones((2, 3), bool)}, ValueError, "key_padding_mask"),
        ({"attention_bias": np.ones((3, 3), bool)}, TypeError, "attention_mask"),
        ({"key_padding_mask": np.ones((3, 3), int)}, TypeError, "true for padding"),
        ({"key_padding_mask": np.ones(3, bool)}, ValueError, r"\(3, 3\)"),
        ({"cache": (X, X, 0)}, TypeError, "init_cache"),
    ],
)
def test_mistakes_are_named(layer, options, error, message):
    with pytest.raises(error, match=message):
        layer(X, **options)
