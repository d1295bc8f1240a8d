"""The recorder behind reverse mode. It works on flat lists, and checks nothing that a user passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nbdiff.autodiff.backward import Lookup, Saved, Serials, Steps, reached_from, walk
from nbdiff.autodiff.pullback import Pullback, pullback_of
from nbdiff.autodiff.slices import gathered
from nbdiff.core.errors import StaleGradientWarning, TapeError, warn
from nbdiff.core.op import Gradients, Plan, ops
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.statistics import Statistics, forget_statistics
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable, is_statistic, label_of
from nbdiff.kernels.toolkit.rule_helpers import total
from nbdiff.runtime import objects
from nbdiff.runtime.ir import Value

_STALE = (
    "was assigned after the tape read it. Its gradient is taken at whichever of its values the target used, and does "
    "not pass through the assignment. To differentiate through an optimizer's step, use the optimizer's `update`."
)


@dataclass(slots=True)
class Watched:
    handle: Tensor
    serials: list[int]  # a Variable has one for each value that was read
    is_computed: bool = False  # from others that the tape follows


def _write_apply(py: objects.Frame) -> None:
    """`Recording.apply`: run a plan, mark its results, and append its entry and the arrays that its pullback reads."""
    f, (self, plan, given) = py.f, py.parameters(3)
    parent = py.get(self, "parent", Recording)
    with f.when(~py.flag(self, "is_on", Recording)):
        py.ret(py.call_method(parent, "apply", plan, given))
    operands, tracked = py.items(given), py.get(self, "tracked", Recording)

    def serial(x: Value) -> Value:
        return py.get(x, "serial", Tensor)

    def state(x: Value) -> Value:
        found = py.lookup(tracked, serial(x))
        return f.select(found == 0, py.constant(None), found)

    states = py.pack(operands, state)
    known = f.cell(py.lookup(py.get(plan, "pullbacks", Plan), states))
    with f.when(known.get() == 0):
        known.set(py.call(py.constant(pullback_of), plan, states))
    pullback = known.get()
    recorded, result = py.get(pullback, "plan", Pullback), f.cell(0, "ptr")
    with f.when(py.is_(parent, EAGER)) as otherwise:
        result.set(py.call(py.get(recorded, "run", Plan), operands))
        otherwise()
        result.set(py.call_method(parent, "apply", recorded, given))
    with f.when(py.flag(pullback, "is_idle", Pullback)):
        py.ret(result.get())

    first, count = f.cell(py.join(result.get()).first), f.cell(1)
    with f.when(py.flag(pullback, "multiple", Pullback)):
        several = py.items(result.get())
        first.set(several.first)
        count.set(several.count)
        result.set(py.call(py.constant(_own_results), plan, result.get()))
    results, flows = objects.Objects(first.get(), count.get()), py.items(py.get(pullback, "flows", Pullback))
    with f.count(0, results.count) as i:
        py.do("PyDict_SetItem", tracked, serial(py.item(results, i)), py.item(flows, i))
    values = py.join(operands, results)

    def payload(position: Value) -> Value:
        return py.get(py.item(values, py.integer(position)), "payload", Tensor)

    serials, saved = py.pack(values, serial), py.pack(py.items(py.get(pullback, "reads", Pullback)), payload)
    for name, part in ("pullbacks", pullback), ("serials", serials), ("saved", saved):
        py.do("PyList_Append", py.get(self, name, Recording), part)
    py.ret(result.get())


def _own_results(plan: Plan, results: Sequence[Tensor]) -> object:
    """Any others are only for the backward pass."""
    return plan.pack(results[: len(plan.results)])


class Recording(Recorder):
    __slots__ = ("is_on", "parent", "pullbacks", "saved", "serials", "tracked")

    def __init__(self, sources: Sequence[Tensor] = (), persistent: bool = False, watches_reads: bool = False) -> None:
        self.persistent, self.watches_reads = persistent, watches_reads
        self.reset()
        self.watch(sources)

    def reset(self) -> None:
        self.watched: dict[int, Watched] = {}  # by the handle's id
        self.tracked: dict[int, bool] = {}  # False for values that derive from a watched one, but not differentiably
        # The entries, in three lists. Records would each stay in the garbage collector's sight, and keep it busy.
        self.pullbacks: list[Pullback] = []
        self.serials: list[Serials] = []
        self.saved: list[Saved] = []
        self.assignments: list[tuple[int, int]] = []  # a value, and what the Variable then held
        self.exits: set[int] = set()  # values that left through numpy() or item()
        self.statistics: Statistics | None = None
        self.spent = False
        self.is_on = not self.paused

    def watch(self, handles: Sequence[Tensor]) -> None:
        for handle in handles:
            watched = self.watched.get(id(handle)) or self.watched.setdefault(id(handle), Watched(handle, []))
            if not isinstance(handle, Variable):
                watched.is_computed |= not watched.serials and handle.serial in self.tracked
                self.track(watched, handle)

    def track(self, watched: Watched, value: Tensor) -> None:
        if value.spec.has_derivative and value.serial not in watched.serials[-1:]:
            watched.serials.append(value.serial)
            self.tracked[value.serial] = True

    def variables(self) -> tuple[Variable, ...]:
        return tuple(watched.handle for watched in self.watched.values() if isinstance(watched.handle, Variable))

    def serials_of(self, source: Tensor) -> Sequence[int]:
        if watched := self.watched.get(id(source)):
            return watched.serials
        return [source.serial] if self.tracked.get(source.serial) and not isinstance(source, Variable) else []

    def begin_answer(self, sources: Sequence[Tensor]) -> None:
        """Count a user's request for gradients, and warn of sources that have changed."""
        if self.spent:
            raise TapeError("this tape has already given its gradient. To ask again, make it with persistent=True.")
        for source in sources:
            if isinstance(source, Variable) and (watched := self.watched.get(id(source))) and watched.serials:
                if (self.tracer.peek(source) if self.tracer else source).serial != watched.serials[0]:
                    warn(f"{label_of(source)} {_STALE}", StaleGradientWarning)
                if not self.statistics:
                    forget_statistics(source)
        if self.statistics:
            self.statistics.leave_with(x for x in sources if isinstance(x, Variable))
        if not self.persistent:
            self.spent, self.is_on = True, False

    def pause(self, paused: bool) -> None:
        self.paused, self.is_on = paused, not (paused or self.spent)

    def backward(
        self,
        targets: Sequence[Tensor],
        seeds: Gradients,
        sources: Sequence[Tensor],
        release: bool = False,
        sparse: bool = False,
    ) -> Gradients:
        """One gradient or None for each source. With `sparse`, that of a Variable may be IndexedSlices."""
        # Plain loops, as a small graph feels every call here.
        pending: dict[int, Tensor] = {}
        for target, seed in zip(targets, seeds):
            if seed is not None and self.tracked.get(target.serial):
                pending[target.serial] = pending[target.serial] + seed if target.serial in pending else seed
        groups, asks_of_steps = [], False
        wanted: set[int] = set()
        lookups: dict[int, list[Lookup]] = {}
        for source in sources:
            watched = self.watched.get(id(source))
            groups.append(group := watched.serials[:] if watched else self.serials_of(source))
            wanted.update(group)
            if group and (watched is None or watched.is_computed):
                asks_of_steps = True
            if sparse and isinstance(source, Variable):
                for serial in group:
                    lookups[serial] = []
        steps = self.pullbacks[:], self.serials[:], self.saved[:]  # an open tape records its own backward pass
        if asks_of_steps:
            self._take_as_written(steps)
        if release:
            self.saved.clear()
        reached = None
        for watched in self.watched.values():
            if not wanted.issuperset(watched.serials):
                reached = reached_from(steps, wanted)
                break
        found = walk(steps, pending, wanted, reached, lookups)

        gradients, plain, has_rows = [], current() is EAGER, any(lookups.values())
        for source, group in zip(sources, groups):
            g = found.get(group[0]) if len(group) == 1 else total(map(found.get, group))
            if has_rows and (rows := [lookup for serial in group for lookup in lookups.get(serial, ())]):
                g = gathered(rows, g, source.shape)
            elif g is not None:  # each needs a handle of its own
                g = Tensor(g.payload, g.spec) if plain else ops.alias(g)
            gradients.append(g)
        return gradients

    def _take_as_written(self, steps: Steps) -> None:
        """A smooth twin would go round the steps of an expression, and one of those may be a source."""
        pullbacks, serials, saved = steps
        for i, pullback in enumerate(pullbacks):
            if (plan := pullback.plan).op.has_twin:
                plan = plan.op.plan([Tensor(None, spec) for spec in plan.specs], {"as_written": True})
                pullbacks[i], saved[i] = pullback_of(plan, (self.tracked.get(serials[i][0]), False)), ()

    # As a recorder

    apply = objects.method(_write_apply)

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if not self.is_on:
            return value
        if watched := self.watched.get(id(variable)):
            self.track(watched, value)
        elif self.watches_reads and variable.trainable and value.spec.has_derivative:
            self.watched[id(variable)], self.tracked[value.serial] = Watched(variable, [value.serial]), True
        return value

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        if is_statistic(variable):
            self.statistics = self.statistics or Statistics()
            self.statistics.note(variable)
        stored = self.parent.write(variable, value)
        if value.serial in self.tracked:
            self.assignments.append((value.serial, stored.serial))
            self.tracked[stored.serial] = False
        return stored

    def tracks(self, tensor: Tensor) -> bool:
        return (self.is_on and self.tracked.get(tensor.serial, False)) or self.parent.tracks(tensor)

    def note_exit(self, tensor: Tensor) -> None:
        if self.tracked.get(tensor.serial):
            self.exits.add(tensor.serial)
        self.parent.note_exit(tensor)

    def check_writable(self, handle: Tensor) -> None:
        if id(handle) in self.watched and not self.spent:
            raise TapeError(
                "cannot write to a tensor that a tape watches, or to an argument of grad, as its gradient would be "
                "ambiguous. Write to a copy."
            )
        self.parent.check_writable(handle)
