"""A derivative rule, traced once per plan. Tracing shows what the rule reads, and gives the compiler its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from nbdiff.compiler.executable import Program
from nbdiff.core.lazy import cached_property
from nbdiff.core.masks import spread
from nbdiff.core.op import Gradients, Plan, RuleFunction
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace_optional


class TracedRule:
    """A rule as a graph. It runs as a kernel, as an op that tapes can differentiate, or op by op in a trace."""

    def __init__(self, name: str, rule: Callable[..., Gradients], specs: Sequence[Spec]) -> None:
        self.name, self.specs = name, specs
        self.graph, self.present = trace_optional(rule, specs)
        self.used = tuple(var in self.graph.used for var in self.graph.inputs)

    def replay(self, *inputs: Tensor) -> Gradients:
        return spread(self.present, self.graph.replay(inputs))

    @cached_property
    def recorded(self) -> RuleFunction:
        """The rule for eager code under an open tape or accumulator."""
        from nbdiff.autodiff.fused import as_one_op  # whose op has traced rules in turn

        return as_one_op(self) or self._planned()

    @cached_property
    def native(self) -> RuleFunction:
        """The rule for eager code that nothing records. What it saved may come as bare arrays."""
        nodes = self.graph.nodes
        if not all(node.op.aliases for node in nodes):
            return self.compile()
        is_single = len(nodes) == len(self.present) == 1 and not nodes[0].op.multiple
        if is_single and [*nodes[0].inputs] == [self.graph.inputs[0]]:
            take = nodes[0].op.plan([Tensor(None, self.specs[0])], nodes[0].params).compile()
            return lambda vector, *_: (take(vector),)  # one view of one vector, as for every sum
        return self._planned()

    def compile(self, in_place: bool = False) -> RuleFunction:
        """The rule as native code. If `in_place`, its first result overwrites its first argument."""
        specialised = any(node.op.specialised for node in self.graph.nodes)
        program = Program(self.graph, self.specs, updates=int(in_place), specialised=specialised, returns_inputs=True)
        return program.function(spread(self.present, range(len(self.graph.outputs))))

    def _planned(self) -> RuleFunction:
        """A replay that looks nothing up, since the inputs' specs are fixed and so then is every plan."""
        nodes, constants = self.graph.nodes, [var for var in self.graph.used if var.constant is not None]
        fixed = (None, *(Tensor(var.constant, var.spec) for var in constants))
        order = [*self.graph.inputs, None, *constants, *(var for node in nodes for var in node.outputs)]
        results = picker([order.index(var) for var in spread(self.present, self.graph.outputs)])
        if not nodes:
            return lambda *inputs: results(inputs + fixed)
        steps = [(node, picker([order.index(var) for var in node.inputs])) for node in nodes]
        plans: dict[object, Plan] = {}

        def run(*inputs: Tensor) -> Gradients:
            apply, values = current().apply, inputs + fixed
            for node, pick in steps:
                operands = pick(values)
                plan = plans.get(node) or plans.setdefault(node, node.op.plan(operands, node.params))
                values += apply(plan, operands) if node.op.multiple else (apply(plan, operands),)
            return results(values)

        return run


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but the result is always a sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
