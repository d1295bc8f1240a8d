"""Normalization layers."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import reshape
from nbdiff.nn.arguments import between, features, layer_dtype, positive
from nbdiff.nn.module import Module
from nbdiff.ops.reductions import mean
from nbdiff.ops.scaling import sum_of_squares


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

    def _standardize(self, x: Tensor, axes: Shape, keepdims: bool) -> tuple[Tensor, Tensor, Tensor]:
        """`x` with mean 0 and variance 1, and the mean and variance that it had."""
        average = mean(x, axes, keepdims=keepdims)
        y, variance = self._rescale(x - average, axes, keepdims)
        return y, average, variance

    def _rescale(self, x: Tensor, axes: Shape, keepdims: bool) -> tuple[Tensor, Tensor]:
        """`x` over its root mean square, and its mean square."""
        squares = sum_of_squares(x, axes, keepdims, least_scale=math.sqrt(self.epsilon))
        square, scale = squares.total / float(math.prod(x.shape[axis] for axis in axes)), squares.scale
        epsilon = self.epsilon if scale is None else self.epsilon / scale / scale
        return squares.scaled * (1 / ops.sqrt(square + epsilon)), squares.unscaled(squares.unscaled(square))

    def _affine(self, y: Tensor) -> Tensor:
        y = y if self.gamma is None else y * self.gamma
        return y if self.beta is None else y + self.beta


class LayerNorm(_Normalization):
    """Gives the last axis mean 0 and variance 1, then scales by `gamma` and shifts by `beta`.

    The options are `epsilon`, `center`, `scale` and `dtype`.
    """

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._affine(self._standardize(x, (x.ndim - 1,), keepdims=True)[0])


class RMSNorm(_Normalization):
    """Divides the last axis by its root mean square, then scales by `gamma` (Zhang and Sennrich, 2019)."""

    def __init__(
        self, input_size: int, *, epsilon: float = 1e-6, scale: bool = True, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(input_size, epsilon=epsilon, center=False, scale=scale, dtype=dtype)

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._affine(self._rescale(x, (x.ndim - 1,), keepdims=True)[0])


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
        grouped = reshape(x, (len(x), math.prod(x.shape[1:-1]), self.groups, self.input_size // self.groups))
        return self._affine(reshape(self._standardize(grouped, (1, 3), keepdims=True)[0], x.shape))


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
            return self._affine((x - self.moving_mean) * (1 / ops.sqrt(self.moving_variance + self.epsilon)))
        y, *moments = self._standardize(x, tuple(range(x.ndim - 1)), keepdims=False)
        average, variance = map(ops.stop_gradient, moments)
        is_finite = ops.isfinite(variance)
        for moving, now in (self.moving_mean, average), (self.moving_variance, variance):
            moving.assign(ops.where(is_finite, self.momentum * moving + (1 - self.momentum) * now, moving))
        return self._affine(y)
