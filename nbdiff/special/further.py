"""The special functions that are loaded when they are first used."""

import math
import operator

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, complex_dtype
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.on_demand import bessel, gammas, inverses  # noqa: F401 (they fill the registry)
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops.arguments import inexact, numpy_function, ufunc_float

special = numpy_function(namespace="special")


@special
def gamma(x: TensorLike, /) -> Tensor:
    """The gamma function."""
    return ops.gamma(x)


@special
def rgamma(x: TensorLike, /) -> Tensor:
    """`1 / gamma(x)`, which is smooth at the poles."""
    return ops.rgamma(x)


@special
def beta(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The beta function."""
    return ops.beta(a, b)


def multigammaln(a: TensorLike, d: int) -> Tensor:
    """The logarithm of the gamma function in `d` dimensions. Unless `a > (d - 1) / 2` it is NaN, where SciPy raises."""
    a, d = ufunc_float(a), operator.index(d)
    total = ops.gammaln(a[..., None] - 0.5 * cast(ops.iota(size=d), a.dtype)).sum(-1)
    return (total + d * (d - 1) / 4 * math.log(math.pi)) * cast(ops.where(a > (d - 1) / 2, 1.0, math.nan), a.dtype)


@special
def entr(x: TensorLike, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below it."""
    x = ufunc_float(x)
    return ops.where(x < 0, -math.inf, -ops.xlogy(x, x))


@special
def rel_entr(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(x / y)`, which is 0 where x is, and `inf` for a negative argument."""
    x, y = operand(x), operand(y)
    ratio = ops.where(x == 0, 0, x / y)
    is_near = abs(x - y) < 0.5 * y  # where the logarithm would lose the digits that rounding takes from the ratio
    is_extreme = (x > 0) & ((ratio < np.finfo(ratio.dtype).tiny) | ops.isinf(ratio)) & ops.isfinite(x)
    apart = ops.where(is_extreme, ops.xlogy(x, x) - ops.xlogy(x, y), ops.xlogy(x, ratio))
    value = ops.where(is_near, ops.xlog1py(x, (x - y) / y), apart)
    return ops.where(
        ops.isnan(x) | ops.isnan(y), math.nan, ops.where((x < 0) | (y < 0) | ((y == 0) & (x > 0)), math.inf, value)
    )


@special
def kl_div(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`rel_entr(x, y) - x + y`."""
    return rel_entr(x, y) - x + y


@special
def erfcx(x: TensorLike, /) -> Tensor:
    """`exp(x**2) * erfc(x)`, without overflow on the right."""
    return ops.erfcx(0, x)


@special
def erfcinv(y: TensorLike, /) -> Tensor:
    """The inverse of `erfc`."""
    return ops.erfcinv(y)


def lambertw(z: TensorLike, k: TensorLike = 0, tol: float = 1e-8) -> Tensor:
    """Branch `k` of the inverse of `w * exp(w)`. It is complex, as in SciPy, and accurate to rounding for any `tol`."""
    z, k = inexact(z), operand(k)
    if k.dtype.kind not in "iu":
        raise TypeError(f"the branch of lambertw must be an integer, not {k.dtype}")
    return ops.lambertw(cast(z, complex_dtype(z.dtype)), cast(k, INT64))


@special
def gammainc(a: TensorLike, x: TensorLike, /) -> Tensor:
    """The regularised lower incomplete gamma function, differentiable in both arguments."""
    return ops.gammainc(a, x)


@special
def gammaincc(a: TensorLike, x: TensorLike, /) -> Tensor:
    """`1 - gammainc(a, x)`, accurate in the upper tail."""
    return ops.gammaincc(a, x)


@special
def betainc(a: TensorLike, b: TensorLike, x: TensorLike, /) -> Tensor:
    """The regularised incomplete beta function, differentiable in all its arguments."""
    return ops.betainc(a, b, x)


@special
def betaincc(a: TensorLike, b: TensorLike, x: TensorLike, /) -> Tensor:
    """`1 - betainc(a, b, x)`, accurate in the upper tail."""
    return ops.betaincc(a, b, x)


@numpy_function("jve", namespace="special")
def jv(v: TensorLike, x: TensorLike, /) -> Tensor:
    """The Bessel function J. A derivative by the order `v` raises, as for all Bessel functions."""
    return ops.jv(v, x)


@numpy_function("yve", "yn", namespace="special")
def yv(v: TensorLike, x: TensorLike, /) -> Tensor:
    """The Bessel function Y."""
    return ops.yv(v, x)


@special
def iv(v: TensorLike, x: TensorLike, /) -> Tensor:
    """The modified Bessel function I."""
    return ops.iv(v, x)


@numpy_function("kn", namespace="special")
def kv(v: TensorLike, x: TensorLike, /) -> Tensor:
    """The modified Bessel function K."""
    return ops.kv(v, x)


@special
def ive(v: TensorLike, x: TensorLike, /) -> Tensor:
    """`iv(v, x) * exp(-abs(x))`."""
    return ops.scaled_modified(0, 0, v, x)


@special
def kve(v: TensorLike, x: TensorLike, /) -> Tensor:
    """`kv(v, x) * exp(x)`."""
    return ops.scaled_modified(1, 0, v, x)


@special
def j0(x: TensorLike, /) -> Tensor:
    """`jv(0, x)`."""
    return jv(0, ufunc_float(x))


@special
def j1(x: TensorLike, /) -> Tensor:
    """`jv(1, x)`."""
    return jv(1, ufunc_float(x))


@special
def y0(x: TensorLike, /) -> Tensor:
    """`yv(0, x)`."""
    return yv(0, ufunc_float(x))


@special
def y1(x: TensorLike, /) -> Tensor:
    """`yv(1, x)`."""
    return yv(1, ufunc_float(x))


@special
def i0(x: TensorLike, /) -> Tensor:
    """`iv(0, x)`."""
    return iv(0, ufunc_float(x))


@special
def i1(x: TensorLike, /) -> Tensor:
    """`iv(1, x)`."""
    return iv(1, ufunc_float(x))


@special
def k0(x: TensorLike, /) -> Tensor:
    """`kv(0, x)`."""
    return kv(0, ufunc_float(x))


@special
def k1(x: TensorLike, /) -> Tensor:
    """`kv(1, x)`."""
    return kv(1, ufunc_float(x))


@special
def k0e(x: TensorLike, /) -> Tensor:
    """`kve(0, x)`."""
    return kve(0, ufunc_float(x))


@special
def k1e(x: TensorLike, /) -> Tensor:
    """`kve(1, x)`."""
    return kve(1, ufunc_float(x))


jve, yve = jv, yv  # on the real line, the scale is 1
