"""The angles and lengths of right triangles."""

import math

from nbdiff.kernels.toolkit.scalar import Real, formula, horner

# fmt: off
# (arctan(t) - t) / t**3 in powers of t**2, for |t| <= 1.
_ARCTAN = {
    32: (-0.33333153, 0.19993767, -0.14211, 0.10665759, -0.075516276, 0.04320424, -0.016362831, 0.0029193189),
    64: (-0.3333333333333186, 0.1999999999975517, -0.1428571427133827, 0.11111110678750613, -0.09090901234299026,
         0.07692212909750723, -0.06665860156192412, 0.05877306435195981, -0.05239226943752486, 0.04673929520064865,
         -0.040925884038688125, 0.03406687678040981, -0.025825469570702007, 0.016976616000284148,
         -0.009183434019432953, 0.0038553344999319268, -0.0011638242685483827, 0.0002229642528189657,
         -2.0252284658046787e-05),
}

# (arcsin(t) - t) / t**3 in powers of t**2, for |t| <= 1 / 2.
_ARCSIN = {
    32: (0.16666754, 0.07495252, 0.045476045, 0.024152037, 0.04221195),
    64: (0.16666666666665383, 0.07500000000342992, 0.04464285682349528, 0.030381959331301087, 0.022371753516223822,
         0.017359771242369884, 0.013884597143617774, 0.012173287074780687, 0.006510825451387413, 0.019573965744621835,
         -0.016294142173037145, 0.03195899785869541),
}
# fmt: on


def _odd_series(t: Real, coefficients: dict[int, tuple[float, ...]]) -> Real:
    return (t * t * horner(t * t, coefficients[t.width])).muladd(t, t)


@formula
def arctan(x: Real) -> Real:
    steep = abs(x) > 1
    angle = _odd_series(steep.select(x.like(1) / abs(x), abs(x)), _ARCTAN)
    return steep.select(math.pi / 2 - angle, angle).with_sign_of(x)


@formula
def arctan2(y: Real, x: Real) -> Real:
    """The angle in the first octant, reflected into the right one."""
    steep = abs(y) > abs(x)
    short, long = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    slope = short.equals(long).select((long > 0).select(1, 0), short / long)  # Two zeros or infinities give no NaN.
    angle = _odd_series(slope, _ARCTAN)
    angle = steep.select(math.pi / 2 - angle, angle)
    return x.bits.is_signed.select(math.pi - angle, angle).with_sign_of(y)


def _reduced_arcsin(x: Real) -> Real:
    """`arcsin(|x|)` up to `|x| = 1 / 2`, and `arccos(|x|) / 2` from there on."""
    half_angle_sine = abs(x).muladd(-0.5, 0.5).sqrt()
    return _odd_series((abs(x) > 0.5).select(half_angle_sine, abs(x)), _ARCSIN)


@formula
def arcsin(x: Real) -> Real:
    angle = _reduced_arcsin(x)
    return (abs(x) > 0.5).select(angle.muladd(-2, math.pi / 2), angle).with_sign_of(x)


@formula
def arccos(x: Real) -> Real:
    angle = _reduced_arcsin(x).with_sign_of(x)
    return (abs(x) > 0.5).select(angle.muladd(2, (x < 0).select(math.pi, 0)), math.pi / 2 - angle)


@formula
def hypot(x: Real, y: Real) -> Real:
    """The squares are taken in a unit that keeps them in range. It is a power of two, and its inverse is normal."""
    tiny = float(x.info.smallest_normal)
    unit = (abs(x) + abs(y)).clamp(tiny, 1 / tiny).leading(1)
    inverse = (x.like(1).bits + x.like(1).bits - unit.bits).as_real()
    a, b = x * inverse, y * inverse
    length = (a * a + b * b).sqrt() * unit  # A multiply-add would make it depend on the order of x and y.
    for side in abs(x), abs(y):
        length = side.equals(math.inf).select(side, length)  # Infinity beats NaN.
    return length
