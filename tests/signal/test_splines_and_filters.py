"""The options of the splines and filters, against SciPy."""

import numpy as np
import pytest
import scipy.interpolate
import scipy.ndimage
import scipy.signal
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.oracles import complex_normal

ENDS = ["not-a-knot", "natural", "clamped", "periodic", ((2, np.ones(2)), "not-a-knot"), ("not-a-knot", (2, [1, -2]))]


@pytest.mark.parametrize("count", [2, 3, 4, 7])
@pytest.mark.parametrize("ends", ENDS, ids=str)
def test_cubic_splines(ends, count):
    x, y = np.cumsum(1 + abs(complex_normal(count))), complex_normal(2, count)
    y[:, -1] = y[:, 0]
    points = np.stack([np.linspace(-3, 20, 6), np.linspace(x[0] + 0.1, x[-1] - 0.1, 6)])  # the second row is inside
    ours, theirs = (module.CubicSpline(x, y, 1, ends) for module in (nd.interpolate, scipy.interpolate))
    for use in (
        lambda s: s.c,
        lambda s: s(points),
        lambda s: s(x[1], 2),
        lambda s: s(points, 4),
        lambda s: s(points, extrapolate=False),
        lambda s: s.antiderivative()(points),
        lambda s: s.integrate(-1.0, 19.0),
    ):
        assert_allclose(use(ours), use(theirs), 1e-10, 1e-11)


def test_a_spline_checks_its_points(mode):
    with pytest.raises(ValueError, match="increase"):
        mode(lambda x: nd.interpolate.CubicSpline(x, x)(0.5))(np.array([0.0, 2, 1]))
    with pytest.raises(ValueError, match="equal values"):
        mode(lambda x: nd.interpolate.CubicSpline(x, x, bc_type="periodic")(0.5))(np.arange(3.0))


@pytest.mark.parametrize("mode", "constant grid-constant nearest mirror reflect wrap grid-wrap".split())
def test_map_coordinates(mode):
    image, points = complex_normal(25, 30).real, 16 * complex_normal(2, 60).real + 12
    for order in range(6):
        options = {"order": order, "mode": mode, "cval": 0.7}
        expected = scipy.ndimage.map_coordinates(image, points, **options)
        assert_allclose(nd.interpolate.map_coordinates(image, points, **options), expected, atol=1e-9, err_msg=order)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolution(mode):
    a, b = complex_normal(6, 5), complex_normal(2, 4, seed=1)
    for x, y in (a, b), (b, a.real):
        assert_allclose(nd.signal.correlate(x, y, mode), scipy.signal.correlate(x, y, mode))
        assert_allclose(nd.signal.fftconvolve(x, y[:1], mode, 1), scipy.signal.fftconvolve(x, y[:1], mode, 1))
    integers = np.arange(12).reshape(3, 4), np.int8([[1, -2]])
    assert_array_equal(nd.signal.convolve(*integers, mode), scipy.signal.convolve(*integers, mode), strict=True)


def test_filters_without_feedback_or_memory():
    x = complex_normal(3, 5).real
    for b, a in ([1, 2, 3], 2), (2, [1, 0.5]), (3, 2):
        assert_allclose(nd.signal.lfilter(b, a, x), scipy.signal.lfilter(np.atleast_1d(b), a, x))
