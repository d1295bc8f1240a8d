"""Distributions with SciPy's names and arguments. Calling one with its parameters gives a frozen one.

Outside the support, a log-density is `-inf` and its gradient 0. For an invalid parameter, every value is NaN.
"""

from nbdiff.stats.continuous import beta, cauchy, chi2, expon, gamma, laplace, lognorm, norm, t, weibull_min
from nbdiff.stats.discrete import bernoulli, binom, nbinom, poisson
from nbdiff.stats.multivariate import dirichlet, multivariate_normal

__all__ = [
    "bernoulli",
    "beta",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "laplace",
    "lognorm",
    "multivariate_normal",
    "nbinom",
    "norm",
    "poisson",
    "t",
    "weibull_min",
]
__dir__ = __all__.copy
