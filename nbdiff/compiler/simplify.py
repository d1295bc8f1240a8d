"""Rewrites a graph into a cheaper one with the same values. Derivatives have been taken by now."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.op import Plan
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import Tracer


class _Simplifier(Tracer):
    """Offers each op its own `simplify` rule, and builds every distinct node once."""

    def __init__(self, specialised: bool) -> None:
        super().__init__()
        self.specialised = specialised
        self.built: dict[Hashable, object] = {}

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        op, names = plan.op, [_name(self.var(x)) for x in operands]
        key = op, frozenset(names) if op.commutes else tuple(names), *plan.params.items()
        if key not in self.built:
            result = op.simplify(self.specialised, *operands, **plan.params)
            if result is None:
                params = {name: _inner(value) for name, value in plan.params.items()}
                result = super().apply(op.plan(operands, params), operands)
            self.built[key] = result
        return self.built[key]


def _name(var: Var) -> Hashable:
    return var if var.constant is None else (var.spec, var.constant.tobytes())


def _inner(parameter: object) -> object:
    if isinstance(parameter, tuple) and parameter and isinstance(parameter[0], Graph):
        return tuple(map(_inner, parameter))
    if isinstance(parameter, Graph):
        return parameter.memo("simplified", lambda: simplify(parameter, True))
    return parameter


def replay_pruned(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Replay, letting an op with several results leave out those that nothing uses."""

    def apply(node: Node, operands: list[Tensor]) -> object:
        used = [var in graph.used for var in node.outputs]
        return node.op.without_unused(operands, used, node.params) or node.op(*operands, **node.params)

    return graph.replay(inputs, apply)


def _once(graph: Graph, specialised: bool) -> Graph:
    with under(EAGER), _Simplifier(specialised) as tracer:
        inputs = [tracer.new_input(var.spec) for var in graph.inputs]
        return Graph([x.payload for x in inputs], map(tracer.var, replay_pruned(graph, inputs)))


def simplify(graph: Graph, specialised: bool) -> Graph:
    graph = _once(graph, specialised)
    for _ in range(3):  # what one region leaves out may free results of the one before it
        if not any(node.op.specialised and not graph.used.issuperset(node.outputs) for node in graph.nodes):
            break
        graph = _once(graph, specialised)
    return graph
