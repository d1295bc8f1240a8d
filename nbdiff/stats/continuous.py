"""Distributions of real numbers. Each takes its shapes, and then `loc` and `scale`."""

import math

from nbdiff import special
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.stats.base import Continuous

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def standard_normal(z: Tensor) -> Tensor:
    return -0.5 * ops.square(z) - _LOG_ROOT_TWO_PI


class _Positive(Continuous):
    _support = lambda *shapes: (0.0, math.inf)


class _Symmetric(Continuous):
    @classmethod
    def _probability(cls, name: str, z: Tensor, *shapes: Tensor) -> Tensor:
        return super()._probability(name.replace("sf", "cdf"), -z if name.endswith("sf") else z, *shapes)


class norm(_Symmetric):
    """The normal distribution, with mean `loc` and standard deviation `scale`."""

    _log_density, _cdf, _logcdf = standard_normal, special.ndtr, special.log_ndtr


class lognorm(_Positive):
    """The distribution of `exp(y)`, where y is normal with standard deviation `s` and mean `log(scale)`."""

    _shapes = ("s",)
    _log_density = lambda z, s: ops.where(z == 0, -math.inf, standard_normal(ops.log(z) / s) - ops.log(s * z))
    _cdf, _logcdf = lambda z, s: special.ndtr(ops.log(z) / s), lambda z, s: special.log_ndtr(ops.log(z) / s)
    _sf, _logsf = lambda z, s: special.ndtr(-ops.log(z) / s), lambda z, s: special.log_ndtr(-ops.log(z) / s)


class t(_Symmetric):
    """Student's t distribution, with `df` degrees of freedom. Infinitely many give the normal distribution."""

    _shapes = ("df",)

    @staticmethod
    def _log_density(z: Tensor, df: Tensor) -> Tensor:
        peak = -0.5 * ops.log(df) - special.betaln(0.5 * df, 0.5)
        return ops.where(df == math.inf, standard_normal(z), peak - 0.5 * (df + 1) * ops.log1p(z * z / df))

    @staticmethod
    def _cdf(z: Tensor, df: Tensor) -> Tensor:
        share = z * z / (df + z * z)
        tails = ops.where(
            share < 0.5, special.betaincc(0.5, df / 2, share), special.betainc(df / 2, 0.5, df / (df + z * z))
        )
        # The beta function has a pole at the centre, where the series has none.
        series = z - (df + 1) / df * z**3 * (1 / 6 - (df + 3) / df * z * z / 40)
        centre = 0.5 + series * ops.exp(-0.5 * ops.log(df) - special.betaln(0.5 * df, 0.5))
        value = ops.where(z * z * (1 + 1 / df) < 1e-6, centre, ops.where(z < 0, tails / 2, 1 - tails / 2))
        return ops.where(df == math.inf, special.ndtr(z), value)


class cauchy(_Symmetric):
    """The Cauchy distribution."""

    _log_density = lambda z: -math.log(math.pi) - ops.where(abs(z) > 1e10, 2 * ops.log(abs(z)), ops.log1p(z * z))
    _cdf = lambda z: ops.arctan2(1, -z) / math.pi


class laplace(_Symmetric):
    """The Laplace distribution."""

    _log_density = lambda z: -abs(z) - math.log(2)
    _cdf = lambda z: ops.where(z < 0, ops.exp(z) / 2, 1 - ops.exp(-z) / 2)
    _logcdf = lambda z: ops.where(z < 0, z - math.log(2), ops.log1p(-ops.exp(-z) / 2))


class expon(_Positive):
    """The exponential distribution. The rate is `1 / scale`."""

    _log_density = _logsf = lambda z: -z
    _cdf, _sf = lambda z: -ops.expm1(-z), lambda z: ops.exp(-z)


class weibull_min(_Positive):
    """The Weibull distribution, with shape `c`."""

    _shapes = ("c",)
    _log_density = lambda z, c: ops.log(c) + special.xlogy(c - 1, z) - z**c
    _cdf, _sf, _logsf = lambda z, c: -ops.expm1(-(z**c)), lambda z, c: ops.exp(-(z**c)), lambda z, c: -(z**c)


class gamma(_Positive):
    """The gamma distribution, with shape `a`. The rate is `1 / scale`."""

    _shapes = ("a",)
    _log_density = lambda z, a: special.xlogy(a - 1, z) - z - special.gammaln(a)
    _cdf, _sf = lambda z, a: special.gammainc(a, z), lambda z, a: special.gammaincc(a, z)


class chi2(_Positive):
    """The chi-squared distribution, with `df` degrees of freedom."""

    _shapes = ("df",)
    _log_density = lambda z, df: gamma._log_density(z / 2, df / 2) - math.log(2)
    _cdf, _sf = lambda z, df: gamma._cdf(z / 2, df / 2), lambda z, df: gamma._sf(z / 2, df / 2)


class beta(Continuous):
    """The beta distribution, on the interval from `loc` to `loc + scale`."""

    _shapes = "a", "b"
    _log_density = lambda z, a, b: special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z) - special.betaln(a, b)
    _cdf, _sf = lambda z, a, b: special.betainc(a, b, z), lambda z, a, b: special.betaincc(a, b, z)
    _support = lambda a, b: (0.0, 1.0)
