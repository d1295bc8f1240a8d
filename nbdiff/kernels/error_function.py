"""The error function and the normal distribution, as vector code.

All of it rests on `erfcx(x) = exp(x**2) * erfc(x)`, which varies slowly and never underflows.
Constants are keyed by the width of the type. Polynomials are Chebyshev fits, constant term first.
"""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain, square
from nbdiff.kernels.toolkit import vector_math
from nbdiff.kernels.toolkit.families import elementwise, floating
from nbdiff.kernels.toolkit.scalar import Real, formula, horner, kernel, like, on_reals, select
from nbdiff.tuning import HEAVY

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_DENSITY_PEAK = 1 / math.sqrt(2 * math.pi)
_SQRT_HALF = math.sqrt(0.5)

# fmt: off
# erf(x) / x - 1 in powers of x**2, for |x| <= 1.
_ERF = {
    32: (0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-05),
    64: (0.1283791670955126, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792, 0.0052239776248180145,
         -0.000854832698083379, 0.0001205533111164271, -1.4925595266831182e-05, 1.6461000484121368e-06,
         -1.6350312701054695e-07, 1.4659775274047436e-08, -1.1372848856791674e-09, 5.957176147748911e-11),
}

# (x + 1 / 2) * erfcx(x) in powers of (x - pivot) / (x + pivot), for x >= 0.
_PIVOT = {32: 2.0, 64: 4.0}
_ERFCX = {
    32: (0.6384892, -0.04638191, -0.083015546, 0.08202525, -0.027105998, -0.0040123696, 0.0043446263, 0.0006152516,
         -0.0006979025, -0.0001854642, 8.042017e-05, 3.4037574e-05),
    64: (0.6164975593127763, -0.06981055842028114, 0.007689826051309987, 0.034048527127334194, -0.050519533018159056,
         0.04686641749955632, -0.03316518290593029, 0.018583757763169003, -0.008098867031467385, 0.002515985034551128,
         -0.0003788866217971288, -9.96285762363259e-05, 7.531071304325973e-05, -1.2198865571511646e-05,
         -5.610567832982953e-06, 2.85328914962037e-06, 1.4586712786544866e-07, -4.1053239666486683e-07,
         3.885971620543456e-08, 5.3159087969090743e-08, -1.0362901244090981e-08, -6.169365701899222e-09,
         1.6161986722541016e-09, 4.6488126318548296e-10, -1.382060116867289e-10),
}
# fmt: on


@formula
def _erf_near_zero(x: Real) -> Real:
    return x.muladd(horner(x * x, _ERF[x.width]), x)


def _erfcx(x: Real) -> Real:
    pivot, finite = _PIVOT[x.width], (x > 1e30).select(1e30, x)
    return horner((finite - pivot) / (finite + pivot), _ERFCX[x.width]) / (x + 0.5)


def _lost_in_squaring(x: Real) -> Real:
    """The exact square less the rounded one. The upper half of x has an exact square, even without FMA."""
    upper = x.leading((x.info.nmant + 1) // 2)
    return (x - upper).muladd(x + upper, upper * upper - x * x)


@formula
def _times_gaussian(factor: Real, x: Real, rate: Real) -> Real:
    """`factor * exp(-rate * x**2)`, where `rate` is a power of two."""
    x = (abs(x) > 40).select(40, x)
    return (factor - factor * (rate * _lost_in_squaring(x))) * on_reals(vector_math.exp)(-rate * (x * x))


@formula
def _erfc_tail(x: Real) -> Real:
    return on_reals(_times_gaussian)(_erfcx(abs(x)), x, x.like(1))


@formula
def _scaled_normal_tail(x: Real) -> Real:
    """`exp(x**2 / 2) * ndtr(-|x|)`."""
    return _erfcx(abs(x) * _SQRT_HALF) * 0.5


@formula
def _normal_tail(x: Real) -> Real:
    return on_reals(_times_gaussian)(on_reals(_scaled_normal_tail)(x), x, x.like(0.5))


def _erf_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return chain(g, _ERF_SLOPE * ops.exp(-square(x)))


@elementwise(floating, _erf_rule, cost=3 * HEAVY)
def erf(x: float) -> float:
    far = like(x, 1) - _erfc_tail(x)
    return select(abs(x) < like(x, 1), _erf_near_zero(x), select(x < like(x, 0), -far, far))


@elementwise(floating, lambda g, out, x: -_erf_rule(g, out, x), cost=3 * HEAVY)
def erfc(x: float) -> float:
    tail = _erfc_tail(x)
    return select(x < like(x, 0), like(x, 2) - tail, tail)


@elementwise(floating, lambda g, out, x: chain(g, _DENSITY_PEAK * ops.exp(-0.5 * square(x))), cost=3 * HEAVY)
def ndtr(x: float) -> float:
    tail = _normal_tail(x)
    return select(x > like(x, 0), like(x, 1) - tail, tail)


@elementwise(floating, lambda g, out, x: chain(g, ops.log_ndtr_slope(x)), cost=6 * HEAVY)
def log_ndtr(x: float) -> float:
    lower = vector_math.log(_scaled_normal_tail(x)) - like(x, 0.5) * x * x
    return select(x > like(x, 0), vector_math.log1p(-_normal_tail(x)), lower)


@kernel
def _log_ndtr_slope(x: float) -> float:
    peak: float = like(x, _DENSITY_PEAK)
    upper = _times_gaussian(peak, x, like(x, 0.5)) / (like(x, 1) - _normal_tail(x))
    return select(x > like(x, 0), upper, peak / _scaled_normal_tail(x))


@elementwise(floating, lambda g, out, x: -chain(g, chain(out, ops.log_ndtr_excess(x))), cost=4 * HEAVY)
def log_ndtr_slope(x: float) -> float:
    """The normal density over the normal distribution function."""
    return _log_ndtr_slope(x)


@elementwise(floating, lambda g, out, x: chain(g, 1 - chain(out, ops.log_ndtr_slope(x))), cost=16 * HEAVY)
def log_ndtr_excess(x: float) -> float:
    """`x + log_ndtr_slope(x)`. That cancels in the lower tail, where Laplace's continued fraction takes over."""
    if not x < -4:
        return x + _log_ndtr_slope(np.float64(x))
    fraction = 0.0
    for k in range(48, 0, -1):
        fraction = k / (fraction - x)
    return fraction
