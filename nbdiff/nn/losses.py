"""Losses."""

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, operand
from nbdiff.ops import reductions
from nbdiff.ops.indexing import take_along_axis


def cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The mean softmax cross-entropy over the last axis, for integer labels or for a probability per class."""
    logits, labels = operand(logits, borrow=True), operand(labels)
    if labels.shape != (logits.shape if labels._spec.floating else logits.shape[:-1]) or not logits.ndim:
        raise ValueError(f"{labels.dtype} labels of shape {labels.shape} do not fit logits of shape {logits.shape}")
    shifted = logits - reductions.max(ops.stop_gradient(logits), -1, keepdims=True)
    normaliser = ops.log(reductions.sum(ops.exp(shifted), -1, keepdims=True))
    if labels._spec.floating:
        return reductions.mean(reductions.sum(ops.chain(labels.astype(shifted.dtype), normaliser - shifted), -1))
    return reductions.mean(
        normaliser - take_along_axis(shifted, ops.checked_label(labels, logits.shape[-1])[..., None], -1)
    )
