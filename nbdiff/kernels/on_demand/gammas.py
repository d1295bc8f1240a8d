"""The gamma and beta functions, and their incomplete forms.

The slope of an incomplete one by a parameter is a *moment*: the integral over a tail of the density, times a power of
the slope of the log-density. The derivatives of a moment are moments too, so quadrature gives every order.
"""

import math
from functools import partial

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.special import after_orders, betaln_of, digamma_of, gammaln_of, polygamma_difference
from nbdiff.kernels.toolkit.families import Rule, elementwise, floating
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.runtime.symbols import special_function
from nbdiff.tuning import SLOW

_gamma, _rgamma, _beta = special_function("gamma"), special_function("rgamma"), special_function("beta", 2)
_gammainc, _gammaincc = special_function("gammainc", 2), special_function("gammaincc", 2)
_betainc, _betaincc = special_function("betainc", 3), special_function("betaincc", 3)

# The trapezoidal rule in t, for an integral over u = exp(t - exp(-t)) from 0 to infinity (Mori and Sugihara, 2001).
_TIMES = np.arange(-3.75, 24, 0.125)
_NODES = np.exp(_TIMES - np.exp(-_TIMES))
_WEIGHTS = 0.125 * _NODES * (1 + np.exp(-_TIMES))
_NEGLIGIBLE = -60.0  # as the logarithm of an integrand that starts at 1


@elementwise(floating, lambda g, out, x: chain(g, out * ops.polygamma(0, x)), cost=SLOW)
def gamma(x: float) -> float:
    return _gamma(x, 0)


def _rgamma_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """On the left it comes from the reflection formula, which is smooth at the poles of `gamma`."""
    nearest = ops.rint(x)
    angle, sign = math.pi * (x - nearest), 1 - 2 * abs(nearest % 2)
    reflected = sign * gamma(1 - x) * (ops.cos(angle) - ops.sin(angle) / math.pi * ops.polygamma(0, 1 - x))
    return chain(g, ops.where(x < 0.5, reflected, -out * ops.polygamma(0, x)))


@elementwise(floating, _rgamma_rule, cost=SLOW)
def rgamma(x: float) -> float:
    return _rgamma(x, 0)


@elementwise(
    floating,
    lambda g, out, a, b: -chain(g, out * ops.polygamma_change(0, a, b)),
    lambda g, out, a, b: -chain(g, out * ops.polygamma_change(0, b, a)),
    cost=3 * SLOW,
)
def beta(a: float, b: float) -> float:
    return _beta(a, b, 0)


def _sign(is_upper: Tensor, like: Tensor) -> Tensor:
    return 1 - 2 * cast(is_upper, like.dtype)


def _counted(count: Tensor, x: Tensor) -> Tensor:
    return chain(cast(count, x.dtype), x)


def _lower(n: Tensor) -> Tensor:
    return ops.maximum(n - 1, 0)


# The incomplete gamma function


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    return ops.where(x == math.inf, 0, ops.exp(ops.xlogy(a - 1, x) - x - ops.gammaln(a)))


def _gamma_moment_by_a(g: Tensor, out: Tensor, n: Tensor, is_upper: Tensor, a: Tensor, x: Tensor) -> Tensor:
    earlier = _counted(n, ops.polygamma(1, a) * gamma_moment(_lower(n), is_upper, a, x))
    return chain(g, gamma_moment(n + 1, is_upper, a, x) - earlier)


def _gamma_moment_by_x(g: Tensor, out: Tensor, n: Tensor, is_upper: Tensor, a: Tensor, x: Tensor) -> Tensor:
    score = ops.log(x) - ops.polygamma(0, a)
    return chain(g, chain(_sign(is_upper, x) * _gamma_density(a, x), score ** cast(n, x.dtype)))


@elementwise(after_orders(2), None, None, _gamma_moment_by_a, _gamma_moment_by_x, cost=16 * SLOW)
def gamma_moment(n: int, is_upper: int, a: float, x: float) -> float:
    """The integral of `(log(t) - digamma(a))**n` times the density, above x or below it.

    The caller chooses the tail without the density's peak, since the quadrature stops where the terms become small.
    """
    shape, end = np.float64(a), np.float64(x)
    if not (shape > 0 and end >= 0):
        return math.nan
    if end == 0 or end == math.inf:
        return 0.0
    width, score, total = 1 / (abs(shape - end) + math.sqrt(end)), math.log(end) - digamma_of(shape, 0), 0.0
    for node, weight in zip(_NODES, _WEIGHTS):
        u = min(width, 2.0) * (node if is_upper else -node)  # the logarithm of t / x
        exponent = shape * u - end * math.expm1(u)
        if exponent < _NEGLIGIBLE:
            break
        total += weight * math.exp(exponent) * (score + u) ** n
    return total * min(width, 2.0) * math.exp(shape * math.log(end) - end - gammaln_of(shape, 0))


def _gamma_slope(a: Tensor, x: Tensor) -> Tensor:
    is_upper = x > a + 1
    return _sign(is_upper, x) * gamma_moment(1, is_upper, a, x)


@elementwise(
    floating,
    lambda g, out, a, x: chain(g, _gamma_slope(a, x)),
    lambda g, out, a, x: chain(g, _gamma_density(a, x)),
    cost=2 * SLOW,
)
def gammainc(a: float, x: float) -> float:
    return _gammainc(a, x, 0)


@elementwise(
    floating,
    lambda g, out, a, x: -chain(g, _gamma_slope(a, x)),
    lambda g, out, a, x: -chain(g, _gamma_density(a, x)),
    cost=2 * SLOW,
)
def gammaincc(a: float, x: float) -> float:
    return _gammaincc(a, x, 0)


# The incomplete beta function


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    return ops.exp(ops.xlogy(a - 1, x) + ops.xlog1py(b - 1, -x) - ops.betaln(a, b))


def _beta_moment_by_shape(by_b: bool, g: Tensor, m: Tensor, n: Tensor, *rest: Tensor) -> Tensor:
    def moment(own: Tensor, other: Tensor) -> Tensor:
        return beta_moment(other, own, *rest) if by_b else beta_moment(own, other, *rest)

    (own, other), (a, b) = ((n, m), rest[2:0:-1]) if by_b else ((m, n), rest[1:3])
    fewer_own = _counted(own, ops.polygamma_change(1, a, b) * moment(_lower(own), other))
    fewer_other = _counted(other, ops.polygamma(1, a + b) * moment(own, _lower(other)))
    return chain(g, moment(own + 1, other) + fewer_own + fewer_other)


def _beta_moment_by_x(g: Tensor, out: Tensor, m: Tensor, n: Tensor, is_upper: Tensor, *rest: Tensor) -> Tensor:
    a, b, x = rest
    by_a, by_b = ops.log(x) + ops.polygamma_change(0, a, b), ops.log1p(-x) + ops.polygamma_change(0, b, a)
    return chain(
        g, chain(_sign(is_upper, x) * _beta_density(a, b, x), by_a ** cast(m, x.dtype) * by_b ** cast(n, x.dtype))
    )


@kernel
def _lower_beta_moment(m: int, n: int, a: float, b: float, x: float, rest: float, logs: tuple[float, float]) -> float:
    by_a, by_b = logs[0] + polygamma_difference(0, a, b), logs[1] + polygamma_difference(0, b, a)
    width, total = min(1 / (abs(a * rest - b * x) + math.sqrt((a + b) * x * rest)), 2.0), 0.0
    for node, weight in zip(_NODES, _WEIGHTS):
        u = -width * node  # the logit of t, less that of x
        rise = -math.log1p(x * math.expm1(u))  # of log(1 - t)
        exponent = a * (u + rise) + b * rise
        if exponent < _NEGLIGIBLE:
            break
        total += weight * math.exp(exponent) * (by_a + u + rise) ** m * (by_b + rise) ** n
    return total * width * math.exp(a * logs[0] + b * logs[1] - betaln_of(a, b, 0))


@elementwise(
    after_orders(3),
    None,
    None,
    None,
    lambda g, out, *inputs: _beta_moment_by_shape(False, g, *inputs),
    lambda g, out, *inputs: _beta_moment_by_shape(True, g, *inputs),
    _beta_moment_by_x,
    cost=16 * SLOW,
)
def beta_moment(m: int, n: int, is_upper: int, a: float, b: float, x: float) -> float:
    """Like `gamma_moment`, with the slope by `a` to the power m, and that by `b` to the power n."""
    p, q, end = np.float64(a), np.float64(b), np.float64(x)
    if not (p > 0 and q > 0 and 0 <= end <= 1):
        return math.nan
    if end == 0 or end == 1:
        return 0.0
    if is_upper:
        return _lower_beta_moment(n, m, q, p, 1 - end, end, (math.log1p(-end), math.log(end)))
    return _lower_beta_moment(m, n, p, q, end, 1 - end, (math.log(end), math.log1p(-end)))


def _beta_rules(sign: int) -> list[Rule]:
    def by_shape(by_b: int, g: Tensor, out: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
        is_upper = x > (a + 1) / (a + b + 2)
        return chain(g, sign * _sign(is_upper, x) * beta_moment(1 - by_b, by_b, is_upper, a, b, x))

    return [partial(by_shape, 0), partial(by_shape, 1), lambda g, out, a, b, x: chain(g, sign * _beta_density(a, b, x))]


@elementwise(floating, *_beta_rules(1), cost=4 * SLOW)
def betainc(a: float, b: float, x: float) -> float:
    return _betainc(a, b, x, 0)


@elementwise(floating, *_beta_rules(-1), cost=4 * SLOW)
def betaincc(a: float, b: float, x: float) -> float:
    return _betaincc(a, b, x, 0)
