"""Exponentials, logarithms and trigonometry as ops. Their formulas are in `vector_math`."""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain, chain_divide, sqrt, square
from nbdiff.kernels.toolkit import complex_math, vector_math
from nbdiff.kernels.toolkit.families import elementwise, floating
from nbdiff.kernels.toolkit.scalar import like, select
from nbdiff.tuning import HEAVY


@elementwise(np.exp, lambda g, out, x: chain(g, out), cost=HEAVY, on_pairs=complex_math.exp)
def exp(x: float) -> float:
    return vector_math.exp(x)


@elementwise(np.expm1, lambda g, out, x: chain(g, exp(x)), cost=HEAVY, on_pairs=complex_math.expm1)
def expm1(x: float) -> float:
    return vector_math.expm1(x)


@elementwise(np.log, lambda g, out, x: chain_divide(g, x), cost=HEAVY + 8, on_pairs=complex_math.log)
def log(x: float) -> float:
    return vector_math.log(x)


@elementwise(np.log1p, lambda g, out, x: chain_divide(g, x + 1), cost=HEAVY + 8, on_pairs=complex_math.log1p)
def log1p(x: float) -> float:
    return vector_math.log1p(x)


@elementwise(
    np.sin,
    lambda g, out, x: chain(g, cos(x)),
    cost=HEAVY + 4,
    on_pairs=lambda z: complex_math.sinh(z.times_i()).over_i(),
)
def sin(x: float) -> float:
    return vector_math.sin(x)


@elementwise(
    np.cos, lambda g, out, x: -chain(g, sin(x)), cost=HEAVY + 4, on_pairs=lambda z: complex_math.cosh(z.times_i())
)
def cos(x: float) -> float:
    return vector_math.cos(x)


@elementwise(np.tanh, lambda g, out, x: chain(g, tanh_slope(x)), cost=HEAVY, on_pairs=complex_math.tanh)
def tanh(x: float) -> float:
    return vector_math.tanh(x)


@elementwise(floating, lambda g, out, x: chain(g, -2 * out * tanh(x)), cost=HEAVY, on_pairs=complex_math.tanh_slope)
def tanh_slope(x: float) -> float:
    """`1 - tanh(x) ** 2`, which written that way would lose the tails."""
    power = vector_math.exp(like(x, -2) * abs(x))
    return like(x, 4) * power / ((like(x, 1) + power) * (like(x, 1) + power))


# `out * (1 - out)` would lose the upper tail.
@elementwise(floating, lambda g, out, x: chain(g, out * sigmoid(-x)), cost=HEAVY)
def sigmoid(x: float) -> float:
    return vector_math.sigmoid(x)


@elementwise(
    np.log2,
    lambda g, out, x: chain_divide(g, x * math.log(2)),
    cost=HEAVY + 8,
    on_pairs=lambda z: complex_math.scaled(complex_math.log(z), 1 / math.log(2)),
)
def log2(x: float) -> float:
    return vector_math.log2(x)


@elementwise(
    np.log10,
    lambda g, out, x: chain_divide(g, x * math.log(10)),
    cost=HEAVY + 8,
    on_pairs=lambda z: complex_math.scaled(complex_math.log(z), 1 / math.log(10)),
)
def log10(x: float) -> float:
    return vector_math.log10(x)


@elementwise(
    np.exp2,
    lambda g, out, x: chain(g, out * math.log(2)),
    cost=HEAVY,
    on_pairs=lambda z: complex_math.exp(complex_math.scaled(z, math.log(2))),
)
def exp2(x: float) -> float:
    return vector_math.exp2(x)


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


@elementwise(
    np.tan,
    lambda g, out, x: chain(g, tanh_slope(x * 1j) if x.spec.is_complex else 1 + square(out)),
    cost=HEAVY + 8,
    on_pairs=lambda z: complex_math.tanh(z.swapped()).swapped(),
)
def tan(x: float) -> float:
    return vector_math.tan(x)


# On a branch cut, the slope of an inverse function comes from its result, which knows the side.


@elementwise(
    np.arcsin,
    lambda g, out, x: chain_divide(g, cos(out) if x.spec.is_complex else sqrt((1 - x) * (1 + x))),
    cost=HEAVY + 8,
    on_pairs=complex_math.arcsin,
)
def arcsin(x: float) -> float:
    return vector_math.arcsin(x)


@elementwise(
    np.arccos,
    lambda g, out, x: -chain_divide(g, sin(out) if x.spec.is_complex else sqrt((1 - x) * (1 + x))),
    cost=HEAVY + 8,
    on_pairs=complex_math.arccos,
)
def arccos(x: float) -> float:
    return vector_math.arccos(x)


@elementwise(
    np.arctan,
    lambda g, out, x: chain_divide(g, 1 + square(x)),
    cost=2 * HEAVY,
    on_pairs=lambda z: complex_math.arctanh(z.swapped()).swapped(),
)
def arctan(x: float) -> float:
    return vector_math.arctan(x)


@elementwise(
    np.arctan2,
    lambda g, out, y, x: chain(g, chain_divide(chain_divide(x, hypot(x, y)), hypot(x, y))),
    lambda g, out, y, x: -chain(g, chain_divide(chain_divide(y, hypot(x, y)), hypot(x, y))),
    cost=2 * HEAVY,
)
def arctan2(y: float, x: float) -> float:
    return vector_math.arctan2(y, x)


@elementwise(
    np.hypot,
    lambda g, out, x, y: chain(g, chain_divide(x, out)),
    lambda g, out, x, y: chain(g, chain_divide(y, out)),
    cost=HEAVY + 4,
)
def hypot(x: float, y: float) -> float:
    return vector_math.hypot(x, y)


@elementwise(np.sinh, lambda g, out, x: chain(g, cosh(x)), cost=HEAVY + 8, on_pairs=complex_math.sinh)
def sinh(x: float) -> float:
    return vector_math.sinh(x)


@elementwise(np.cosh, lambda g, out, x: chain(g, sinh(x)), cost=HEAVY + 8, on_pairs=complex_math.cosh)
def cosh(x: float) -> float:
    return vector_math.cosh(x)


@elementwise(
    np.arcsinh,
    lambda g, out, x: chain_divide(g, cosh(out) if x.spec.is_complex else hypot(x, 1)),
    cost=3 * HEAVY,
    on_pairs=lambda z: complex_math.arcsin(z.swapped()).swapped(),
)
def arcsinh(x: float) -> float:
    return vector_math.arcsinh(x)


@elementwise(
    np.arccosh,
    lambda g, out, x: chain_divide(g, sinh(out) if x.spec.is_complex else sqrt(x - 1) * sqrt(x + 1)),
    cost=3 * HEAVY,
    on_pairs=complex_math.arccosh,
)
def arccosh(x: float) -> float:
    return vector_math.arccosh(x)


@elementwise(
    np.arctanh, lambda g, out, x: chain_divide(g, (1 - x) * (1 + x)), cost=3 * HEAVY, on_pairs=complex_math.arctanh
)
def arctanh(x: float) -> float:
    return vector_math.arctanh(x)
