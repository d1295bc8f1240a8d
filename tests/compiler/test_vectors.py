"""Products with a vector, loads that are not adjacent, and the short cut of scalar loops."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd

rng = np.random.default_rng(0)
LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, -1)[..., ::2],
    lambda x: x[::-1].copy()[::-1],
]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_matrix_times_a_vector_in_any_layout(dtype):
    for m, k in [*itertools.product([1, 2, 7, 16, 33, 70], [1, 3, 16, 21]), (5, 4500), (4500, 5), (3, 300), (250, 250)]:
        a, u, v = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), m, k])
        for of_matrix, of_vector in itertools.product(LAYOUTS, LAYOUTS[1:]):
            assert_array_equal(nd.matmul(of_matrix(a), of_vector(v)), a @ v)
            assert_array_equal(nd.matmul(of_vector(u), of_matrix(a)), u @ a)
        assert_array_equal(nd.matmul(np.stack([a, -a]), v), [a @ v, -a @ v])


def test_a_nan_in_one_row_stays_in_that_row():
    a = np.ones((11, 5))
    a[3, 0] = np.nan
    for layout in LAYOUTS:
        assert_array_equal(nd.matmul(layout(a), np.ones(5)), a.sum(1))


def test_a_long_float32_product_with_a_vector_does_not_drift():
    a = np.full((2, 30_000), 0.1, "f4")
    for layout in LAYOUTS[:2]:
        assert_allclose(nd.matmul(layout(a), np.ones(30_000, "f4")), a.sum(1, dtype="f8"), rtol=5e-6)


def test_a_product_that_is_cut_into_wide_columns(mode):
    a, b = (rng.integers(-4, 5, shape).astype("f4") for shape in [(101, 171), (171, 1543)])
    for layout in LAYOUTS[:2]:
        assert_array_equal(mode(lambda a, b: nd.maximum(a @ b, 0))(a, layout(b)), np.maximum(a @ b, 0))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "?"])
def test_steps_of_any_length_and_lookups(mode, dtype):
    x, rows = (
        rng.integers(0, 100, 331).astype(dtype) if dtype != "?" else rng.random(331) < 0.5,
        rng.integers(-331, 331, 75),
    )

    def parts(x, rows):
        return [x[rows], *(x[::step] * x[::step] for step in (-5, -4, -2, -1, 2, 3, 4, 5))]

    for found, expected in zip(mode(parts)(nd.asarray(x), rows), parts(x, rows), strict=True):
        assert_array_equal(found, expected)


def test_a_zero_beats_an_infinite_slope_in_a_scalar_loop():
    def f(x, factors):
        return nd.scan(lambda total, factor: (total + factor * nd.sqrt(x * factor), None), 0 * x, factors)[0]

    slope = nd.jit(nd.grad(f))
    assert slope(4.0, np.array([0.0, 1.0, 0.0])) == 0.25
    assert np.isnan(slope(4.0, np.array([0.0, np.nan, 0.0])))
    gated = nd.jit(nd.grad(lambda x, big: nd.scan(lambda y, b: (y * b, None), x, big)[0]))
    assert gated(1.0, np.array([np.inf, 0.0])) == 0
    assert not np.signbit(gated(1.0, np.array([-2.0, 0.0])))
