"""Elementary functions that vectorise: no tables, no loops, and no branch but for the sine or cosine of a huge angle.

Each takes a float32 or a float64, computes in that type, and is within 4 ulp with or without FMA.
Constants are keyed by the width of the type. Polynomials are minimax fits, constant term first.
"""

import math
from collections.abc import Sequence

from nbdiff.kernels.scalar import Bits, Real, formula, horner, kernel

_LN2 = math.log(2)

# Just outside the range where exp is finite and nonzero. At the lower end, n is -151 or -1076.
_EXP_DOMAIN = {32: (-104.5, 89.0), 64: (-745.8, 710.0)}

# Past this, the parts of pi do not give accurate results near the zeros of sin and cos.
_LARGEST_REDUCED_ANGLE = {32: 1e4, 64: 1e6}

# fmt: off
# All parts but the last are short, so their multiples are exact even without FMA. All are positive, which keeps -0.0.
_LN2_PARTS = {
    32: (0.693145751953125, 1.428606765330187e-06),
    64: (0.6931471805598903, 5.497923018708371e-14),
}
_PI_PARTS = {
    32: (3.140625, 0.0009675025939941406, 1.5099067240953445e-07, 5.126688136514179e-12),
    64: (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21),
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

# (2 * atanh(s) - 2 * s) / s**3 in powers of s**2, for |s| <= 3 - 2 * sqrt(2).
_ATANH = {
    32: (0.66666764, 0.39979097, 0.29832107),
    64: (0.6666666666660208, 0.4000000004592068, 0.28571418066726817, 0.22223310677143088, 0.18125452274830486,
         0.16799801016078936),
}

# (sin(r) - r) / r**3 in powers of r**2, for |r| <= pi / 2.
_SIN = {
    32: (-0.1666666, 0.008333066, -0.00019809397, 2.6051518e-06),
    64: (-0.16666666666666666, 0.008333333333333207, -0.00019841269841212137, 2.755731921146825e-06,
         -2.505210689287773e-08, 1.6058940365229163e-10, -7.643002281132074e-13, 2.721240543620271e-15),
}
# fmt: on


@kernel
def exp(x: float) -> float:
    return _exp(x)


@kernel
def expm1(x: float) -> float:
    return _expm1(x)


@kernel
def sigmoid(x: float) -> float:
    return _sigmoid(x)


@kernel
def tanh(x: float) -> float:
    return _tanh(x)


@kernel
def log(x: float) -> float:
    return _log(x)


@kernel
def log1p(x: float) -> float:
    return _log1p(x)


@kernel
def sin(x: float) -> float:
    if abs(x) > _largest_reduced_angle(x):
        return math.sin(x)
    return _sin(x)


@kernel
def cos(x: float) -> float:
    if abs(x) > _largest_reduced_angle(x):
        return math.cos(x)
    return _cos(x)


def _rounder(x: Real) -> float:
    """Adding this drops the fraction of a small number, and leaves the nearest integer in the lowest bits."""
    return 1.5 * 2.0**x.info.nmant


def _bias(x: Real) -> int:
    return x.info.maxexp - 1


def _subtract_multiple(x: Real, n: Real, parts: Sequence[float]) -> Real:
    """`x - n * sum(parts)`, one part at a time, so that cancellation exposes the digits of the later ones."""
    for part in parts:
        x = n.muladd(-part, x)
    return x


def _split_exponential(x: Real, step: Sequence[float], offset: int) -> tuple[Real, Real]:
    """`r` and `2**(n + offset)`, where `x = n * sum(step) + r`. The power just below the normal ones is zero."""
    rounder = _rounder(x) + _bias(x) + offset
    rounded = x.muladd(1 / sum(step), rounder)
    return _subtract_multiple(x, rounded - rounder, step), (rounded.bits << x.info.nmant).as_real()


@formula
def _exp(x: Real) -> Real:
    """`2**n * exp(r)`, where `x = n * ln(2) + r`."""
    x = x.clamp(*_EXP_DOMAIN[x.width])
    # 2**n may not be a normal number, so it comes as two factors: subtracting the bits of the first divides by it,
    # and takes the extra bias away. The second is exactly zero at the lower bound, which spares very negative
    # arguments the slow path that processors take on underflow.
    r, power = _split_exponential(x, _LN2_PARTS[x.width], offset=_bias(x))
    first = (x < 0).select(2.0 ** -(x.info.nmant + 1), 2)
    second = (power.bits - first.bits).as_real()
    return horner(r, _EXP[x.width]) * first * second


@formula
def _expm1(x: Real) -> Real:
    """`2**n * expm1(r) - (1 - 2**n)`, where `x = n * ln(2) + r`."""
    # 2**n overflows before the result does, so work with half of it.
    r, half_power = _split_exponential(x.clamp(-40, _EXP_DOMAIN[x.width][1]), _LN2_PARTS[x.width], offset=-1)
    half_rest = 0.5 - half_power
    return (half_power * horner(r, _EXPM1[x.width])).muladd(r, -half_rest) - half_rest


@formula
def _sigmoid(x: Real) -> Real:
    """`e / (e + 1)`, where `x = n * ln(2) + r` and `e = exp(x) = 2**n * (c + r) / (c - r)`."""
    # Both sides of the quotient are scaled up to stay normal. As in `_exp`, the lower bound gives exactly zero.
    headroom = x.info.nmant + 1
    r, power = _split_exponential(x.clamp(_EXP_DOMAIN[x.width][0], 40), _LN2_PARTS[x.width], offset=headroom)
    c = horner(r * r, _COTH[x.width])
    numerator = power * (c + r)
    return numerator / (c - r).muladd(2.0**headroom, numerator)


@formula
def _tanh(x: Real) -> Real:
    """`(e - 1) / (e + 1)`, where `|x| = n * ln(2) / 2 + r` and `e = exp(2 * |x|) = 2**n * (c + r) / (c - r)`."""
    # One part of ln(2) is enough, as tanh flattens faster than the error in r grows.
    r, half_power = _split_exponential((abs(x) > 20).select(20, abs(x)), [_LN2 / 2], offset=-1)
    c = horner(r * r, [term * 4**k / 2 for k, term in enumerate(_COTH[x.width])])  # Rescaled to r * coth(r).
    weight = half_power - 0.5
    magnitude = weight.muladd(c + r, r) / weight.muladd(c + r, c)
    return (magnitude.bits | (x.bits & x.like(-0.0).bits)).as_real()


def _nearest_exponent(x: Real) -> tuple[Bits, Real]:
    """The `n` that puts `x / 2**n` in [sqrt(1 / 2), sqrt(2)), in two forms.

    The first is what to subtract from a float's bits to divide it by `2**n`. The second is `n + bias + rounder`,
    because AVX2 cannot convert 64-bit integers to floats.
    """
    one = x.like(1).bits
    shifted = x.bits + (one - x.like(math.sqrt(0.5)).bits)
    exponent = (shifted & x.like(math.inf).bits) - one
    return exponent, ((shifted >> x.info.nmant) | x.like(_rounder(x)).bits).as_real()


def _log_from_parts(f: Real, minus_n: Real) -> Real:
    """`log(2**n * (1 + f))`. Negating both `n` and `ln(2)` keeps the sign of `f = -0.0`."""
    s = f / (f + 2)
    # log1p(f) = 2 * atanh(s). Writing its first term, 2 * s, as f - s * f damps the rounding error in s.
    correction = (s * s).muladd(horner(s * s, _ATANH[f.width]), -f)
    return minus_n.muladd(-_LN2, s.muladd(correction, f))


def _with_log_limits(y: Real, x: Real, pole: float) -> Real:
    y = (x < math.inf).select(y, x)
    return (x <= pole).select(x.equals(pole).select(-math.inf, math.nan), y)


@formula
def _log(x: Real) -> Real:
    subnormal = x < float(x.info.smallest_normal)
    normal = subnormal.select(x * 2.0**x.info.nmant, x)
    exponent, rounded = _nearest_exponent(normal)
    origin = _rounder(x) + _bias(x)
    minus_n = subnormal.select(origin + x.info.nmant, origin) - rounded
    return _with_log_limits(_log_from_parts((normal.bits - exponent).as_real() - 1, minus_n), x, pole=0)


@formula
def _log1p(x: Real) -> Real:
    exponent, rounded = _nearest_exponent(x + 1)
    # f = x / 2**n - (1 - 1 / 2**n) keeps the digits that x + 1 drops. The largest n would wrap the exponent of 1.
    two_over_power = (x.like(2).bits - exponent).as_real()
    f = (x.bits - exponent).as_real() - two_over_power.muladd(-0.5, 1)
    return _with_log_limits(_log_from_parts(f, _rounder(x) + _bias(x) - rounded), x, pole=-1)


@formula
def _largest_reduced_angle(x: Real) -> Real:
    return x.like(_LARGEST_REDUCED_ANGLE[x.width])


def _signed_sine(r: Real, rounded: Real) -> Real:
    """`(-1)**n * sin(r)`, where `rounded = n + rounder`."""
    cube = (r * r).muladd(r, 0.0)  # Adding 0.0 makes the correction to r = -0.0 a negative zero too.
    # Rounding can overshoot 1 by an ulp, which would turn arccos(cos(x)) into NaN.
    y = cube.muladd(horner(r * r, _SIN[r.width]), r).clamp(-1, 1)
    return (y.bits ^ (rounded.bits << (r.width - 1))).as_real()


@formula
def _sin(x: Real) -> Real:
    """`(-1)**n * sin(r)`, where `x = n * pi + r`."""
    rounded = x.muladd(1 / math.pi, _rounder(x))
    return _signed_sine(_subtract_multiple(x, rounded - _rounder(x), _PI_PARTS[x.width]), rounded)


@formula
def _cos(x: Real) -> Real:
    """`(-1)**n * sin(r)`, where `|x| = (n - 1 / 2) * pi + r`."""
    rounded = abs(x).muladd(1 / math.pi, 0.5) + _rounder(x)
    return _signed_sine(_subtract_multiple(abs(x), rounded - _rounder(x) - 0.5, _PI_PARTS[x.width]), rounded)
