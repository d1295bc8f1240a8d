"""What a forward pass has done to running statistics, so that an optimizer that skips its step can undo it.

A tape notes the changes, and leaves its note with the Variables whose gradients it gives. The optimizer finds it there.
"""

from __future__ import annotations

from collections.abc import Iterable

from nbdiff.core.graph import Scope
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable, peek


def _scope() -> Scope | None:
    tracer = current().tracer
    return tracer.scope if tracer else None


class Statistics:
    def __init__(self) -> None:
        self._before: dict[Variable, Tensor] = {}
        self._after: set[int] = set()  # the serials of their new values
        self._scope: Scope | None = None  # the trace in which all these values exist

    def note(self, variable: Variable) -> None:
        """Call this before each assignment."""
        if variable not in self._before:
            self._before[variable], self._scope = peek(variable), _scope()

    def leave_with(self, sources: Iterable[Variable]) -> None:
        """Gradients may add up over several passes, so a pass that follows another without a gap extends its note."""
        if self._scope is not _scope():
            return
        starts = {value.serial for value in self._before.values()}
        for source in sources:
            earlier, source._statistics = source._statistics, self
            if earlier is not None and earlier._scope is self._scope and not starts.isdisjoint(earlier._after):
                self._before |= earlier._before
        self._after = {peek(variable).serial for variable in self._before}


def forget_statistics(variable: Variable) -> None:
    """For a gradient from a pass that has changed none."""
    variable._statistics = None


def take_statistics(variables: Iterable[Variable]) -> dict[Variable, Tensor]:
    """The earlier values of the statistics that changed on the way to these Variables' gradients."""
    before: dict[Variable, Tensor] = {}
    for variable in variables:
        if (note := variable._statistics) is not None:
            variable._statistics = None
            if note._scope is _scope():
                before |= note._before
    return before
