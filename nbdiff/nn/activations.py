"""Activation functions. Their values and slopes stay finite for inputs of any size."""

from __future__ import annotations

import math
from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.composites import in_one_pass
from nbdiff.special import log_softmax as _log_softmax
from nbdiff.special import softmax as _softmax

__all__ = ["gelu", "leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "softplus", "tanh"]

tanh = ops.tanh


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, with slope 0 at 0."""
    return ops.relu(x)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = operand(x, borrow=True)
    return ops.where(x > 0, x, ops.chain(x, negative_slope))


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid(x)


def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    x = operand(x, borrow=True)
    return ops.chain(x, ops.sigmoid(x))


def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`."""
    return ops.logaddexp(x, 0.0)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function at `x`, or its usual approximation by `tanh`."""
    return _gelu(operand(x, borrow=True), approximate=bool(approximate))


@in_one_pass
def _gelu(x: Tensor, approximate: bool) -> Tensor:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the lower tail
        return ops.chain(x, ops.sigmoid(math.sqrt(8 / math.pi) * ops.chain(x, 1 + 0.044715 * ops.chain(x, x))))
    return ops.chain(x, 0.5 * ops.erfc(x * -math.sqrt(0.5)))


def _masked(x: TensorLike, mask: Any) -> Any:
    if mask is None:
        return x
    if (mask := operand(mask)).dtype.kind == "f":
        raise TypeError("a mask holds booleans, true where an element counts. Add a floating-point bias to the logits.")
    return ops.where(mask, x, -math.inf)


def softmax(x: TensorLike, axis: int = -1, mask: TensorLike | None = None) -> Tensor:
    """Probabilities from logits. Where `mask` is false or a logit is -inf they are 0, even in a whole row."""
    return _softmax(_masked(x, mask), axis)


def log_softmax(x: TensorLike, axis: int = -1, mask: TensorLike | None = None) -> Tensor:
    """The logarithm of `softmax`."""
    return _log_softmax(_masked(x, mask), axis)
