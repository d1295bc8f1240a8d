"""Enlarging channels-last inputs by whole factors."""

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import broadcast, dense, move_axis, reshape
from nbdiff.nn.arguments import Sizes, float_input, sizes_of
from nbdiff.nn.module import Module


def _stretched(x: Tensor, axis: int, factor: int, is_linear: bool) -> Tensor:
    """Each element becomes `factor` of them, which lie evenly across its width."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    y = x = reshape(x, (*before, extent, 1, *after))
    if is_linear and factor > 1 and extent > 1:
        offsets = ((np.arange(factor) + 0.5) / factor - 0.5).reshape(-1, *[1] * len(after)).astype(x.dtype)
        rows = move_axis(x, axis, 0)
        padded = ops.concatenate(rows[:1], rows, rows[-1:], axis=0)  # an element at the edge is its own neighbour
        neighbour = ops.where(offsets < 0, move_axis(padded[:-2], 0, axis), move_axis(padded[2:], 0, axis))
        y = x * (1 - abs(offsets)) + ops.chain(abs(offsets), neighbour)
    return reshape(broadcast(y, (*before, extent, factor, *after)), (*before, extent * factor, *after))


class _UpSampling(Module):
    rank: int  # the number of spatial axes
    _linear: str  # the name of that interpolation

    def __init__(self, size: Sizes = 2, interpolation: str = "nearest") -> None:
        if interpolation not in ("nearest", self._linear):
            raise ValueError(f'interpolation must be "nearest" or "{self._linear}", not {interpolation!r}')
        self.size, self.interpolation = sizes_of("size", size, self.rank), interpolation

    def call(self, x: TensorLike) -> Tensor:
        x = float_input(x)
        if x.ndim <= self.rank:
            raise ValueError(f"the input needs {self.rank} spatial axes and then its channels, but has shape {x.shape}")
        for axis, factor in enumerate(self.size, x.ndim - 1 - self.rank):
            x = _stretched(x, axis, factor, self.interpolation != "nearest")
        return dense(x)


class UpSampling1D(_UpSampling):
    """Makes (..., length, channels) `size` times as long, by "nearest" or "linear" interpolation."""

    rank, _linear = 1, "linear"


class UpSampling2D(_UpSampling):
    """Enlarges (..., height, width, channels) by "nearest" or "bilinear" interpolation between the pixels' centres."""

    rank, _linear = 2, "bilinear"
