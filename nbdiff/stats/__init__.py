"""Log-densities with SciPy's names and arguments.

Outside the support, the value is `-inf` and the gradient 0. For an invalid parameter, the value is NaN.
"""

from nbdiff.stats.distributions import bernoulli, beta, gamma, multivariate_normal, norm, poisson, t

__all__ = ["bernoulli", "beta", "gamma", "multivariate_normal", "norm", "poisson", "t"]
__dir__ = __all__.copy
