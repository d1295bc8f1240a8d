"""Logarithms, and the inverse hyperbolic functions.

A logarithm writes its argument as `2**n * (1 + f)`, with `1 + f` in [sqrt(1 / 2), sqrt(2)).
"""

import math

from nbdiff.kernels.toolkit.scalar import Bits, Real, formula, horner
from nbdiff.kernels.toolkit.vector_math.exponential import LN2

# Adding 1 to this changes no result, and its square is still a float32.
_HUGE = 1e18

# fmt: off
# The first part is short, so its multiples are exact even without FMA.
_LOG10_2_PARTS = {
    32: (0.301025390625, 4.605038981195214e-06),
    64: (0.30102999566383915, 1.42050232272661e-13),
}

# (2 * atanh(s) - 2 * s) / s**3 in powers of s**2, for |s| <= 3 - 2 * sqrt(2).
_ATANH = {
    32: (0.66666764, 0.39979097, 0.29832107),
    64: (0.6666666666666734, 0.3999999999941652, 0.28571428742070976, 0.22222198599489484, 0.18183563190906113,
         0.15314075021998033, 0.1479574182556661),
}
# fmt: on


def _nearest_exponent(x: Real) -> tuple[Bits, Real]:
    """The `n` that puts `x / 2**n` in [sqrt(1 / 2), sqrt(2)), in two forms.

    The first is what to subtract from a float's bits to divide it by `2**n`. The second is `n + bias + rounder`,
    because AVX2 cannot convert 64-bit integers to floats.
    """
    one = x.like(1).bits
    shifted = x.bits + (one - x.like(math.sqrt(0.5)).bits)
    exponent = (shifted & x.like(math.inf).bits) - one
    return exponent, ((shifted >> x.info.nmant) | x.like(x.rounder).bits).as_real()


def split_logarithm(x: Real) -> tuple[Real, Real]:
    """`f` and `n`, for a positive finite x."""
    subnormal = x < float(x.info.smallest_normal)
    normal = subnormal.select(x * 2.0**x.info.nmant, x)
    exponent, rounded = _nearest_exponent(normal)
    origin = x.rounder + x.bias
    return (normal.bits - exponent).as_real() - 1, rounded - subnormal.select(origin + x.info.nmant, origin)


def _log1p_near_zero(f: Real) -> Real:
    s = f / (f + 2)
    # log1p(f) = 2 * atanh(s). Writing its first term, 2 * s, as f - s * f damps the rounding error in s.
    correction = (s * s).muladd(horner(s * s, _ATANH[f.width]), -f)
    return s.muladd(correction, f)


def with_log_limits(y: Real, x: Real, pole: float = 0) -> Real:
    y = (x < math.inf).select(y, x)
    return (x <= pole).select(x.equals(pole).select(-math.inf, math.nan), y)


@formula
def log(x: Real) -> Real:
    f, n = split_logarithm(x)
    return with_log_limits(n.muladd(LN2, _log1p_near_zero(f)), x)


@formula
def log2(x: Real) -> Real:
    f, n = split_logarithm(x)
    return with_log_limits(_log1p_near_zero(f).muladd(1 / LN2, n), x)


@formula
def log10(x: Real) -> Real:
    """The large term comes last and is exact, which makes the result exact at powers of ten."""
    f, n = split_logarithm(x)
    high, low = _LOG10_2_PARTS[x.width]
    return with_log_limits(n.muladd(high, _log1p_near_zero(f).muladd(math.log10(math.e), n * low)), x)


def _log1p(x: Real) -> Real:
    exponent, rounded = _nearest_exponent(x + 1)
    # f = x / 2**n - (1 - 1 / 2**n) keeps the digits that x + 1 drops. The largest n would wrap the exponent of 1.
    two_over_power = (x.like(2).bits - exponent).as_real()
    f = (x.bits - exponent).as_real() - two_over_power.muladd(-0.5, 1)
    minus_n = x.rounder + x.bias - rounded  # Negating both n and ln(2) keeps the sign of f = -0.0.
    return with_log_limits(minus_n.muladd(-LN2, _log1p_near_zero(f)), x, pole=-1)


@formula
def log1p(x: Real) -> Real:
    return _log1p(x)


def _log_of_sum(x: Real, excess: Real) -> Real:
    """`log(x + root)`, given by how much that sum exceeds 1. For a huge x, the root is x too."""
    huge = x > _HUGE
    return _log1p(huge.select(x, excess)) + huge.select(LN2, 0)


@formula
def arcsinh(x: Real) -> Real:
    root = x.muladd(x, 1).sqrt()
    return _log_of_sum(abs(x), abs(x) + x * x / (root + 1)).with_sign_of(x)


@formula
def arccosh(x: Real) -> Real:
    root = ((x - 1) * (abs(x) + 1)).sqrt()  # NaN for all x < 1.
    return _log_of_sum(x, x - 1 + root)


@formula
def arctanh(x: Real) -> Real:
    return (_log1p(abs(x + x) / (1 - abs(x))) * 0.5).with_sign_of(x)
