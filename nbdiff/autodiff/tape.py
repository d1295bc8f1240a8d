"""Reverse mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nbdiff.autodiff import jacobians
from nbdiff.autodiff.backward import Entry, reached_from, walk
from nbdiff.autodiff.explain import explain
from nbdiff.autodiff.slices import gathered
from nbdiff.autodiff.trees import tensors_of, unconnected, vectors_for
from nbdiff.core.errors import StaleGradientWarning, TapeError, warn
from nbdiff.core.op import Gradients, Plan, ops
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.rules import Pullback
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.kernels.families import filled, total, zeros


@dataclass(slots=True)
class Watched:
    handle: Tensor
    serials: list[int] = field(default_factory=list)  # a Variable has one for each value that was read


class GradientTape(Recorder):
    """Records ops on watched tensors, so that `gradient` can run them backwards.

    Trainable Variables are watched when they are read, unless `watch_accessed_variables` is False.
    A tape answers once, and frees what it saved as it does, unless it is `persistent`.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent, self._watches_accessed = persistent, watch_accessed_variables
        self._paused = False
        self.reset()

    def reset(self) -> None:
        """Forget all that was watched and recorded."""
        self._watched: dict[int, Watched] = {}
        self._followed: dict[int, bool] = {}  # False for values that derive from a watched one, but not differentiably
        self._entries: list[Entry] = []
        self._assignments: list[tuple[int, int]] = []
        self._exits: set[int] = set()
        self._used = False

    def watch(self, tensors: Any) -> None:
        """Follow these tensors from now on. Integer ones have no gradient."""
        self._watch(tensors_of(tensors, "what a tape watches")[0])

    def _watch(self, handles: Sequence[Tensor]) -> None:
        for handle in handles:
            watched = self._watched.get(id(handle)) or self._watched.setdefault(id(handle), Watched(handle))
            if not handle._is_variable:
                self._follow(watched, handle)

    def _follow(self, watched: Watched, value: Tensor) -> None:
        if value._spec.floating and value._serial not in watched.serials[-1:]:
            watched.serials.append(value._serial)
            self._followed[value._serial] = True

    def watched_variables(self) -> tuple[Variable, ...]:
        """The Variables that the tape watches, in the order in which it met them."""
        return tuple(watched.handle for watched in self._watched.values() if isinstance(watched.handle, Variable))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Leave the ops in this block off the tape."""
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of the sum of `target`, weighted by `output_gradients`, in the structure of `sources`.

        It is None, or zeros if so asked, for a source that the target is not connected to. `explain` says why.
        """
        wants_zeros = unconnected(unconnected_gradients)
        (targets, layout), (handles, structure) = tensors_of(target, "a target"), tensors_of(sources, "a source")
        seeds: Gradients = [None] * len(targets)
        if output_gradients is not None:
            seeds = vectors_for(layout, output_gradients, [x._spec for x in targets], "output gradient")
        seeds = [filled(x._spec, 1) if seed is None else seed for x, seed in zip(targets, seeds)]
        targets = [x._read() if x._is_variable else x for x in targets]
        self._begin_answer(handles)
        gradients = self._backward(targets, seeds, handles, release=not self._persistent, sparse=True)
        if wants_zeros:
            gradients = [zeros(x._spec) if g is None else g for x, g in zip(handles, gradients)]
        return structure.unflatten(gradients)

    def jacobian(self, target: Tensor, sources: Any, unconnected_gradients: str = "none") -> Any:
        """The derivative of each element of `target`, with shape `target.shape + source.shape`."""
        return jacobians.of_tape(self, target, sources, unconnected(unconnected_gradients), per_example=False)

    def batch_jacobian(self, target: Tensor, source: Tensor, unconnected_gradients: str = "none") -> Any:
        """The Jacobian of each `target[i]` by `source[i]`, where examples do not depend on each other."""
        return jacobians.of_tape(self, target, source, unconnected(unconnected_gradients), per_example=True)

    def explain(self, target: Any, source: Tensor) -> str:
        """Why the gradient of `target` by `source` is None, or that it is not."""
        return explain(self, tensors_of(target, "a target")[0], *tensors_of(source, "a source")[0])

    def _begin_answer(self, sources: Sequence[Tensor]) -> None:
        if self._used:
            raise TapeError("this tape has already given its gradient. To ask again, make it with persistent=True.")
        tracer = current().tracer
        for source in sources:
            if source._is_variable and (watched := self._watched.get(id(source))) and watched.serials:
                if (tracer.peek(source) if tracer else source)._serial != watched.serials[0]:
                    message = "was assigned after the tape read it, so its gradient is that of the earlier value"
                    warn(f"{source._label()} {message}", StaleGradientWarning)
        self._used = not self._persistent  # which also ends the recording

    def _release(self) -> None:
        for _, _, saved in self._entries:
            saved.clear()

    def _serials(self, source: Tensor) -> Sequence[int]:
        if watched := self._watched.get(id(source)):
            return watched.serials
        return [source._serial] if self._followed.get(source._serial) and not source._is_variable else []

    def _backward(
        self,
        targets: Sequence[Tensor],
        seeds: Gradients,
        sources: Sequence[Tensor],
        release: bool = False,
        sparse: bool = False,
    ) -> Gradients:
        pending: dict[int, Any] = {}
        for target, seed in zip(targets, seeds):
            if seed is not None and self._followed.get(target._serial):
                pending[target._serial] = total([pending.get(target._serial), seed])
        serials, wanted, entries = [], set(), self._entries[:]  # plain loops, as small graphs feel every call here
        rows: dict[int, list[Any]] = {}
        for source in sources:
            serials.append(group := list(self._serials(source)))
            wanted.update(group)
            for serial in group if sparse and source._is_variable else ():
                rows[serial] = []
        everything = True
        for watched in self._watched.values():
            everything &= wanted.issuperset(watched.serials)
        found = walk(entries, pending, wanted, None if everything else reached_from(entries, wanted), release, rows)
        gradients, plain, has_rows = [], current() is EAGER, any(rows.values())
        for source, group in zip(sources, serials):
            g = found.get(group[0]) if len(group) == 1 else total(map(found.get, group))
            if has_rows and (lookups := [lookup for serial in group for lookup in rows.get(serial, ())]):
                g = gathered(lookups, g, source.shape)
            elif g is not None:  # each needs a handle of its own
                g = Tensor(g._data, g._spec) if plain else ops.alias(g)
            gradients.append(g)
        return gradients

    # As a recorder

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        followed, parent = self._followed, self.parent
        if len(operands) == 2:  # spelt out, since this runs for every op
            serials = [operands[0]._serial, operands[1]._serial]
            states: tuple[bool | None, ...] = followed.get(serials[0]), followed.get(serials[1])
        elif len(operands) == 1:
            serials = [operands[0]._serial]
            states = (followed.get(serials[0]),)
        else:
            serials = [x._serial for x in operands]
            states = tuple(map(followed.get, serials))
        if self._paused or self._used:
            return parent.apply(plan, operands)
        if (pullback := plan.pullbacks.get(states)) is None:
            pullback = plan.pullbacks[states] = Pullback(plan, states)
        plan = pullback.plan
        result = plan.run(*operands) if parent is EAGER else parent.apply(plan, operands)
        if pullback.is_idle:
            return result
        if plan.op.multiple:
            values, result = (*operands, *result), result[: pullback.visible]
            serials = [x._serial for x in values]
            followed.update(zip(serials[len(operands) :], pullback.flows))
        else:
            values = (*operands, result)
            serials.append(result._serial)
            followed[result._serial] = pullback.live
        saved = []
        for position in pullback.reads:
            saved.append(values[position]._data)
        self._entries.append((pullback, serials, saved))
        return result

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if not (self._paused or self._used):
            watched = self._watched.get(id(variable))
            if watched is None and variable.trainable and self._watches_accessed and value._spec.floating:
                watched = self._watched[id(variable)] = Watched(variable)
            if watched is not None:
                self._follow(watched, value)
        return value

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        stored = self.parent.write(variable, value)
        if value._serial in self._followed:
            self._assignments.append((value._serial, stored._serial))
            self._followed[stored._serial] = False
        return stored

    def tracks(self, tensor: Tensor) -> bool:
        return (not (self._paused or self._used) and self._followed.get(tensor._serial, False)) or self.parent.tracks(
            tensor
        )

    def note_exit(self, tensor: Tensor) -> None:
        if self._followed.get(tensor._serial):
            self._exits.add(tensor._serial)
        self.parent.note_exit(tensor)

    def check_writable(self, handle: Tensor) -> None:
        if id(handle) in self._watched and not self._used:
            raise TapeError(
                "cannot write to a tensor that a tape watches, as its gradient would be ambiguous. Write to a copy."
            )
        self.parent.check_writable(handle)
