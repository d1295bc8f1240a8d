"""Distributions of vectors."""

from __future__ import annotations

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, reshape
from nbdiff.linalg import cholesky, diagonal, solve_triangular
from nbdiff.ops.matrices import diag
from nbdiff.ops.shapes import concatenate
from nbdiff.special import gammaln, xlogy
from nbdiff.stats.base import Distribution, if_valid, promoted
from nbdiff.stats.continuous import standard_normal


class multivariate_normal(Distribution):
    """The multivariate normal distribution."""

    _functions = "logpdf", "pdf"

    @staticmethod
    def logpdf(x: TensorLike, mean: TensorLike | None = None, cov: TensorLike = 1) -> Tensor:
        """The log-density of points along the last axis of `x`.

        `cov` is a variance, a vector of them, or a matrix, of which only the lower triangle is read. It must be
        positive definite. Unlike in SciPy, `mean` and `cov` may have batch axes, and the result is not squeezed.
        """
        x, mean, cov = promoted(x, 0 if mean is None else mean, cov)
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
        return standard_normal(z).sum(-1) - ops.log(diagonal(factor)).sum(-1)

    @staticmethod
    def pdf(x: TensorLike, mean: TensorLike | None = None, cov: TensorLike = 1) -> Tensor:
        """The density."""
        return ops.exp(multivariate_normal.logpdf(x, mean, cov))


class dirichlet(Distribution):
    """The Dirichlet distribution."""

    _functions = "logpdf", "pdf"

    @staticmethod
    def logpdf(x: TensorLike, alpha: TensorLike) -> Tensor:
        """The log-density of points along the first axis of `x`, as in SciPy. The last share may be left out.

        Off the simplex it is `-inf`, where SciPy raises.
        """
        x, alpha = promoted(x, alpha)
        if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
            raise ValueError(f"points of shape {x.shape} do not fit `alpha` of shape {alpha.shape}")
        x = move_axis(x if len(x) == len(alpha) else concatenate([x, 1 - x.sum(0, keepdims=True)]), 0, -1)
        value = xlogy(alpha - 1, x).sum(-1) + gammaln(alpha.sum()) - gammaln(alpha).sum()
        is_outside = (x < 0).any(-1) | (abs(x.sum(-1) - 1) > float(np.finfo(x.dtype).eps) ** 0.5)
        return if_valid(ops.where(is_outside, -math.inf, value), (alpha > 0).all())

    @staticmethod
    def pdf(x: TensorLike, alpha: TensorLike) -> Tensor:
        """The density."""
        return ops.exp(dirichlet.logpdf(x, alpha))
