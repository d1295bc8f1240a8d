"""The recorder that builds a graph in place of computing."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from nbdiff.core.errors import TracingError, user_line
from nbdiff.core.graph import Graph, Node, Scope, Var
from nbdiff.core.masks import mask_of, present
from nbdiff.core.op import Op, Params, Plan, ops
from nbdiff.core.recorder import EAGER, Observer, Recorder, current, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, concrete, escaped, serials, snapshot, value_of

if TYPE_CHECKING:
    from nbdiff.core.variable import Variable

MAX_NODES = 200_000


@dataclass
class VariableState:
    variable: Variable
    initial: Var | None  # None for a Variable that lives only inside the trace
    value: Tensor
    read: bool = False
    written: bool = False


@dataclass
class Outside:
    """What an outermost trace, and those inside it, have met of the world before it."""

    start: int
    handles: dict[int, Tensor] = field(default_factory=dict)  # by serial
    arrays: list[weakref.ref[np.ndarray]] = field(default_factory=list)  # those whose elements were copied
    effects: Variable | None = None  # each print or assertion assigns it, which keeps them all, and in order
    streams: dict[Variable, Variable] = field(default_factory=dict)  # the key for each counter of random draws


class Tracer(Recorder):
    """Turns each op into a node, and does not pass it on, so the recorders outside see nothing.

    The Variables and arrays from outside that the traced code reads become hidden inputs of the graph.
    """

    def __init__(self, created_are_local: bool = True, of_user: bool = False) -> None:
        self.of_user = of_user  # other graphs are shared by many of the user's lines, so they note none
        self.scope = Scope()
        self.start = next(serials)
        self.outside = Outside(self.start)
        self.captured: dict[int, tuple[Tensor, Var]] = {}  # by serial, or by the negated id of an array made inside
        self.variables: dict[int, VariableState] = {}
        self.created: dict[int, Variable] = {}
        self.started_from: dict[Variable, Var] = {}  # those of them whose first value is traced
        self.created_are_local = created_are_local
        self.dependencies: list[Observer] = []
        self.source: str | None = None  # the user's line, while a node that knows it is replayed
        self.size = 0
        self.first_values: dict[Var, Callable[[], Tensor]] = {}  # what the inputs are in the call that is being traced
        self.can_assume = False  # whether its graph always runs whole, and checks the `assumptions`
        self.assumptions: list[Var] = []
        self._first_results: dict[Var, Tensor] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        if self.tracer:
            self.outside = self.tracer.outside
        self.tracer = self
        return self

    def close(self, *_: object) -> None:
        self.scope.is_open = False
        self.first_values, self._first_results = {}, {}
        self.tracer = None  # a cycle would keep captured arrays alive
        super().close()

    def new_input(self, spec: Spec, first_value: Callable[[], Tensor] | None = None) -> Tensor:
        var = Var(spec.traced, self)
        if first_value:
            self.first_values[var] = first_value
        return var.as_tensor()

    def var(self, tensor: Tensor) -> Var:
        data, spec = tensor.payload, tensor.spec
        if type(data) is Var:
            if data.scope is self.scope:
                return data
            if not data.scope.is_open:
                raise escaped()
        elif type(data) is not np.ndarray:
            raise TracingError("a derivative rule read a value that was not saved for it")
        elif spec.weak or (spec.ndim == 0 and tensor.serial > self.start):
            return Var(spec, self, constant=data)
        is_outside = tensor.serial < self.start
        if (key := tensor.serial if is_outside else -id(data)) not in self.captured:
            # A handle from outside is kept as it is, so that a later call sees writes to it.
            handle = self._original(tensor) if is_outside else snapshot(tensor)
            self.captured[key] = handle, self.new_input(spec, lambda: handle).payload
        return self.captured[key][1]

    def meet(self, handle: Tensor) -> None:
        """Note a handle from outside, before a snapshot hides which one it was."""
        if handle.serial < self.outside.start and type(handle) is Tensor:
            self.outside.handles.setdefault(handle.serial, handle)

    def _original(self, tensor: Tensor) -> Tensor:
        self.meet(tensor)
        return self.outside.handles.get(tensor.serial, tensor)

    def depend_on_value(self, tensor: Tensor) -> None:
        """Python code has looked at the elements, so a write to the tensor must select another trace."""
        if tensor.serial < self.outside.start and not tensor.spec.weak:
            handle = self._original(tensor)
            self.depend_on(lambda: handle.serial)

    def copied(self, array: np.ndarray) -> None:
        self.outside.arrays += [weakref.ref(x) for x in (array, array.base) if isinstance(x, np.ndarray)]

    def has_captured(self, value: object) -> bool:
        return type(value) is Tensor and type(value.payload) is np.ndarray and value.serial in self.captured

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        self.size += 1
        if self.size > MAX_NODES:
            raise TracingError(f"a trace holds at most {MAX_NODES:,} ops. Write long loops with nd.scan.")
        source = self.source or (user_line() if self.of_user else None)
        node = Node(plan.op, plan.params, [self.var(x) for x in operands], source)
        node.outputs = [Var(spec, self, node) for spec in plan.results]
        if plan.op.must_run:
            self.assumptions += node.outputs
        return plan.pack([var.as_tensor() for var in node.outputs])

    def first_value(self, var: Var) -> np.ndarray | None:
        """See the function of this name. Each node runs once, however often a long function asks."""
        known, nodes, waiting = self._first_results, set(), [var]
        while waiting:
            if (x := waiting.pop()) in known or x.node in nodes:
                continue
            if x.node is not None:
                nodes.add(x.node)
                waiting += x.node.inputs
                continue
            with under(self.parent):
                value = first_value(self.first_values[x]()) if x in self.first_values else x.constant
            if value is None:
                return None
            known[x] = Tensor(np.array(value, x.spec.dtype, order="C"), x.spec)
        with under(EAGER):
            for node in sorted(nodes, key=lambda node: node.order):
                results = node.op(*map(known.__getitem__, node.inputs), **node.params)
                known.update(zip(node.outputs, results if node.op.multiple else [results]))
        return known[var].payload

    def assume(self, tensor: Tensor) -> np.ndarray | None:
        """The value in the call that is being traced. The graph will raise OtherBranch where it has another."""
        if (
            not all(x.can_assume for x in self.stack() if isinstance(x, Tracer))
            or (value := first_value(tensor)) is None
        ):
            return None
        ops.assumed(ops.min(tensor == value.copy(), axes=tuple(range(tensor.ndim)), keepdims=False))
        return value

    def create(self, variable: Variable, value: Tensor) -> None:
        """A Variable was made while this was the innermost tracer."""
        for recorder in self.stack():
            if isinstance(recorder, Tracer):
                recorder.created[id(variable)] = variable
        if type(value.payload) is Var:
            self.started_from[variable] = self.var(value)
            with under(self):
                self.variables[id(variable)] = VariableState(variable, None, ops.stop_gradient(value))

    def _state(self, variable: Variable) -> VariableState:
        if id(variable) not in self.variables:
            if self.created_are_local and id(variable) in self.created:
                state = VariableState(variable, None, Tensor(variable.payload, variable.spec))
            else:
                value = self.new_input(variable.spec, lambda: value_of(variable))
                state = VariableState(variable, value.payload, value)
            self.variables[id(variable)] = state
        return self.variables[id(variable)]

    def read(self, variable: Variable) -> Tensor:
        self._state(variable).read = True
        return self.peek(variable)

    def peek(self, variable: Variable) -> Tensor:
        """The value, with no tape told."""
        return snapshot(self._state(variable).value)

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        state = self._state(variable)
        with under(self):
            if state.initial is None:
                state.value = ops.stop_gradient(value)
            else:  # as in eager code, a later read counts towards the Variable's gradient and not the value's
                state.value = ops.reassigned(value, state.initial.as_tensor())
        state.written = True
        return state.value

    def rewind(self) -> dict[Variable, Var]:
        """What has been assigned to each Variable. Those from outside go back to their initial values."""
        assigned = {state.variable: self.var(state.value) for state in self.variables.values() if state.written}
        for state in self.variables.values():
            if state.initial is not None:
                state.value, state.written = state.initial.as_tensor(), False
        return assigned

    def check_writable(self, handle: Tensor) -> None:
        if handle.serial < self.start:
            raise TracingError(
                "traced code wrote to a tensor from outside the trace, and later calls would not repeat the write. "
                "Use a Variable, or write to a copy."
            )

    def depend_on(self, observe: Observer) -> None:
        self.dependencies.append(observe)
        self.parent.depend_on(observe)


def trace(function: Callable[..., Iterable[Tensor]], specs: Iterable[Spec]) -> Graph:
    """The graph of a function that reads nothing but its arguments and scalar constants."""
    with under(EAGER), Tracer() as tracer:
        inputs = [tracer.new_input(spec) for spec in specs]
        graph = Graph([x.payload for x in inputs], [tracer.var(out) for out in function(*inputs)])
    assert not tracer.captured and not tracer.variables, "a rule captured an array"
    return graph


def trace_optional(
    function: Callable[..., Sequence[Tensor | None]], specs: Iterable[Spec]
) -> tuple[Graph, tuple[bool, ...]]:
    """Like `trace`, where some results may be None. Also returns which are not."""
    mask: list[bool] = []

    def without_gaps(*inputs: Tensor) -> list[Tensor]:
        results = function(*inputs)
        mask.extend(mask_of(results))
        return present(results)

    return trace(without_gaps, specs), tuple(mask)


def first_value(tensor: Tensor) -> np.ndarray | None:
    """The value in the call that is being traced, or in a loop's first iteration. None if it has none."""
    if type(var := tensor.payload) is not Var:
        return var
    tracer = next((x for x in current().stack() if isinstance(x, Tracer) and x.scope is var.scope), None)
    if tracer is None:
        raise escaped()
    return tracer.first_value(var)


def fixed_value(tensor: Tensor) -> np.ndarray | None:
    """The elements, for code that builds on them. A trace then serves only where they are the same.

    None if that cannot be arranged, or if they are traced floats, which are expected to change.
    """
    tracer = current().tracer
    if type(tensor.payload) is np.ndarray:
        return concrete(tensor, "")
    if tracer is None:
        raise escaped()
    return None if tensor.spec.has_derivative else tracer.assume(tensor)


def constant_of(tensor: Tensor) -> float | None:
    """The Python scalar that a tensor is known to be while tracing, or None."""
    data = tensor.payload.constant if type(tensor.payload) is Var else tensor.payload
    return data.item() if data is not None and data.ndim == 0 else None


class Producer(NamedTuple):
    operands: list[Tensor]
    params: Params


def producer(tensor: Tensor, op: Op) -> Producer | None:
    """The node behind a traced tensor, if it applies `op`."""
    node = tensor.payload.node if type(tensor.payload) is Var else None
    if node is None or node.op is not op:
        return None
    return Producer([var.as_tensor() for var in node.inputs], node.params)
