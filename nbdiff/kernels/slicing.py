"""Reading, writing and joining the parts of an array that basic indices name.

A loop over rows has a plan for each, too many to compile, so eagerly NumPy moves all but large windows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextvars import Context
from operator import itemgetter
from types import EllipsisType

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Gradients, Mask, Params, Plan, RuleFunction, ops
from nbdiff.core.protocols import ConcatenateOp, Position, ViewOp, WindowUpdateOp
from nbdiff.core.spec import Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor, concrete, from_array
from nbdiff.kernels.indexing import Update, scalar_zero
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.rule_helpers import aligned, reshape, unbroadcast, with_batch, zeros
from nbdiff.kernels.views import NumPyView, Viewer, view_of_constant
from nbdiff.runtime.entry import allocator
from nbdiff.tuning import COMPILED_PARTS, LARGE_WINDOW

WindowIndex = tuple[int | range | None, ...]  # None adds an axis; the others take one each, and are in range


def numpy_index(index: WindowIndex) -> tuple[int | slice | EllipsisType | None, ...]:
    """The NumPy index for a window. Its Ellipsis makes even a single element an array."""
    return (*[slice(i.start, i.stop if i.stop >= 0 else None, i.step) if type(i) is range else i for i in index], ...)


_QUIET = Context()  # where NumPy warns of nothing. Entering `errstate` would take longer than a short addition.
_QUIET.run(np.seterr, all="ignore")


def _add_into(part: np.ndarray, values: np.ndarray) -> None:
    _QUIET.copy().run(np.add, part, values, part)


def _is_whole(index: WindowIndex, part: Spec, base: Spec) -> bool:
    return part.size == base.size and all(entry.step == 1 for entry in index if isinstance(entry, range))


class Window(NumPyView, ViewOp):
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

    def viewer(self, spec: Spec, *, index: WindowIndex) -> Viewer:
        key = numpy_index(index)
        if all([type(entry) is int for entry in index]):  # an element does not keep its array alive
            return lambda data: data[key].copy()
        return itemgetter(key)

    @staticmethod
    def positions(shape: object, /, *, index: WindowIndex) -> list[Position]:
        positions: list[Position] = []
        axis = 0
        for entry in index:
            if entry is not None:
                positions.append(Position(entry) if isinstance(entry, int) else Position(entry.start, axis, entry.step))
            axis += not isinstance(entry, int)
        return positions

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> RuleFunction:
        index, base = numpy_index(plan.params["index"]), plan.specs[0].dense
        if not in_place and _is_whole(plan.params["index"], plan.results[0], base):
            return lambda g: (from_array(g.payload.reshape(base.shape)),)
        if plan.results[0].size >= LARGE_WINDOW:
            if in_place:
                return lambda total, g: (consume(window_add, total, g, **plan.params),)
            return lambda g: (window_add(zeros(base), g, **plan.params),)
        allocate = allocator(base)

        def onto(total: Tensor, g: Tensor) -> Gradients:
            _add_into(total.payload[index], g.payload)
            return (total,)

        def among_zeros(g: Tensor) -> Gradients:
            result = allocate()
            result.payload.fill(0)
            result.payload[index] = g.payload
            return (result,)

        return onto if in_place else among_zeros

    def accumulate(self, total: Tensor, g: Tensor, x: Tensor, *, index: WindowIndex) -> Tensor:
        return consume(window_add, total, g, index=index)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, index: WindowIndex) -> Gradients:
        if _is_whole(index, g.spec, x.spec):
            return [reshape(g, x.shape)]
        return [window_add(zeros(x.spec), g, index=index)]

    def put_back(self, base: Tensor, value: Tensor, params: Params) -> Tensor:
        return consume(window_set, base, value, **params)

    def batch(self, size: int, batched: Mask, x: Tensor, *, index: WindowIndex) -> Tensor:
        return self(x, index=(range(size), *index))

    def simplify(self, specialised: bool, x: Tensor, *, index: WindowIndex) -> Tensor | None:
        return view_of_constant(x, self.infer(x.spec, index=index).shape)


class WindowUpdate(Update, WindowUpdateOp):
    cannot_fail = confines_nan = True

    def part_shape(self, base: Spec, values: Spec, *, index: WindowIndex) -> Shape:
        return window.infer(base, index=index).shape

    def positions(self, shape: Shape, /, *, index: WindowIndex) -> list[Position]:
        return window.positions(shape, index=index)

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        index, spec = numpy_index(plan.params["index"]), plan.results[0]
        if plan.specs[1].size >= LARGE_WINDOW:
            return super().runner(plan)

        def run(base: Tensor, values: Tensor) -> Tensor:
            data = concrete(base, "an update")
            if not plan.in_place:
                data, old = allocator(spec)().payload, data
                data[...] = old
            if self.overwrites:
                data[index] = concrete(values, "an update")
            else:
                _add_into(data[index], concrete(values, "an update"))
            return Tensor(data, spec)

        return run

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> RuleFunction:
        index = numpy_index(plan.params["index"])

        def run(g: Tensor) -> Gradients:
            of_values = unbroadcast(from_array(g.payload[index].copy()), plan.specs[1]) if needed[1] else None
            if in_place:
                g.payload[index] = 0
            return g if needed[0] else None, of_values

        return run

    def vjp(
        self, needed: Mask, g: Tensor, out: Tensor, base: Tensor, values: Tensor, *, index: WindowIndex
    ) -> Gradients:
        of_values = unbroadcast(window(g, index=index), values.spec) if needed[1] else None
        if not (self.overwrites and needed[0]):
            return g if needed[0] else None, of_values
        if of_values is not None and of_values.ndim:
            of_values = ops.positive(of_values)  # a copy, so that `g` can be changed in place
        return consume(self, g, scalar_zero(g.dtype), index=index), of_values

    def batch(self, size: int, batched: Mask, base: Tensor, values: Tensor, *, index: WindowIndex) -> Tensor:
        values = aligned(values, batched[1], sum(not isinstance(entry, int) for entry in index))
        return self(with_batch(base, batched[0], size), values, index=(range(size), *index))


def _parts_of(joined: Spec, parts: Sequence[Spec], axis: int) -> list[WindowIndex]:
    whole, ends = tuple(map(range, joined.shape)), itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    return [(*whole[:axis], range(*span), *whole[axis + 1 :]) for span in itertools.pairwise(ends)]


class Concatenate(Linear, ConcatenateOp):
    cannot_fail = confines_nan = True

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
        if len(plan.specs) <= COMPILED_PARTS and min(spec.size for spec in plan.specs) >= LARGE_WINDOW:
            return super().runner(plan)
        axis, allocate = plan.params["axis"], allocator(plan.results[0])

        def run(*parts: Tensor) -> Tensor:
            result = allocate()
            np.concatenate([concrete(part, "joining") for part in parts], axis, result.payload)
            return result

        return run

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> RuleFunction:
        indices = [numpy_index(index) for index in _parts_of(plan.results[0], plan.specs, **plan.params)]
        return lambda g: [from_array(g.payload[index]) if wanted else None for wanted, index in zip(needed, indices)]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *parts: Tensor, axis: int) -> Gradients:
        indices = _parts_of(g.spec, [part.spec for part in parts], axis)
        return [window(g, index=index) if wanted else None for wanted, index in zip(needed, indices)]

    def batch(self, size: int, batched: Mask, *parts: Tensor, axis: int) -> Tensor:
        return self(*(with_batch(part, is_batched, size) for part, is_batched in zip(parts, batched)), axis=axis + 1)


window = Window("window")
window_set = WindowUpdate("window_set", adds=False)
window_add = WindowUpdate("window_add", adds=True)
concatenate = Concatenate("concatenate")
