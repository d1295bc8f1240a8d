"""Rewrites a graph into a cheaper one with the same values. Derivatives have been taken by now."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.op import Plan
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import Tracer, trace

_MAX_PASSES = 16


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
                result = super().apply(op.plan(operands, params) if params else plan, operands)
            self.built[key] = result
        return self.built[key]


def _name(var: Var) -> Hashable:
    return var if var.constant is None else (var.spec, var.constant.tobytes())


def _inner(parameter: object) -> object:
    if isinstance(parameter, tuple) and parameter and isinstance(parameter[0], Graph):
        return tuple(map(_inner, parameter))
    if isinstance(parameter, Graph) and "is simplified" not in parameter.derived:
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


def _until_all_used(graph: Graph, one_pass: Callable[[Graph], Graph]) -> Graph:
    """What one region leaves out may free results of the one before it, so this repeats while that helps."""
    results = lambda graph: sum(len(node.outputs) for node in graph.nodes if node.op.specialised)
    for _ in range(_MAX_PASSES):
        if not any(node.op.specialised and not graph.used.issuperset(node.outputs) for node in graph.nodes):
            break
        before, graph = results(graph), one_pass(graph)
        if results(graph) == before:
            break
    return graph


def pruned(graph: Graph) -> Graph:
    """Without what its regions compute in vain. Unlike a simplified graph, it can still be differentiated."""
    return _until_all_used(graph, lambda x: trace(lambda *inputs: replay_pruned(x, inputs), x.input_specs))


def simplify(graph: Graph, specialised: bool) -> Graph:
    graph = _until_all_used(_once(graph, specialised), lambda x: _once(x, specialised))
    graph.derived["is simplified"] = True  # or the passes over nested loops would multiply
    return graph
