"""Tracing users' functions, which may capture tensors, and read, write and create Variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbdiff.core.graph import Graph
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import Tracer
from nbdiff.core.variable import Variable

FlatFunction = Callable[..., Sequence[Tensor]]


class Staged:
    """Graphs of functions that take the same arguments.

    Each graph maps `(*written, *arguments, *hidden)` to `(*written, *results)`, where `written` are the values of
    the Variables that any of the functions assigns, and `hidden` those of all else that they read.
    """

    def __init__(self, functions: Sequence[FlatFunction], specs: Sequence[Spec], created_are_local: bool) -> None:
        results, finals = [], []
        with Tracer(created_are_local, of_user=True) as tracer:
            arguments = [tracer.new_input(spec)._data for spec in specs]
            for function in functions:
                outs = function(*(Tensor(var, var.spec) for var in arguments))
                results.append([tracer.var(out._read()) for out in outs])
                finals.append(
                    {key: tracer.var(state.value) for key, state in tracer.variables.items() if state.written}
                )
                for state in tracer.variables.values():
                    if state.initial is not None:
                        state.value, state.written = Tensor(state.initial, state.initial.spec), False
            local = [state for state in tracer.variables.values() if state.initial is None]
            # Variables that start from a traced value, with their last one. They outlive only a first call.
            self.newborn = [] if created_are_local else [(state.variable, tracer.var(state.value)) for state in local]
            for state in local:
                state.variable._data = tracer.new_input(state.variable._spec)._data  # so that any later use raises
        outside = {key: state for key, state in tracer.variables.items() if state.initial is not None}
        written = {key: state for key, state in outside.items() if any(key in final for final in finals)}
        read = [state for key, state in outside.items() if key not in written]
        self.written: list[Variable] = [state.variable for state in written.values()]
        self.hidden: list[Tensor] = [state.variable for state in read] + [x for x, _ in tracer.captured.values()]
        self.is_first_call = bool(tracer.created) and not created_are_local
        self.dependencies = tracer.dependencies
        self.writes = [any(key in final for key in written) for final in finals]
        inputs: list[Any] = (
            [state.initial for state in written.values()] + arguments + [state.initial for state in read]
        )
        inputs += [var for _, var in tracer.captured.values()]
        self.graphs = [
            Graph(inputs, [*(final.get(key, state.initial) for key, state in written.items()), *outs])  # type: ignore[list-item]
            for final, outs in zip(finals, results)
        ]
        self.graph = self.graphs[0]

    def operands(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return [x._read() for x in (*self.written, *arguments, *self.hidden)]

    def finish(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Assign the written Variables, and return the other outputs."""
        for variable, value in zip(self.written, outputs):
            variable.assign(value)
        return outputs[len(self.written) :]


def stage(functions: Sequence[FlatFunction], specs: Sequence[Spec]) -> Staged:
    """Trace functions. If they create Variables, trace again: those made again are local, and the others persist."""
    staged = Staged(functions, specs, created_are_local=False)
    return Staged(functions, specs, created_are_local=True) if staged.is_first_call else staged
