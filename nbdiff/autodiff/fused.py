"""A traced rule as one op, so that higher derivatives in eager code run one kernel per rule too."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from nbdiff.autodiff.derived import pull_back, push_forward
from nbdiff.autodiff.linearity import first_nonlinear
from nbdiff.autodiff.rules import TracedRule, picker
from nbdiff.core.graph import Graph
from nbdiff.core.op import Gradients, Mask, Op, Plan, RuleFunction
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor


class Fused(Op):
    """Its own rules are traced from the graph in turn, and so on at every order."""

    def __init__(self, name: str, graph: Graph) -> None:
        super().__init__(name, register=False)
        self.graph, self.multiple = graph, len(graph.outputs) > 1

    def _pack(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self.multiple else values[0]

    def infer(self, *specs: Spec) -> Any:
        return self._pack(self.graph.output_specs)

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        return self.graph.flows(tracked)

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return first_nonlinear(self.graph, varies) is None

    def vjp(self, needed: Mask, g: Any, out: Any, *operands: Tensor) -> Gradients:
        return pull_back(self.graph.replay, operands, needed, g if self.multiple else [g])[1]

    def jvp(self, tangents: Gradients, out: Any, *operands: Tensor) -> Any:
        return self._pack(push_forward(self.graph.replay, operands, tangents)[1])

    def simplify(self, specialised: bool, *operands: Tensor) -> Any:
        return self._pack(self.graph.replay(operands))


def as_one_op(rule: TracedRule) -> RuleFunction | None:
    """The rule as a function that shows the open recorders a single op, or None if that would save none."""
    graph = rule.graph
    is_plain = all(node.op.fusible for node in graph.nodes)
    is_computed = all(var.node for var in graph.outputs) and not all(node.op.aliases for node in graph.nodes)
    if len(graph.nodes) < 2 or not (is_plain and is_computed):
        return None
    op = Fused(rule.name, Graph(compress(graph.inputs, rule.used), graph.outputs))
    plan, present = Plan(op, tuple(compress(rule.specs, rule.used)), {}), rule.present
    operands, counted = picker(list(compress(range(len(rule.used)), rule.used))), count()
    results = picker([next(counted) if is_present else len(graph.outputs) for is_present in present])
    if op.multiple:
        return lambda *inputs: results((*current().apply(plan, operands(inputs)), None))
    return lambda *inputs: results((current().apply(plan, operands(inputs)), None))
