"""Powers: a few multiplications for a small constant exponent, and a logarithm and an exponential for any other."""

import math
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.protocols import Check
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import constant_of
from nbdiff.kernels.arithmetic import chain, reciprocal, sqrt, square
from nbdiff.kernels.toolkit import complex_math, vector_math
from nbdiff.kernels.toolkit.families import Elementwise, elementwise, floating
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.kernels.toolkit.scalar import Number, kernel, like
from nbdiff.tuning import HEAVY

_SMALL_EXPONENTS = frozenset(halves / 2 for halves in range(-32, 33))
_OWN_OPS: dict[float, Elementwise] = {2: square, 0.5: sqrt, -1: reciprocal}  # NumPy takes these short cuts too


def small_power(x: Tensor, exponent: float | None) -> Tensor | None:
    """A floating-point power as one cheap op, if the exponent is a multiple of 1 / 2 between -16 and 16."""
    if exponent is None or exponent not in _SMALL_EXPONENTS or (x.spec.is_complex and exponent % 1 and exponent != 0.5):
        return None
    return _OWN_OPS[exponent](x) if exponent in _OWN_OPS else constant_power(x, exponent=exponent)


def _rewrite_power(x: Tensor, y: Tensor) -> Tensor | None:
    dtype = power.infer(x.spec, y.spec).dtype
    return small_power(cast(x, dtype), constant_of(y)) if dtype.kind in "fc" and not y.spec.is_complex else None


@elementwise(
    np.power,
    lambda g, out, x, y: chain(g, chain(y, lower_power(x, y, out))),
    lambda g, out, x, y: chain(g, chain(out, ops.log(x))),
    cost=6 * HEAVY,
    rewrite=_rewrite_power,
    check=Check(kernel(lambda x, y: y >= 0), "i", ValueError, "integers to negative integer powers are not allowed"),
    on_pairs=complex_math.power,
)
def power(x: Number, y: Number) -> Number:
    if isinstance(x, (np.float32, float)):
        return vector_math.power(x, y)  # type: ignore[return-value]
    return np.power(x, y)


def _rewrite_lower_power(x: Tensor, y: Tensor, known: Tensor) -> Tensor | None:
    exponent = None if x.spec.is_complex else constant_of(y)
    return constant_power(x, exponent=exponent - 1) if exponent is not None and exponent in _SMALL_EXPONENTS else None


@elementwise(
    floating,
    lambda g, out, x, y, known: chain(g, chain(y - 1, lower_power(x, y - 1, out))),
    lambda g, out, x, y, known: chain(g, chain(out, ops.log(x))),
    None,
    cost=HEAVY,
    rewrite=_rewrite_lower_power,
    on_pairs=complex_math.lower_power,
)
def lower_power(x: float, y: float, known: float) -> float:
    """`x**(y - 1)`, given `known = x**y`. That takes only a division, unless `known` has left the normal range."""
    if y == 1:
        return like(x, 1)
    if (x == 0) & (y > 1):
        return like(x, 0)
    if (abs(known) < np.finfo(known).tiny) | (abs(known) == math.inf):
        return like(x, np.float64(x) ** (np.float64(y) - 1))
    return known / x


def _multiplied_out(x: Tensor, *, exponent: float) -> Any:
    """A power whose exponent is a multiple of 1 / 2. Every product lies between 1 and the result, or its inverse."""
    if exponent < 0:
        return reciprocal(_multiplied_out(x, exponent=-exponent))
    if exponent in (0, 1):
        return x if exponent else 1
    if exponent % 1:  # unlike a square root, such a power is positive at -0.0 and at -inf
        root = ops.where(x == -math.inf, x, sqrt(x))
        return abs(root * _multiplied_out(x, exponent=exponent // 1))
    even = square(_multiplied_out(x, exponent=exponent // 2))
    return even * x if exponent % 2 else even


# One op to a tape, and multiplications to the compiler. It is within `abs(exponent) + 4` ulp, except that a negative
# power which would be subnormal may come out as zero.
constant_power: Elementwise = Elementwise(
    power.kernel,
    lambda x, exponent: floating(x),
    lambda g, out, x, exponent: chain(g, chain(exponent, constant_power(x, exponent=exponent - 1))),
    name="constant_power",
    cost=4,
    rewrite=_multiplied_out,
)
constant_power.takes_complex = True
