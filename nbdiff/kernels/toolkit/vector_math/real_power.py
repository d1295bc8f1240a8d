"""`x**y` as `exp(y * log(x))`, in enough precision that a result which is a float comes out exactly.

The exponential magnifies the error of the logarithm by up to 700. So float32 goes through float64, and float64 holds
the logarithm in two parts. Products of `leading` bits are exact, with or without FMA.
"""

import math

from nbdiff.kernels.toolkit.scalar import Real, formula, horner, on_reals
from nbdiff.kernels.toolkit.vector_math.exponential import EXP_DOMAIN, LN2, LN2_PARTS, exp, times_power
from nbdiff.kernels.toolkit.vector_math.logarithm import log, split_logarithm, with_log_limits

_SHORT_TWO_THIRDS = 171 / 256

# fmt: off
# (2 * atanh(s) - 2 * s) / s**3 - _SHORT_TWO_THIRDS in powers of s**2, for |s| <= 3 - 2 * sqrt(2).
_ATANH_REST = (-0.0013020833333333912, 0.40000000000006336, 0.285714285690569, 0.22222222651210535,
               0.18181775309114553, 0.15387106462872652, 0.13249761522643808, 0.132545926128445)

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2.
_EXP_REST = (0.500000000000001, 0.166666666666665, 0.04166666666654433, 0.008333333333495736, 0.0013888888939600464,
             0.00019841269444976532, 2.480149704809752e-05, 2.7557667527535477e-06, 2.762896651311293e-07,
             2.497030064426157e-08)
# fmt: on


@formula
def power(x: Real, y: Real) -> Real:
    if x.width == 32:
        size = on_reals(exp)(y.in_width(64) * on_reals(log)(abs(x).in_width(64))).in_width(32)
    else:
        size = _positive_power(abs(x), y)
    size, half = abs(x).equals(1).select(1, y.equals(0).select(1, size)), y * 0.5
    by_whole = half.trunc().equals(half).select(size, size.with_sign_of(x))
    by_fraction = (x < 0).select((x > -math.inf).select(math.nan, size), size)
    return y.trunc().equals(y).select(by_whole, by_fraction)


def _quotient_in_parts(f: Real) -> tuple[Real, Real]:
    """`f / (f + 2)`, as its first 15 bits and the rest."""
    inverse = f.like(1) / (f + 2)
    high, f_high = (f * inverse).leading(15), f.leading(26)
    remainder = high.muladd(-2, f).minus_multiple(high, [f_high, f - f_high])
    return high, remainder * inverse


def _log_in_parts(x: Real) -> tuple[Real, Real]:
    """`n * ln(2) + 2 * atanh(s)`, as its first 26 bits and the rest."""
    f, n = split_logarithm(x)
    s_high, s_low = _quotient_in_parts(f)
    s, (ln2_high, ln2_low) = s_high + s_low, LN2_PARTS[64]
    cube_slope = s_high.muladd(s + s_high, s * s)  # (s**3 - s_high**3) / s_low
    small = s_low.muladd(cube_slope.muladd(_SHORT_TWO_THIRDS, 2), n * ln2_low)
    small = (s * s * s).muladd(horner(s * s, _ATANH_REST), small)

    def added_to(start: Real) -> Real:
        return (s_high * s_high * s_high).muladd(_SHORT_TWO_THIRDS, s_high.muladd(2, start)) + small

    high = added_to(n * ln2_high).leading(26)
    return with_log_limits(high, x), added_to(n.muladd(ln2_high, -high))


def _exp_of_parts(high: Real, low: Real) -> Real:
    """`2**n * exp(r)`, where `high + low = n * ln(2) + r`."""
    x, (ln2_high, ln2_low) = high.clamp(*EXP_DOMAIN[64]), LN2_PARTS[64]
    rounder = x.rounder + 2 * x.bias
    rounded = x.muladd(1 / LN2, rounder)
    n = rounded - rounder
    r_high, r_low = n.muladd(-ln2_high, x), n.muladd(-ln2_low, x.equals(high).select(low, 0))
    r = r_high + r_low
    y = r_high + (r * r).muladd(horner(r, _EXP_REST), r_low) + 1
    return times_power(y, (rounded.bits << x.info.nmant).as_real(), x)


def _positive_power(x: Real, y: Real) -> Real:
    log_high, log_low = _log_in_parts(x)
    product, y_high = y * log_high, y.leading(26)
    rounding_error = (y - y_high).muladd(log_high, y_high.muladd(log_high, -product))
    return _exp_of_parts(product, y.muladd(log_low, rounding_error))
