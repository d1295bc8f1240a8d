"""Normalization layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.composites import in_one_pass
from nbdiff.kernels.toolkit.rule_helpers import reshape
from nbdiff.nn.arguments import between, features, layer_dtype, positive
from nbdiff.nn.module import Module
from nbdiff.ops.scaling import sum_of_squares


def _affine(y: Tensor, weights: Sequence[Tensor], scales: bool) -> Tensor:
    """The weights are a factor if it `scales`, and then any shift."""
    y = y * weights[0] if scales else y
    return y + weights[-1] if len(weights) > scales else y


@in_one_pass
def _normalize(
    x: Tensor,
    count: float,
    *weights: Tensor,
    axes: Shape,
    shape: Shape | None,
    epsilon: float,
    scales: bool,
    centres: bool = True,
    with_moments: bool = False,
) -> Any:
    y, keepdims = reshape(x, shape or x.shape), not with_moments
    if centres:
        y = y - (average := ops.sum(y, axes=axes, keepdims=keepdims) / count)
    squares = sum_of_squares(y, axes, keepdims, least_scale=math.sqrt(epsilon))
    square, scale = squares.total / count, squares.scale
    y = squares.scaled * (1 / ops.sqrt(square + (epsilon if scale is None else epsilon / scale / scale)))
    y = _affine(reshape(y, x.shape), weights, scales)
    if with_moments:
        return y, ops.stop_gradient(average), ops.stop_gradient(squares.unscaled(squares.unscaled(square)))
    return y


@in_one_pass
def _standardize(x: Tensor, mean: Tensor, variance: Tensor, *weights: Tensor, epsilon: float, scales: bool) -> Tensor:
    return _affine((x - mean) * (1 / ops.sqrt(variance + epsilon)), weights, scales)


class _Normalization(Module):
    def __init__(
        self,
        input_size: int,
        *,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.input_size, self.epsilon = positive("input_size", input_size), between("epsilon", epsilon, 0, math.inf)
        self.dtype = layer_dtype(dtype)
        self.gamma = Variable(np.ones(input_size, self.dtype), name="gamma") if scale else None
        self.beta = Variable(np.zeros(input_size, self.dtype), name="beta") if center else None

    def _weights(self) -> list[Tensor]:
        return [x for x in (self.gamma, self.beta) if x is not None]

    def _normalized(self, x: Tensor, axes: Shape, shape: Shape | None = None, **options: bool) -> Any:
        """The statistics are taken over `axes` of x, or of x in another shape."""
        count = float(math.prod((shape or x.shape)[axis] for axis in axes))
        options["scales"] = self.gamma is not None
        return _normalize(x, count, *self._weights(), axes=axes, shape=shape, epsilon=self.epsilon, **options)


class LayerNorm(_Normalization):
    """Gives the last axis mean 0 and variance 1, then scales by `gamma` and shifts by `beta`.

    The options are `epsilon`, `center`, `scale` and `dtype`.
    """

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._normalized(x, (x.ndim - 1,))


class RMSNorm(_Normalization):
    """Divides the last axis by its root mean square, then scales by `gamma` (Zhang and Sennrich, 2019)."""

    def __init__(
        self, input_size: int, *, epsilon: float = 1e-6, scale: bool = True, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(input_size, epsilon=epsilon, center=False, scale=scale, dtype=dtype)

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._normalized(x, (x.ndim - 1,), centres=False)


class GroupNorm(_Normalization):
    """Gives each group of channels of each example mean 0 and variance 1 (Wu and He, 2018).

    The input is (examples, ..., channels). `gamma`, `beta` and the other options are those of `LayerNorm`.
    """

    def __init__(self, input_size: int, groups: int = 32, **options: Any) -> None:
        super().__init__(input_size, **options)
        self.groups = positive("groups", groups)
        if self.input_size % self.groups:
            raise ValueError(f"{groups} groups must divide the {input_size} channels")

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype, ndim=2)
        grouped = len(x), math.prod(x.shape[1:-1]), self.groups, self.input_size // self.groups
        return self._normalized(x, (1, 3), grouped)


class BatchNorm(_Normalization):
    """Gives each channel mean 0 and variance 1 over all other axes, then scales by `gamma` and shifts by `beta`.

    In train mode it uses the batch's statistics, and `moving_mean` and `moving_variance` move `1 - momentum` of the way
    towards them, if they are finite. In eval mode, or with `trainable` false, it uses those two. Variances are the
    biased ones. The other options are those of `LayerNorm`.
    """

    def __init__(self, input_size: int, *, momentum: float = 0.99, **options: Any) -> None:
        super().__init__(input_size, **options)
        self.momentum = between("momentum", momentum, 0, 1)
        self.moving_mean = Variable(np.zeros(input_size, self.dtype), trainable=False, name="moving_mean")
        self.moving_variance = Variable(np.ones(input_size, self.dtype), trainable=False, name="moving_variance")

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype, ndim=2)
        if not (self.training and self.trainable and x.size):  # an empty batch has no statistics
            moments, scales = (self.moving_mean, self.moving_variance), self.gamma is not None
            return _standardize(x, *moments, *self._weights(), epsilon=self.epsilon, scales=scales)
        y, average, variance = self._normalized(x, tuple(range(x.ndim - 1)), with_moments=True)
        is_finite = ops.isfinite(variance)
        for moving, now in (self.moving_mean, average), (self.moving_variance, variance):
            moving.assign(ops.where(is_finite, self.momentum * moving + (1 - self.momentum) * now, moving))
        return y
