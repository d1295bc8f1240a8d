"""How a tape differentiates one plan: what it saves, and which kernels run backwards."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Any

from nbdiff.autodiff.rules import TracedRule
from nbdiff.core.errors import GradientError
from nbdiff.core.masks import spread
from nbdiff.core.op import Gradients, Mask, Plan, RuleFunction
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor


class Pullback:
    """`states` says of each operand whether the tape tracks it, or is None if the tape never met it."""

    __slots__ = (
        "accumulates",
        "flows",
        "has_kernel",
        "is_differentiable",
        "is_idle",
        "kernels",
        "multiple",
        "onto",
        "plan",
        "reads",
        "rules",
        "specs",
        "traced",
        "tracked",
        "whole",
    )

    def __init__(self, plan: Plan, states: Sequence[bool | None]) -> None:
        self.tracked = tuple([bool(state) and passes for state, passes in zip(states, plan.differentiable)])
        self.flows = tuple(plan.op.flows(plan, self.tracked)) if True in self.tracked else (False,) * len(plan.results)
        self.is_differentiable = True in self.flows
        self.plan = plan.op.recorded_as(plan, self.tracked) if self.is_differentiable else plan
        op = self.plan.op
        if self.plan is not plan:
            self.flows = tuple(op.flows(self.plan, self.tracked))
        self.specs = (*self.plan.specs, *self.plan.results)
        self.rules: dict[Hashable, TracedRule] = {}
        self.kernels: dict[tuple[Mask, Spec, bool], RuleFunction] = {}
        # Those for all tracked operands, by the cotangent's spec: for new gradients, and for adding to one in place.
        self.whole: dict[Spec, RuleFunction] = {}
        self.onto: dict[Spec, RuleFunction] = {}
        reads = op.reads(self.plan, self.tracked) if self.is_differentiable else ()
        self.traced = reads is None
        self.reads = tuple(self._traced_reads() if reads is None else reads)
        self.is_idle, self.multiple = states.count(None) == len(states), op.multiple  # if idle, it is not recorded
        self.accumulates = op.accumulate is not None
        self.has_kernel = (
            self.is_differentiable and not (op.multiple or op.gives_rows) and (self.traced or bool(op.eager_vjp))
        )

    def __call__(self, needed: Mask, cotangents: Gradients, serials: Sequence[int], saved: Sequence[Any]) -> Gradients:
        """The operands' gradients, computed under the current recorders."""
        if not self.traced:
            return self._vjp(needed, cotangents, self.restore(serials, saved))
        inputs, specs = [], []
        for g in cotangents:
            specs.append(None if g is None else g.spec)
            if g is not None:
                inputs.append(g)
        for position, data in zip(self.reads, saved):
            inputs.append(Tensor(data, self.specs[position], serials[position]))
        return current().run_rule(self._rule(needed, tuple(specs)), inputs)

    def restore(self, serials: Sequence[int], saved: Sequence[Any]) -> list[Tensor]:
        """The operands and results as tensors. Those that were not saved have only a spec."""
        values = [Tensor(None, spec, serial) for spec, serial in zip(self.specs, serials)]
        for position, data in zip(self.reads, saved):
            values[position].payload = data
        return values

    def kernel(self, needed: Mask, cotangent: Spec, in_place: bool) -> RuleFunction:
        """The backward pass with no recorder open, as `kernel(g, *saved arrays)`.

        If `in_place`, operand 0's gradient overwrites the first argument. For an op that `overwrites`, that is `g`.
        For one that can `accumulate`, it is the gradient so far, which comes before `g`.
        """
        op, key = self.plan.op, (needed, cotangent, in_place)
        if kernel := self.kernels.get(key):
            return kernel
        if op.eager_vjp:
            kernel = op.eager_vjp(self.plan, needed, in_place)
        elif not in_place:
            kernel = self._rule(needed, (cotangent,)).native
        else:
            rule = self._accumulating(cotangent) if op.accumulate else self._rule(needed, (cotangent,))
            kernel = rule.compile(in_place=True)
        if needed == self.tracked and not op.overwrites:
            (self.onto if in_place else self.whole)[cotangent] = kernel
        return self.kernels.setdefault(key, kernel)

    def _vjp(self, needed: Mask, cotangents: Gradients, values: Sequence[Tensor]) -> Gradients:
        plan, count = self.plan, len(self.plan.specs)
        return plan.op.vjp(needed, plan.pack(cotangents), plan.pack(values[count:]), *values[:count], **plan.params)

    def _traced_reads(self) -> Sequence[int]:
        self.reads = tuple(range(len(self.specs)))
        cotangents = tuple(spec if flows else None for spec, flows in zip(self.plan.results, self.flows))
        try:
            used = self._trace(self.tracked, cotangents).used
        except GradientError:  # raised again if somebody asks for that gradient
            return self.reads
        return list(compress(self.reads, used[-len(self.specs) :]))

    def _rule(self, needed: Mask, cotangents: tuple[Spec | None, ...]) -> TracedRule:
        key = needed, cotangents
        return self.rules.get(key) or self.rules.setdefault(key, self._trace(needed, cotangents))

    def _trace(self, needed: Mask, cotangents: Sequence[Spec | None]) -> TracedRule:
        """The pruned rule. It takes the cotangents that are present, then the saved values."""
        given = [spec for spec in cotangents if spec is not None]

        def rule(*inputs: Tensor) -> Gradients:
            return self._vjp(needed, spread(cotangents, inputs), self._stand_ins(inputs[len(given) :]))

        return TracedRule(f"{self.plan.op.name} backward", rule, [*given, *(self.specs[i] for i in self.reads)])

    def _accumulating(self, cotangent: Spec) -> TracedRule:
        plan, accumulate = self.plan, self.plan.op.accumulate
        assert accumulate is not None

        def rule(total: Tensor, g: Tensor, *saved: Tensor) -> Gradients:
            return [accumulate(total, g, *self._stand_ins(saved)[:-1], **plan.params)]

        specs = [plan.specs[0].dense, cotangent, *(self.specs[i] for i in self.reads)]
        return TracedRule(f"{plan.op.name} backward", rule, specs)

    def _stand_ins(self, saved: Sequence[Tensor]) -> list[Tensor]:
        """The operands and results while a rule is traced."""
        tracer, known = current().tracer, dict(zip(self.reads, saved))
        assert tracer is not None
        return [known[i] if i in known else tracer.new_input(spec) for i, spec in enumerate(self.specs)]


def pullback_of(plan: Plan, states: tuple[bool | None, ...]) -> Pullback:
    return plan.pullbacks.get(states) or plan.pullbacks.setdefault(states, Pullback(plan, states))
