"""Batch and layer normalization."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.core.variable import Variable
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
        """The result for the statistics of `x` itself, and its mean and variance."""
        average = mean(x, axes, keepdims=keepdims)
        squares = sum_of_squares(x - average, axes, keepdims, least_scale=math.sqrt(self.epsilon))
        variance, scale = squares.total / float(math.prod(x.shape[axis] for axis in axes)), squares.scale
        epsilon = self.epsilon if scale is None else self.epsilon / scale / scale
        return (
            self._normalize(squares.scaled, variance + epsilon),
            average,
            squares.unscaled(squares.unscaled(variance)),
        )

    def _normalize(self, deviations: Tensor, variance: Tensor) -> Tensor:
        y = deviations * (1 / ops.sqrt(variance))
        y = y if self.gamma is None else y * self.gamma
        return y if self.beta is None else y + self.beta


class LayerNorm(_Normalization):
    """Gives the last axis mean 0 and variance 1, then scales by `gamma` and shifts by `beta`.

    The options are `epsilon`, `center`, `scale` and `dtype`.
    """

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._standardize(x, (x.ndim - 1,), keepdims=True)[0]


class BatchNorm(_Normalization):
    """Gives each channel mean 0 and variance 1 over all other axes, then scales by `gamma` and shifts by `beta`.

    In train mode it uses the batch's statistics, and `moving_mean` and `moving_variance` move `1 - momentum` of the way
    towards them. In eval mode it uses those two. Variances are the biased ones. The other options are
    those of `LayerNorm`.
    """

    def __init__(self, input_size: int, *, momentum: float = 0.99, **options: Any) -> None:
        super().__init__(input_size, **options)
        self.momentum = between("momentum", momentum, 0, 1)
        self.moving_mean = Variable(np.zeros(input_size, self.dtype), trainable=False, name="moving_mean")
        self.moving_variance = Variable(np.ones(input_size, self.dtype), trainable=False, name="moving_variance")

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype, ndim=2)
        if not self.training or not x.size:  # an empty batch has no statistics
            return self._normalize(x - self.moving_mean, self.moving_variance + self.epsilon)
        y, *moments = self._standardize(x, tuple(range(x.ndim - 1)), keepdims=False)
        for moving, now in zip((self.moving_mean, self.moving_variance), moments):
            moving.assign(self.momentum * moving + (1 - self.momentum) * ops.stop_gradient(now))
        return y
