"""Sine, cosine and tangent. They leave huge angles to libm."""

import math

from nbdiff.kernels.toolkit.scalar import Real, formula, horner, kernel

# Past this, the parts of pi do not give accurate results near the zeros of sin and cos.
_LARGEST_REDUCED_ANGLE = {32: 1e4, 64: 1e6}

# fmt: off
# All parts but the last are short, so their multiples are exact even without FMA. All are positive, which keeps -0.0.
_PI_PARTS = {
    32: (3.140625, 0.0009675025939941406, 1.5099067240953445e-07, 5.126688136514179e-12),
    64: (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21),
}

# (sin(r) - r) / r**3 in powers of r**2, for |r| <= pi / 2.
_SIN = {
    32: (-0.1666666, 0.008333066, -0.00019809397, 2.6051518e-06),
    64: (-0.16666666666666666, 0.008333333333333207, -0.00019841269841212137, 2.755731921146825e-06,
         -2.505210689287773e-08, 1.6058940365229163e-10, -7.643002281132074e-13, 2.721240543620271e-15),
}

# r * cot(r) in powers of r**2, for |r| <= pi / 4.
_COT = {
    32: (1.0, -0.33333305, -0.022226537, -0.0020962802, -0.00024819362),
    64: (1.0, -0.33333333333333454, -0.0222222222221457, -0.0021164021180773572, -0.0002116401936630057,
         -2.1377908194373867e-05, -2.164005748527048e-06, -2.20152359614566e-07, -2.1022568599599635e-08,
         -3.1046332707092997e-09),
}
# fmt: on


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


@kernel
def tan(x: float) -> float:
    if abs(x) > _largest_reduced_angle(x):
        return math.sin(x) / math.cos(x)  # math.tan is a foreign call, which would keep the whole kernel scalar.
    return _tan(x)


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
    rounded = x.muladd(1 / math.pi, x.rounder)
    return _signed_sine(x.minus_multiple(rounded - x.rounder, _PI_PARTS[x.width]), rounded)


@formula
def _cos(x: Real) -> Real:
    """`(-1)**n * sin(r)`, where `|x| = (n - 1 / 2) * pi + r`."""
    rounded = abs(x).muladd(1 / math.pi, 0.5) + x.rounder
    return _signed_sine(abs(x).minus_multiple(rounded - x.rounder - 0.5, _PI_PARTS[x.width]), rounded)


@formula
def _tan(x: Real) -> Real:
    """`tan(r)` for even n and `-cot(r)` for odd n, where `x = n * pi / 2 + r`."""
    rounded = x.muladd(2 / math.pi, x.rounder)
    r = x.minus_multiple(rounded - x.rounder, [part / 2 for part in _PI_PARTS[x.width]])
    c, odd = horner(r * r, _COT[x.width]), rounded.bits.is_odd
    return odd.select(-c, r) / odd.select(r, c)
