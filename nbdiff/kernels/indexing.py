"""Ops that pick, replace and join elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Gradients, Kernel, Mask, Plan, ops
from nbdiff.core.spec import INT64, Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor, from_array
from nbdiff.kernels import reductions  # noqa: F401 (defines `sum`)
from nbdiff.kernels.arithmetic import add
from nbdiff.kernels.families import (
    Linear,
    aligned,
    copy,
    move_axis,
    reshape,
    unbroadcast,
    with_batch,
    zeros,
)
from nbdiff.kernels.views import WindowIndex, add_into, new_zeros, numpy_index


def _check_values(base: Spec, values: Spec, shape: Shape) -> Spec:
    if values.ndim > len(shape) or any(n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1])):
        raise ValueError(f"could not broadcast input array from shape {values.shape} into shape {shape}")
    if values.dtype != base.dtype:
        raise TypeError(f"cannot write {values.dtype} values into a {base.dtype} array")
    return base.dense


def _zero(like: Tensor) -> Tensor:
    return zeros(make_spec((), like.dtype))


class Update(Linear):
    """A copy of `base` in which some elements are replaced by `values`, or have them added."""

    updates = True
    linear = 2

    def __init__(self, name: str, adds: bool) -> None:
        super().__init__(name, add.forward if adds else copy)
        self.overwrites, self.reduction = not adds, ops.sum if adds else None


class WindowUpdate(Update):
    lowering = "window_update"

    def infer(self, base: Spec, values: Spec, *, index: WindowIndex) -> Spec:
        return _check_values(base, values, ops.window.infer(base, index=index).shape)

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        index, spec = numpy_index(plan.params["index"]), plan.results[0]

        def run(base: Tensor, values: Tensor) -> Tensor:
            data = base._concrete("an update") if plan.in_place else base._concrete("an update").copy()
            if self.overwrites:
                data[index] = values._concrete("an update")
            else:
                add_into(data[index], values._concrete("an update"))
            return Tensor(data, spec)

        return run

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> Kernel:
        index = numpy_index(plan.params["index"])

        def run(g: Tensor) -> Gradients:
            of_values = unbroadcast(from_array(g._data[index].copy()), plan.specs[1]) if needed[1] else None
            if in_place:
                g._data[index] = 0
            return g if needed[0] else None, of_values

        return run

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        of_values = unbroadcast(ops.window(g, **params), operands[1]._spec) if needed[1] else None
        if self.reduction or not needed[0]:
            return g if needed[0] else None, of_values
        if of_values is not None and of_values.ndim:
            of_values = ops.positive(of_values)  # a copy, so that `g` can be changed in place
        return consume(self, g, _zero(g), **params), of_values

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        (base, values), index = operands, params["index"]
        values = aligned(values, batched[1], sum(not isinstance(entry, int) for entry in index))
        return self(with_batch(base, batched[0], size), values, index=(range(size), *index))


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


class Gather(Linear):
    """`table[:, ..., :, *indices]`, where the indices start at `axis`."""

    lowering = "gather"
    fallible = True
    linear = 1

    def infer(self, table: Spec, *indices: Spec, axis: int) -> Spec:
        return make_spec(_indexed_shape(table, indices, axis), table.dtype)

    def accumulate(self, total: Tensor, g: Tensor, *operands: Tensor, **params: Any) -> Tensor:
        return consume(scatter_add, total, g, *operands[1:], **params)

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return [scatter_add(zeros(operands[0]._spec), g, *operands[1:], **params)] + [None] * len(operands[1:])

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        (table, *indices), axis = operands, params["axis"]
        if not any(batched[1:]):
            return self(table, *indices, axis=axis + 1)
        examples, *indices = _batched_indices(size, batched[1:], indices)
        if batched[0]:
            return move_axis(self(move_axis(table, 0, axis), examples, *indices, axis=axis), axis, 0)
        return move_axis(self(table, *indices, axis=axis), axis, 0)


class Scatter(Update):
    """Writes where `gather` reads. Repeated positions add up or, when replacing, take the last value."""

    lowering = "scatter"
    fallible = True

    def infer(self, base: Spec, values: Spec, *indices: Spec, axis: int) -> Spec:
        return _check_values(base, values, _indexed_shape(base, indices, axis))

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        _, values, *indices = operands
        of_values = None
        if needed[1]:
            of_values = gather(g, *indices, **params)
            if not self.reduction and any(index.size > 1 for index in indices):
                of_values = ops.where(self._wins(g.shape, indices, **params), of_values, 0)
            of_values = unbroadcast(of_values, values._spec)
        of_base = None if not needed[0] else g if self.reduction else consume(self, g, _zero(g), *indices, **params)
        return of_base, of_values, *[None] * len(indices)

    def _wins(self, shape: Shape, indices: Sequence[Tensor], axis: int) -> Tensor:
        """Which writes are not overwritten by a later one."""
        picked, after = broadcast_shapes(*(index.shape for index in indices)), len(shape) - axis - len(indices)
        turns = reshape(iota(size=math.prod(picked)), picked)
        last = self(zeros(make_spec(shape[axis : axis + len(indices)], INT64)), turns, *indices, axis=0)
        return reshape(gather(last, *indices, axis=0) == turns, picked + (1,) * after)

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        (base, values, *indices), axis = operands, params["axis"]
        picked = max(index.ndim - is_batched for index, is_batched in zip(indices, batched[2:]))
        base = with_batch(base, batched[0], size)
        values = aligned(with_batch(values, batched[1], size), True, base.ndim - 1 - len(indices) + picked)
        if not any(batched[2:]):
            return self(base, values, *indices, axis=axis + 1)
        moved = move_axis(base, 0, axis), move_axis(values, 0, axis)
        return move_axis(self(*moved, *_batched_indices(size, batched[2:], indices), axis=axis), axis, 0)


def _parts_of(joined: Spec, parts: Sequence[Spec], axis: int) -> list[WindowIndex]:
    whole, ends = tuple(map(range, joined.shape)), itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    return [(*whole[:axis], range(*span), *whole[axis + 1 :]) for span in itertools.pairwise(ends)]


class Concatenate(Linear):
    lowering = "concatenate"

    def infer(self, *parts: Spec, axis: int) -> Spec:
        first = parts[0]
        for part in parts:
            if part.ndim != first.ndim or any(
                n != m for i, (n, m) in enumerate(zip(part.shape, first.shape)) if i != axis
            ):
                raise ValueError(f"cannot join arrays of shapes {first.shape} and {part.shape} along axis {axis}")
            if part.dtype != first.dtype:
                raise TypeError(f"cannot join {first.dtype} and {part.dtype} arrays without a cast")
        return make_spec(
            (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]), first.dtype
        )

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        axis, spec = plan.params["axis"], plan.results[0]

        def run(*parts: Tensor) -> Tensor:
            result = new_zeros(spec)
            np.concatenate([part._concrete("joining") for part in parts], axis, result._data)
            return result

        return run

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> Kernel:
        indices = [numpy_index(window) for window in _parts_of(plan.results[0], plan.specs, **plan.params)]
        return lambda g: [from_array(g._data[index]) if wanted else None for wanted, index in zip(needed, indices)]

    def vjp(self, needed: Mask, g: Tensor, out: Any, *parts: Tensor, **params: Any) -> Gradients:
        windows = _parts_of(g._spec, [part._spec for part in parts], **params)
        return [ops.window(g, index=window) if wanted else None for wanted, window in zip(needed, windows)]

    def batch(self, size: int, batched: Mask, *parts: Tensor, **params: Any) -> Tensor:
        return self(
            *(with_batch(part, is_batched, size) for part, is_batched in zip(parts, batched)), axis=params["axis"] + 1
        )


class Iota(Linear):
    """`arange(size)`, which takes no memory when compiled."""

    lowering = "iota"

    def infer(self, *, size: int) -> Spec:
        return make_spec((size,), INT64)

    def runner(self, plan: Plan) -> Callable[[], Tensor]:
        return lambda: Tensor(np.arange(plan.params["size"], dtype=INT64), plan.results[0])


WindowUpdate("window_set", adds=False)
WindowUpdate("window_add", adds=True)
gather = Gather("gather")
Gather("gather_rows").gives_rows = True  # along axis 0
Scatter("scatter_set", adds=False)
scatter_add = Scatter("scatter_add", adds=True)
Concatenate("concatenate")
iota = Iota("iota")
