"""The scaled and the inverse complementary error function, and Lambert's W."""

import cmath
import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.kernels.arithmetic import chain, chain_divide, square
from nbdiff.kernels.special import after_orders
from nbdiff.kernels.toolkit.families import elementwise, floating
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.runtime.symbols import special_function
from nbdiff.tuning import SLOW

_erfcx, _erfcinv = special_function("erfcx"), special_function("erfcinv")


@elementwise(after_orders(1), None, lambda g, out, n, x: chain(g, ops.erfcx(n + 1, x)), cost=SLOW)
def erfcx(n: int, x: float) -> float:
    """Derivative n. They obey `f[k + 1] = 2 x f[k] + 2 k f[k - 1]`, which on the right is stable only backwards."""
    point = np.float64(x)
    value = _erfcx(point, 0)
    if point < 2:
        term = -2 / math.sqrt(math.pi)
        for k in range(1, n + 1):
            value, term = 2 * point * value + term, 2 * k * value
    elif n:
        ratio = 0.0
        for k in range(n + 80, 0, -1):
            ratio = 2 * k / (ratio - 2 * point)
            value *= ratio if k <= n else 1
    return value


@elementwise(floating, lambda g, out, y: chain(g, -math.sqrt(math.pi) / 2 * ops.exp(square(out))), cost=SLOW)
def erfcinv(y: float) -> float:
    return _erfcinv(y, 0)


@kernel
def _first_guess(z: complex, branch: int) -> complex:
    """From the series at the branch point, at 0, or at infinity (Corless et al., 1996)."""
    touches = branch == 0 or branch == -math.copysign(1, z.imag)
    root = cmath.sqrt(complex(2 * (math.e * z.real + 1), 2 * math.e * z.imag))
    if touches and abs(z + 1 / math.e) < 0.3:
        p = root if branch == 0 else -root
        return p - 1 - p * p / 3 + 11 / 72 * p * p * p
    if branch == 0 and abs(z) < 3:  # Winitzki (2003)
        return math.e * z / (1 + 1 / (1 / root + 1 / (math.e - 1) - math.sqrt(0.5)))
    logarithm = cmath.log(z) + 2j * math.pi * branch
    return logarithm - cmath.log(logarithm)


@kernel
def _lambertw(z: complex, branch: int) -> complex:
    if z == 0:
        return z if branch == 0 else complex(-math.inf, 0)
    if not cmath.isfinite(z):
        return cmath.log(z) + 2j * math.pi * branch
    w = _first_guess(z, branch)
    for _ in range(50):  # Halley's method, on `w - z * exp(-w)`
        excess = w - (cmath.exp(cmath.log(z) - w) if w.real < -700 else z * cmath.exp(-w))
        if excess == 0 or w == -1:
            break
        step = excess / (w + 1 - (w + 2) * excess / (2 * w + 2))
        w -= step
        if abs(step) <= 1e-9 * abs(w):
            break
    is_real = z.imag == 0 and z.real >= -1 / math.e and abs(w.imag) < 1e-7
    return complex(w.real, 0) if is_real else w


@opaque(
    lambda z, branches: z,
    lambda g, out, z, branches: chain_divide(g, ops.exp(out) * (1 + out)),
    None,
    cores=lambda: [(), ()],
    holomorphic=True,
)
def lambertw(z: np.ndarray, branch: np.ndarray, out: np.ndarray) -> None:
    out[()] = _lambertw(complex(z.item()), branch.item())
