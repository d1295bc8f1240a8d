"""Elementwise functions of a float's sign and neighbours, and the rarer roots and remainders."""

import numpy as np

from nbdiff.kernels.arithmetic import NONZERO_DIVISOR, chain, chain_divide, rint, sign, square
from nbdiff.kernels.toolkit import vector_math
from nbdiff.kernels.toolkit.families import elementwise, flat
from nbdiff.kernels.toolkit.scalar import Number, like, select
from nbdiff.tuning import HEAVY, LIBM


@elementwise(np.copysign, lambda g, out, x, y: chain(g, sign(x) * sign(out)), flat)
def copysign(x: float, y: float) -> float:
    """The magnitude of `x` with the sign of `y`. Its slope at `x = 0` is 0."""
    return np.copysign(x, y)


@elementwise(np.signbit, None)
def signbit(x: float) -> bool:
    return np.copysign(like(x, 1), x) < 0


@elementwise(np.nextafter, lambda g, out, x, y: g, flat, cost=LIBM)
def nextafter(x: float, y: float) -> float:
    """The next float after `x` in the direction of `y`. Its slope in `x` is 1."""
    return np.nextafter(x, y)


@elementwise(np.cbrt, lambda g, out, x: chain_divide(g, 3 * square(out)), cost=4 * HEAVY)
def cbrt(x: float) -> float:
    third = like(x, 1 / 3)
    root = vector_math.exp(third * vector_math.log(abs(x)))
    polished = root - third * (root - abs(x) / (root * root))  # a Newton step restores the digits that log drops
    return np.copysign(select(polished == polished, polished, root), x)


@elementwise(
    np.fmod,
    lambda g, out, x, y: g,
    lambda g, out, x, y: -chain(g, rint((x - out) / y)),
    cost=LIBM,
    check=NONZERO_DIVISOR,
)
def fmod(x: Number, y: Number) -> Number:
    if isinstance(x, (np.float32, float)):
        return np.fmod(x, y)
    traps = (y == 0) | ((y < 0) & (y == like(y, -1)))
    rest = x % select(traps, like(y, 1), y)  # Numba's fmod takes integers as unsigned
    return rest - y if rest != 0 and (x < 0) != (y < 0) else rest
