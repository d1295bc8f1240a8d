"""The graph that a trace produces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from nbdiff.core.errors import OtherBranch
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import Mask, Op, Params, Plan
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor

if TYPE_CHECKING:
    from nbdiff.core.tracer import Tracer

T = TypeVar("T")
_order = itertools.count()


class Scope:
    """The lifetime of one trace. Vars hold this and not the tracer, which would keep its captured arrays alive."""

    is_open = True


class Var:
    """A value in a graph: an input, a scalar constant, or a result of a node."""

    __slots__ = ("__weakref__", "constant", "node", "scope", "spec")

    def __init__(
        self, spec: Spec, tracer: Tracer, node: Node | None = None, constant: np.ndarray | None = None
    ) -> None:
        self.spec, self.node, self.constant, self.scope = spec, node, constant, tracer.scope

    def as_tensor(self) -> Tensor:
        return Tensor(self, self.spec)


class Node:
    """One application of an op. `source` is the user's line, in a graph of their function."""

    __slots__ = ("inputs", "op", "order", "outputs", "params", "source")

    def __init__(self, op: Op, params: Params, inputs: Sequence[Var], source: str | None) -> None:
        self.op, self.params, self.inputs, self.source = op, params, inputs, source
        self.outputs: Sequence[Var] = ()
        self.order = next(_order)

    def plan(self) -> Plan:
        return self.op.plan([var.as_tensor() for var in self.inputs], self.params)


class Graph:
    """The nodes that lead from some Vars to others. Any Vars may serve as inputs: the graph is cut there."""

    def __init__(self, inputs: Iterable[Var], outputs: Iterable[Var]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.derived: dict[Hashable, Any] = {}  # plans and transformed graphs, which live as long as this one

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs need, in program order."""
        given, found, frontier = set(self.inputs), set(), list(self.outputs)
        while frontier:
            var = frontier.pop()
            if var.node is not None and var not in given and var.node not in found:
                found.add(var.node)
                frontier += var.node.inputs
        return sorted(found, key=lambda node: node.order)

    @cached_property
    def used(self) -> set[Var]:
        return {var for node in self.nodes for var in node.inputs}.union(self.outputs)

    @property
    def input_specs(self) -> list[Spec]:
        return [var.spec for var in self.inputs]

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple(var.spec.dense for var in self.outputs)

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def replay(self, inputs: Sequence[T], apply: Callable[[Node, list[T]], Any] | None = None) -> list[T]:
        """Run the nodes' ops under the current recorders, letting go of each value after its last use."""
        values, given, tracer = dict(zip(self.inputs, inputs, strict=True)), set(self.inputs), current().tracer

        def value(var: Var) -> Any:
            return values[var] if var in values else Tensor(var.constant, var.spec)

        for node, dead in zip(self.nodes, self._dead_after):
            operands = [value(var) for var in node.inputs]
            if tracer and node.source:
                tracer.source = node.source
            try:
                result = apply(node, operands) if apply else node.op(*operands, **node.params)
            except OtherBranch as error:
                error.add_note(f"The branch is at {node.source}.")
                raise
            for var, out in zip(node.outputs, result if node.op.multiple else (result,)):
                if var not in given:
                    values[var] = out
            for var in dead:
                values.pop(var, None)
            if tracer and node.source:
                tracer.source = None
        return [value(var) for var in self.outputs]

    @cached_property
    def _dead_after(self) -> list[set[Var]]:
        seen, dead = set(self.outputs), []
        for node in reversed(self.nodes):
            dead.append({*node.inputs, *node.outputs} - seen)
            seen.update(node.inputs)
        return dead[::-1]

    def flows(self, tracked: Mask) -> Mask:
        """Which outputs have a derivative with respect to the tracked inputs."""
        reached = self.reached_from(itertools.compress(self.inputs, tracked))
        return tuple(var in reached for var in self.outputs)

    def reached_from(self, sources: Iterable[Var]) -> set[Var]:
        """The values that have a derivative with respect to the sources."""
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                plan = node.plan()
                mask = tuple(var in reached and passes for var, passes in zip(node.inputs, plan.differentiable))
                reached.update(itertools.compress(node.outputs, node.op.flows(plan, mask)))
        return reached
