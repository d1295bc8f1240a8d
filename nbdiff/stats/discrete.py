"""Distributions of counts. No derivative passes through the count, or through `loc`."""

import math

from nbdiff import special
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.stats.base import Discrete


def _log_choices(k: Tensor, others: Tensor) -> Tensor:
    """The logarithm of the number of ways to choose k things and leave the others."""
    return -ops.log1p(k + others) - special.betaln(k + 1, others + 1)


class poisson(Discrete):
    """The Poisson distribution, with mean `mu`."""

    _shapes = ("mu",)
    _log_density = lambda k, mu: special.xlogy(k, mu) - special.gammaln(k + 1) - mu
    _cdf, _sf = lambda k, mu: special.gammaincc(k + 1, mu), lambda k, mu: special.gammainc(k + 1, mu)
    _is_valid, _support = lambda mu: mu >= 0, lambda mu: (0.0, math.inf)


class bernoulli(Discrete):
    """The distribution of 0 or 1, where `p` is the probability of 1."""

    _shapes = ("p",)
    _log_density = lambda k, p: special.xlogy(k, p) + special.xlog1py(1 - k, -p)
    _cdf, _sf = lambda k, p: 1 - p + 0 * k, lambda k, p: p + 0 * k
    _is_valid, _support = lambda p: (p >= 0) & (p <= 1), lambda p: (0.0, 1.0)


class binom(Discrete):
    """The binomial distribution: the successes in `n` trials, each of probability `p`."""

    _shapes = "n", "p"
    _log_density = lambda k, n, p: _log_choices(k, n - k) + special.xlogy(k, p) + special.xlog1py(n - k, -p)
    _cdf, _sf = lambda k, n, p: special.betaincc(k + 1, n - k, p), lambda k, n, p: special.betainc(k + 1, n - k, p)
    _is_valid, _support = lambda n, p: (n >= 0) & (n == ops.floor(n)) & (p >= 0) & (p <= 1), lambda n, p: (0.0, n)


class nbinom(Discrete):
    """The negative binomial distribution: the failures before `n` successes, each of probability `p`."""

    _shapes = "n", "p"
    _log_density = lambda k, n, p: -ops.log(n + k) - special.betaln(n, k + 1) + n * ops.log(p) + special.xlog1py(k, -p)
    _cdf, _sf = lambda k, n, p: special.betainc(n, k + 1, p), lambda k, n, p: special.betaincc(n, k + 1, p)
    _is_valid, _support = lambda n, p: (n > 0) & (p > 0) & (p <= 1), lambda n, p: (0.0, math.inf)
