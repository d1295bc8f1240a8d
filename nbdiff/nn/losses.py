"""Losses."""

from __future__ import annotations

import operator

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.nn.activations import softplus
from nbdiff.nn.arguments import between
from nbdiff.ops import reductions
from nbdiff.ops.arguments import ufunc_float
from nbdiff.ops.indexing import take_along_axis


def _reduced(losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
    """A mean divides by the sum of the `shares`, if there are any."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}')
    if reduction != "mean":
        return reductions.sum(losses) if reduction == "sum" else losses
    if shares is None:
        return reductions.mean(losses)
    total = reductions.sum(shares)
    return reductions.sum(losses) / ops.where(total == 0, 1, total)


def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    weight: TensorLike | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The softmax cross-entropy over the last axis, for integer labels or for a probability per class.

    `weight` has a factor for each class. Rows whose label is `ignore_index` add nothing. For integer labels, the mean
    divides by the weights of the rows that count, and is 0 if none does.
    """
    logits, labels = ufunc_float(operand(logits, borrow=True)), operand(labels)
    if labels.shape != (logits.shape if labels.spec.real_floating else logits.shape[:-1]) or not logits.ndim:
        raise ValueError(
            f"{labels.dtype} labels of shape {labels.shape} do not fit logits of shape {logits.shape}. "
            "Give one integer for each row of logits, or one float for each logit."
        )
    classes, smoothing = logits.shape[-1], between("label_smoothing", label_smoothing, 0, 1)
    weights = None if weight is None else cast(operand(weight), logits.dtype)
    if weights is not None and weights.shape != (classes,):
        raise ValueError(f"`weight` needs a factor for each of the {classes} classes, but has shape {weights.shape}")
    shifted = logits - reductions.max(ops.stop_gradient(logits), -1, keepdims=True)
    normaliser = ops.log(reductions.sum(ops.exp(shifted), -1, keepdims=True))

    def expected(shares: Tensor | float) -> Tensor:
        return reductions.sum(ops.chain(shares if weights is None else weights * shares, normaliser - shifted), -1)

    if labels.spec.real_floating:
        if ignore_index is not None:
            raise ValueError("ignore_index is for integer labels. Give a row of zeros to ignore probabilities.")
        targets = labels.astype(shifted.dtype)
        return _reduced(expected(targets * (1 - smoothing) + smoothing / classes if smoothing else targets), reduction)
    counts = None if ignore_index is None else labels != operator.index(ignore_index)
    picked = ops.checked_label(labels if counts is None else ops.where(counts, labels, 0), classes)
    losses = reshape(normaliser - take_along_axis(shifted, picked[..., None], -1), labels.shape)
    shares = None if weights is None else weights[picked]
    losses = losses if shares is None else ops.chain(shares, losses)
    if smoothing:
        losses = ops.chain(1 - smoothing, losses) + expected(smoothing / classes)
    if counts is not None:
        losses, shares = ops.where(counts, losses, 0), ops.where(counts, 1 if shares is None else shares, 0)
    return _reduced(losses, reduction, None if shares is None else cast(shares, losses.dtype))


def binary_cross_entropy_with_logits(logits: TensorLike, labels: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The cross-entropy between `sigmoid(logits)` and labels of the same shape, each 0, 1 or a probability."""
    logits, labels = operand(logits, borrow=True), operand(labels, borrow=True)
    if labels.shape != logits.shape:
        raise ValueError(f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}")
    if_positive, if_negative = softplus(logits * -1.0), softplus(logits * 1.0)
    labels = labels.astype(if_positive.dtype)
    return _reduced(ops.chain(labels, if_positive) + ops.chain(1 - labels, if_negative), reduction)
