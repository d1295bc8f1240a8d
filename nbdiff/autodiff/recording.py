"""The recorder behind reverse mode. It works on flat lists, and checks nothing that a user passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbdiff.autodiff.backward import Entry, Lookup, Saved, reached_from, walk
from nbdiff.autodiff.pullback import BINARY, IDLE, UNARY, Pullback
from nbdiff.autodiff.slices import gathered
from nbdiff.core.errors import StaleGradientWarning, TapeError, warn
from nbdiff.core.op import Gradients, Plan, ops
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.statistics import Statistics, forget_statistics
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable, is_statistic, label_of
from nbdiff.kernels.toolkit.rule_helpers import total

_STALE = (
    "was assigned after the tape read it. Its gradient is taken at whichever of its values the target used, and does "
    "not pass through the assignment. To differentiate through an optimizer's step, use the optimizer's `update`."
)


@dataclass(slots=True)
class Watched:
    handle: Tensor
    serials: list[int]  # a Variable has one for each value that was read
    is_computed: bool = False  # from others that the tape follows


class Recording(Recorder):
    def __init__(self, sources: Sequence[Tensor] = (), persistent: bool = False, watches_reads: bool = False) -> None:
        self.persistent, self.watches_reads = persistent, watches_reads
        self.reset()
        self.watch(sources)

    def reset(self) -> None:
        self.watched: dict[int, Watched] = {}  # by the handle's id
        self.tracked: dict[int, bool] = {}  # False for values that derive from a watched one, but not differentiably
        self.entries: list[Entry] = []
        self.saved: list[Saved] = []  # for each entry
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
            if isinstance(source, Variable) and (serials := self.serials_of(source)):
                if (self.tracer.peek(source) if self.tracer else source).serial != serials[0]:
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
        groups, wanted = [], set()
        lookups: dict[int, list[Lookup]] = {}
        for source in sources:
            groups.append(group := list(self.serials_of(source)))
            wanted.update(group)
            if sparse and isinstance(source, Variable):
                for serial in group:
                    lookups[serial] = []
        everything = True
        for watched in self.watched.values():
            everything &= wanted.issuperset(watched.serials)
        entries, saved = self.entries[:], self.saved[:]  # an open tape records its own backward pass
        for source, group in zip(sources, groups):
            if group and ((known := self.watched.get(id(source))) is None or known.is_computed):
                entries = list(map(self._as_written, entries))
                break
        if release:
            self.saved.clear()
        found = walk(entries, saved, pending, wanted, None if everything else reached_from(entries, wanted), lookups)

        gradients, plain, has_rows = [], current() is EAGER, any(lookups.values())
        for source, group in zip(sources, groups):
            g = found.get(group[0]) if len(group) == 1 else total(map(found.get, group))
            if has_rows and (rows := [lookup for serial in group for lookup in lookups.get(serial, ())]):
                g = gathered(rows, g, source.shape)
            elif g is not None:  # each needs a handle of its own
                g = Tensor(g.payload, g.spec) if plain else ops.alias(g)
            gradients.append(g)
        return gradients

    def _as_written(self, entry: Entry) -> Entry:
        """A smooth twin would go round the steps of an expression, and one of those may be a source."""
        pullback, serials = entry
        if not (plan := pullback.plan).op.has_twin:
            return entry
        plan = plan.op.plan([Tensor(None, spec) for spec in plan.specs], {"as_written": True})
        states = self.tracked.get(serials[0]), False
        return plan.pullbacks.get(states) or plan.pullbacks.setdefault(states, Pullback(plan, states)), serials

    # As a recorder

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        if not self.is_on:
            return self.parent.apply(plan, operands)
        tracked = self.tracked
        if len(operands) == 2:  # spelt out, since this runs for every op
            a, b = operands
            states: tuple[bool | None, ...] = tracked.get(a.serial), tracked.get(b.serial)
        elif len(operands) == 1:
            (a,) = operands
            states = (tracked.get(a.serial),)
        else:
            states = tuple([tracked.get(x.serial) for x in operands])
        pullback = plan.pullbacks.get(states) or plan.pullbacks.setdefault(states, Pullback(plan, states))
        result = pullback.plan.run(*operands) if self.parent is EAGER else self.parent.apply(pullback.plan, operands)
        if pullback.form == BINARY:
            tracked[result.serial] = pullback.is_differentiable
            entry: Entry = pullback, (a.serial, b.serial, result.serial)
            saved = pullback.pick((a.payload, b.payload, result.payload))
        elif pullback.form == UNARY:
            tracked[result.serial] = pullback.is_differentiable
            entry, saved = (pullback, (a.serial, result.serial)), pullback.pick((a.payload, result.payload))
        elif pullback.form != IDLE:
            results = pullback.plan.unpack(result)
            tracked.update(zip([x.serial for x in results], pullback.flows))
            entry = pullback, tuple([x.serial for x in (*operands, *results)])
            saved = pullback.pick([x.payload for x in (*operands, *results)])
            result = plan.pack(results[: len(plan.results)])  # any others are only for the backward pass
        else:
            return result
        self.entries += (entry,)  # with no call between these two, neither Ctrl-C nor another thread can part them
        self.saved += (saved,)
        return result

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if self.is_on:
            watched = self.watched.get(id(variable))
            if watched is None and self.watches_reads and variable.trainable and value.spec.has_derivative:
                watched = self.watched[id(variable)] = Watched(variable, [])
            if watched is not None:
                self.track(watched, value)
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
