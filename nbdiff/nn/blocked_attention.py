"""Attention for long sequences, one tile of scores at a time, as in FlashAttention (Dao et al., 2022).

A query's result is a quotient of two sums over its keys. Their values come from one pass that rescales them as the
largest logit grows. Their derivatives come from a twin that knows that logit, and so is a plain sum over tiles. Nothing
uses the twin's value, so only its backward pass runs, which computes each tile again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nbdiff.core.op import ops
from nbdiff.core.spec import broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import broadcast, common_dtype, move_axis, reshape, swapped, zeros
from nbdiff.transforms.control_flow.functions import recompute_grad, scan
from nbdiff.transforms.jit import jit
from nbdiff.transforms.staging import stage
from nbdiff.transforms.structures import tree_map
from nbdiff.tuning import CAUSAL_GROUPS, KEY_BLOCK, QUERY_BLOCK

Terms = Sequence[Tensor | None]  # the bias, and then the masks
Dropout = Callable[[Tensor], Tensor]


def is_past(queries: int, keys: int, first: Tensor | int) -> Tensor:
    """`first` is the position of the first query among the keys."""
    return ops.iota(size=keys) <= reshape(ops.iota(size=queries), (queries, 1)) + first


def logits(q: Tensor, k: Tensor, terms: Terms, first: Tensor | int | None) -> Tensor:
    """Attention is causal if there is a `first`."""
    bias, *masks = terms
    found = q @ swapped(k) if bias is None else q @ swapped(k) + bias
    for mask in masks if first is None else [*masks, is_past(q.shape[-2], k.shape[-2], first)]:
        found = ops.where(mask, found, -math.inf)
    return found


class _Blocks(NamedTuple):
    """How an axis is cut."""

    number: int
    size: int

    @classmethod
    def of(cls, length: int, most: int) -> _Blocks:
        number = -(-length // most)
        return cls(number, -(-length // number))

    def starts(self) -> Tensor:
        return ops.iota(size=self.number) * self.size

    def rows(self, x: Tensor) -> Tensor:
        """The blocks along a new first axis. The last row is repeated to fill them."""
        *lead, rows, columns = x.shape
        if spare := self.number * self.size - rows:
            x = ops.concatenate(x, broadcast(x[..., -1:, :], (*lead, spare, columns)), axis=x.ndim - 2)
        return move_axis(reshape(x, (*lead, *self, columns)), -3, 0)

    def of_terms(self, terms: Terms, axis: int) -> Terms:
        """None for a term that is the same all along the axis."""
        turn = (lambda x: x) if axis == -2 else swapped
        return [turn(self.rows(turn(x))) if x is not None and x.shape[axis] > 1 else None for x in terms]


class _Tile(NamedTuple):
    """What belongs to one block of keys."""

    keys: Tensor
    values: Tensor
    terms: Terms
    start: Tensor


def _merged(wholes: Terms, parts: Terms) -> Terms:
    return [whole if part is None else part for whole, part in zip(wholes, parts)]


def _finite(top: Tensor) -> Tensor:
    return ops.where(ops.isfinite(top), top, 0)


def _looked_ahead(f: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Results without derivatives. Generators stay where they were, so that the twin draws the same numbers."""
    staged = stage([f], [])
    return list(staged.graph.replay([*map(ops.stop_gradient, staged.operands([]))]))[len(staged.written) :]


def _attend(q: Tensor, k: Tensor, v: Tensor, terms: Terms, first: Tensor | None, dropout: Dropout) -> Tensor:
    """For one block of queries."""
    keys = _Blocks.of(k.shape[-2], KEY_BLOCK)
    if (padded := keys.number * keys.size) > k.shape[-2]:
        terms = *terms, reshape(ops.iota(size=padded) < k.shape[-2], (1, padded))
    tiles = _Tile(keys.rows(k), keys.rows(v), keys.of_terms(terms, -1), keys.starts())
    rows = *broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2]
    dtype = common_dtype(q.spec, k.spec, v.spec)
    nothing = tuple(zeros(make_spec((*rows, columns), dtype)) for columns in (1, v.shape[-1]))

    def scores(tile: _Tile) -> Tensor:
        return logits(q, tile.keys, _merged(terms, tile.terms), None if first is None else first - tile.start)

    def sums(shifted: Tensor, tile: _Tile) -> tuple[Tensor, Tensor]:
        weights = ops.exp(shifted)
        return weights.sum(-1, keepdims=True), dropout(weights) @ tile.values

    def add_rescaled(carry: Sequence[Tensor], tile: _Tile) -> tuple[Sequence[Tensor], None]:
        (old_top, *totals), found = carry, scores(tile)
        top = ops.maximum(old_top, found.max(-1, keepdims=True))
        scale, parts = ops.exp(old_top - _finite(top)), sums(found - _finite(top), tile)
        return (top, *(total * scale + part for total, part in zip(totals, parts))), None

    top, *values = _looked_ahead(lambda: scan(add_rescaled, (nothing[0] - math.inf, *nothing), tiles)[0])
    shift = _finite(top)

    def add(totals: Sequence[Tensor], tile: _Tile) -> tuple[Sequence[Tensor], None]:
        parts = recompute_grad(lambda: sums(scores(tile) - shift, tile))()
        return tuple(map(ops.add, totals, parts)), None

    weight, mixed = map(ops.reassigned, values, scan(add, nothing, tiles)[0])
    return mixed / ops.where(weight == 0, 1, weight)


@jit
def attention_in_blocks(q: Tensor, k: Tensor, v: Tensor, terms: Terms, causal: bool, dropout: Dropout) -> Tensor:
    queries = _Blocks.of(q.shape[-2], QUERY_BLOCK)
    blocks = queries.rows(q), queries.of_terms(terms, -2), queries.starts()

    def some_blocks(start: int, stop: int) -> Tensor:
        seen = stop * queries.size if causal else None
        keys, values = k[..., :seen, :], v[..., :seen, :]

        def attend(block: Tensor, parts: Terms, first: Tensor) -> Tensor:
            own = [None if x is None else x[..., :seen] for x in _merged(terms, parts)]
            return _attend(block, keys, values, own, first if causal else None, dropout)

        return scan(lambda _, block: (None, attend(*block)), None, tree_map(lambda x: x[start:stop], blocks))[1]

    count = queries.number
    groups = min(count, CAUSAL_GROUPS) if causal else 1
    parts = (some_blocks(count * i // groups, count * (i + 1) // groups) for i in range(groups))
    mixed = move_axis(ops.concatenate(*parts, axis=0), 0, -3)
    return reshape(mixed, (*mixed.shape[:-3], count * queries.size, mixed.shape[-1]))[..., : q.shape[-2], :]
