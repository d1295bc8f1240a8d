"""Reading, writing and joining the parts of an array that basic indices name.

A loop over rows has a plan for each, too many to compile, so eagerly NumPy moves all but large windows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Gradients, Kernel, Mask, Plan, ops
from nbdiff.core.spec import Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor, from_array
from nbdiff.kernels.indexing import Update, check_values, scalar_zero
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.rule_helpers import aligned, reshape, unbroadcast, with_batch, zeros
from nbdiff.kernels.views import Position, View, view_of_constant
from nbdiff.runtime.entry import allocator

WindowIndex = tuple[int | range | None, ...]  # None adds an axis; the others take one each, and are in range
LARGE_WINDOW = 1 << 16  # elements; from here on, a threaded kernel repays the time that its plan takes


def numpy_index(index: WindowIndex) -> tuple[Any, ...]:
    """The NumPy index for a window. Its Ellipsis makes even a single element an array."""
    return (*[slice(i.start, i.stop if i.stop >= 0 else None, i.step) if type(i) is range else i for i in index], ...)


@np.errstate(all="ignore")
def _add_into(part: np.ndarray, values: np.ndarray) -> None:
    np.add(part, values, part)


def _is_whole(index: WindowIndex, part: Spec, base: Spec) -> bool:
    return part.size == base.size and all(entry.step == 1 for entry in index if isinstance(entry, range))


class Window(View):
    """Basic indexing."""

    def infer(self, x: Spec, *, index: WindowIndex) -> Spec:
        shape, extents = [], list(x.shape)
        for entry in index:
            extent = 1 if entry is None else extents.pop(0)
            span = range(1) if entry is None else range(entry, entry + 1) if isinstance(entry, int) else entry
            if span and not (0 <= span[0] < extent and 0 <= span[-1] < extent):
                raise IndexError(f"index {entry} is out of bounds for an axis of size {extent}")
            if not isinstance(entry, int):
                shape.append(len(span))
        assert not extents, "a window names every axis"
        return make_spec(tuple(shape), x.dtype)

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        index = numpy_index(params["index"])
        if all([type(entry) is int for entry in params["index"]]):  # an element does not keep its array alive
            return lambda data: data[index].copy()
        return itemgetter(index)

    def positions(self, shape: Shape, *, index: WindowIndex) -> list[Position]:
        positions: list[Position] = []
        axis = 0
        for entry in index:
            if entry is not None:
                positions.append((entry, ()) if isinstance(entry, int) else (entry.start, ((axis, entry.step),)))
            axis += not isinstance(entry, int)
        return positions

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> Kernel:
        index, base = numpy_index(plan.params["index"]), plan.specs[0].dense
        if not in_place and _is_whole(plan.params["index"], plan.results[0], base):
            return lambda g: (from_array(g._data.reshape(base.shape)),)
        if plan.results[0].size >= LARGE_WINDOW:
            if in_place:
                return lambda total, g: (consume(window_add, total, g, **plan.params),)
            return lambda g: (window_add(zeros(base), g, **plan.params),)
        allocate = allocator(base)

        def onto(total: Tensor, g: Tensor) -> Gradients:
            _add_into(total._data[index], g._data)
            return (total,)

        def among_zeros(g: Tensor) -> Gradients:
            result = allocate()
            result._data.fill(0)
            result._data[index] = g._data
            return (result,)

        return onto if in_place else among_zeros

    def accumulate(self, total: Tensor, g: Tensor, *operands: Tensor, **params: Any) -> Tensor:
        return consume(window_add, total, g, **params)

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        (x,) = operands
        if _is_whole(params["index"], g._spec, x._spec):
            return [reshape(g, x.shape)]
        return [window_add(zeros(x._spec), g, **params)]

    def put_back(self, base: Tensor, value: Tensor, **params: Any) -> Tensor:
        return consume(window_set, base, value, **params)

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(*operands, index=(range(size), *params["index"]))

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        return view_of_constant(operands[0], self.infer(operands[0]._spec, **params).shape)


class WindowUpdate(Update):
    lowering = "window_update"

    def infer(self, base: Spec, values: Spec, *, index: WindowIndex) -> Spec:
        return check_values(base, values, window.infer(base, index=index).shape)

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        index, spec = numpy_index(plan.params["index"]), plan.results[0]
        if plan.specs[1].size >= LARGE_WINDOW:
            return super().runner(plan)

        def run(base: Tensor, values: Tensor) -> Tensor:
            data = base._concrete("an update")
            if not plan.in_place:
                data, old = allocator(spec)()._data, data
                data[...] = old
            if self.overwrites:
                data[index] = values._concrete("an update")
            else:
                _add_into(data[index], values._concrete("an update"))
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
        of_values = unbroadcast(window(g, **params), operands[1]._spec) if needed[1] else None
        if not (self.overwrites and needed[0]):
            return g if needed[0] else None, of_values
        if of_values is not None and of_values.ndim:
            of_values = ops.positive(of_values)  # a copy, so that `g` can be changed in place
        return consume(self, g, scalar_zero(g.dtype), **params), of_values

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        (base, values), index = operands, params["index"]
        values = aligned(values, batched[1], sum(not isinstance(entry, int) for entry in index))
        return self(with_batch(base, batched[0], size), values, index=(range(size), *index))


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
        axis, allocate = plan.params["axis"], allocator(plan.results[0])

        def run(*parts: Tensor) -> Tensor:
            result = allocate()
            np.concatenate([part._concrete("joining") for part in parts], axis, result._data)
            return result

        return run

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> Kernel:
        indices = [numpy_index(index) for index in _parts_of(plan.results[0], plan.specs, **plan.params)]
        return lambda g: [from_array(g._data[index]) if wanted else None for wanted, index in zip(needed, indices)]

    def vjp(self, needed: Mask, g: Tensor, out: Any, *parts: Tensor, **params: Any) -> Gradients:
        indices = _parts_of(g._spec, [part._spec for part in parts], **params)
        return [window(g, index=index) if wanted else None for wanted, index in zip(needed, indices)]

    def batch(self, size: int, batched: Mask, *parts: Tensor, **params: Any) -> Tensor:
        return self(
            *(with_batch(part, is_batched, size) for part, is_batched in zip(parts, batched)), axis=params["axis"] + 1
        )


window = Window("window")
window_set = WindowUpdate("window_set", adds=False)
window_add = WindowUpdate("window_add", adds=True)
Concatenate("concatenate")
