"""Starting values for weights. Each is a function `(rng, shape, dtype) -> Tensor`, and yours can be too.

The last two axes of a shape are a kernel's inputs and outputs. Any others are its window.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor
from nbdiff.ops import creation
from nbdiff.random import Generator

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "ones",
    "orthogonal",
    "random_normal",
    "random_uniform",
    "zeros",
]
__dir__ = __all__.copy


def zeros(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """All zeros."""
    return creation.zeros(shape, dtype)


def ones(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """All ones."""
    return creation.ones(shape, dtype)


def random_uniform(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32, limit: float = 0.05) -> Tensor:
    """Uniform between `-limit` and `limit`."""
    return rng.uniform(-limit, limit, shape, dtype=dtype)


def random_normal(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32, stddev: float = 0.05) -> Tensor:
    """Gaussian with mean 0."""
    return rng.normal(0.0, stddev, shape, dtype=dtype)


def _fans(shape: Shape) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
    return max(1, math.prod(window) * inputs), max(1, math.prod(window) * outputs)


def glorot_uniform(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Uniform with variance 2 / (fan in + fan out)."""
    return random_uniform(rng, shape, dtype, math.sqrt(6 / sum(_fans(shape))))


def glorot_normal(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Gaussian with variance 2 / (fan in + fan out)."""
    return random_normal(rng, shape, dtype, math.sqrt(2 / sum(_fans(shape))))


def he_uniform(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Uniform with variance 2 / fan in, which suits `relu`."""
    return random_uniform(rng, shape, dtype, math.sqrt(6 / _fans(shape)[0]))


def he_normal(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Gaussian with variance 2 / fan in, which suits `relu`."""
    return random_normal(rng, shape, dtype, math.sqrt(2 / _fans(shape)[0]))


def lecun_uniform(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Uniform with variance 1 / fan in."""
    return random_uniform(rng, shape, dtype, math.sqrt(3 / _fans(shape)[0]))


def lecun_normal(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """Gaussian with variance 1 / fan in."""
    return random_normal(rng, shape, dtype, math.sqrt(1 / _fans(shape)[0]))


def orthogonal(rng: Generator, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
    """A matrix of inputs by outputs whose rows or columns, whichever are fewer, are orthonormal."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))).numpy())
    q = q * np.copysign(1, np.diag(r))  # QR's choice of signs would bias the draw
    return creation.asarray((q if rows >= columns else q.T).reshape(shape), dtype)
