"""Transposing a user's derivative rule is meaningful only if the rule is linear. This is where that is checked."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

from nbdiff.core.errors import GradientError
from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, Op, Plan
from nbdiff.core.protocols import RegionOp
from nbdiff.core.recorder import Recorder
from nbdiff.core.tensor import Tensor

_SPOT_ODD_VALUES = {"isnan", "isinf", "isfinite", "equal", "not_equal"}  # scrubbing NaN is linear on all other values


class Linearity(Recorder):
    """Raises GradientError at the first op that is not linear in the given values."""

    def __init__(self, subject: str, vectors: Sequence[Tensor]) -> None:
        self._subject, self._varying = subject, {x.serial for x in vectors if x.spec.has_derivative}

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        result = self.parent.apply(plan, operands)
        if any(varies := tuple(x.serial in self._varying for x in operands)):
            if op := _nonlinear_part(plan, varies):
                raise self._refusal(f"{op.name} makes it nonlinear in the gradients or tangents that it is given")
            self._varying.update(out.serial for out in compress(plan.unpack(result), _varying_results(plan, varies)))
        return result

    def note_exit(self, tensor: Tensor) -> None:
        if tensor.serial in self._varying:
            raise self._refusal("it takes the values of the gradients or tangents that it is given")
        self.parent.note_exit(tensor)

    def _refusal(self, reason: str) -> GradientError:
        return GradientError(f"{self._subject} works only in the mode that it was written for, because {reason}")


def _varying_results(plan: Plan, varies: Mask) -> Mask:
    return plan.op.flows(plan, tuple(map(operator.and_, varies, plan.differentiable)))


def _nonlinear_part(plan: Plan, varies: Mask) -> Op | None:
    """The op itself or one inside it, unless all are known to be linear in the values that vary."""
    op = plan.op
    if isinstance(op, RegionOp):
        return next(filter(None, itertools.starmap(first_nonlinear, op.inner_graphs(plan, varies))), None)
    is_linear = op.name in _SPOT_ODD_VALUES or (any(_varying_results(plan, varies)) and op.is_linear(plan, varies))
    return None if is_linear else op


def first_nonlinear(graph: Graph, varies: Mask) -> Op | None:
    varying = set(compress(graph.inputs, varies))
    for node in graph.nodes:
        if any(mask := tuple(var in varying for var in node.inputs)):
            if op := _nonlinear_part(node.plan(), mask):
                return op
            varying.update(compress(node.outputs, _varying_results(node.plan(), mask)))
    return None
