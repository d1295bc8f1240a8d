"""What the rules of the eigenvalue and singular value decompositions share: gaps between values, and phases."""

import math

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain, chain_divide
from nbdiff.kernels.degeneracy import defined, is_negligible
from nbdiff.kernels.solvers import height
from nbdiff.kernels.toolkit.rule_helpers import conj, reshape, swapped


def as_row(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def largest(values: Tensor) -> Tensor:
    return as_row(ops.max(abs(values), axes=(values.ndim - 1,), keepdims=True))


def ties(values: Tensor) -> Tensor:
    """Which pairs of values are equal, to rounding."""
    gaps = as_row(values) - swapped(as_row(values))
    return is_negligible(gaps, largest(values)) & (height(gaps) != 0)


def over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal. At ties, x must be 0."""
    gaps = ops.where(ties(values), 1, as_row(values) - swapped(as_row(values)))
    return chain_divide(x, ops.where(height(x) == 0, math.inf, gaps))


def is_mixed(of_values: Tensor | None, values: Tensor) -> Tensor | None:
    """Pairs for which a function may weigh vectors by a value that is 0 just here, as `log` is at the identity.

    Those vectors then look unused. That takes an exact tie, or else shows in the values' unequal cotangents.
    """
    if of_values is None:
        return None
    row, is_exact = as_row(of_values), as_row(values) == swapped(as_row(values))
    return (abs(row - swapped(row)) > 1e-3 * abs(row)) | (is_exact & (abs(row) > 0))


def through_spare(g: Tensor | None, a: Tensor) -> Tensor | None:
    """The gradient through vectors that merely complete a basis: NaN, unless they are unused."""
    if g is None or not g.size:
        return None
    used = ops.sum(chain(g, math.nan), axes=(g.ndim - 2, g.ndim - 1), keepdims=True)
    return chain(ops.broadcast_to(used, shape=a.shape), math.nan)


def phase_slopes(g: Tensor, vectors: Tensor) -> Tensor:
    """A row of the slopes by the phase of each complex vector."""
    return ops.sum(ops.imag(conj(vectors) * g), axes=(g.ndim - 2,), keepdims=True)


def unless_it_matters(slope: Tensor, is_undefined: Tensor, g: Tensor) -> Tensor:
    """Where it `is_undefined`, a slope must be a mere rounding error of the cotangents, and is dropped."""
    scale = ops.max(abs(g), axes=(g.ndim - 2, g.ndim - 1), keepdims=True) * float(np.finfo(g.dtype).eps) ** 0.5
    return ops.where(is_undefined, 0, defined(slope, False, is_undefined & (abs(slope) > scale)))


def at_fixed_phase(g: Tensor, vectors: Tensor, turning: Tensor, is_anchor: Tensor) -> Tensor:
    """LAPACK turns each vector so that one element, its anchor, is real. This adds that turn to the cotangent."""
    anchors = ops.sum(ops.where(is_anchor, ops.real(vectors), 0), axes=(g.ndim - 2,), keepdims=True)
    is_loose = abs(anchors) < float(np.finfo(g.dtype).eps) ** 0.25
    turn = unless_it_matters(turning, is_loose, g) / ops.where(is_loose, 1, anchors)
    return g - ops.pair(0, ops.where(is_anchor, turn, 0))


def is_row(x: Tensor, row: int) -> Tensor:
    return reshape(ops.iota(size=x.shape[-2]) == row, (x.shape[-2], 1))
