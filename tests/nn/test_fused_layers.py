"""Large eager inputs take each of these as one program. That must not show in any derivative."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nbdiff as nd
from nbdiff import nn
from nbdiff.tuning import FUSED_SIZE
from support.processes import run_script, written

X, V, W = np.random.default_rng(0).normal(size=(3, 65, 32, 16))
assert X.size >= FUSED_SIZE


def standardized(x, axes, centres=True):
    x = x - x.mean(axes, keepdims=True) * centres
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-3)


def trained(layer):
    layer.train()
    return layer


OPTIONS = {"epsilon": 1e-3, "dtype": float}
CASES = {
    "layer": (lambda: nn.LayerNorm(16, **OPTIONS), lambda x: standardized(x, -1)),
    "no scale": (lambda: nn.LayerNorm(16, scale=False, **OPTIONS), lambda x: standardized(x, -1)),
    "rms": (lambda: nn.RMSNorm(16, **OPTIONS), lambda x: standardized(x, -1, centres=False)),
    "group": (
        lambda: nn.GroupNorm(16, 4, **OPTIONS),
        lambda x: standardized(x.reshape(65, 32, 4, 4), (1, 3)).reshape(x.shape),
    ),
    "batch": (lambda: trained(nn.BatchNorm(16, **OPTIONS)), lambda x: standardized(x, (0, 1))),
    "frozen batch": (lambda: nn.BatchNorm(16, **OPTIONS).eval(), lambda x: x / np.sqrt(1 + 1e-3)),
    "gelu": (lambda: nn.gelu, lambda x: x * special.ndtr(x)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_against_numpy(name):
    layer, plain = CASES[name][0](), CASES[name][1]
    gamma, beta = getattr(layer, "gamma", None), getattr(layer, "beta", None)
    factor = 1 if gamma is None else gamma.assign(V[0, 0]).numpy()
    shift = 0 if beta is None else beta.assign(V[0, 1]).numpy()
    reference, loss = lambda x: plain(x) * factor + shift, lambda x: (layer(x) * W).sum()
    below, here, above = (reference(X + step * V) for step in (-1e-4, 0, 1e-4))
    slope, curvature = (above - below) / 2e-4, ((above - 2 * here + below) * W).sum() / 1e-8

    for x in X, np.asfortranarray(X):
        assert_allclose(layer(x), here, atol=1e-12)
    assert_allclose(nd.jvp(layer, (X,), (V,))[1], slope, atol=1e-6)
    assert_allclose((nd.grad(loss)(X) * V).sum(), (slope * W).sum(), rtol=1e-6)
    assert_allclose((nd.hvp(loss)(X, V) * V).sum(), curvature, rtol=1e-4, atol=1e-4)
    assert_allclose((nd.grad(lambda x: (nd.grad(loss)(x) * V).sum())(X) * V).sum(), curvature, rtol=1e-4, atol=1e-4)
    for weight, each in (gamma, plain(X)), (beta, 1):
        if weight is not None:
            assert_allclose(nd.grad(lambda _: loss(X))(weight), (each * W).sum((0, 1)), rtol=1e-9)


def test_batch_statistics_move_and_huge_inputs_do_not_overflow():
    layer = trained(nn.BatchNorm(16, momentum=0.5, **OPTIONS))
    nd.grad(lambda x: layer(x).sum())(X)
    assert_allclose(layer.moving_mean, X.mean((0, 1)) / 2)
    assert_allclose(layer.moving_variance, (1 + X.var((0, 1))) / 2)
    assert_allclose(nn.LayerNorm(16, **OPTIONS)(X * 1e200), standardized(X * 1e8, -1), atol=1e-12)


def test_a_large_draw_continues_the_same_stream():
    whole, parts = nd.random.default_rng(3), nd.random.default_rng(3)
    for draw in lambda rng, n: rng.random(n), lambda rng, n: rng.random(n, "f4"):
        assert_array_equal(draw(whole, FUSED_SIZE), np.concatenate([draw(parts, FUSED_SIZE // 4) for _ in range(4)]))


def test_dropout_passes_the_gradient_where_it_passes_the_value():
    layer = trained(nn.Dropout(0.25, nd.random.default_rng(0)))
    y, pullback = nd.vjp(layer, X)
    kept = nd.random.default_rng(0).random(X.shape, "f4").numpy() >= 0.25
    assert_allclose(y, kept * X / 0.75)
    assert_allclose(pullback(V)[0], kept * V / 0.75)


def test_a_similar_batch_size_compiles_nothing(tmp_path):
    script = """
        rng = nd.random.default_rng(0)
        net = nd.nn.Sequential(nd.nn.LayerNorm(64), nd.nn.gelu, nd.nn.Dropout(0.1, rng), nd.nn.BatchNorm(64))
        net.train()
        for rows in {}:
            nd.grad(lambda x: net(x).sum())(np.ones((rows, 64), "f4"))
    """
    run_script(script.format([4000]), NBDIFF_CACHE_DIR=tmp_path)
    before = written(tmp_path)
    run_script(script.format([4051, 4100]), NBDIFF_CACHE_DIR=tmp_path)
    assert written(tmp_path) == before
