"""Bessel functions of real order and argument. Their slopes are Bessel functions of the neighbouring orders."""

import math
from typing import NoReturn

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.special import after_orders, hankel_expansion
from nbdiff.kernels.toolkit.families import Elementwise, elementwise, floating
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.runtime.symbols import special_function
from nbdiff.tuning import SLOW

_ive, _kve = special_function("ive", 2), special_function("kve", 2)


def _by_order(*_: Tensor) -> NoReturn:
    raise ops.jv.no_derivative(" by its order, and nor has any other Bessel function")


def _bessel(name: str, below: float, above: float) -> Elementwise:
    """Its slope is `below` times itself at the order below, plus `above` times itself at the order above."""
    function = special_function(name, 2)

    def rule(g: Tensor, out: Tensor, v: Tensor, x: Tensor) -> Tensor:
        return chain(g, below * op(v - 1, x) + above * op(v + 1, x))

    op = Elementwise(kernel(lambda v, x: function(v, x, 0)), floating, _by_order, rule, name=name, cost=4 * SLOW)
    return op


jv, yv, iv, kv = _bessel("jv", 0.5, -0.5), _bessel("yv", 0.5, -0.5), _bessel("iv", 0.5, 0.5), _bessel("kv", -0.5, -0.5)


@elementwise(
    after_orders(2),
    None,
    None,
    _by_order,
    lambda g, out, is_k, derivative, v, x: chain(g, ops.scaled_modified(is_k, derivative + 1, v, x)),
    cost=8 * SLOW,
)
def scaled_modified(is_k: int, derivative: int, v: float, x: float) -> float:
    """A derivative of `ive` or `kve`. Each is half a second difference in the order, which cancels far from 0."""
    order, size = np.float64(v), abs(np.float64(x))
    if derivative == 0:
        return _kve(v, x, 0) if is_k else _ive(v, x, 0)
    if x < 0 and (is_k or order % 1):
        return math.nan
    sign = np.sign(x) if (order + derivative) % 2 == 1 else 1.0
    if size > 25 + order * order / 4:
        return sign * (math.pi if is_k else 1.0) * hankel_expansion(order, derivative, size, -1 if is_k else 1)
    total, weight = 0.0, (-0.5 if is_k else 0.5) ** derivative
    for k in range(2 * derivative + 1):
        shifted = order - derivative + k
        total += weight * (_kve(shifted, size, 0) if is_k else _ive(shifted, size, 0))
        weight *= (k - 2 * derivative) / (k + 1)
    return sign * total
