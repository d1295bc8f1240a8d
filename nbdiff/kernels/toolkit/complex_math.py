"""Functions of complex numbers, written in real ops on their two parts, so that they vectorise and fuse.

Branch cuts, signed zeros and infinities are those of NumPy, which follows Annex G of C99. The inverse functions follow
Kahan, "Branch cuts for complex elementary functions" (1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor


class Pair(NamedTuple):
    re: Tensor
    im: Tensor

    @property
    def info(self) -> np.finfo[np.floating]:
        return np.finfo(self.re.dtype)

    def swapped(self) -> Pair:
        return Pair(self.im, self.re)

    def times_i(self) -> Pair:
        return Pair(-self.im, self.re)

    def over_i(self) -> Pair:
        return Pair(self.im, -self.re)

    def is_zero(self) -> Tensor:
        return (self.re == 0) & (self.im == 0)

    def exceeds(self, limit: float) -> Tensor:
        return (abs(self.re) > limit) | (abs(self.im) > limit)


Formula = Callable[..., Pair | Tensor]  # it gets a Pair for each complex operand


def partwise(name: str) -> Formula:
    """The formula that applies a real op to the real parts, and to the imaginary ones."""

    def formula(*operands: Pair | Tensor) -> Pair:
        return Pair(*(getattr(ops, name)(*(x[i] if isinstance(x, Pair) else x for x in operands)) for i in (0, 1)))

    return formula


def where(condition: Tensor, z: Pair | tuple[Tensor | float, Tensor | float], w: Pair) -> Pair:
    return Pair(ops.where(condition, z[0], w.re), ops.where(condition, z[1], w.im))


# Arithmetic


def add(z: Pair, w: Pair) -> Pair:
    """A real `add` would drop a constant zero, and so keep the sign of a negative one."""
    return Pair(z.re - -w.re, z.im - -w.im)


def multiply(z: Pair, w: Pair) -> Pair:
    return Pair(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def _smith(w: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """For dividing without a square: whether the real part leads, the other over it, and `abs(w)**2` over it."""
    is_wide = abs(w.re) >= abs(w.im)
    large, small = where(is_wide, w, w.swapped())
    return is_wide, small / large, large + small * (small / large)


def divide(z: Pair, w: Pair) -> Pair:
    is_wide, ratio, size = _smith(w)
    re, im = where(is_wide, (z.re + z.im * ratio, z.im - z.re * ratio), Pair(z.re * ratio + z.im, z.im * ratio - z.re))
    return where(w.is_zero(), (z.re * math.inf, z.im * math.inf), Pair(re * (1 / size), im * (1 / size)))


def reciprocal(z: Pair) -> Pair:
    is_wide, ratio, size = _smith(z)
    return where(is_wide, (1 / size, -ratio / size), Pair(ratio / size, -1 / size))


def chain(z: Pair, w: Pair) -> Pair:
    return where(z.is_zero() | w.is_zero(), (0, 0), multiply(z, w))


def chain_divide(z: Pair, w: Pair) -> Pair:
    return where(z.is_zero() | isinf(w), (0, 0), divide(z, w))


def sign(z: Pair) -> Pair:
    size = ops.hypot(*z)
    at_infinity = Pair(*(ops.where(ops.isinf(x), ops.sign(x), 0) for x in z))
    on_an_axis = where(ops.isinf(z.re) & ops.isinf(z.im), (math.nan, math.nan), at_infinity)
    return where(size == 0, (0, 0), where(isinf(z), on_an_axis, Pair(z.re / size, z.im / size)))


def sqrt(z: Pair) -> Pair:
    is_huge, is_ordinary = z.exceeds(float(z.info.max) / 4), z.exceeds(float(z.info.tiny) * 4)
    scale = ops.astype(ops.where(is_huge, 0.5, ops.where(is_ordinary, 1.0, 2.0**z.info.nmant)), dtype=z.re.dtype)
    x, y = z.re * scale * scale, z.im * scale * scale
    large = ops.sqrt(0.5 * (abs(x) + ops.hypot(x, y))) / scale
    re, im = where(z.re < 0, (abs(z.im) / (2 * large), large), Pair(large, abs(z.im) / (2 * large)))
    re, im = where(ops.isinf(z.im), (math.inf, math.inf), where(z.is_zero(), (0, 0), Pair(re, im)))
    return Pair(re, ops.copysign(im, z.im))


# Tests and order, which is by the real part first


def isnan(z: Pair) -> Tensor:
    return ops.isnan(z.re) | ops.isnan(z.im)


def isinf(z: Pair) -> Tensor:
    return ops.isinf(z.re) | ops.isinf(z.im)


def equal(z: Pair, w: Pair) -> Tensor:
    return (z.re == w.re) & (z.im == w.im)


def less(z: Pair, w: Pair) -> Tensor:
    return ((z.re < w.re) & ~ops.isnan(z.im) & ~ops.isnan(w.im)) | ((z.re == w.re) & (z.im < w.im))


def less_equal(z: Pair, w: Pair) -> Tensor:
    return less(z, w) | equal(z, w)


def maximum(z: Pair, w: Pair) -> Pair:
    return where(isnan(z) | less_equal(w, z), z, w)


def minimum(z: Pair, w: Pair) -> Pair:
    return where(isnan(z) | less_equal(z, w), z, w)


def share(z: Pair, w: Pair) -> Pair:
    re = ops.where(isnan(z) | isnan(w), math.nan, ops.where(equal(z, w), 0.5, less(w, z)))
    return Pair(re, 0 * re)


# Exponentials and logarithms


def _product(size: Tensor, wave: Tensor, is_zero: Tensor) -> Tensor:
    """`size * wave`, with an infinite or NaN factor beaten where the other `is_zero` exactly."""
    return ops.where(is_zero & ops.isnan(size * wave), ops.copysign(0, size) * ops.copysign(1, wave), size * wave)


def _in_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """A smaller exponent and the factor that makes up for it, as a power can overflow where its parts do not."""
    shift, is_large = 32, x > math.log(np.finfo(x.dtype).max) - 1
    return ops.where(is_large, x - shift, x), ops.astype(ops.where(is_large, math.exp(shift), 1), dtype=x.dtype)


def exp(z: Pair) -> Pair:
    (x, rest), y = _in_range(z.re), z.im
    size = ops.exp(x)
    turned = Pair(size * ops.cos(y) * rest, size * ops.sin(y) * rest)
    re, im = where(ops.isinf(x) & ~ops.isfinite(y), (size, ops.copysign(size - size, y)), turned)
    return Pair(re, ops.where(y == 0, y, im))


def expm1(z: Pair) -> Pair:
    near = ops.expm1(z.re) * ops.cos(z.im) - 2 * ops.square(ops.sin(0.5 * z.im))
    power = exp(z)
    return Pair(ops.where(abs(z.re) < 1, near, power.re - 1), power.im)


def scaled(z: Pair, factor: float) -> Pair:
    return Pair(z.re * factor, z.im * factor)


def _log_size(z: Pair) -> Tensor:
    """`log(abs(z))`, without overflow, and without the rounding of `abs(z)` where that is near 1."""
    large, small = ops.maximum(abs(z.re), abs(z.im)), ops.minimum(abs(z.re), abs(z.im))
    is_near = (large > 0.5) & (large < 2)
    excess = ops.where(is_near, (large - 1) * (large + 1) + small * small, ops.square(ops.chain_divide(small, large)))
    return ops.where(isinf(z), math.inf, ops.log(ops.where(is_near, 1, large)) + 0.5 * ops.log1p(excess))


def log(z: Pair) -> Pair:
    return Pair(_log_size(z), ops.arctan2(z.im, z.re))


def log1p(z: Pair) -> Pair:
    re, im = log(Pair(z.re + 1, z.im))
    return Pair(ops.where(z.exceeds(0.25), re, 0.5 * ops.log1p(z.re * (z.re + 2) + z.im * z.im)), im)


def power(z: Pair, w: Pair) -> Pair:
    of_zero = ops.where(w.re > 0, 0, math.nan)
    return where(w.is_zero(), (1, 0), where(z.is_zero(), (of_zero, of_zero), exp(multiply(w, log(z)))))


def lower_power(z: Pair, w: Pair, known: Pair) -> Pair:
    return power(z, Pair(w.re - 1, w.im))


# Trigonometry


def _sinh_and_cosh(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    size, rest = _in_range(abs(x))
    return ops.copysign(ops.sinh(size), x), ops.cosh(size), rest


def sinh(z: Pair) -> Pair:
    (x, y), (odd, even, rest) = z, _sinh_and_cosh(z.re)
    re = ops.where(ops.isinf(x) & ~ops.isfinite(y), x, _product(odd, ops.cos(y), x == 0) * rest)
    return Pair(re, ops.where(y == 0, y, even * ops.sin(y) * rest))


def cosh(z: Pair) -> Pair:
    (x, y), (odd, even, rest) = z, _sinh_and_cosh(z.re)
    re = ops.where(ops.isinf(x) & ~ops.isfinite(y), math.inf, even * ops.cos(y) * rest)
    return Pair(re, _product(odd, ops.sin(y), (x == 0) | (y == 0)) * rest)


def tanh(z: Pair) -> Pair:
    x, y = z
    t, s = ops.tan(y), ops.sinh(x)
    secant_squared = 1 + t * t
    divisor = 1 + secant_squared * s * s
    near = Pair(secant_squared * ops.sqrt(1 + s * s) * s / divisor, t / divisor)
    far = ops.copysign(1, x), _product(ops.exp(-2 * abs(x)), 4 * t / secant_squared, ops.isinf(x))
    re, im = where((abs(x) > -math.log(z.info.eps)) & (ops.isinf(x) | ops.isfinite(y)), far, near)
    return Pair(ops.where(x == 0, x, re), ops.where(y == 0, y, im))


def tanh_slope(z: Pair) -> Pair:
    """`4 w / (1 + w)**2`, where `w = exp(-2 z)` or its inverse, whichever is smaller."""
    w = exp(scaled(where(z.re < 0, z, scaled(z, -1)), 2))
    return divide(scaled(w, 4), multiply(*[Pair(w.re + 1, w.im)] * 2))


def _arcsin_and_arccos(z: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts of both, and the size of their imaginary parts."""
    x, y = z
    below, above = sqrt(Pair(1 - x, -y)), sqrt(Pair(1 + x, y))
    is_far = z.exceeds(1 / float(z.info.eps))
    of_sine = ops.arctan2(x, ops.where(is_far, abs(y), below.re * above.re - below.im * above.im))
    of_cosine = ops.where(is_far, ops.arctan2(abs(y), x), 2 * ops.arctan2(below.re, above.re))
    size = ops.where(is_far, _log_size(z) + math.log(2), ops.arcsinh(below.re * above.im - below.im * above.re))
    return ops.where(x == 0, x, of_sine), ops.where(x == 0, math.pi / 2, of_cosine), abs(size)


def arcsin(z: Pair) -> Pair:
    angle, _, size = _arcsin_and_arccos(z)
    return Pair(angle, ops.copysign(size, z.im))


def arccos(z: Pair) -> Pair:
    _, angle, size = _arcsin_and_arccos(z)
    return Pair(angle, -ops.copysign(size, z.im))


def arccosh(z: Pair) -> Pair:
    _, angle, size = _arcsin_and_arccos(z)
    return Pair(size, ops.copysign(angle, z.im))


def arctanh(z: Pair) -> Pair:
    x, y = abs(z.re), z.im
    near = 0.25 * ops.log1p(4 * x / (ops.square(1 - x) + y * y))
    re = ops.where((x == 1) & (abs(y) < float(z.info.eps)), 0.5 * (math.log(2) - ops.log(abs(y))), near)
    im = 0.5 * ops.arctan2(2 * y, (1 - x) * (1 + x) - y * y)
    far = ops.where(isinf(z), 0, reciprocal(z).re), ops.where(ops.isnan(y), y, ops.copysign(math.pi / 2, y))
    re, im = where(z.exceeds(1 / float(z.info.eps)) & (isinf(z) | ~isnan(z)), far, Pair(re, im))
    return Pair(ops.copysign(ops.where(x == 0, 0, re), z.re), im)
