"""Losses."""

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.nn.activations import softplus
from nbdiff.ops import reductions
from nbdiff.ops.indexing import take_along_axis
from nbdiff.special.elementwise import ufunc_float


def cross_entropy(logits: TensorLike, labels: TensorLike) -> Tensor:
    """The mean softmax cross-entropy over the last axis, for integer labels or for a probability per class."""
    logits, labels = ufunc_float(operand(logits, borrow=True)), operand(labels)
    if labels.shape != (logits.shape if labels.spec.real_floating else logits.shape[:-1]) or not logits.ndim:
        raise ValueError(
            f"{labels.dtype} labels of shape {labels.shape} do not fit logits of shape {logits.shape}. "
            "Give one integer for each row of logits, or one float for each logit."
        )
    shifted = logits - reductions.max(ops.stop_gradient(logits), -1, keepdims=True)
    normaliser = ops.log(reductions.sum(ops.exp(shifted), -1, keepdims=True))
    if labels.spec.real_floating:
        return reductions.mean(reductions.sum(ops.chain(labels.astype(shifted.dtype), normaliser - shifted), -1))
    classes = ops.checked_label(labels, logits.shape[-1])
    return reductions.mean(normaliser - take_along_axis(shifted, classes[..., None], -1))


def binary_cross_entropy_with_logits(logits: TensorLike, labels: TensorLike) -> Tensor:
    """The mean cross-entropy between `sigmoid(logits)` and labels of the same shape, each 0, 1 or a probability."""
    logits, labels = operand(logits, borrow=True), operand(labels, borrow=True)
    if labels.shape != logits.shape:
        raise ValueError(f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}")
    if_positive, if_negative = softplus(logits * -1.0), softplus(logits * 1.0)
    labels = labels.astype(if_positive.dtype)
    return reductions.mean(ops.chain(labels, if_positive) + ops.chain(1 - labels, if_negative))
