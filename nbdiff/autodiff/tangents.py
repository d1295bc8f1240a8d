"""The recorder behind forward mode, and the tangent rules that it derives from backward ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbdiff.autodiff import explain
from nbdiff.autodiff.recording import Recording
from nbdiff.autodiff.rules import TracedRule
from nbdiff.core.aliasing import consume
from nbdiff.core.errors import GradientError, TapeError
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Plan, ops
from nbdiff.core.recorder import Recorder, current, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, snapshot
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import zeros


def transposed(linear: Callable[..., Gradients], specs: Sequence[Spec], vectors: Gradients) -> Gradients:
    """Apply the transpose of a linear function, whose arguments have `specs`. Trace this, and `linear` never runs."""
    points = [zeros(spec) for spec in specs]
    with Recording(points) as recording:
        results = linear(*points)
    pairs = [(result, vector) for result, vector in zip(results, vectors) if result is not None and vector is not None]
    return recording.backward([result for result, _ in pairs], [vector for _, vector in pairs], points)


def _tangent_rule(plan: Plan, tangents: Gradients, values: Sequence[Tensor]) -> Gradients:
    op, operands, out = plan.op, values[: len(plan.specs)], plan.pack(values[len(plan.specs) :])
    if (result := op.jvp(tangents, out, *operands, **plan.params)) is not NotImplemented:
        return plan.unpack(result)
    needed, has_derivative = mask_of(tangents), [spec.has_derivative for spec in plan.results]

    def backward(*g: Tensor) -> Gradients:
        return op.vjp(needed, plan.pack(spread(has_derivative, g)), out, *operands, **plan.params)

    return spread(
        has_derivative, transposed(backward, [spec for spec in plan.results if spec.has_derivative], tangents)
    )


def _push_forward(plan: Plan, tangents: Gradients, values: Sequence[Tensor]) -> Gradients:
    specs = tuple([None if t is None else t.spec for t in tangents])
    if (rule := plan.derived.get(specs)) is None:
        if plan.op.reads(plan, mask_of(specs)) is not None:
            return _tangent_rule(plan, tangents, values)
        rule = plan.derived[specs] = TracedRule(
            f"{plan.op.name} tangent",
            lambda *inputs: _tangent_rule(plan, spread(specs, inputs), inputs[-len(values) :]),
            [*filter(None, specs), *(x.spec for x in values)],
        )
    return current().run_rule(rule, [*present(tangents), *values])


def _written(plan: Plan, tangents: Sequence[Any], operands: Sequence[Tensor]) -> Tensor:
    """The tangent of a write, over that of the array if nothing else holds it."""
    part = zeros(plan.specs[1]) if tangents[1] is None else tangents[1]
    return consume(plan.op, tangents[0], part, *operands[2:], **plan.params)


def _forget(table: weakref.ref[_Table], serial: int, _: object) -> None:
    if (tangents := table()) is not None:
        tangents.pop(serial, None)


class _Table(dict[int, tuple[Any, Any]]):
    """Tangents by serial. Each lasts as long as its value's array, which a tape may hold longer than any Tensor."""

    def put(self, value: Tensor, tangent: Tensor | GradientError) -> None:
        self[value.serial] = tangent, weakref.ref(value.payload, partial(_forget, weakref.ref(self), value.serial))

    def of(self, value: Tensor) -> Any:
        return self[value.serial][0] if value.serial in self else None


class Tangents(Recorder):
    """Carries the tangents of some primals along with the ops that run while it is open."""

    def __init__(self, primals: Sequence[Tensor], tangents: Gradients) -> None:
        self._primals = weakref.WeakValueDictionary({id(x): x for x in primals})
        if len(self._primals) < len(primals):
            raise ValueError("a primal is listed twice, so its tangent would be ambiguous")
        self._table = _Table()
        self._of_variables: dict[int, Tensor | None] = {}  # by id, which counts only while it is among the primals
        self._is_degenerate: Tensor | None = None  # whether a factorization has lacked a derivative
        self.cut = ""  # how a tangent was last left behind
        for handle, tangent in zip(primals, tangents):
            if isinstance(handle, Variable):
                self._of_variables[id(handle)] = None if tangent is None else snapshot(tangent)
            elif tangent is not None:
                self._table.put(handle, snapshot(tangent))

    def of(self, handle: Tensor) -> Tensor | None:
        is_primal_variable = isinstance(handle, Variable) and id(handle) in self._primals
        tangent = self._of_variables[id(handle)] if is_primal_variable else self._table.of(handle)
        if isinstance(tangent, GradientError):
            raise GradientError(*tangent.args)
        if tangent is not None and self._is_degenerate is not None:
            return ops.defined(tangent, False, self._is_degenerate & ops.isnan(tangent) & ~ops.isnan(handle))
        return None if tangent is None else snapshot(tangent)

    # As a recorder

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        known, parent = self._table, self.parent
        tangents = [known.of(x) if passes else None for x, passes in zip(operands, plan.differentiable)]
        if all(t is None for t in tangents) or not any(spec.has_derivative for spec in plan.results):
            return parent.apply(plan, operands)
        result = None
        found: Sequence[Tensor | GradientError | None]
        with under(parent):
            try:
                if failure := next((t for t in tangents if isinstance(t, GradientError)), None):
                    raise failure
                if (both := plan.op.with_tangents(plan, operands, tangents)) is not None:
                    outs, pushed = both
                    result = plan.pack(outs)
                else:
                    result = parent.apply(plan, operands)
                    if plan.in_place and tangents[0] is not None:  # so the old tangent is spent too
                        tangents[0] = snapshot(known.pop(operands[0].serial)[0])
                        pushed = [_written(plan, tangents, operands)]
                    else:
                        pushed = _push_forward(plan, tangents, [*operands, *plan.unpack(result)])
                if plan.op.is_degenerate:
                    flag, earlier = plan.op.is_degenerate(*result), self._is_degenerate
                    self._is_degenerate = flag if earlier is None else flag | earlier
                given = {t.serial for t in tangents if t is not None}  # a tangent that is handed on needs its own name
                found = [ops.alias(t) if t is not None and t.serial in given else t for t in pushed]
            except GradientError as error:  # raised when somebody asks for a tangent that depends on it
                result = parent.apply(plan, operands) if result is None else result
                found = [GradientError(*error.args)] * len(plan.results)
        for out, outcome in zip(plan.unpack(result), found):
            if outcome is not None and out.spec.has_derivative:
                known.put(out, outcome)
        return result

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        if id(variable) in self._primals and (tangent := self._of_variables[id(variable)]) is not None:
            self._table.put(value, tangent)
        return value

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        if value.serial in self._table:
            self.cut = explain.ASSIGNED
        return self.parent.write(variable, value)

    def note_exit(self, tensor: Tensor) -> None:
        if tensor.serial in self._table:
            self.cut = explain.EXITED
        self.parent.note_exit(tensor)

    def tracks(self, tensor: Tensor) -> bool:
        return tensor.serial in self._table or self.parent.tracks(tensor)

    def let_go(self, value: Tensor) -> None:
        if value.serial in self._table:
            self._table[value.serial] = self._table.of(value), None
        self.parent.let_go(value)

    def check_writable(self, handle: Tensor) -> None:
        if id(handle) in self._primals:
            raise TapeError("cannot write to a primal of an open ForwardAccumulator. Write to a copy.")
        self.parent.check_writable(handle)
