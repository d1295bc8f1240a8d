"""Exponentials, and the functions that are made of them."""

import math
from collections.abc import Sequence

from nbdiff.kernels.toolkit.scalar import Real, formula, horner

LN2 = math.log(2)

# Just outside the range where exp is finite and nonzero. At the lower end, n is -151 or -1076.
EXP_DOMAIN = {32: (-104.5, 89.0), 64: (-745.8, 710.0)}

# fmt: off
# The first part is short, so its multiples are exact even without FMA.
LN2_PARTS = {
    32: (0.693145751953125, 1.428606765330187e-06),
    64: (0.6931471805598903, 5.497923018708371e-14),
}

# exp(r) for |r| <= ln(2) / 2.
_EXP = {
    32: (1.0, 0.99999946, 0.49999145, 0.1666818, 0.04189848, 0.008262091),
    64: (1.0, 1.000000000000004, 0.4999999999999703, 0.16666666666577495, 0.04166666666883376, 0.00833333337974589,
         0.0013888888392291122, 0.00019841176207373876, 2.4802020885202826e-05, 2.7638137613256083e-06,
         2.745452639595997e-07),
}

# 2 * expm1(r) / r for |r| <= ln(2) / 2.
_EXPM1 = {
    32: (2.0, 1.0, 0.3333309, 0.08333281, 0.016732793, 0.0027881255),
    64: (2.0, 1.000000000000001, 0.3333333333333337, 0.0833333333331473, 0.016666666666630123, 0.002777777786473611,
         0.00039682539804126673, 4.960300891960962e-05, 5.511445762490747e-06, 5.525264197161912e-07,
         5.0228393030232056e-08),
}

# c = r * coth(r / 2) in powers of r**2, for |r| <= ln(2) / 2. Then exp(r) = (c + r) / (c - r), which is shorter than
# a polynomial for a function that has to divide anyway.
_COTH = {
    32: (2.0, 0.16666625, -0.0027667128),
    64: (2.0, 0.16666666666666602, -0.0027777777777013672, 6.613756320949579e-05, -1.6533901688335927e-06,
         4.138117580570318e-08),
}
# fmt: on


def _split_exponential(x: Real, step: Sequence[float], offset: int) -> tuple[Real, Real]:
    """`r` and `2**(n + offset)`, where `x = n * sum(step) + r`. The power just below the normal ones is zero."""
    rounder = x.rounder + x.bias + offset
    rounded = x.muladd(1 / sum(step), rounder)
    return x.minus_multiple(rounded - rounder, step), (rounded.bits << x.info.nmant).as_real()


def times_power(y: Real, power: Real, x: Real) -> Real:
    """`y * 2**n`, where `power = 2**(n + bias)` and `x` has the sign of `n`."""
    # 2**n may not be a normal number, so it comes as two factors: subtracting the bits of the first divides by it,
    # and takes the extra bias away. The second is exactly zero at the lower bound, which spares very negative
    # arguments the slow path that processors take on underflow.
    first = (x < 0).select(2.0 ** -(x.info.nmant + 1), 2)
    return y * first * (power.bits - first.bits).as_real()


@formula
def exp(x: Real) -> Real:
    """`2**n * exp(r)`, where `x = n * ln(2) + r`."""
    x = x.clamp(*EXP_DOMAIN[x.width])
    r, power = _split_exponential(x, LN2_PARTS[x.width], offset=x.bias)
    return times_power(horner(r, _EXP[x.width]), power, x)


@formula
def exp2(x: Real) -> Real:
    """`2**n * exp(r * ln(2))`, where `x = n + r`."""
    x = x.clamp(*(bound / LN2 for bound in EXP_DOMAIN[x.width]))
    r, power = _split_exponential(x, [1], offset=x.bias)
    return times_power(horner(r, [term * LN2**k for k, term in enumerate(_EXP[x.width])]), power, x)


@formula
def expm1(x: Real) -> Real:
    """`2**n * expm1(r) - (1 - 2**n)`, where `x = n * ln(2) + r`."""
    # 2**n overflows before the result does, so work with half of it.
    r, half_power = _split_exponential(x.clamp(-40, EXP_DOMAIN[x.width][1]), LN2_PARTS[x.width], offset=-1)
    half_rest = 0.5 - half_power
    return (half_power * horner(r, _EXPM1[x.width])).muladd(r, -half_rest) - half_rest


@formula
def sigmoid(x: Real) -> Real:
    """`e / (e + 1)`, where `x = n * ln(2) + r` and `e = exp(x) = 2**n * (c + r) / (c - r)`."""
    # Both sides of the quotient are scaled up to stay normal. As in `exp`, the lower bound gives exactly zero.
    headroom = x.info.nmant + 1
    r, power = _split_exponential(x.clamp(EXP_DOMAIN[x.width][0], 40), LN2_PARTS[x.width], offset=headroom)
    c = horner(r * r, _COTH[x.width])
    numerator = power * (c + r)
    return numerator / (c - r).muladd(2.0**headroom, numerator)


@formula
def tanh(x: Real) -> Real:
    """`(e - 1) / (e + 1)`, where `|x| = n * ln(2) / 2 + r` and `e = exp(2 * |x|) = 2**n * (c + r) / (c - r)`."""
    # One part of ln(2) is enough, as tanh flattens faster than the error in r grows.
    r, half_power = _split_exponential((abs(x) > 20).select(20, abs(x)), [LN2 / 2], offset=-1)
    c = horner(r * r, [term * 4**k / 2 for k, term in enumerate(_COTH[x.width])])  # Rescaled to r * coth(r).
    weight = half_power - 0.5
    magnitude = weight.muladd(c + r, r) / weight.muladd(c + r, c)
    return magnitude.with_sign_of(x)


def _hyperbolic(x: Real, sign: int) -> Real:
    """`(exp(x) + sign * exp(-x)) / 2` for positive x, by the addition theorems on `x = n * ln(2) + r`."""
    highest = EXP_DOMAIN[x.width][1] + 0.6
    r, rising = _split_exponential((x > highest).select(highest, x), LN2_PARTS[x.width], offset=-2)
    falling = x.like(sign / 16) / rising
    half_value, half_slope = rising + falling, rising - falling  # At n * ln(2), where the whole may overflow.
    even, odd = (horner(r * r, _EXPM1[x.width][start::2]) for start in (0, 1))
    change = half_slope.muladd(r * even, half_value * (r * r * odd))
    return half_value + (half_value + change)


@formula
def sinh(x: Real) -> Real:
    return _hyperbolic(abs(x), -1).with_sign_of(x)


@formula
def cosh(x: Real) -> Real:
    return _hyperbolic(abs(x), 1)
