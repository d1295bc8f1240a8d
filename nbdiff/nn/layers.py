"""Dense, embedding, dropout and flattening layers."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT32, Shape
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.composites import in_one_pass
from nbdiff.kernels.toolkit.rule_helpers import reshape
from nbdiff.nn.arguments import (
    Activation,
    Initializer,
    activation_function,
    between,
    features,
    float_input,
    generator,
    positive,
    weight,
)
from nbdiff.nn.module import Module
from nbdiff.random import Generator


def project(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel`, as one tall matrix product whatever the leading axes are."""
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return reshape(rows @ kernel, (*x.shape[:-1], kernel.shape[-1]))


class KernelLayer(Module):
    """A kernel, then a bias and an activation."""

    def __init__(
        self,
        shape: Shape,
        units: int,
        rng: Generator,
        *,
        activation: Activation = None,
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.activation, rng = activation_function(activation), generator(rng)
        self.kernel = weight("kernel", kernel_initializer, rng, shape, dtype)
        self.bias = weight("bias", bias_initializer, rng, (units,), dtype) if use_bias else None

    def _finish(self, y: Tensor) -> Tensor:
        y = y if self.bias is None else y + self.bias
        return y if self.activation is None else self.activation(y)


class Dense(KernelLayer):
    """`activation(x @ kernel + bias)`, over the last axis.

    The options are `activation`, `use_bias`, `kernel_initializer`, `bias_initializer` and `dtype`.
    """

    def __init__(self, input_size: int, units: int, rng: Generator, **options: Any) -> None:
        super().__init__((positive("input_size", input_size), positive("units", units)), units, rng, **options)

    def call(self, x: TensorLike) -> Tensor:
        kernel = self.kernel
        return self._finish(project(features(self, x, kernel.shape[0], kernel.dtype), kernel))


class Embedding(Module):
    """The rows of `embeddings` at integer indices. With `sparse`, a tape gives their gradient as `IndexedSlices`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        rng: Generator,
        *,
        sparse: bool = False,
        embeddings_initializer: Initializer = "random_uniform",
        dtype: DTypeLike = np.float32,
    ) -> None:
        shape = positive("input_dim", input_dim), positive("output_dim", output_dim)
        self.embeddings = weight("embeddings", embeddings_initializer, generator(rng), shape, dtype)
        self.sparse = bool(sparse)

    def call(self, indices: TensorLike) -> Tensor:
        indices, table = operand(indices), self.embeddings
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"an Embedding takes integer indices, not {indices.dtype}")
        lookup = ops.gather_rows if self.sparse else ops.gather
        return lookup(table, ops.checked_label(indices, table.shape[0]), axis=0)


@in_one_pass
def _drop(x: Tensor, draws: Tensor, rate: float, factor: float) -> Tensor:
    return ops.where(draws < rate, 0, x * factor)


class Dropout(Module):
    """In train mode, zeroes each element with probability `rate`, and scales the others up to keep the mean."""

    def __init__(self, rate: float, rng: Generator) -> None:
        self.rate, self.rng = between("rate", rate, 0, 1), generator(rng)

    def call(self, x: TensorLike) -> Tensor:
        x, rate = float_input(x), self.rate
        if not self.training or not rate:
            return x
        return _drop(x, self.rng.random(x.shape, FLOAT32), rate, 1 / (1 - rate) if rate < 1 else 0.0)


class Flatten(Module):
    """Merges all axes but the first."""

    def call(self, x: TensorLike) -> Tensor:
        x = float_input(x)
        return reshape(x, (len(x), math.prod(x.shape[1:])))
