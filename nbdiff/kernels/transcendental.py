"""Exponentials, logarithms and trigonometry. The common ones are our own vector code; the others call libm."""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels import vector_math
from nbdiff.kernels.arithmetic import chain, chain_divide, sqrt, square
from nbdiff.kernels.families import HEAVY, Elementwise, elementwise, floating
from nbdiff.kernels.scalar import like, select

LIBM = 8 * HEAVY

exp = Elementwise(vector_math.exp, np.exp, lambda g, out, x: chain(g, out), cost=HEAVY)
expm1 = Elementwise(vector_math.expm1, np.expm1, lambda g, out, x: chain(g, exp(x)), cost=HEAVY)
log = Elementwise(vector_math.log, np.log, lambda g, out, x: chain_divide(g, x), cost=HEAVY + 8)
log1p = Elementwise(vector_math.log1p, np.log1p, lambda g, out, x: chain_divide(g, x + 1), cost=HEAVY + 8)
sin = Elementwise(vector_math.sin, np.sin, lambda g, out, x: chain(g, cos(x)), cost=HEAVY + 4)
cos = Elementwise(vector_math.cos, np.cos, lambda g, out, x: -chain(g, sin(x)), cost=HEAVY + 4)
tanh = Elementwise(vector_math.tanh, np.tanh, lambda g, out, x: chain(g, 1 - square(out)), cost=HEAVY)

# `out * (1 - out)` would lose the upper tail.
sigmoid = Elementwise(vector_math.sigmoid, floating, lambda g, out, x: chain(g, out * sigmoid(-x)), cost=HEAVY)


@elementwise(np.log2, lambda g, out, x: chain_divide(g, x * math.log(2)), cost=LIBM)
def log2(x: float) -> float:
    return np.log2(x)


@elementwise(np.log10, lambda g, out, x: chain_divide(g, x * math.log(10)), cost=LIBM)
def log10(x: float) -> float:
    return np.log10(x)


@elementwise(np.exp2, lambda g, out, x: chain(g, out * math.log(2)), cost=LIBM)
def exp2(x: float) -> float:
    return np.exp2(x)


def _logaddexp_rule(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return chain(g, sigmoid(ops.where(ops.isinf(x) & (x == y), 0, x - y)))


@elementwise(
    np.logaddexp,
    lambda g, out, x, y: _logaddexp_rule(g, x, y),
    lambda g, out, x, y: _logaddexp_rule(g, y, x),
    cost=3 * HEAVY,
)
def logaddexp(x: float, y: float) -> float:
    distance = select(x == y, like(x, 0), abs(x - y))  # equal infinities are no distance apart
    return select(x > y, x, y) + vector_math.log1p(vector_math.exp(-distance))


@elementwise(np.tan, lambda g, out, x: chain(g, 1 + square(out)), cost=LIBM)
def tan(x: float) -> float:
    return np.tan(x)


@elementwise(np.arcsin, lambda g, out, x: chain_divide(g, sqrt((1 - x) * (1 + x))), cost=LIBM)
def arcsin(x: float) -> float:
    return np.arcsin(x)


@elementwise(np.arccos, lambda g, out, x: -chain_divide(g, sqrt((1 - x) * (1 + x))), cost=LIBM)
def arccos(x: float) -> float:
    return np.arccos(x)


@elementwise(np.arctan, lambda g, out, x: chain_divide(g, 1 + square(x)), cost=LIBM)
def arctan(x: float) -> float:
    return np.arctan(x)


@elementwise(
    np.arctan2,
    lambda g, out, y, x: chain(g, chain_divide(chain_divide(x, hypot(x, y)), hypot(x, y))),
    lambda g, out, y, x: -chain(g, chain_divide(chain_divide(y, hypot(x, y)), hypot(x, y))),
    cost=LIBM,
)
def arctan2(y: float, x: float) -> float:
    return np.arctan2(y, x)


@elementwise(
    np.hypot,
    lambda g, out, x, y: chain(g, chain_divide(x, out)),
    lambda g, out, x, y: chain(g, chain_divide(y, out)),
    cost=LIBM,
)
def hypot(x: float, y: float) -> float:
    return np.hypot(x, y)


@elementwise(np.sinh, lambda g, out, x: chain(g, cosh(x)), cost=LIBM)
def sinh(x: float) -> float:
    return np.sinh(x)


@elementwise(np.cosh, lambda g, out, x: chain(g, sinh(x)), cost=LIBM)
def cosh(x: float) -> float:
    return np.cosh(x)


@elementwise(np.arcsinh, lambda g, out, x: chain_divide(g, hypot(x, 1)), cost=LIBM)
def arcsinh(x: float) -> float:
    return np.arcsinh(x)


@elementwise(np.arccosh, lambda g, out, x: chain_divide(g, sqrt(x - 1) * sqrt(x + 1)), cost=LIBM)
def arccosh(x: float) -> float:
    return np.arccosh(x)


@elementwise(np.arctanh, lambda g, out, x: chain_divide(g, (1 - x) * (1 + x)), cost=LIBM)
def arctanh(x: float) -> float:
    return np.arctanh(x)
