"""Convolution and overlapping pooling, with all their derivatives, against sums written out in NumPy."""

import functools
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import nbdiff as nd
from nbdiff.kernels.on_demand.convolution import convolve
from nbdiff.nn.convolution import _slides


def reference(x, kernel, g, strides, dilations, padding, groups):
    """The result, and the gradients of `sum(g * result)`, one tap and group at a time."""
    x = np.pad(x, [(0, 0), *padding, (0, 0)])
    y, of_x, of_kernel = np.zeros_like(g), np.zeros_like(x), np.zeros_like(kernel)
    each, filters = kernel.shape[2], kernel.shape[3] // groups
    for i, j, group in np.ndindex(*kernel.shape[:2], groups):
        spans = (
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip((i, j), dilations, g.shape[1:], strides)
        )
        pixels, own = (
            (..., *spans, slice(group * each, (group + 1) * each)),
            slice(group * filters, (group + 1) * filters),
        )
        y[..., own] += x[pixels] @ kernel[i, j, :, own]
        of_x[pixels] += g[..., own] @ kernel[i, j, :, own].T
        of_kernel[i, j, :, own] = np.tensordot(x[pixels], g[..., own], [(0, 1, 2)] * 2)
    (top, bottom), (left, right) = padding
    return y, of_x[:, top : x.shape[1] - bottom, left : x.shape[2] - right], of_kernel


def random_case(seed):
    rng = np.random.default_rng(seed)
    kinds = [(1, 5, 7), (1, 24, 3), (1, 2, 70), (3, 2, 5), (19, 1, 1), (32, 1, 1), (3, 1, 2), (1, 70, 130)]
    kinds = kinds if seed < 48 else [(21, 1, 1), (9, 2, 2), (5, 4, 4), (3, 8, 8)]
    groups, each, filters = kinds[seed % len(kinds)]
    pair = lambda *choices: tuple(int(n) for n in rng.choice(choices, 2))
    window, dilations, padding = pair(1, 2, 3, 3, 4), pair(1, 1, 2), (pair(0, 1, 4), pair(0, 1, 4))
    strides = pair(1, 2, 3) if rng.random() < 0.5 else (1, 1)
    extents = [int(max(1, (n - 1) * d + 1 - sum(p)) + rng.integers(12)) for n, d, p in zip(window, dilations, padding)]
    x = rng.normal(size=(rng.choice([1, 2, 3]), *extents, groups * each))
    kernel, slides = (
        rng.normal(size=(*window, each, groups * filters)),
        _slides(x.shape, window, strides, dilations, padding),
    )
    g = rng.normal(size=(len(x), *(s.count for s in slides), groups * filters))
    f = lambda x, kernel: convolve(nd.asarray(x), nd.asarray(kernel), tuple(slides), groups)
    return f, (x, kernel, g), (strides, dilations, padding, groups)


def with_gradients(f):
    def run(x, kernel, g):
        y, pull_back = nd.vjp(f, x, kernel)
        return y, *pull_back(g)

    return run


@pytest.mark.parametrize("seed", range(72))
def test_random_convolutions(seed):
    f, arrays, settings = random_case(seed)
    dtype, tolerance = ("f4", 1e-5) if seed % 3 == 0 else ("f8", 1e-13)
    run = nd.jit(with_gradients(f)) if seed % 5 == 0 else with_gradients(f)
    for found, expected in zip(run(*(x.astype(dtype) for x in arrays)), reference(*arrays, *settings), strict=True):
        assert_allclose(found, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max()))


NARROW = {  # the image's shape, the channels in a group, the window, and the strides, dilations and padding
    "many chunks": ((3, 41, 37, 88), 1, (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))),
    "pairs, strided": ((2, 40, 45, 38), 2, (3, 5), (2, 2), (1, 1), ((0, 1), (2, 2))),
    "fours, with a factor in stride and dilation": ((2, 30, 61, 44), 4, (4, 5), (4, 6), (2, 4), ((3, 0), (1, 5))),
    "eights": ((1, 33, 20, 72), 8, (3, 3), (1, 2), (2, 1), ((2, 2), (1, 1))),
    "sixteens": ((1, 9, 11, 48), 16, (2, 3), (1, 1), (1, 1), ((0, 0), (1, 1))),
    "a long sequence": ((2, 1, 3001, 40), 1, (1, 31), (1, 1), (1, 1), ((0, 0), (30, 0))),
    "less than a vector": ((2, 23, 19, 3), 1, (11, 11), (1, 1), (1, 1), ((5, 5), (5, 5))),
    "two pairs": ((2, 7, 6, 4), 2, (2, 2), (3, 3), (1, 1), ((0, 0), (0, 0))),
    "windows wholly in the padding": ((2, 2, 1, 20), 1, (2, 2), (1, 3), (1, 1), ((5, 6), (7, 4))),
    "steps that are never taken": ((2, 3, 5, 20), 1, (3, 1), (2**62, 1), (1, 2**62), ((0, 0), (0, 0))),
}


@pytest.mark.parametrize("case", NARROW)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f8", 1e-13)])
def test_groups_that_fit_in_a_vector(case, dtype, tolerance, mode):
    (shape, each, window, *settings), rng = NARROW[case], np.random.default_rng(0)
    slides, groups = tuple(_slides(shape, window, *settings)), shape[3] // each
    shapes = shape, (*window, each, shape[3]), (shape[0], *(s.count for s in slides), shape[3])
    arrays = [rng.normal(size=size) for size in shapes]
    run = mode(with_gradients(lambda x, kernel: convolve(nd.asarray(x), nd.asarray(kernel), slides, groups)))
    for ours, theirs in zip(
        run(*(x.astype(dtype) for x in arrays)), reference(*arrays, *settings, groups), strict=True
    ):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def test_windows_beyond_any_address_are_refused():
    with pytest.raises((ValueError, MemoryError)):
        nd.nn.conv1d(np.ones((1, 4, 8), "f4"), np.ones((1, 1, 8), "f4"), 2**61, 2**61, groups=8)


def test_a_depthwise_convolution_copies_no_image(capsys):
    layer = nd.nn.Conv2D(32, 32, 3, nd.random.default_rng(0), strides=2, padding=1, groups=32)
    x, g = np.ones((4, 64, 64, 32), "f4"), np.ones((4, 32, 32, 32), "f4")
    nd.explain_jit(lambda x, g: nd.vjp(layer, x)[1](g), x, g)
    assert int(re.search(r"workspace: (\d+)", capsys.readouterr().out)[1]) < g.nbytes / 8


WINOGRAD = {
    "even": ((4, 8, 8, 128), 128, ((1, 1), (1, 1))),
    "odd": ((3, 9, 13, 130), 141, ((1, 1), (1, 1))),
    "one image, unpadded": ((1, 21, 18, 128), 160, ((0, 0), (0, 0))),
    "one row of tiles, padded unevenly": ((2, 1, 60, 200), 100, ((0, 3), (4, 1))),
}


@pytest.mark.parametrize("case", WINOGRAD)
def test_winograds_products_keep_float32s_accuracy(case, mode, capsys):
    (shape, filters, padding), rng = WINOGRAD[case], np.random.default_rng(0)
    slides = tuple(_slides(shape, (3, 3), (1, 1), (1, 1), padding))
    shapes = shape, (3, 3, shape[3], filters), (shape[0], *(s.count for s in slides), filters)
    arrays = [rng.normal(size=each).astype("f4") for each in shapes]
    run = with_gradients(lambda x, kernel: convolve(nd.asarray(x), nd.asarray(kernel), slides, 1))
    expected = reference(*(x.astype("f8") for x in arrays), (1, 1), (1, 1), padding, 1)
    for ours, theirs in zip(mode(run)(*arrays), expected, strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=2e-6 * np.abs(theirs).max())
    nd.explain_jit(run, *arrays)
    assert capsys.readouterr().out.count("= winograd(") >= 6


def test_winograds_tiles_are_not_kept_for_the_backward_pass(capsys):
    layer, x = nd.nn.Conv2D(128, 128, 3, nd.random.default_rng(0), padding="same"), np.ones((4, 32, 32, 128), "f4")
    deep = lambda x: functools.reduce(lambda x, _: nd.tanh(layer(x)), range(12), x).sum()
    nd.explain_jit(lambda x: nd.implicit_value_and_grad(deep)(x)[1][0][0], x)
    assert int(re.search(r"workspace: (\d+)", capsys.readouterr().out)[1]) < 12 * 4 * x.nbytes


def test_a_nan_reaches_only_the_results_whose_window_holds_it():
    x = np.ones((4, 8, 8, 128), "f4")
    x[1, 3, 4, 5] = np.nan
    spoilt = np.zeros(x.shape, bool)
    spoilt[1, 2:5, 3:6] = True
    layer = nd.nn.Conv2D(128, 128, 3, nd.random.default_rng(0), padding="same")
    assert np.array_equal(np.isnan(layer(x).numpy()), spoilt)


@pytest.mark.parametrize("seed", [0, 3, 6])
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None), (0, 0, 0)])
def test_batches_of_convolutions(seed, axes):
    f, arrays, settings = random_case(seed)
    rows = [[x * (1 + i * (axis == 0)) for x, axis in zip(arrays, axes)] for i in range(2)]
    batch = [np.stack(column) if axis == 0 else column[0] for column, axis in zip(zip(*rows), axes)]
    expected = zip(*(reference(*row, *settings) for row in rows))
    for ours, theirs in zip(nd.vmap(with_gradients(f), axes)(*batch), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-11)


def test_second_derivatives():
    f, (x, kernel, _), _ = random_case(3)
    nd.check_gradients(f, [x, kernel], order=2)


@pytest.mark.parametrize("transform", [lambda f: f, nd.jit])
def test_overlapping_maxima_share_their_gradient_among_ties(transform):
    rng, layer = np.random.default_rng(0), nd.nn.MaxPool2D(3, strides=2, padding=1)
    x, g, v = rng.integers(3, size=(2, 7, 8, 3)) - 5.0, rng.normal(size=(2, 4, 4, 3)), rng.normal(size=(2, 7, 8, 3))

    def windows(x, fill):
        framed = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=fill)
        return sliding_window_view(framed, (3, 3), (1, 2))[:, ::2, ::2]

    largest = windows(x, -np.inf).max((4, 5), keepdims=True)
    hits = windows(x, -np.inf) == largest
    tangent = (windows(v, 0) * hits).sum((4, 5)) / hits.sum((4, 5))
    run = transform(lambda x: (*nd.jvp(layer, (x,), (v,)), nd.grad(lambda x: nd.sum(g * layer(x)))(x)))
    y, pushed, pulled = run(x)
    assert_allclose(y, largest[..., 0, 0])
    assert_allclose(pushed, tangent)
    assert_allclose(np.sum(pulled.numpy() * v), np.sum(g * tangent))
