"""Derivative rules, traced once per plan. Tracing shows what a rule reads, and gives the compiler its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from nbdiff.core.errors import GradientError
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import Gradients, Mask, Plan
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, hooks
from nbdiff.core.tracer import spread, trace_optional

SMALL_TABLE = 2048  # up to this size, a dense gradient costs less than the bookkeeping for a sparse one


class TracedRule:
    """A rule as a graph. It runs as a kernel, as an op that tapes can differentiate, or op by op in a trace."""

    def __init__(self, name: str, rule: Callable[..., Gradients], specs: Sequence[Spec]) -> None:
        self.name, self.specs = name, specs
        self.graph, self.present = trace_optional(rule, specs)
        self.reads = tuple(var in self.graph.used for var in self.graph.inputs)
        # For replay, values live in a list: the inputs, None, the constants, then the nodes' results.
        constants = [var for var in self.graph.used if var.constant is not None]
        order = [*self.graph.inputs, None, *constants, *(var for node in self.graph.nodes for var in node.outputs)]
        place = {var: i for i, var in enumerate(order)}
        self._constants = [None, *(Tensor(var.constant, var.spec) for var in constants)]
        self._steps: list[list[Any]] = [
            [node, _picker([place[var] for var in node.inputs]), None] for node in self.graph.nodes
        ]
        self._results = _picker([place[var] for var in spread(self.present, self.graph.outputs)])

    def __call__(self, inputs: Sequence[Any]) -> Gradients:
        return current().run_rule(self, inputs)

    def replay(self, *inputs: Any) -> Gradients:
        recorder = current()
        if recorder.tracer:
            return spread(self.present, self.graph.replay(inputs))
        values = [*inputs, *self._constants]
        for step in self._steps:
            node, pick, plan = step
            operands = pick(values)
            if plan is None:  # the inputs' specs are fixed, and so then is every plan
                plan = step[2] = node.op.plan(operands, node.params)
            if node.op.multiple:
                values += recorder.apply(plan, operands)
            else:
                values.append(recorder.apply(plan, operands))
        return self._results(values)

    @cached_property
    def recorded(self) -> Callable[..., Gradients]:
        return hooks["as_one_op"](self)

    @cached_property
    def kernel(self) -> Callable[..., Gradients]:
        if not self.graph.nodes:
            constants, results = tuple(self._constants), self._results
            return lambda *inputs: results(inputs + constants)
        if not all(node.op.aliases for node in self.graph.nodes):
            return hooks["compile_rule"](self)
        node = self.graph.nodes[0]
        if (
            len(self.graph.nodes) == len(self.present) == 1
            and list(node.inputs) == [self.graph.inputs[0]]
            and not node.op.multiple
        ):
            run = node.op.plan([Tensor(None, self.specs[0])], node.params).compile()  # one view of one vector
            return lambda vector, *_: (run(vector),)
        return self.replay


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Pullback:
    """How a tape differentiates one plan, given which operands it follows."""

    def __init__(self, plan: Plan, followed: Sequence[bool | None]) -> None:
        op = plan.op
        self.tracked = tuple(bool(state) and passes for state, passes in zip(followed, plan.differentiable))
        self.visible = len(plan.results)
        self.live = any(self.tracked) and any(op.flows(plan, self.tracked))
        self.plan = op.recorded_as(plan, self.tracked) if self.live else plan
        op = self.plan.op
        self.flows = op.flows(self.plan, self.tracked) if self.live else (False,) * self.visible
        self.specs = (*self.plan.specs, *self.plan.results)
        self.rules: dict[Any, TracedRule] = {}
        reads = op.reads(self.plan, self.tracked) if self.live else ()
        self.traced = reads is None
        self.is_idle = all(state is None for state in followed)
        # Whether the backward pass is no more than a kernel from one cotangent to the operands' gradients.
        sparse = op.accumulate is not None and (plan.specs[0].size > SMALL_TABLE or op.name == "gather_rows")
        self.is_simple = self.live and not (op.multiple or op.updates or sparse) and (self.traced or bool(op.eager_vjp))
        self.kernels: dict[Any, Callable[..., Gradients]] = {}
        self.reads = tuple(self._traced_reads() if reads is None else reads)

    def _traced_reads(self) -> Sequence[int]:
        cotangents = tuple(spec if flows else None for spec, flows in zip(self.plan.results, self.flows))
        try:
            reads = self._trace(self.tracked, cotangents, range(len(self.specs))).reads
        except GradientError:  # raised again if somebody asks for that gradient
            return range(len(self.specs))
        return list(compress(range(len(self.specs)), reads[-len(self.specs) :]))

    def _trace(self, needed: Mask, cotangents: Sequence[Spec | None], reads: Sequence[int]) -> TracedRule:
        given = [spec for spec in cotangents if spec is not None]

        def rule(*inputs: Tensor) -> Gradients:
            tracer: Any = current()
            values = [tracer.new_input(spec) for spec in self.specs]
            for position, value in zip(reads, inputs[len(given) :]):
                values[position] = value
            return self.call_vjp(needed, spread(cotangents, inputs), values)

        return TracedRule(f"{self.plan.op.name} backward", rule, [*given, *(self.specs[i] for i in reads)])

    def rule(self, needed: Mask, cotangents: tuple[Spec | None, ...]) -> TracedRule:
        """The pruned rule. It takes the cotangents that are present, then the saved values."""
        key = needed, cotangents
        if (rule := self.rules.get(key)) is None:
            rule = self.rules[key] = self._trace(needed, cotangents, self.reads)
        return rule

    def kernel(self, needed: Mask, spec: Spec) -> Callable[..., Gradients]:
        """For a simple pullback with no recorder open: `kernel(cotangent, *saved arrays)`."""
        op = self.plan.op
        kernel = op.eager_vjp(self.plan) if op.eager_vjp else self.rule(needed, (spec,)).kernel
        return self.kernels.setdefault((needed, spec), kernel)

    def call_vjp(self, needed: Mask, cotangents: Gradients, values: Sequence[Tensor]) -> Gradients:
        plan, count = self.plan, len(self.plan.specs)
        return plan.op.vjp(needed, plan.pack(cotangents), plan.pack(values[count:]), *values[:count], **plan.params)

    def restore(self, serials: Sequence[int], saved: Sequence[Any]) -> list[Tensor]:
        """The operands and results as tensors. Those that were not saved have only a spec."""
        values = [Tensor(None, spec, serial) for spec, serial in zip(self.specs, serials)]
        for position, data in zip(self.reads, saved):
            values[position]._data = data
        return values

    def __call__(self, needed: Mask, cotangents: Gradients, serials: Sequence[int], saved: Sequence[Any]) -> Gradients:
        if not self.traced:
            return self.call_vjp(needed, cotangents, self.restore(serials, saved))
        inputs, specs = [], []
        for g in cotangents:
            specs.append(None if g is None else g._spec)
            if g is not None:
                inputs.append(g)
        for position, data in zip(self.reads, saved):
            inputs.append(Tensor(data, self.specs[position], serials[position]))
        return current().run_rule(self.rule(needed, tuple(specs)), inputs)
