"""The accuracy of special functions and of their derivatives, against arbitrary precision."""

import mpmath
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd


def exact(function, points, derivative=0):
    with mpmath.workdps(60):
        return np.array([float(mpmath.diff(function, mpmath.mpf(float(x)), derivative)) for x in points])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("name", "reference", "ulps"), [("erf", mpmath.erf, 4), ("erfc", mpmath.erfc, 8), ("ndtr", mpmath.ncdf, 8)]
)
def test_the_vector_code_is_within_a_few_ulp(name, reference, ulps, dtype):
    rng, reach = np.random.default_rng(0), 9 if dtype == "f4" else 26
    x = np.concatenate([rng.uniform(-reach, reach, 300), rng.normal(size=400), np.geomspace(1e-30, 1, 30)]).astype(
        dtype
    )
    expected = exact(reference, x)
    error = np.abs(getattr(nd.special, name)(x).numpy() - expected) / np.spacing(np.abs(expected).astype(dtype))
    assert error.max() <= ulps


TAILS = {
    "log_ndtr": (nd.special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), [-1e8, -300, -4.01, -3.99, 0, 5, 10]),
    "erfc": (nd.special.erfc, mpmath.erfc, [-3, 1e-9, 25]),
    "gammaln": (nd.special.gammaln, lambda x: mpmath.loggamma(x).real, [-1000.3, -0.2, 1e-9, 13.9, 14.1, 1e12]),
    "betaln": (lambda a: nd.special.betaln(a, 0.5), lambda a: mpmath.log(mpmath.beta(a, 0.5)), [1e-6, 499, 501, 1e12]),
    "i0e": (nd.special.i0e, lambda x: mpmath.besseli(0, x) / mpmath.exp(abs(x)), [-3, 1e-9, 24.9, 25.1, -1e9]),
    "i1e": (nd.special.i1e, lambda x: mpmath.besseli(1, x) / mpmath.exp(abs(x)), [-3, 1e-9, 24.9, 25.1, -1e9]),
}


@pytest.mark.parametrize("name", TAILS)
def test_derivatives_are_accurate_in_the_tails(name):
    ours, reference, points = TAILS[name]
    first = nd.grad(lambda x: nd.sum(ours(x)))
    second = nd.grad(lambda x: nd.sum(first(x)))
    for order, derivative in enumerate([first, second], 1):
        assert_allclose(derivative(np.array(points, float)), exact(reference, points, order), rtol=1e-11)


def test_a_fully_masked_row_has_no_weight_and_no_gradient(mode):
    x = np.array([[-np.inf, -np.inf], [-np.inf, 1000.0]])
    assert_array_equal(mode(lambda x: nd.special.softmax(x, -1))(x), [[0, 0], [0, 1]])
    assert_array_equal(mode(nd.grad(lambda x: nd.sum(nd.special.softmax(x, -1) * np.array([1.0, 2.0]))))(x), 0)
    assert_array_equal(mode(nd.grad(lambda x: nd.sum(nd.special.logsumexp(x, -1))))(x), [[0, 0], [0, 1]])


def test_an_empty_sum_of_exponentials():
    assert_array_equal(nd.special.logsumexp(np.zeros((2, 0)), axis=1), [-np.inf] * 2)


def test_a_zero_weight_keeps_its_gradient():
    assert_allclose(nd.grad(lambda b: nd.special.logsumexp([0.0, 1.0], b=b))(np.array([1.0, 0.0])), [1, np.e])


def test_every_ufunc_of_scipy_reaches_ours():
    ufuncs = [ufunc for name in nd.special.__all__ if isinstance(ufunc := getattr(scipy.special, name), np.ufunc)]
    assert len(ufuncs) == 46
    for ufunc in ufuncs:

        def f(x, ufunc=ufunc):
            return ufunc(*[0.4] * (ufunc.nin - 1), x)

        assert_allclose(nd.grad(f)(0.3), (f(0.300001) - f(0.299999)) / 2e-6, rtol=1e-6)


def test_the_order_of_polygamma_is_an_integer():
    with pytest.raises(TypeError, match="must be an integer"):
        nd.special.polygamma(1.5, 2.0)


def test_logit_keeps_its_digits_near_a_half_and_near_one():
    points = [0.5 + 1e-12, 1 - 1e-12, 0.25]
    with mpmath.workdps(50):
        expected = [float(mpmath.log(p / (1 - p))) for p in map(mpmath.mpf, points)]
    np.testing.assert_allclose(nd.special.logit(points), expected, rtol=1e-15)
