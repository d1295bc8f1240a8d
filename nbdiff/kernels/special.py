"""Special functions that load with nbdiff. Others are in `error_function.py` and in `on_demand/`.

Those that call SciPy's routines work in float64, as SciPy does.
"""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, DType, Spec
from nbdiff.kernels.arithmetic import chain, chain_divide, square
from nbdiff.kernels.toolkit import vector_math
from nbdiff.kernels.toolkit.families import Promotion, elementwise, floating
from nbdiff.kernels.toolkit.scalar import kernel, like, select
from nbdiff.runtime.symbols import special_function
from nbdiff.tuning import HEAVY, SLOW

# B(2k) / (2k)!, the weights of the Euler-Maclaurin formula.
_BERNOULLI = 1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000, 1 / 74724249600
_LARGEST_FACTORIAL = 170


_erfinv, _ndtri = special_function("erfinv"), special_function("ndtri")
gammaln_of, digamma_of, betaln_of = special_function("gammaln"), special_function("psi"), special_function("betaln", 2)
_i0e, _i1e = special_function("i0e"), special_function("i1e")


def after_orders(count: int) -> Promotion:
    """The promotion of a function of some integer orders and then real numbers."""

    def promotion(*specs: Spec) -> tuple[list[DType], DType]:
        inputs, result = floating(*specs[count:])
        return [*[INT64] * count, *inputs], result

    return promotion


@elementwise(floating, lambda g, out, p: chain_divide(g, p * (1 - p)), cost=3 * HEAVY)
def logit(p: float) -> float:
    rest = like(p, 1) - p
    return select(p < like(p, 0.25), vector_math.log(p / rest), vector_math.log1p((p + p - like(p, 1)) / rest))


@elementwise(
    floating,
    lambda g, out, x, y: chain(g, ops.log(y)),
    lambda g, out, x, y: chain(g, chain_divide(x, y)),
    cost=2 * HEAVY,
)
def xlogy(x: float, y: float) -> float:
    return select((x == like(x, 0)) & (y == y), like(x, 0), x * vector_math.log(y))


@elementwise(
    floating,
    lambda g, out, x, y: chain(g, ops.log1p(y)),
    lambda g, out, x, y: chain(g, chain_divide(x, y + 1)),
    cost=2 * HEAVY,
)
def xlog1py(x: float, y: float) -> float:
    return select((x == like(x, 0)) & (y == y), like(x, 0), x * vector_math.log1p(y))


@elementwise(floating, lambda g, out, y: chain(g, math.sqrt(math.pi) / 2 * ops.exp(square(out))), cost=SLOW)
def erfinv(y: float) -> float:
    return _erfinv(y, 0)


@elementwise(floating, lambda g, out, p: chain(g, math.sqrt(2 * math.pi) * ops.exp(0.5 * square(out))), cost=SLOW)
def ndtri(p: float) -> float:
    return _ndtri(p, 0)


@elementwise(floating, lambda g, out, x: chain(g, ops.polygamma(0, x)), cost=SLOW)
def gammaln(x: float) -> float:
    return gammaln_of(x, 0)


@kernel
def _hurwitz_zeta(s: int, x: float) -> float:
    """The sum of `(x + k)**-s` for positive x: a few terms as they are, and the rest by Euler-Maclaurin."""
    head = 0.0
    while x < 10 + 2 * s:
        head += (1 / x) ** s
        x += 1
    tail, derivative = 1 / (s - 1) + 0.5 / x, s / (x * x)
    for weight, k in zip(_BERNOULLI, range(s + 1, s + 15, 2)):
        tail += weight * derivative
        derivative *= k * (k + 1) / (x * x)
    return head + tail * (1 / x) ** (s - 1)


@kernel
def _polygamma(n: int, x: float) -> float:
    if n == 0:
        return digamma_of(x, 0)
    if not 0 < n <= _LARGEST_FACTORIAL:
        return math.nan
    scale = 1.0
    for k in range(2, n + 1):
        scale *= -k
    if x > 0:
        return scale * _hurwitz_zeta(n + 1, x)
    above, below, sign = x - np.floor(x), np.ceil(x) - x, 1.0 if n % 2 else -1.0
    if x == np.floor(x):
        return scale * math.inf
    # The terms with x + k < 0 are the difference of two sums that start at positive numbers.
    periodic = _hurwitz_zeta(n + 1, above) + sign * _hurwitz_zeta(n + 1, below)
    return scale * (periodic - sign * _hurwitz_zeta(n + 1, 1 - x))


@elementwise(after_orders(1), None, lambda g, out, n, x: chain(g, ops.polygamma(n + 1, x)), cost=SLOW)
def polygamma(n: int, x: float) -> float:
    return _polygamma(n, np.float64(x))


@kernel
def polygamma_difference(n: int, x: float, step: float) -> float:
    """`polygamma(n, x + step) - polygamma(n, x)`, by a series about the midpoint where the two would cancel."""
    if abs(step) < 1e-3 * x:
        middle = x + step / 2
        return step * (_polygamma(n + 1, middle) + step * (step / 24 * _polygamma(n + 3, middle)))
    return _polygamma(n, x + step) - _polygamma(n, x)


@elementwise(
    after_orders(1),
    None,
    lambda g, out, n, x, step: chain(g, ops.polygamma_change(n + 1, x, step)),
    lambda g, out, n, x, step: chain(g, ops.polygamma(n + 1, x + step)),
    cost=2 * SLOW,
)
def polygamma_change(n: int, x: float, step: float) -> float:
    return polygamma_difference(n, np.float64(x), np.float64(step))


@elementwise(
    floating,
    lambda g, out, a, b: -chain(g, ops.polygamma_change(0, a, b)),
    lambda g, out, a, b: -chain(g, ops.polygamma_change(0, b, a)),
    cost=3 * SLOW,
)
def betaln(a: float, b: float) -> float:
    return betaln_of(a, b, 0)


@kernel
def _bessel_by_quadrature(order: int, derivative: int, x: float) -> float:
    """The mean over t of `exp(x * (cos(t) - 1)) * cos(order * t)`, differentiated under the integral."""
    total = 0.0
    for k in range(32):
        half_sine = vector_math.sin((k + 0.5) * (math.pi / 64))
        rate = -2 * half_sine * half_sine
        total += rate**derivative * vector_math.exp(x * rate) * (1 + order * rate)
    return total / 32


@kernel
def hankel_expansion(order: float, derivative: int, x: float, sign: int) -> float:
    """A derivative of `ive` in powers of 1 / x, term by term. With `sign=-1` it is that of `kve`, over pi."""
    total, term = 0.0, 1 / math.sqrt(2 * math.pi * x)
    for k in range(32):
        differentiated = term
        for j in range(derivative):
            differentiated *= -(k + j + 0.5) / x
        total += differentiated
        term *= sign * ((2 * k + 1) ** 2 - 4 * order * order) / (8 * (k + 1) * x)
    return total


@elementwise(
    after_orders(2),
    None,
    None,
    lambda g, out, order, derivative, x: chain(g, ops.scaled_bessel(order, derivative + 1, x)),
    cost=SLOW,
)
def scaled_bessel(order: int, derivative: int, x: float) -> float:
    """A derivative of `i0e` or `i1e`. The usual recurrences would cancel both near 0 and far from it."""
    size = abs(np.float64(x))
    if derivative == 0:
        return _i1e(x, 0) if order else _i0e(x, 0)
    sign = np.sign(x) if (order + derivative) % 2 else 1.0
    if size > 25:
        return sign * hankel_expansion(order, derivative, size, 1)
    return sign * _bessel_by_quadrature(order, derivative, size)
