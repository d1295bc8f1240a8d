"""Attention."""

from __future__ import annotations

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.spec import broadcast_shapes
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import move_axis, reshape, swapped
from nbdiff.nn.activations import softmax
from nbdiff.nn.arguments import generator, positive
from nbdiff.nn.layers import Dense, Dropout
from nbdiff.nn.module import Module
from nbdiff.random import Generator


class MultiHeadAttention(Module):
    """Scaled dot-product attention over (..., length, features), with `num_heads` heads of `key_dim` features.

    `value_size` is the number of features of the keys and values, if it is not that of the queries. The projections
    `query`, `key`, `value` and `output` are `Dense` layers, which get the other options.
    """

    def __init__(
        self,
        input_size: int,
        num_heads: int,
        key_dim: int,
        rng: Generator,
        *,
        value_size: int | None = None,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        self.num_heads, rng = positive("num_heads", num_heads), generator(rng)
        width = self.num_heads * positive("key_dim", key_dim)
        value_size = input_size if value_size is None else positive("value_size", value_size)
        self.query = Dense(input_size, width, rng, **options)
        self.key, self.value = Dense(value_size, width, rng, **options), Dense(value_size, width, rng, **options)
        self.output = Dense(width, input_size, rng, **options)
        self.dropout = Dropout(dropout, rng)

    def call(
        self,
        query: TensorLike,
        value: TensorLike | None = None,
        key: TensorLike | None = None,
        *,
        attention_mask: TensorLike | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Any:
        """`value` defaults to `query`, and `key` to `value`.

        `attention_mask` broadcasts to (..., queries, keys), and is true where a query may look. A query that may look
        nowhere gets zero weights. The scores have shape (..., heads, queries, keys).
        """
        value = query if value is None else value
        q, k = self._heads(self.query(query)), self._heads(self.key(value if key is None else key))
        logits = (q * q.shape[-1] ** -0.5) @ swapped(k)
        *batch, _, queries, keys = logits.shape
        if use_causal_mask:
            is_past = ops.iota(size=keys) <= reshape(ops.iota(size=queries), (queries, 1))
            logits = ops.where(is_past, logits, float("-inf"))
        if attention_mask is not None:
            mask, full = operand(attention_mask), (*batch, queries, keys)
            if broadcast_shapes(mask.shape, full) != full:
                raise ValueError(f"an attention_mask of shape {mask.shape} does not broadcast to {full}")
            attention_mask = reshape(mask, (*mask.shape[:-2], 1, *mask.shape[-2:]))
        scores = softmax(logits, mask=attention_mask)
        mixed = move_axis(self.dropout(scores) @ self._heads(self.value(value)), -3, -2)
        y = self.output(reshape(mixed, (*mixed.shape[:-2], self.num_heads * mixed.shape[-1])))
        return (y, scores) if return_attention_scores else y

    def _heads(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ValueError("attention takes sequences of shape (..., length, features), not single vectors")
        return move_axis(reshape(x, (*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)), -2, -3)
