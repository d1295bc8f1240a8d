"""Sums of squares that neither overflow nor vanish."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import reshape, squared_size


class Squares(NamedTuple):
    """`total` is the sum of the squares of `scaled`, which is the array over `scale`. None stands for 1."""

    total: Tensor
    scaled: Tensor
    scale: Tensor | None  # in the shape of `total`

    def unscaled(self, root: Tensor) -> Tensor:
        return root if self.scale is None else root * self.scale


def sum_of_squares(x: Tensor, axes: Shape, keepdims: bool, least_scale: float = 0.0) -> Squares:
    """The scale is 1 for numbers of ordinary size, so their result is the plain sum's to the bit."""
    limit = float(np.finfo(x.dtype).max) ** 0.25  # which leaves room for the cubes in second derivatives
    if current().tracer is None or not x.size:  # eager code can look first, and save a pass
        total = ops.sum(squared_size(x), axes=axes, keepdims=keepdims)
        if not x.size or _is_within(total.payload, least_scale**2, limit**2):
            return Squares(total, x, None)
    largest = ops.maximum(ops.max(abs(ops.stop_gradient(x)), axes=axes, keepdims=True), least_scale)
    is_extreme = (largest > limit) | (largest < 1 / limit)
    scale = ops.where(is_extreme & (largest > 0) & ops.isfinite(largest), largest, 1)
    scaled = x * (1 / (scale := ops.minimum(ops.maximum(scale, limit**-3.5), limit**3.5)))
    total = ops.sum(squared_size(scaled), axes=axes, keepdims=keepdims)
    return Squares(total, scaled, reshape(scale, total.shape))


def _is_within(totals: np.ndarray, floor: float, limit: float) -> bool:
    least, most = (totals.min(), totals.max()) if totals.ndim else [totals.item()] * 2
    return most < limit and max(least, floor) > 1 / limit
