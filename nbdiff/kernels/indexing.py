"""Ops that pick and replace elements by arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Gradients, Mask, Plan, ops
from nbdiff.core.parts import is_small_share
from nbdiff.core.protocols import GatherOp, IotaOp, ScatterOp, UpdateOp
from nbdiff.core.spec import INT64, DType, Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor, literal
from nbdiff.kernels import reductions
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.rule_helpers import aligned, cast, move_axis, reshape, unbroadcast, with_batch, zeros
from nbdiff.tuning import PAIRWISE_INDICES


def scalar_zero(dtype: DType) -> Tensor:
    return zeros(make_spec((), dtype))


class Update(Linear, UpdateOp):
    """A copy of `base` in which some elements are replaced by `values`, or have them added."""

    linear = 2

    def __init__(self, name: str, adds: bool) -> None:
        super().__init__(name)
        self.overwrites, self.reduction = not adds, reductions.sum if adds else None

    def infer(self, base: Spec, values: Spec, *indices: Spec, **params: object) -> Spec:
        shape = self.part_shape(base, values, *indices, **params)
        if values.ndim > len(shape) or any(n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1])):
            raise ValueError(f"could not broadcast input array from shape {values.shape} into shape {shape}")
        if values.dtype != base.dtype:
            raise TypeError(f"cannot write {values.dtype} values into a {base.dtype} array")
        return base.dense


def _indexed_shape(table: Spec, indices: Sequence[Spec], axis: int) -> Shape:
    if not 0 <= axis <= table.ndim - len(indices):
        raise IndexError(f"too many indices for an array of {table.ndim} dimensions")
    if any(index.dtype.kind not in "iu" for index in indices):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    try:
        picked = broadcast_shapes(*(index.shape for index in indices))
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing {error}") from None
    if 0 in table.shape[axis : axis + len(indices)] and 0 not in picked:
        raise IndexError("an index is out of bounds for an axis of size 0")
    return *table.shape[:axis], *picked, *table.shape[axis + len(indices) :]


def _batched_indices(size: int, batched: Mask, indices: Sequence[Tensor]) -> list[Tensor]:
    """Indices with a leading batch axis, and before them one that picks each example's own table."""
    ndim = max(index.ndim - is_batched for index, is_batched in zip(indices, batched))
    return [aligned(x, is_batched, ndim) for x, is_batched in zip([iota(size=size), *indices], (True, *batched))]


class Gather(Linear, GatherOp):
    """`table[:, ..., :, *indices]`, where the indices start at `axis`."""

    linear = 1

    def infer(self, table: Spec, *indices: Spec, axis: int) -> Spec:
        return make_spec(_indexed_shape(table, indices, axis), table.dtype)

    def accumulate(self, total: Tensor, g: Tensor, table: Tensor, *indices: Tensor, axis: int) -> Tensor:
        return consume(scatter_add, total, g, *indices, axis=axis)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, table: Tensor, *indices: Tensor, axis: int) -> Gradients:
        return [scatter_add(zeros(table.spec), g, *indices, axis=axis)] + [None] * len(indices)

    def batch(self, size: int, batched: Mask, table: Tensor, *indices: Tensor, axis: int) -> Tensor:
        if not any(batched[1:]):
            return self(table, *indices, axis=axis + 1)
        examples, *wide = _batched_indices(size, batched[1:], indices)
        if batched[0]:
            return move_axis(self(move_axis(table, 0, axis), examples, *wide, axis=axis), axis, 0)
        return move_axis(self(table, *wide, axis=axis), axis, 0)


def _is_last(places: Tensor) -> Tensor:
    """Which numbers of a vector do not occur again."""
    count, turns = len(places), iota(size=len(places))
    if count <= PAIRWISE_INDICES:
        repeats = (reshape(places, (count, 1)) == places) & (reshape(turns, (count, 1)) < turns)
        return ~ops.max(repeats, axes=(1,), keepdims=False)
    order = ops.argsort(places)
    ordered = gather(places, order, axis=0)
    ends = (ordered != gather(ordered, ops.minimum(turns + 1, count - 1), axis=0)) | (turns == count - 1)
    return scatter_set(zeros(ends.spec), ends, order, axis=0)


class Scatter(Update, ScatterOp):
    """Writes where `gather` reads. Repeated positions add up or, when replacing, take the last value."""

    def part_shape(self, base: Spec, values: Spec, *indices: Spec, axis: int) -> Shape:
        return _indexed_shape(base, indices, axis)

    def vjp(
        self, needed: Mask, g: Tensor, out: Tensor, base: Tensor, values: Tensor, *indices: Tensor, axis: int
    ) -> Gradients:
        of_values = None
        if needed[1]:
            of_values = gather(g, *indices, axis=axis)
            if self.overwrites and any(index.size > 1 for index in indices):
                of_values = ops.where(self._wins(g.shape, indices, axis), of_values, 0)
            of_values = unbroadcast(of_values, values.spec)
        of_base = g if needed[0] else None
        if needed[0] and self.overwrites:
            of_base = consume(self, g, scalar_zero(g.dtype), *indices, axis=axis)
        return of_base, of_values, *[None] * len(indices)

    def _wins(self, shape: Shape, indices: Sequence[Tensor], axis: int) -> Tensor:
        """Which writes are not overwritten by a later one."""
        picked, after = broadcast_shapes(*(index.shape for index in indices)), len(shape) - axis - len(indices)
        extents, count = shape[axis : axis + len(indices)], math.prod(picked)
        if is_small_share(INT64.itemsize * count, INT64.itemsize * math.prod(extents)):
            places = literal(0)
            for index, extent in zip(indices, extents):
                index = cast(index, INT64)
                places = places * extent + ops.where(index < 0, index + extent, index)
            wins = _is_last(reshape(places, (count,)))
        else:
            turns = reshape(iota(size=count), picked)
            wins = gather(self(zeros(make_spec(extents, INT64)), turns, *indices, axis=0), *indices, axis=0) == turns
        return reshape(wins, picked + (1,) * after)

    def batch(self, size: int, batched: Mask, base: Tensor, values: Tensor, *indices: Tensor, axis: int) -> Tensor:
        picked = max(index.ndim - is_batched for index, is_batched in zip(indices, batched[2:]))
        base = with_batch(base, batched[0], size)
        values = aligned(with_batch(values, batched[1], size), True, base.ndim - 1 - len(indices) + picked)
        if not any(batched[2:]):
            return self(base, values, *indices, axis=axis + 1)
        moved = move_axis(base, 0, axis), move_axis(values, 0, axis)
        return move_axis(self(*moved, *_batched_indices(size, batched[2:], indices), axis=axis), axis, 0)


class Iota(IotaOp):
    """`arange(size)`, which takes no memory when compiled."""

    cheap = cannot_fail = confines_nan = True

    def infer(self, *, size: int) -> Spec:
        return make_spec((size,), INT64)

    def runner(self, plan: Plan) -> Callable[[], Tensor]:
        return lambda: Tensor(np.arange(plan.params["size"], dtype=INT64), plan.results[0])


gather = Gather("gather")
gather_rows = Gather("gather_rows")  # along axis 0
gather_rows.gives_rows = True
scatter_set = Scatter("scatter_set", adds=False)
scatter_add = Scatter("scatter_add", adds=True)
iota = Iota("iota")
