"""The distributions. Each is a namespace: there are no frozen instances."""

from __future__ import annotations

import math
from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, common_dtype, reshape
from nbdiff.linalg import cholesky, diagonal, solve_triangular
from nbdiff.ops.matrices import diag
from nbdiff.special import betaln, gammaln, xlog1py, xlogy

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _promoted(*arguments: Any) -> list[Tensor]:
    """In one floating dtype, so that the logarithm of a Python scalar does not widen float32."""
    tensors = [operand(x) for x in arguments]
    dtype = common_dtype(*(x.spec for x in tensors))
    return [cast(x, dtype if dtype.kind == "f" else FLOAT64) for x in tensors]


def _restricted(value: Tensor, valid: Tensor, outside: Tensor | None = None) -> Tensor:
    """Invalid parameters multiply the value by NaN, which then shows in the gradient too."""
    if outside is not None:
        value = ops.where(outside, -math.inf, value)
    return value * cast(ops.where(valid, 1.0, math.nan), value.dtype)


def _standard_normal(z: Tensor) -> Tensor:
    return -0.5 * ops.square(z) - _LOG_ROOT_TWO_PI


class norm:
    """The normal distribution: `logpdf(x, loc=0, scale=1)`."""

    @staticmethod
    def logpdf(x: TensorLike, loc: TensorLike = 0, scale: TensorLike = 1) -> Tensor:
        """The log-density, for mean `loc` and standard deviation `scale`."""
        x, loc, scale = _promoted(x, loc, scale)
        return _restricted(_standard_normal((x - loc) / scale) - ops.log(scale), scale > 0)


class t:
    """Student's t distribution: `logpdf(x, df, loc=0, scale=1)`."""

    @staticmethod
    def logpdf(x: TensorLike, df: TensorLike, loc: TensorLike = 0, scale: TensorLike = 1) -> Tensor:
        """The log-density, for `df` degrees of freedom. Infinitely many give the normal distribution."""
        x, df, loc, scale = _promoted(x, df, loc, scale)
        z = (x - loc) / scale
        peak = -0.5 * ops.log(df) - betaln(0.5 * df, 0.5)
        standard = ops.where(df == math.inf, _standard_normal(z), peak - 0.5 * (df + 1) * ops.log1p(z * z / df))
        return _restricted(standard - ops.log(scale), (df > 0) & (scale > 0))


class gamma:
    """The gamma distribution: `logpdf(x, a, loc=0, scale=1)`."""

    @staticmethod
    def logpdf(x: TensorLike, a: TensorLike, loc: TensorLike = 0, scale: TensorLike = 1) -> Tensor:
        """The log-density, for shape `a`. The rate is `1 / scale`."""
        x, a, loc, scale = _promoted(x, a, loc, scale)
        z = (x - loc) / scale
        return _restricted(xlogy(a - 1, z) - z - (gammaln(a) + ops.log(scale)), (a > 0) & (scale > 0), z < 0)


class beta:
    """The beta distribution: `logpdf(x, a, b, loc=0, scale=1)`."""

    @staticmethod
    def logpdf(x: TensorLike, a: TensorLike, b: TensorLike, loc: TensorLike = 0, scale: TensorLike = 1) -> Tensor:
        """The log-density, on the interval from `loc` to `loc + scale`."""
        x, a, b, loc, scale = _promoted(x, a, b, loc, scale)
        z = (x - loc) / scale
        value = xlogy(a - 1, z) + xlog1py(b - 1, -z) - (betaln(a, b) + ops.log(scale))
        return _restricted(value, (a > 0) & (b > 0) & (scale > 0), (z < 0) | (z > 1))


class poisson:
    """The Poisson distribution: `logpmf(k, mu, loc=0)`."""

    @staticmethod
    def logpmf(k: Any, mu: TensorLike, loc: TensorLike = 0) -> Tensor:
        """The log-probability of a count, for mean `mu`."""
        k, mu, loc = _promoted(k, mu, loc)
        k = ops.stop_gradient(k - loc)
        return _restricted(xlogy(k, mu) - gammaln(k + 1) - mu, mu >= 0, (k < 0) | (ops.floor(k) < k))


class bernoulli:
    """The Bernoulli distribution: `logpmf(k, p, loc=0)`."""

    @staticmethod
    def logpmf(k: Any, p: TensorLike, loc: TensorLike = 0) -> Tensor:
        """The log-probability of 0 or 1, where `p` is the probability of 1."""
        k, p, loc = _promoted(k, p, loc)
        k = ops.stop_gradient(k - loc)
        return _restricted(xlogy(k, p) + xlog1py(1 - k, -p), (p >= 0) & (p <= 1), abs(k * (1 - k)) > 0)


class multivariate_normal:
    """The multivariate normal distribution: `logpdf(x, mean=None, cov=1)`."""

    @staticmethod
    def logpdf(x: TensorLike, mean: TensorLike | None = None, cov: TensorLike = 1) -> Tensor:
        """The log-density of points along the last axis of `x`.

        `cov` is a variance, a vector of them, or a matrix, of which only the lower triangle is read. It must be
        positive definite. Unlike in SciPy, `mean` and `cov` may have batch axes, and the result is not squeezed.
        """
        x, mean, cov = _promoted(x, 0 if mean is None else mean, cov)
        (size,) = mean.shape[-1:] or cov.shape[-1:] or (1,)
        if size == 1 and x.ndim < 2:
            x = reshape(x, (*x.shape, 1))
        if x.shape[-1:] != (size,) or cov.shape[-1:] not in ((), (size,)):
            raise ValueError(f"the shapes of x {x.shape}, mean {mean.shape} and cov {cov.shape} do not agree")
        factor = cholesky(diag(broadcast(cov, (size,))) if cov.ndim < 2 else cov)
        centred = x - mean
        if factor.ndim == 2:  # one solve serves all points
            points = reshape(centred, (math.prod(centred.shape[:-1]), size))
            z = reshape(solve_triangular(factor, points.mT, lower=True).mT, centred.shape)
        else:
            z = solve_triangular(factor, centred[..., None], lower=True)[..., 0]
        return _standard_normal(z).sum(-1) - ops.log(diagonal(factor)).sum(-1)
