"""The derivatives of the rarer special functions against mpmath, tails included."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nbdiff as nd

ORDERS = list(itertools.product([0, 1, 2.5], [1e-3, 0.7, 9, 40, 300]))
GAMMAS = [(0.01, 1e-3), (0.5, 1e-20), (0.3, 4), (2, 2.9), (2, 3.1), (7, 0.01), (3, 300), (500, 480), (500, 900)]
BETAS = [
    (0.5, 0.5, 0.3),
    (2, 3, 1e-9),
    (2, 3, 0.999999),
    (0.05, 30, 0.2),
    (200, 300, 0.41),
    (200, 3, 0.5),
    (4, 0.1, 0.9),
]


def upper_beta(a, b, x):
    return mp.betainc(b, a, 0, 1 - x, regularized=True)


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


FUNCTIONS = {
    "gamma": (mp.gamma, [-20.5, -0.3, 1e-5, 4, 150]),
    "rgamma": (mp.rgamma, [-20, -3, -0.3, 0, 0.5, 4, 150]),
    "beta": (mp.beta, [(0.1, 2), (300, 0.5), (1e7, 2), (80, 90)]),
    "entr": (lambda x: -x * mp.log(x), [1e-30, 0.2, 1e9]),
    "rel_entr": (lambda x, y: x * mp.log(x / y), [(1e-20, 2), (0.3, 0.31), (5, 1e-9)]),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), [-20, -1, 0, 1.9, 2.1, 30, 1e8]),
    "erfcinv": (lambda y: mp.erfinv(1 - y), [1e-25, 0.3, 1.9]),
    "gammainc": (lower_gamma, GAMMAS),
    "gammaincc": (lambda a, x: 1 - lower_gamma(a, x), GAMMAS),
    "betainc": (lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), BETAS),
    "betaincc": (upper_beta, BETAS),
    "jv": (mp.besselj, ORDERS),
    "yv": (mp.bessely, ORDERS),
    "iv": (mp.besseli, ORDERS),
    "kv": (mp.besselk, ORDERS),
    "ive": (lambda v, x: mp.besseli(v, x) * mp.exp(-abs(x)), [*ORDERS, (1, -3), (2, -50), (3, 1e7)]),
    "kve": (lambda v, x: mp.besselk(v, x) * mp.exp(x), [*ORDERS, (3, 1e7)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name):
    (exact, points), ours = FUNCTIONS[name], getattr(nd.special, name)
    for point in map(np.atleast_1d, points):
        fixed, point = np.split(point.astype(float), [int("v" in name[:2])])  # a Bessel function's order
        f, units = lambda p, fixed=fixed: ours(*fixed, *p), np.eye(len(point), dtype=int)
        with mp.workdps(200 if name.startswith("gammainc") else 90):
            slope = lambda orders, fixed=fixed, point=point: mp.diff(
                lambda *p: exact(*fixed, *p), list(point), orders.tolist(), h=mp.mpf(10) ** -35
            )
            with mp.workprec(mp.mp.prec // 2 if name in ("yv", "kv", "kve") else mp.mp.prec):
                first, second = [slope(u) for u in units], [[slope(u + v) for u in units] for v in units]
        assert_allclose(nd.grad(f)(point), np.array(first, float), 1e-10, err_msg=str(point))
        assert_allclose(nd.hessian(f)(point), np.array(second, float), 1e-8, err_msg=str(point))


@pytest.mark.parametrize("branch", [0, -1, 1, 4])
def test_lambertw_on_each_branch(branch):
    sizes = [1e-300, 1e-8, 0.1, 0.3, 0.36, 0.4, 0.6, 0.7, 1, 1.5, 2.9, 3.1, 30, 1e200]
    z = np.r_[np.outer(sizes, np.exp(1j * np.linspace(-3.14, 3.14, 40))).ravel(), sizes, np.negative(sizes)]
    expected = np.array([complex(mp.lambertw(x, branch)) for x in z])
    assert_allclose(nd.special.lambertw(z, branch), expected, 1e-13)
    slopes = nd.vmap(nd.grad(lambda z: nd.special.lambertw(z, branch), holomorphic=True))(z)
    assert_allclose(slopes, expected / (1 + expected) / z, 1e-12)


@pytest.mark.parametrize("name", "j0 j1 y0 y1 i0 i1 k0 k1 k0e k1e kl_div jve yve".split())
def test_scipys_ufuncs_reach_ours(name):
    ufunc, x = getattr(scipy.special, name), np.array([0.4, 7.0])
    f = lambda x: ufunc(*[1.5] * (ufunc.nin - 1), x)
    assert_allclose(nd.vjp(f, x)[0], f(x), 1e-13)
    nd.check_gradients(lambda x: f(nd.asarray(x)), (x,), order=1)


def test_a_derivative_by_the_order_raises(mode):
    with pytest.raises(nd.GradientError, match="order"):
        mode(nd.grad(nd.special.kv))(1.5, 2.0)


def test_relative_entropy_survives_a_ratio_out_of_range():
    x, y = np.array([1e-200, 1e200, 1e-160]), np.array([1e200, 1e-200, 1e160])
    np.testing.assert_allclose(nd.special.rel_entr(x, y), x * (np.log(x) - np.log(y)), rtol=1e-14)
