"""Sorting, selecting, searching and integer division at the sizes where they take other ways, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

rng = np.random.default_rng(0)


def awkward(shape, dtype="f8"):
    """With many ties, both zeros, infinities and NaN."""
    return rng.choice([0.0, -0.0, np.nan, np.inf, -np.inf, *rng.normal(size=30)], shape).astype(dtype)


ROWS = {
    "distinct": rng.normal(size=(3, 5001)),
    "awkward": awkward((3, 1000)),
    "single": awkward((2, 700), "f4"),
    "rising": np.arange(3000.0)[None],
    "falling": -np.arange(3000)[None],
    "two values": rng.integers(2, size=(2, 4000), dtype="i1"),
    "bool": rng.random((2, 300)) < 0.5,
    "unsigned": rng.integers(2**64, size=(2, 600), dtype="u8"),
}
each_kind = pytest.mark.parametrize("x", ROWS.values(), ids=ROWS)


@each_kind
def test_sorts_are_stable(mode, x):
    order = np.argsort(x, kind="stable")
    values, positions = mode(lambda x: (nd.sort(x), nd.argsort(x)))(x)
    assert_array_equal(positions, order)
    assert values.numpy().tobytes() == np.take_along_axis(x, order, -1).tobytes()


@each_kind
def test_partitions_and_extremes(x):
    order = np.argsort(x, kind="stable")
    for k in 0, 1, 137, x.shape[1] // 2, x.shape[1] - 1:
        found = nd.argpartition(x, k).numpy()
        assert_array_equal(found[:, k], order[:, k])
        assert_array_equal(np.sort(found[:, :k]), np.sort(order[:, :k]))
        assert_array_equal(np.sort(found), np.sort(order))
    assert_array_equal(nd.argmax(x, 1), x.argmax(1))
    assert_array_equal(nd.argmin(x[:, ::-1], keepdims=True), x[:, ::-1].argmin(keepdims=True))


def test_a_sample_that_misleads():
    x = np.arange(5000.0)
    sampled = (np.arange(int(5000 ** (2 / 3)) + 1) * ((5**0.5 - 1) / 2) % 1 * 5000).astype(int)
    x[sampled] -= 1e4
    assert nd.median(x) == np.median(x)


@pytest.mark.parametrize("q", [0.5, [0, 0.013, 1], np.linspace(0, 1, 12).reshape(3, 4)])
def test_quantiles_of_long_rows(mode, q):
    x, v = rng.normal(size=(2, 3, 2000))
    f = lambda xp, x: xp.quantile(x, q, 1) + xp.median(x, 1)
    value, slope = mode(lambda x: nd.jvp(lambda x: f(nd, x), (x,), (v,)))(x)
    assert_allclose(value, f(np, x), rtol=1e-13)
    assert_allclose(slope, (f(np, x + 1e-8 * v) - f(np, x - 1e-8 * v)) / 2e-8, atol=1e-6)
    x[1, 77] = np.nan
    assert_allclose(mode(f)(nd, x), f(np, x), rtol=1e-13)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 1, 2, 777])
def test_searches(side, length):
    table, values = np.sort(awkward(length)), awkward(1500)
    for some in values, np.sort(values):
        assert_array_equal(nd.searchsorted(table, some, side), np.searchsorted(table, some, side))


def test_interpolation_of_many_points():
    x, xp, fp = 3 * rng.normal(size=50_000), np.sort(rng.normal(size=90)), rng.normal(size=90)
    assert_allclose(nd.interp(x, xp, fp, left=7), np.interp(x, xp, fp, left=7), atol=1e-13)


def test_extremes_that_skip_nan():
    x = np.array([[np.nan, 1, 3, 3], [np.nan] * 4, [-np.inf, np.nan, -np.inf, np.nan]])
    assert_array_equal(nd.nanmax(x, 1), [3, np.nan, -np.inf])
    assert_array_equal(nd.nanmin(x, 0), [-np.inf, 1, -np.inf, 3])
    assert_array_equal(nd.grad(lambda x: nd.nansum(nd.nanmax(x[:2], 1)))(x)[:2], [[0, 0, 0.5, 0.5], [0] * 4])


@pytest.mark.parametrize("dtype", ["f8", "i8", "c16"])
@pytest.mark.parametrize("taps", [1, 7, 1030, 2490, 2500])
def test_correlation_in_blocks(dtype, taps):
    a, v = (rng.integers(-9, 9, n).astype(dtype) * (1 + 2j if dtype == "c16" else 1) for n in (2500, taps))
    assert_array_equal(nd.correlate(a, v), np.correlate(a, v))


@pytest.mark.parametrize("dtype", "i1 i2 i4 i8 u1 u2 u4 u8".split())
def test_integer_division_over_the_whole_range(dtype):
    info = np.iinfo(dtype)
    edges = {n + step for bit in range(info.bits + 1) for n in (2**bit, -(2**bit)) for step in (-1, 0, 1)}
    spread = rng.integers(info.min, info.max, 400, dtype) >> rng.integers(info.bits, size=400).astype(dtype)
    x = np.concatenate([np.array([n for n in edges if info.min <= n <= info.max], dtype), spread])[:, None]
    y = x[x != 0]
    with np.errstate(over="ignore"):
        for dividend in x, x // y * y, x // y * y - 1:
            assert_array_equal(nd.floor_divide(dividend, y), dividend // y)
            assert_array_equal(nd.remainder(dividend, y), dividend % y)


@pytest.mark.parametrize("length", [9, 3000])
def test_top_k_prefers_the_first_of_equals(length, mode):
    x = np.random.default_rng(0).integers(0, 5, (length, 2)).astype("u1")
    for kind, keys in ("largest", -x.astype(int)), ("smallest", x):
        found = mode(lambda x, kind=kind: nd.top_k(x, 4, axis=0, mode=kind))(x)
        assert found.indices.tolist() == np.argsort(keys, 0, kind="stable")[:4].tolist()


def test_segments_may_be_empty_or_tied_but_not_out_of_range(mode):
    x, ids = np.array([3.0, 1.0, 3.0, 2.0]), np.array([2, 2, 2, 0])
    assert (nd.segment_sum(x, ids).tolist(), nd.segment_max(x, ids).tolist()) == ([2, 0, 7], [2, -np.inf, 3])
    assert mode(nd.grad(lambda x: nd.segment_max(x, ids, 3)[2]))(x).tolist() == [0.5, 0, 0.5, 0]
    for reduce in nd.segment_sum, nd.segment_max:
        for wrong in ids + 1, ids - 1:
            with pytest.raises(IndexError):
                mode(lambda ids, reduce=reduce: reduce(x, ids, 3))(wrong)
