"""Attention."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbdiff.core.errors import warn
from nbdiff.core.op import ops
from nbdiff.core.spec import BOOL, INT64, DType, Shape, broadcast_shapes
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import cast, move_axis, reshape
from nbdiff.nn.activations import softmax
from nbdiff.nn.arguments import flags, generator, positive
from nbdiff.nn.blocked_attention import attention_in_blocks, is_past, logits
from nbdiff.nn.layers import Dense, Dropout
from nbdiff.nn.module import Module
from nbdiff.ops.arguments import as_shape
from nbdiff.ops.creation import zeros
from nbdiff.random import Generator
from nbdiff.tuning import MAX_SCORES, QUERY_BLOCK


class KVCache(NamedTuple):
    """The keys and values so far, of shape (..., heads, capacity, key_dim), and how many there are."""

    keys: Tensor
    values: Tensor
    length: Tensor


def _appended(cache: KVCache, k: Tensor, v: Tensor) -> KVCache:
    if not isinstance(cache, KVCache):
        raise TypeError(f"a cache comes from the layer's init_cache, and is no {type(cache).__name__}")
    keys, values, length = map(operand, cache)
    if (*keys.shape[:-2], keys.shape[-1]) != (*k.shape[:-2], k.shape[-1]):
        raise ValueError(f"a cache of shape {keys.shape} does not fit keys of shape {k.shape}")
    places, axis = length + ops.iota(size=k.shape[-2]), k.ndim - 2
    keys, values = (ops.scatter_set(old, new, places, axis=axis) for old, new in [(keys, k), (values, v)])
    return KVCache(keys, values, length + k.shape[-2])


def _fitted(name: str, x: Tensor, shape: Shape) -> Tensor:
    """With as many axes as the shape that it broadcasts to."""
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])):
        hint = ". A mask of shape (batch, keys) is a key_padding_mask, with true for padding." * (x.ndim == 2)
        raise ValueError(f"an {name} of shape {x.shape} does not broadcast to {shape}{hint}")
    return reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)


def _attention_mask(mask: Tensor, shape: Shape) -> Tensor:
    """For scores of this shape. A mask without an axis for the heads serves them all."""
    if mask.dtype.kind == "f":
        raise TypeError("a mask holds booleans, true where a query may look. Pass floats as attention_bias.")
    if mask.ndim >= len(shape):
        return _fitted("attention_mask", cast(mask, BOOL), shape)
    fitted = _fitted("attention_mask", cast(mask, BOOL), (*shape[:-3], *shape[-2:]))
    if mask.ndim == 2 and len(shape) == 4 and len(mask) == shape[0] > 1:
        warn(
            f"an attention_mask of shape {mask.shape} is read as (queries, keys), but could be (batch, keys). "
            "For padding, pass key_padding_mask, with true for padding. Otherwise pass mask[None]."
        )
    return fitted[..., None, :, :]


def _bias(bias: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if bias.dtype.kind not in "fiu":
        raise TypeError(f"attention_bias holds real numbers, not {bias.dtype}. Pass booleans as attention_mask.")
    return _fitted("attention_bias", cast(bias, dtype), shape)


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

    def init_cache(self, batch_shape: int | Shape, max_length: int) -> KVCache:
        """An empty cache with room for `max_length` positions of each sequence."""
        kernel, heads = self.key.kernel, self.num_heads
        shape = *as_shape(batch_shape), heads, positive("max_length", max_length), kernel.shape[1] // heads
        return KVCache(zeros(shape, kernel.dtype), zeros(shape, kernel.dtype), zeros((), INT64))

    def call(
        self,
        query: TensorLike,
        value: TensorLike | None = None,
        key: TensorLike | None = None,
        *,
        attention_mask: TensorLike | None = None,
        key_padding_mask: TensorLike | None = None,
        attention_bias: TensorLike | None = None,
        cache: KVCache | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Any:
        """`value` defaults to `query`, and `key` to `value`.

        The scores have shape (..., heads, queries, keys). Unless they are asked for, long sequences never hold them
        all. `attention_mask` is true where a query may look, and has that shape or (..., queries, keys), with 1 for
        any axis. `key_padding_mask`, of shape (..., keys), is true for padding. A query that may look nowhere gets zero
        weights. `attention_bias` is added to the logits.

        With a `cache`, the new keys and values follow those in it, and the longer cache is the last result.
        Masks then have an entry for each key that it has room for.
        """
        value = query if value is None else value
        q, k = self._heads(self.query(query)), self._heads(self.key(value if key is None else key))
        q, v = q * q.shape[-1] ** -0.5, self._heads(self.value(value))
        masks, causal = [], bool(use_causal_mask)
        if cache is not None:
            first, cache = cache[-1], _appended(cache, k, v)
            k, v, room = cache.keys, cache.values, cache.keys.shape[-2]
            masks.append(is_past(1, room, cache.length - 1))
            masks, causal = [*masks, is_past(q.shape[-2], room, operand(first))] if causal else masks, False
        shape = *broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2]
        if attention_mask is not None:
            masks.append(_attention_mask(operand(attention_mask), shape))
        if key_padding_mask is not None:
            padding = flags("key_padding_mask", key_padding_mask, (*k.shape[:-3], shape[-1]), "for padding")
            masks.append(~padding[..., None, None, :])
        bias = None if attention_bias is None else _bias(operand(attention_bias), shape, q.dtype)

        if return_attention_scores or shape[-2] * shape[-1] <= MAX_SCORES or shape[-2] <= QUERY_BLOCK:
            scores = softmax(logits(q, k, [bias, *masks], 0 if causal else None))
            mixed = self.dropout(scores) @ v
        else:
            mixed = attention_in_blocks(q, k, v, [bias, *masks], causal, self.dropout)
        mixed = move_axis(mixed, -3, -2)
        y = self.output(reshape(mixed, (*mixed.shape[:-2], self.num_heads * mixed.shape[-1])))
        extras = ([scores] if return_attention_scores else []) + ([] if cache is None else [cache])
        return (y, *extras) if extras else y

    def _heads(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ValueError("attention takes sequences of shape (..., length, features), not single vectors")
        return move_axis(reshape(x, (*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)), -2, -3)
