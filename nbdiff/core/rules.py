"""Derivative rules, traced once per plan. Tracing shows what a rule reads, and gives the compiler its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

from nbdiff.core.errors import GradientError
from nbdiff.core.op import Gradients, Mask, Plan
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, hooks
from nbdiff.core.tracer import spread, trace_optional


class TracedRule:
    """A rule as a graph. It runs as one kernel, or op by op when a recorder has to see it."""

    def __init__(self, name: str, rule: Callable[..., Gradients], specs: Sequence[Spec]) -> None:
        self.name, self.specs = name, specs
        self.graph, self.present = trace_optional(rule, specs)
        self.reads = tuple(var in self.graph.used for var in self.graph.inputs)

    def __call__(self, inputs: Sequence[Any]) -> Gradients:
        return current().run_rule(self, inputs)

    def replay(self, *inputs: Any) -> Gradients:
        return spread(self.present, self.graph.replay(inputs))

    @cached_property
    def kernel(self) -> Callable[..., Gradients]:
        if all(node.op.aliases for node in self.graph.nodes):
            return self.replay
        return hooks["compile_rule"](self)


class Pullback:
    """How a tape differentiates one plan, given which operands it follows."""

    def __init__(self, plan: Plan, followed: Sequence[bool | None]) -> None:
        op = plan.op
        self.tracked = tuple(bool(state) and passes for state, passes in zip(followed, plan.differentiable))
        self.visible = len(plan.results)
        self.live = any(op.flows(plan, self.tracked))
        self.plan = op.recorded_as(plan, self.tracked) if self.live else plan
        self.flows = op.flows(self.plan, self.tracked)
        self.specs = (*self.plan.specs, *self.plan.results)
        self.rules: dict[Any, TracedRule] = {}
        reads = op.reads(self.plan, self.tracked) if self.live else ()
        self.traced = reads is None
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
        rule = self.rule(needed, tuple([None if g is None else g._spec for g in cotangents]))
        values = [Tensor(data, self.specs[i], serials[i]) for i, data in zip(self.reads, saved)]
        return rule([g for g in cotangents if g is not None] + values)
