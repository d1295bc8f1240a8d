"""The walk from targets back to sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbdiff.autodiff.pullback import Pullback
from nbdiff.core.aliasing import consume, owns_buffer
from nbdiff.core.op import Gradients, Mask, Plan, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, snapshot
from nbdiff.runtime import abi, objects
from nbdiff.runtime.ir import Value
from nbdiff.tuning import IN_PLACE_BYTES

Serials = tuple[int, ...]  # of a recorded op's operands, and then of its results
Saved = Sequence[Any]  # the arrays that its backward pass reads
Lookup = tuple[Tensor, Tensor]  # the cotangent of some rows of a table, and their indices
Steps = tuple[list[Pullback], list[Serials], list[Saved]]  # recorded ops, first to last
_STRETCH = 1024  # steps, after which other threads and Ctrl-C get their turn


def reached_from(steps: Steps, sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to the sources."""
    reached = set(sources)
    for pullback, serials in zip(*steps[:2]):
        if not reached.isdisjoint(compress(serials, pullback.tracked)):
            reached.update(serials[len(pullback.tracked) :])
    return reached


def walk(
    steps: Steps,
    pending: dict[int, Tensor],
    sources: set[int],
    reached: set[int] | None,
    lookups: Mapping[int, list[Lookup]],
) -> dict[int, Tensor]:
    """Carry the cotangents in `pending` back to the sources, through the `reached` values only if that is given.

    It drops the saved arrays as it goes. The gradients of the tables named in `lookups` are listed there by rows, and
    left out of the result.
    """
    state = _Walk(steps, pending, sources, reached, lookups)
    for stop in range(len(steps[0]), 0, -_STRETCH):
        state.stretch(max(stop - _STRETCH, 0), stop)
    if state.recorder.inspecting:
        state.recorder.note_backward(None)
    for serial in pending.keys() & sources:
        state.found[serial] = pending[serial]
    return state.found


def _write_stretch(py: objects.Frame) -> None:
    """`_Walk.stretch`: take some steps. Most need one kernel that has run before, and no Python."""
    f, (self, start, stop) = py.f, py.parameters(3)
    steps = py.unpack(py.items(py.get(self, "steps", _Walk)), 3)
    pending, sources, reached = (py.get(self, name, _Walk) for name in ("pending", "sources", "reached"))
    is_plain = py.flag(self, "is_plain", _Walk)

    def is_usual(pullback: Value, serials: objects.Objects) -> Value:
        """Whether its result is no source, and all its tracked operands need a gradient."""
        usual = f.cell(~py.contains(sources, py.item(serials, serials.count - 1)))
        with f.when(~py.is_(reached, None)):
            tracked = py.items(py.get(pullback, "tracked", Pullback))
            with f.count(0, tracked.count) as i, f.when(py.is_(py.item(tracked, i), True)):
                usual.set(usual.get() & py.contains(reached, py.item(serials, i)))
        return usual.get()

    def is_private(total: Value) -> Value:
        """`owns_buffer`, for a handle that only `pending` and this frame may hold."""
        private = f.cell(abi.has_references(f, total, 2) & py.flag(py.get(total, "spec", Tensor), "contiguous", Spec))
        data = py.get(total, "payload", Tensor)
        with f.when(py.has_type(data, np.ndarray)) as otherwise:
            private.set(private.get() & ~abi.is_shared(f, data, holders=2))
            otherwise()
            private.set(False)
        return private.get()

    def run_kernel(pullback: Value, serials: objects.Objects, saved: Value, gradients: objects.Local) -> None:
        """Leave the gradients null if there is no such kernel."""
        g, total = py.lookup(pending, result := py.item(serials, serials.count - 1)), f.cell(0, "ptr")
        with f.when(g == 0):
            gradients.set(py.constant(()))
        with f.when(py.flag(pullback, "accumulates", Pullback)):
            total.set(py.lookup(pending, py.item(serials, 0)))
        with f.when((g != 0) & is_usual(pullback, serials)):
            spec, reads = py.get(g, "spec", Tensor), py.items(saved)
            with f.when(total.get() == 0) as otherwise:
                with f.when((kernel := py.lookup(py.get(pullback, "whole", Pullback), spec)) != 0):
                    py.do("PyDict_DelItem", pending, result)
                    gradients.set(py.call(kernel, g, reads))
                otherwise()
                kernel = py.lookup(py.get(pullback, "onto", Pullback), spec)
                with f.when((kernel != 0) & is_private(total.get())):
                    for serial in result, py.item(serials, 0):
                        py.do("PyDict_DelItem", pending, serial)
                    gradients.set(py.call(kernel, total.get(), g, reads))

    def add(serial: Value, g: Value) -> None:
        (total := py.local()).take(0)
        with py.scope(), f.when((earlier := py.lookup(pending, serial)) == 0) as otherwise:
            total.set(g)
            otherwise()
            specs = py.pack(py.join(py.get(earlier, "spec", Tensor), spec := py.get(g, "spec", Tensor)))
            plan = py.lookup(py.constant(ops.add.plans), specs)
            with f.when(is_plain & (plan != 0)), f.when(py.integer(py.get(spec, "nbytes", Spec)) <= IN_PLACE_BYTES):
                total.set(py.call(py.get(plan, "run", Plan), earlier, g))
        with f.when(total.get() == 0):
            total.set(py.call_method(self, "added", serial, g))
        py.do("PyDict_SetItem", pending, serial, total.get())

    first, last = py.integer(start), py.integer(stop) - 1
    with f.count(0, last + 1 - first) as taken, py.scope():  # the scopes let go, so that `owns_buffer` holds
        pullback, numbers, saved = (py.api("PySequence_GetItem", items, last - taken) for items in steps)
        py.do("PySequence_SetItem", steps[2], last - taken, py.constant(()))
        serials, gradients = py.items(numbers), py.local()
        with py.scope(), f.when(is_plain & py.flag(pullback, "has_kernel", Pullback)):
            run_kernel(pullback, serials, saved, gradients)
        with f.when(gradients.get() == 0):
            gradients.set(py.call_method(self, "step", pullback, numbers, saved))
        found = py.items(gradients.get())
        with f.count(0, found.count) as i, f.when(~py.is_(g := py.item(found, i), None)):
            add(py.item(serials, i), g)
    py.ret(py.constant(None))


class _Walk:
    __slots__ = ("found", "is_plain", "lookups", "pending", "reached", "recorder", "sources", "steps")

    def __init__(
        self,
        steps: Steps,
        pending: dict[int, Tensor],
        sources: set[int],
        reached: set[int] | None,
        lookups: Mapping[int, list[Lookup]],
    ) -> None:
        self.steps, self.pending, self.sources, self.reached, self.lookups = steps, pending, sources, reached, lookups
        self.found: dict[int, Tensor] = {}
        self.recorder = current()
        self.is_plain = self.recorder is EAGER

    stretch = objects.method(_write_stretch)

    def step(self, pullback: Pullback, serials: Serials, saved: Saved) -> Gradients:
        """The gradients of any op's operands."""
        if not pullback.is_differentiable:
            return ()
        pending, needed, is_reached = self.pending, pullback.tracked, False
        cotangents: list[Any] = []
        for serial in serials[len(needed) :]:
            cotangents.append(pending.pop(serial, None))
            if cotangents[-1] is not None:
                is_reached = True
                if serial in self.sources:
                    self.found[serial] = cotangents[-1]
        if (reached := self.reached) is not None and not reached.issuperset(compress(serials, needed)):
            needed = tuple([tracked and serial in reached for tracked, serial in zip(needed, serials)])
        if not is_reached or True not in needed:
            return ()
        if pullback.plan.op.overwrites:  # a handle of its own, so that `owns_buffer` can tell whether others hold it
            cotangents[0] = snapshot(cotangents[0])
        if self.is_plain and pullback.has_kernel:
            return _by_kernel(pullback, needed, cotangents[0], serials[0], saved, pending)
        if self.recorder.inspecting:
            self.recorder.note_backward(serials[len(needed)])
        return _by_ops(pullback, needed, cotangents, serials, saved, pending, self.lookups)

    def added(self, serial: int, g: Tensor) -> Tensor:
        """A pending cotangent plus another."""
        if self.is_plain and g.spec.nbytes > IN_PLACE_BYTES:
            return consume(ops.add, snapshot(self.pending.pop(serial)), g)
        return self.pending[serial] + g


def _by_kernel(
    pullback: Pullback, needed: Mask, g: Tensor, first: int, saved: Saved, pending: dict[int, Tensor]
) -> Gradients:
    """One op's gradients. If it reads or writes part of its `first` operand, their cost follows that part."""
    op = pullback.plan.op
    if op.overwrites and needed[0]:
        g = _writable(g)
        return pullback.kernel(needed, g.spec, True)(g, *saved)
    if op.accumulate and first in pending:
        return pullback.kernel(needed, g.spec, True)(_writable(snapshot(pending.pop(first))), g, *saved)
    return pullback.kernel(needed, g.spec, False)(g, *saved)


def _writable(handle: Tensor) -> Tensor:
    """A handle that the caller gives up or, if anything else can see its array, a copy."""
    return handle if owns_buffer(handle) else ops.positive(handle)


def _by_ops(
    pullback: Pullback,
    needed: Mask,
    cotangents: list[Any],
    serials: Sequence[int],
    saved: Saved,
    pending: dict[int, Tensor],
    lookups: Mapping[int, list[Lookup]],
) -> Gradients:
    """One op's gradients, as ops that open recorders see."""
    op = pullback.plan.op
    if op.gives_rows and serials[0] in lookups:
        lookups[serials[0]].append((cotangents[0], pullback.restore(serials, saved)[1]))
        return ()
    if op.accumulate and serials[0] in pending:
        operands, total = pullback.restore(serials, saved)[:-1], snapshot(pending.pop(serials[0]))
        return (op.accumulate(total, cotangents[0], *operands, **pullback.plan.params),)
    return pullback(needed, cotangents, serials, saved)
