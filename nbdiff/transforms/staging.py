"""Tracing users' functions, which may capture tensors, and read, write and create Variables."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

from nbdiff.core.graph import Graph, Var
from nbdiff.core.op import ops
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, TensorLike, operand, value_of
from nbdiff.core.tracer import Tracer
from nbdiff.core.variable import Variable, peek, trainable_flags
from nbdiff.transforms.structures import flatten

FlatFunction = Callable[..., Sequence[Tensor]]
FirstValues = Sequence[Callable[[], Tensor] | None]  # of the arguments, for an op whose shape depends on them


def given(values: Sequence[TensorLike]) -> FirstValues:
    return [partial(operand, x) for x in values]


def first_rows(arrays: Sequence[Tensor]) -> FirstValues:
    return [partial(x.__getitem__, 0) if len(x) else None for x in arrays]


class Flattened:
    """A function that returns a tree, as one that returns its leaves. `layout` is that of the latest result."""

    layout: Any

    def __init__(self, function: Callable[..., Any], convert: Callable[[Any], Tensor] = operand) -> None:
        self._function, self._convert = function, convert

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        leaves, self.layout = flatten(self._function(*arguments))
        return [self._convert(leaf) for leaf in leaves]


def _wait_for(holds: Tensor, tracer: Tracer, results: list[Var], assigned: dict[Variable, Var]) -> None:
    """Let no value leave a graph before a flag, which is always true, has been computed."""
    checked = lambda var: tracer.var(ops.where(holds, var.as_tensor(), False))
    results[:] = map(checked, results)
    assigned.update({variable: checked(var) for variable, var in assigned.items()})


class Staged:
    """Graphs of functions that take the same arguments.

    Each graph maps `(*written, *arguments, *hidden)` to `(*written, *results)`, where `written` are the values of
    the Variables that any of the functions assigns, and `hidden` those of all else that they read.

    Prints and assertions count as writes to one Variable. Where the caller cannot carry out writes, it names the
    function as `pure`, and they happen whenever a result is computed.
    """

    def __init__(
        self,
        functions: Sequence[FlatFunction],
        specs: Sequence[Spec],
        created_are_local: bool,
        first: FirstValues = (),
        can_assume: bool = False,
        pure: Container[FlatFunction] = (),
    ) -> None:
        results, assigned = [], []  # for each function
        with Tracer(created_are_local, of_user=True) as tracer:
            tracer.can_assume = can_assume
            arguments = [tracer.new_input(spec, value).payload for spec, value in zip_longest(specs, first)]
            for function in functions:
                outs = function(*(var.as_tensor() for var in arguments))
                results.append([tracer.var(value_of(out)) for out in outs])
                assigned.append(tracer.rewind())
                if function in pure and (effects := tracer.outside.effects) is not None and effects in assigned[-1]:
                    _wait_for(assigned[-1].pop(effects).as_tensor() == 0, tracer, results[-1], assigned[-1])
            if tracer.assumptions:
                holds = reduce(ops.logical_and, (var.as_tensor() for var in tracer.assumptions))
                _wait_for(holds, tracer, results[0], assigned[0])
            local = [state for state in tracer.variables.values() if state.initial is None]
            # Variables that start from a traced value, with their last one. They outlive only a first call.
            self.initialised = (
                [] if created_are_local else [(state.variable, tracer.var(state.value)) for state in local]
            )
            for state in local:
                state.variable.payload = tracer.new_input(state.variable.spec).payload  # so that any later use raises
        outside = {state.variable: state.initial for state in tracer.variables.values() if state.initial is not None}
        self.written = [x for x in outside if any(x in values for values in assigned)]
        self.writes = [not outside.keys().isdisjoint(values) for values in assigned]
        unchanged = [x for x in outside if not any(x in values for values in assigned)]
        self.hidden: list[Tensor] = [*unchanged, *(x for x, _ in tracer.captured.values())]
        self.started_from = tracer.started_from
        self.outside = tracer.outside
        self._unread = {state.variable for state in tracer.variables.values() if not state.read}
        self.is_first_call = bool(tracer.created) and not created_are_local
        self.dependencies = [*tracer.dependencies, *([trainable_flags(list(outside))] if outside else [])]
        inputs = [*(outside[x] for x in self.written), *arguments, *(outside[x] for x in unchanged)]
        inputs += [var for _, var in tracer.captured.values()]
        self.graphs = [
            Graph(inputs, [*(values.get(x, outside[x]) for x in self.written), *outs])
            for values, outs in zip(assigned, results)
        ]

    @property
    def changes_state(self) -> bool:
        """Whether it does more than to print and assert."""
        return any(x is not self.outside.effects for x in self.written)

    @property
    def graph(self) -> Graph:
        return self.graphs[0]

    def used(self) -> list[object]:
        """The tensors that the functions read or assign, and those of the ndarrays they read that somebody holds."""
        arrays = [x for reference in self.outside.arrays if (x := reference()) is not None]
        return [*self.written, *self.hidden, *self.outside.handles.values(), *arrays]

    def operands(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The graphs' inputs. Open tapes do not hear of a Variable that is only overwritten."""
        written = [peek(x) if x in self._unread else value_of(x) for x in self.written]
        return [*written, *(value_of(x) for x in (*arguments, *self.hidden))]

    def finish(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Assign the written Variables, and return the other outputs."""
        for variable, value in zip(self.written, outputs):
            variable.assign(value)
        return outputs[len(self.written) :]


def stage(
    functions: Sequence[FlatFunction],
    specs: Sequence[Spec],
    first: FirstValues = (),
    can_assume: bool = False,
    pure: Container[FlatFunction] = (),
) -> Staged:
    """Trace functions. If they create Variables, trace again: those made again are local, and the others persist."""
    staged = Staged(functions, specs, False, first, can_assume, pure)
    return Staged(functions, specs, True, first, can_assume, pure) if staged.is_first_call else staged
