"""Transposing a user's derivative rule is meaningful only if the rule is linear. This is where that is checked."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

from nbdiff.core.errors import GradientError
from nbdiff.core.graph import Graph, Var
from nbdiff.core.op import Gradients, Mask, Op, Plan, ops
from nbdiff.core.protocols import RegionOp, WhileVjpOp
from nbdiff.core.recorder import Recorder, current
from nbdiff.core.spec import BOOL, FLOAT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.families import Elementwise

_SPOT_ODD_VALUES = {"isnan", "isinf", "isfinite", "equal", "not_equal"}  # scrubbing NaN is linear on all other values
_MAX_DEPTH = 8  # of the search for a zero behind a value


class Linearity(Recorder):
    """Raises GradientError at the first op that is not linear in the given values."""

    def __init__(self, subject: str, vectors: Sequence[Tensor]) -> None:
        self._subject, self._varying = subject, {x.serial for x in vectors if x.spec.has_derivative}
        self._odd: set[int] = set()  # masks of odd values, which may be replaced with any constant

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        result = self.parent.apply(plan, operands)
        varies = tuple(x.serial in self._varying for x in operands)
        is_scrubbed = any(x.serial in self._odd for x in operands)
        if not plan.op.multiple and result.dtype == BOOL and (is_scrubbed or any(varies)):
            self._odd.add(result.serial)
        if any(varies):
            is_zero = tuple(not moves and (is_scrubbed or _is_zero(x.payload)) for x, moves in zip(operands, varies))
            if op := _nonlinear_part(plan, varies, is_zero):
                raise self._refusal(f"{op.name} makes it nonlinear in the gradients or tangents that it is given")
            self._varying.update(out.serial for out in compress(plan.unpack(result), _varying_results(plan, varies)))
        return result

    def note_exit(self, tensor: Tensor) -> None:
        if tensor.serial in self._varying:
            raise self._refusal("it takes the values of the gradients or tangents that it is given")
        self.parent.note_exit(tensor)

    def check_results(self, vectors: Sequence[Tensor], results: Gradients) -> None:
        if any(x.serial in self._varying for x in vectors):
            if any(y is not None and y.serial not in self._varying and not _is_zero(y.payload) for y in results):
                raise self._refusal("a result does not depend on the gradients or tangents that it is given")

    def _refusal(self, reason: str) -> GradientError:
        return GradientError(f"{self._subject} works only in the mode that it was written for, because {reason}")


def check_results(vectors: Sequence[Tensor], results: Gradients) -> None:
    """Where a user's rule is being transposed, each of its results must come from its vectors or be zero."""
    for recorder in current().stack():
        if isinstance(recorder, Linearity):
            recorder.check_results(vectors, results)


def _is_zero(value: Any, known: frozenset[Var] = frozenset(), depth: int = _MAX_DEPTH) -> bool:
    """Of an ndarray or a Var, whether it is sure to be all zeros."""
    if type(value) is not Var:
        return not value.any()
    if value.constant is not None:
        return not value.constant.any()
    if value in known or not value.spec.size or not (node := value.node) or not depth or node.op.multiple:
        return value in known or not value.spec.size
    zeros = [_is_zero(x, known, depth - 1) for x in node.inputs]
    if node.op in (ops.multiply, ops.chain, ops.matmul):
        return any(zeros)
    if node.op in (ops.astype, ops.stop_gradient):  # which may start from integers, or pass no derivative
        return zeros[0]
    plan = node.plan()
    passes = tuple(x.spec.has_derivative for x in node.inputs)
    return any(passes) and all(compress(zeros, passes)) and node.op.is_linear(plan, passes)


def _varying_results(plan: Plan, varies: Mask) -> Mask:
    return plan.op.flows(plan, tuple(map(operator.and_, varies, plan.differentiable)))


def _nonlinear_part(plan: Plan, varies: Mask, is_zero: Mask) -> Op | None:
    """The op itself or one inside it, unless all are known to be linear in the values that vary."""
    op = plan.op
    if isinstance(op, RegionOp):
        return next(filter(None, (_in_region(plan, *x, varies, is_zero) for x in op.inner_graphs(plan, varies))), None)
    if op.name in _SPOT_ODD_VALUES:
        return None
    if not (any(_varying_results(plan, varies)) and op.is_linear(plan, varies)):
        return op
    # An operand that could vary along with the others is a term, as in `g + 1`. Any other is a factor.
    if op.aliases:  # it hands on one value
        return None
    passing = [rule is not None for rule in op.rules] if isinstance(op, Elementwise) else plan.differentiable
    for i in compress(range(len(varies)), passing):
        if not (varies[i] or is_zero[i]) and op.is_linear(_as_floats(plan, i), (*varies[:i], True, *varies[i + 1 :])):
            return op
    return None


def _as_floats(plan: Plan, position: int) -> Plan:
    specs = [x if i != position or x.has_derivative else make_spec(x.shape, FLOAT64) for i, x in enumerate(plan.specs)]
    return plan.op.plan([Tensor(None, spec) for spec in specs], plan.params)


def _in_region(plan: Plan, graph: Graph, inner: Mask, varies: Mask, is_zero: Mask) -> Op | None:
    """The graph's inputs are the last operands, unless it belongs to a derivative of our own making."""
    if isinstance(plan.op, WhileVjpOp):
        return first_nonlinear(graph, inner)
    if any(inside and not (outside or zero) for inside, outside, zero in zip(inner[::-1], varies[::-1], is_zero[::-1])):
        return plan.op  # a carry starts from a constant
    zeros = frozenset(compress(graph.inputs[::-1], is_zero[::-1]))
    if len(graph.outputs) == len(plan.results):
        reached = graph.reached_from(compress(graph.inputs, inner))
        wanted = compress(graph.outputs, _varying_results(plan, varies))
        if any(x.spec.has_derivative and x not in reached and not _is_zero(x, zeros) for x in wanted):
            return plan.op  # one branch gives a constant
    return first_nonlinear(graph, inner, zeros)


def first_nonlinear(graph: Graph, varies: Mask, zeros: frozenset[Var] = frozenset()) -> Op | None:
    varying, odd = set(compress(graph.inputs, varies)), set[Var]()
    for node in graph.nodes:
        mask, is_scrubbed = tuple(var in varying for var in node.inputs), not odd.isdisjoint(node.inputs)
        odd.update(var for var in node.outputs if var.spec.dtype == BOOL and (is_scrubbed or any(mask)))
        if any(mask):
            is_zero = tuple(var not in varying and (is_scrubbed or _is_zero(var, zeros)) for var in node.inputs)
            if op := _nonlinear_part(node.plan(), mask, is_zero):
                return op
            varying.update(compress(node.outputs, _varying_results(node.plan(), mask)))
    return None
