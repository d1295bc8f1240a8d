"""Every function of every distribution of one variable, against SciPy."""

import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import nbdiff as nd

SHAPES = {
    **dict.fromkeys(["norm", "cauchy", "laplace", "expon"], ()),
    **dict.fromkeys(["lognorm", "t", "weibull_min", "gamma", "chi2", "poisson"], (1.7,)),
    "beta": (1.7, 2.5),
    "bernoulli": (0.3,),
    "binom": (7, 0.3),
    "nbinom": (2.5, 0.3),
}
POINTS = np.array([-np.inf, -40, -1, 0, 1e-9, 0.4, 1, 2, 7, 30, np.nan])


def functions(name):
    density = "pmf" if hasattr(getattr(scipy.stats, name), "pmf") else "pdf"
    return density, f"log{density}", "cdf", "logcdf", "sf", "logsf"


@pytest.mark.parametrize("name", SHAPES)
def test_values(name):
    ours, theirs, shapes = getattr(nd.stats, name), getattr(scipy.stats, name), SHAPES[name]
    placing = {"loc": -1} if "pmf" in functions(name) else {"loc": -1, "scale": 2.5}
    for function in functions(name):
        with np.errstate(all="ignore"):
            expected = getattr(theirs, function)(POINTS, *shapes), getattr(theirs(*shapes, **placing), function)(POINTS)
        slack = 2e-16 * function.startswith("log")  # SciPy rounds some probabilities near 1 before their logarithm
        assert_allclose(getattr(ours, function)(POINTS, *shapes), expected[0], 1e-11, slack, err_msg=function)
        assert_allclose(
            getattr(ours(*shapes, **placing), function)(POINTS), expected[1], 1e-11, slack, err_msg=function
        )
        assert not shapes or np.isnan(getattr(ours, function)(1, *shapes[:-1], -1.0))


@pytest.mark.parametrize("name", SHAPES)
def test_derivatives(name):
    is_discrete = "pmf" in functions(name)

    def f(x, *shapes):
        return [getattr(getattr(nd.stats, name), function)(x, *shapes) for function in functions(name)]

    points = np.array([0] if name == "bernoulli" else [0, 3]) if is_discrete else np.array([0.3, 0.8])
    nd.check_gradients(nd.jit(f), (points, *SHAPES[name]), order=1)


@pytest.mark.parametrize("name", ["t", "laplace", "cauchy"])
def test_the_slope_of_a_distribution_function_at_its_centre(name):
    ours, x = getattr(nd.stats, name)(*SHAPES[name]), np.array([0, 1e-5, -1e-3, 0.1])
    assert_allclose(nd.vmap(nd.grad(ours.cdf))(x), getattr(scipy.stats, name).pdf(x, *SHAPES[name]), 1e-11)


def test_dirichlet():
    x, alpha = np.array([[0.2, 0.1], [0.3, 0.6], [0.5, 0.3]]), np.array([0.5, 2, 3])
    assert_allclose(nd.stats.dirichlet.pdf(x, alpha), scipy.stats.dirichlet.pdf(x, alpha))
    assert_allclose(nd.stats.dirichlet(alpha).logpdf(x[:2, 0]), scipy.stats.dirichlet.logpdf(x[:, 0], alpha))
    assert nd.stats.dirichlet.logpdf([0.5, 0.4, 0.4], alpha) == -np.inf
    nd.check_gradients(nd.stats.dirichlet.logpdf, (x[:2], alpha))


def test_a_released_pickle_of_a_density_loads():
    assert pickle.loads(b"\x80\x04cnbdiff.stats.distributions\nnorm.logpdf\n.") is nd.stats.norm.logpdf
    assert pickle.loads(pickle.dumps(nd.stats.gamma.cdf)) is nd.stats.gamma.cdf


def test_an_instance_without_parameters_takes_them_at_the_call():
    assert nd.stats.norm().logpdf(1.0, 2.0, scale=3.0) == nd.stats.norm.logpdf(1.0, 2.0, 3.0)
