"""Attention."""

from __future__ import annotations

import math
from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.spec import broadcast_shapes
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, reshape, swapped
from nbdiff.nn.activations import softmax
from nbdiff.nn.arguments import generator, positive
from nbdiff.nn.layers import Dense, Dropout
from nbdiff.nn.module import Module
from nbdiff.random import Generator
from nbdiff.transforms.control_flow.functions import recompute_grad, scan
from nbdiff.transforms.jit import jit
from nbdiff.transforms.structures import tree_map
from nbdiff.tuning import CAUSAL_GROUPS, MAX_SCORES, QUERY_BLOCK


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, first: Tensor | int | None) -> Tensor:
    """If attention is causal, `first` is the position of the first query."""
    logits = q @ swapped(k)
    if first is not None:
        queries, keys = logits.shape[-2:]
        logits = ops.where(
            ops.iota(size=keys) <= reshape(ops.iota(size=queries), (queries, 1)) + first, logits, -math.inf
        )
    return softmax(logits, mask=mask)


def _in_blocks(x: Tensor, count: int, size: int) -> Tensor:
    """The rows in so many blocks along a new first axis. The last row is repeated to fill them."""
    *lead, rows, columns = x.shape
    if rows < count * size:
        x = ops.concatenate(x, broadcast(x[..., -1:, :], (*lead, count * size - rows, columns)), axis=x.ndim - 2)
    return move_axis(reshape(x, (*lead, count, size, columns)), -3, 0)


@jit
def attention_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: Dropout) -> Tensor:
    """Only one block of queries has its scores at a time, and the backward pass computes them again."""
    count = -(-q.shape[-2] // QUERY_BLOCK)
    size = -(-q.shape[-2] // count)
    masks = _in_blocks(mask, count, size) if mask is not None and mask.shape[-2] > 1 else None
    blocks = _in_blocks(q, count, size), ops.iota(size=count) * size, masks

    def some_blocks(start: int, stop: int) -> Tensor:
        seen = stop * size if causal else None
        keys, values = k[..., :seen, :], v[..., :seen, :]

        @recompute_grad
        def attend(queries: Tensor, first: Tensor, rows: Tensor | None) -> Tensor:
            rows = mask if rows is None else rows
            scores = _scores(queries, keys, None if rows is None else rows[..., :seen], first if causal else None)
            return dropout(scores) @ values

        return scan(lambda _, block: (None, attend(*block)), None, tree_map(lambda x: x[start:stop], blocks))[1]

    groups = min(count, CAUSAL_GROUPS) if causal else 1
    parts = (some_blocks(count * i // groups, count * (i + 1) // groups) for i in range(groups))
    mixed = move_axis(ops.concatenate(*parts, axis=0), 0, -3)
    return reshape(mixed, (*mixed.shape[:-3], count * size, mixed.shape[-1]))[..., : q.shape[-2], :]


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
        nowhere gets zero weights. The scores have shape (..., heads, queries, keys). Unless they are asked for, long
        sequences never hold them all, so memory is linear in the length.
        """
        value = query if value is None else value
        q, k = self._heads(self.query(query)), self._heads(self.key(value if key is None else key))
        q, v = q * q.shape[-1] ** -0.5, self._heads(self.value(value))
        mask, full = None, (*broadcast_shapes(q.shape[:-3], k.shape[:-3]), q.shape[-2], k.shape[-2])
        if attention_mask is not None:
            mask = operand(attention_mask)
            if broadcast_shapes(mask.shape, full) != full:
                raise ValueError(f"an attention_mask of shape {mask.shape} does not broadcast to {full}")
            mask = reshape(mask, (*mask.shape[:-2], 1, *(1, 1, *mask.shape)[-2:]))
        if return_attention_scores or full[-2] * full[-1] <= MAX_SCORES or full[-2] <= QUERY_BLOCK:
            scores = _scores(q, k, mask, 0 if use_causal_mask else None)
            mixed = self.dropout(scores) @ v
        else:
            mixed = attention_in_blocks(q, k, v, mask, bool(use_causal_mask), self.dropout)
        mixed = move_axis(mixed, -3, -2)
        y = self.output(reshape(mixed, (*mixed.shape[:-2], self.num_heads * mixed.shape[-1])))
        return (y, scores) if return_attention_scores else y

    def _heads(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ValueError("attention takes sequences of shape (..., length, features), not single vectors")
        return move_axis(reshape(x, (*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)), -2, -3)
