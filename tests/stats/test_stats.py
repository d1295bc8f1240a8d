import re

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.examples import run

COVARIANCE, MEAN = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([0.3, -1.0])
POINTS = np.random.default_rng(0).normal(size=(3, 4, 2))


@pytest.mark.parametrize(
    "arguments",
    [(POINTS, MEAN, COVARIANCE), (POINTS[0, 0], MEAN, 2.0), (POINTS, MEAN, [1.0, 3.0]), ([0.1, 0.2, 0.3], 1.0, 2.0)],
)
def test_the_multivariate_normal_takes_what_scipy_takes(arguments):
    assert_allclose(nd.stats.multivariate_normal.logpdf(*arguments), scipy.stats.multivariate_normal.logpdf(*arguments))


def test_a_batch_of_covariances():
    covariances = np.stack([COVARIANCE * k for k in range(1, 5)])
    expected = [scipy.stats.multivariate_normal.logpdf(x, MEAN, cov) for x, cov in zip(POINTS[0], covariances)]
    assert_allclose(nd.stats.multivariate_normal.logpdf(POINTS[0], MEAN, covariances), expected)


def test_derivatives_of_the_multivariate_normal():
    nd.check_gradients(nd.stats.multivariate_normal.logpdf, (POINTS[0], MEAN, COVARIANCE))


def test_points_of_another_dimension_are_refused():
    with pytest.raises(ValueError, match="do not agree"):
        nd.stats.multivariate_normal.logpdf(np.ones((4, 1)), MEAN, COVARIANCE)


def test_python_scalars_do_not_widen_float32():
    assert nd.stats.t.logpdf(np.ones(2, "f4"), 3, 0.5, 2.0).dtype == np.float32


def test_gradients_at_and_beyond_the_edges(mode):
    exponential = mode(nd.grad(lambda x, scale: nd.sum(nd.stats.gamma.logpdf(x, 1, scale=scale))))
    assert_array_equal(exponential(np.array([-1.0, 0.0, 2.0]), 2.0), [0, -0.5, -0.5])
    assert np.isnan(mode(nd.grad(lambda scale: nd.stats.norm.logpdf(1.0, 0.0, scale)))(-2.0).item())
    assert mode(nd.grad(lambda mu: nd.stats.poisson.logpmf(0, mu)))(0.0) == -1


def test_the_gaussian_process_predicts_held_out_terrain(monkeypatch, capsys, tmp_path):
    run("gaussian_process.py", monkeypatch, "--plot", tmp_path / "fit.png")
    error, covered = map(float, re.search(r"error ([\d.]+) m, (\d+)%", capsys.readouterr().out).groups())
    assert error < 20  # the heights have a standard deviation of well over 100 m
    assert 90 <= covered <= 99
    assert (tmp_path / "fit.png").stat().st_size
