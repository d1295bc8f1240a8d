"""The recorder behind reverse mode. It works on flat lists, and checks nothing that a user passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdiff.autodiff.backward import Entry, Lookup, reached_from, walk
from nbdiff.autodiff.slices import gathered
from nbdiff.core.errors import StaleGradientWarning, TapeError, warn
from nbdiff.core.op import Gradients, Plan, ops
from nbdiff.core.pullback import Pullback
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.kernels.families import total


@dataclass(slots=True)
class Watched:
    handle: Tensor
    serials: list[int] = field(default_factory=list)  # a Variable has one for each value that was read


class Recording(Recorder):
    def __init__(self, sources: Sequence[Tensor] = (), persistent: bool = False, watches_reads: bool = False) -> None:
        self.persistent, self.watches_reads = persistent, watches_reads
        self.paused = False
        self.reset()
        self.watch(sources)

    def reset(self) -> None:
        self.watched: dict[int, Watched] = {}  # by the handle's id
        self.followed: dict[int, bool] = {}  # False for values that derive from a watched one, but not differentiably
        self.entries: list[Entry] = []
        self.assignments: list[tuple[int, int]] = []  # a value, and what the Variable then held
        self.exits: set[int] = set()  # values that left through numpy() or item()
        self.spent = False

    def watch(self, handles: Sequence[Tensor]) -> None:
        for handle in handles:
            watched = self.watched.get(id(handle)) or self.watched.setdefault(id(handle), Watched(handle))
            if not handle._is_variable:
                self.follow(watched, handle)

    def follow(self, watched: Watched, value: Tensor) -> None:
        if value._spec.floating and value._serial not in watched.serials[-1:]:
            watched.serials.append(value._serial)
            self.followed[value._serial] = True

    def variables(self) -> tuple[Variable, ...]:
        return tuple(watched.handle for watched in self.watched.values() if isinstance(watched.handle, Variable))

    def serials_of(self, source: Tensor) -> Sequence[int]:
        if watched := self.watched.get(id(source)):
            return watched.serials
        return [source._serial] if self.followed.get(source._serial) and not source._is_variable else []

    def begin_answer(self, sources: Sequence[Tensor]) -> None:
        """Count a user's request for gradients, and warn of sources that have changed."""
        if self.spent:
            raise TapeError("this tape has already given its gradient. To ask again, make it with persistent=True.")
        for source in sources:
            if isinstance(source, Variable) and (serials := self.serials_of(source)):
                if (self.tracer.peek(source) if self.tracer else source)._serial != serials[0]:
                    message = "was assigned after the tape read it, so its gradient is that of the earlier value"
                    warn(f"{source._label()} {message}", StaleGradientWarning)
        self.spent = not self.persistent  # which also ends the recording

    def release(self) -> None:
        for _, _, saved in self.entries:
            saved.clear()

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
            if seed is not None and self.followed.get(target._serial):
                pending[target._serial] = pending[target._serial] + seed if target._serial in pending else seed
        groups, wanted = [], set()
        lookups: dict[int, list[Lookup]] = {}
        for source in sources:
            groups.append(group := list(self.serials_of(source)))
            wanted.update(group)
            if sparse and source._is_variable:
                for serial in group:
                    lookups[serial] = []
        everything = True
        for watched in self.watched.values():
            everything &= wanted.issuperset(watched.serials)
        entries = self.entries[:]  # an open tape records its own backward pass
        found = walk(entries, pending, wanted, None if everything else reached_from(entries, wanted), release, lookups)

        gradients, plain, has_rows = [], current() is EAGER, any(lookups.values())
        for source, group in zip(sources, groups):
            g = found.get(group[0]) if len(group) == 1 else total(map(found.get, group))
            if has_rows and (rows := [lookup for serial in group for lookup in lookups.get(serial, ())]):
                g = gathered(rows, g, source.shape)
            elif g is not None:  # each needs a handle of its own
                g = Tensor(g._data, g._spec) if plain else ops.alias(g)
            gradients.append(g)
        return gradients

    # As a recorder

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        if self.paused or self.spent:
            return self.parent.apply(plan, operands)
        followed = self.followed
        if len(operands) == 2:  # spelt out, since this runs for every op
            first, second = operands[0]._serial, operands[1]._serial
            serials = [first, second]
            states: tuple[bool | None, ...] = followed.get(first), followed.get(second)
        elif len(operands) == 1:
            serials = [operands[0]._serial]
            states = (followed.get(serials[0]),)
        else:
            serials = [x._serial for x in operands]
            states = tuple(map(followed.get, serials))
        if (pullback := plan.pullbacks.get(states)) is None:
            pullback = plan.pullbacks[states] = Pullback(plan, states)
        plan = pullback.plan
        result = plan.run(*operands) if self.parent is EAGER else self.parent.apply(plan, operands)
        if pullback.is_idle:
            return result
        if type(result) is Tensor:
            values = (*operands, result)
            serials.append(result._serial)
            followed[result._serial] = pullback.live
        else:
            values, result = (*operands, *result), result[: pullback.visible]
            serials = [x._serial for x in values]
            followed.update(zip(serials[len(operands) :], pullback.flows))
        saved = []
        for position in pullback.reads:
            saved.append(values[position]._data)
        self.entries.append((pullback, serials, saved))
        return result

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if not (self.paused or self.spent):
            watched = self.watched.get(id(variable))
            if watched is None and self.watches_reads and variable._trainable and value._spec.floating:
                watched = self.watched[id(variable)] = Watched(variable)
            if watched is not None:
                self.follow(watched, value)
        return value

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        stored = self.parent.write(variable, value)
        if value._serial in self.followed:
            self.assignments.append((value._serial, stored._serial))
            self.followed[stored._serial] = False
        return stored

    def tracks(self, tensor: Tensor) -> bool:
        is_recording = not (self.paused or self.spent)
        return (is_recording and self.followed.get(tensor._serial, False)) or self.parent.tracks(tensor)

    def note_exit(self, tensor: Tensor) -> None:
        if self.followed.get(tensor._serial):
            self.exits.add(tensor._serial)
        self.parent.note_exit(tensor)

    def check_writable(self, handle: Tensor) -> None:
        if id(handle) in self.watched and not self.spent:
            raise TapeError(
                "cannot write to a tensor that a tape watches, or to an argument of grad, as its gradient would be "
                "ambiguous. Write to a copy."
            )
        self.parent.check_writable(handle)
