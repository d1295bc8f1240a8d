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


def _moments(x: Tensor, axes: Shape, keepdims: bool) -> tuple[Tensor, Tensor]:
    average = mean(x, axes, keepdims=keepdims)
    return average, mean(ops.square(x - average), axes, keepdims=keepdims)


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

    def _normalize(self, x: Tensor, average: Tensor, variance: Tensor) -> Tensor:
        y = (x - average) * (1 / ops.sqrt(variance + self.epsilon))
        y = y if self.gamma is None else y * self.gamma
        return y if self.beta is None else y + self.beta


class LayerNorm(_Normalization):
    """Gives the last axis mean 0 and variance 1, then scales by `gamma` and shifts by `beta`.

    The options are `epsilon`, `center`, `scale` and `dtype`.
    """

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.input_size, self.dtype)
        return self._normalize(x, *_moments(x, (-1,), keepdims=True))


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
            return self._normalize(x, self.moving_mean, self.moving_variance)
        moments = _moments(x, tuple(range(x.ndim - 1)), keepdims=False)
        for moving, now in zip((self.moving_mean, self.moving_variance), moments):
            moving.assign(self.momentum * moving + (1 - self.momentum) * ops.stop_gradient(now))
        return self._normalize(x, *moments)
