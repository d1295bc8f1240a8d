"""Where a factorization has no derivative, as at repeated eigenvalues, we raise if one is asked for."""

from __future__ import annotations

import math

import numpy as np

from nbdiff.core.errors import GradientError
from nbdiff.core.op import Mask, Plan, ops
from nbdiff.core.protocols import Check
from nbdiff.core.spec import BOOL, DType, Spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit import complex_math
from nbdiff.kernels.toolkit.families import Elementwise
from nbdiff.kernels.toolkit.scalar import kernel

ROUNDING = 16  # values this many roundings apart are as equal as LAPACK leaves equal ones

_MESSAGE = (
    "the vectors of eig, eigh or svd have no derivative where their values repeat or their phase is arbitrary, nor "
    "have the factors of qr where columns are dependent. Use a matrix function of nd.linalg: funm, expm, logm, sqrtm, "
    "polar or pinv."
)


def _promotion(g: Spec, undefined: Spec, refused: Spec) -> tuple[list[DType], DType]:
    return [g.dtype, BOOL, BOOL], g.dtype


class _Defined(Elementwise):
    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return False  # so that `jacobian` stays in reverse mode, which knows what is asked for


# It hands on a cotangent, and raises where that is `refused`. Forward mode cannot know which tangents will be used, so
# there it makes the `undefined` ones NaN, and the accumulator raises if it is asked for those.
defined = _Defined(
    kernel(lambda g, undefined, refused: g),
    _promotion,
    lambda h, out, g, undefined, refused: ops.chain(h, ops.where(undefined, math.nan, ops.astype(1, dtype=h.dtype))),
    None,
    None,
    name="defined",
    on_pairs=complex_math.partwise("defined"),
    check=Check(kernel(lambda g, undefined, refused: not refused), "f", GradientError, _MESSAGE),
)


def unless_undefined(g: Tensor, undefined: Tensor, is_suspect: Tensor | None = None) -> Tensor:
    """A cotangent, which must be zero where the derivative is undefined."""
    is_used = abs(g) > 0
    return defined(g, undefined, undefined & (is_used if is_suspect is None else is_used | is_suspect))


def is_negligible(x: Tensor, scale: Tensor) -> Tensor:
    return abs(x) <= scale * float(ROUNDING * np.finfo(x.dtype).eps)
