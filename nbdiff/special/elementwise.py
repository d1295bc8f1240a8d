"""The elementwise special functions."""

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.ops.arguments import numpy_function, ufunc_float


@numpy_function(namespace="special")
def expit(x: TensorLike, /) -> Tensor:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return ops.sigmoid(x)


@numpy_function(namespace="special")
def logit(p: TensorLike, /) -> Tensor:
    """The inverse of `expit`."""
    return ops.logit(p)


@numpy_function(namespace="special")
def log_expit(x: TensorLike, /) -> Tensor:
    """`log(expit(x))`, accurate in both tails."""
    return -ops.logaddexp(0, -ufunc_float(x))


@numpy_function(namespace="special")
def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(y)`. Where x is 0, so are the value and its slope in y."""
    return ops.xlogy(x, y)


@numpy_function(namespace="special")
def xlog1py(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log1p(y)`. Where x is 0, so are the value and its slope in y."""
    return ops.xlog1py(x, y)


@numpy_function(namespace="special")
def erf(x: TensorLike, /) -> Tensor:
    """The error function."""
    return ops.erf(x)


@numpy_function(namespace="special")
def erfc(x: TensorLike, /) -> Tensor:
    """`1 - erf(x)`, accurate for large x."""
    return ops.erfc(x)


@numpy_function(namespace="special")
def erfinv(y: TensorLike, /) -> Tensor:
    """The inverse of `erf`."""
    return ops.erfinv(y)


@numpy_function(namespace="special")
def ndtr(x: TensorLike, /) -> Tensor:
    """The distribution function of the standard normal."""
    return ops.ndtr(x)


@numpy_function(namespace="special")
def log_ndtr(x: TensorLike, /) -> Tensor:
    """`log(ndtr(x))`. It and its first two derivatives are accurate in both tails."""
    return ops.log_ndtr(x)


@numpy_function(namespace="special")
def ndtri(p: TensorLike, /) -> Tensor:
    """The inverse of `ndtr`."""
    return ops.ndtri(p)


@numpy_function(namespace="special")
def gammaln(x: TensorLike, /) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    return ops.gammaln(x)


@numpy_function("psi", namespace="special")
def digamma(x: TensorLike, /) -> Tensor:
    """The derivative of `gammaln`."""
    return ops.polygamma(0, x)


@numpy_function(namespace="special")
def betaln(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The logarithm of the absolute value of the beta function."""
    return ops.betaln(a, b)


@numpy_function(namespace="special")
def i0e(x: TensorLike, /) -> Tensor:
    """The modified Bessel function of order 0, times `exp(-|x|)`. Its slope at the kink at 0 is 0."""
    return ops.scaled_bessel(0, 0, x)


@numpy_function(namespace="special")
def i1e(x: TensorLike, /) -> Tensor:
    """The modified Bessel function of order 1, times `exp(-|x|)`."""
    return ops.scaled_bessel(1, 0, x)


def polygamma(n: Any, x: TensorLike) -> Tensor:
    """The n-th derivative of `digamma`, for integers n from 0 to 170, and NaN for others. float32 stays float32."""
    n = operand(n)
    if n.spec.real_floating:
        raise TypeError(f"the order of polygamma must be an integer, not {n.dtype}")
    return ops.polygamma(n, x)
