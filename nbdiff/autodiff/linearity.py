"""Transposing a user's derivative rule is meaningful only if the rule is linear. This is where that is checked."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

from nbdiff.autodiff.pullback import Pullback
from nbdiff.core.errors import GradientError
from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, Plan, ops
from nbdiff.core.recorder import Recorder
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.families import flat

_SPOT_ODD_VALUES = {"isnan", "isinf", "isfinite", "equal", "not_equal"}  # scrubbing NaN is linear on all other values


class Linearity(Recorder):
    """Raises GradientError at the first op that is not linear in the given values."""

    def __init__(self, subject: str, vectors: Sequence[Tensor]) -> None:
        self._subject, self._varying = subject, {x._serial for x in vectors if x._spec.floating}

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        result = self.parent.apply(plan, operands)
        if any(varies := tuple(x._serial in self._varying for x in operands)):
            self._varying.update(out._serial for out in compress(plan.unpack(result), self._flows(plan, varies)))
        return result

    def note_exit(self, tensor: Tensor) -> None:
        if tensor._serial in self._varying:
            raise self._refusal("it takes the values of the gradients or tangents that it is given")
        self.parent.note_exit(tensor)

    def _refusal(self, reason: str) -> GradientError:
        return GradientError(f"{self._subject} works only in the mode that it was written for, because {reason}")

    def _flows(self, plan: Plan, varies: Mask) -> Mask:
        """Which results vary."""
        op, tracked = plan.op, tuple(a and b for a, b in zip(varies, plan.differentiable))
        flows = op.flows(plan, tracked)
        if op.name in ("scan", "while"):  # a carry may come to vary in a later round
            carries = plan.params.get("carries", len(flows))
            self._check(plan.params["body"], (*flows[:carries], *varies[carries:]))
        elif op is ops.cond:
            for graph in plan.params["branches"]:
                self._check(graph, varies[1:])
        elif "graph" in plan.params:
            self._check(plan.params["graph"], varies)
        elif op.name not in _SPOT_ODD_VALUES and (not any(flows) or _is_nonlinear(plan, varies)):
            raise self._refusal(f"{op.name} makes it nonlinear in the gradients or tangents that it is given")
        return flows

    def _check(self, graph: Graph, varies: Mask) -> None:
        varying = set(compress(graph.inputs, varies))
        for node in graph.nodes:
            if any(mask := tuple(var in varying for var in node.inputs)):
                varying.update(compress(node.outputs, self._flows(node.plan(), mask)))


def _is_nonlinear(plan: Plan, varies: Mask) -> bool:
    """Whether an arithmetic op is a step function, or has a derivative that reads a value which varies."""
    if plan.op.lowering not in ("elementwise", "reduction", "matmul"):
        return False
    return flat in getattr(plan.op, "rules", ()) or any((*varies, True)[i] for i in Pullback(plan, varies).reads)
