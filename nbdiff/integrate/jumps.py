"""Finding where the slope jumps. If a derivative moves that moment, the ODE of the derivatives does not know."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import compress

from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, ops
from nbdiff.core.tensor import Tensor
from nbdiff.integrate.method import Piece, polynomial
from nbdiff.integrate.problem import Problem
from nbdiff.transforms.control_flow.functions import cond, scan

_BISECTIONS, _JUMP = 40, 1e-4  # after so many, a difference of this share of the slope is no rounding


def _switches(base: Graph, varies: Mask) -> Graph:
    """The values without a derivative that come from ones with it, such as comparisons and signs."""
    reached = base.reached_from([base.inputs[1], *compress(base.inputs[2:], varies)])
    nodes = [
        x
        for x in base.nodes
        if x.op is not ops.stop_gradient and not x.op.multiple and not reached.isdisjoint(x.inputs)
    ]
    return Graph(base.inputs, [var for node in nodes for var in node.outputs if var not in reached])


def jumps_within(problem: Problem, parameters: Sequence[Tensor], piece: Piece) -> Tensor | bool:
    """Whether a switch flips during a step, and the slope differs on the two sides."""
    if problem.varies is None or not (switches := _switches(problem.base, problem.varies)).outputs:
        return False

    def at(graph: Graph, share: Tensor | float) -> list[Tensor]:
        point = piece.start + share * (piece.end - piece.start), polynomial(piece.coefficients, share)[0]
        return graph.replay([*point, *parameters[: len(graph.inputs) - 2]])

    first = at(switches, 0.0)
    has_flipped = lambda share: reduce(operator.or_, ((a != b).any() for a, b in zip(first, at(switches, share))))

    def halve(ends: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], None]:
        is_past = has_flipped(middle := (ends[0] + ends[1]) / 2)
        return (ops.where(is_past, ends[0], middle), ops.where(is_past, middle, ends[1])), None

    def differs() -> Tensor:
        (low, high), _ = scan(halve, (piece.start * 0, piece.start * 0 + 1), length=_BISECTIONS)
        _, slopes = scan(
            lambda _, x: (None, at(problem.base, x)[0]),
            None,
            ops.concatenate(*(x.reshape(1) for x in (low, high, low * 0, low * 0 + 1)), axis=0),
        )
        sizes = abs(slopes).max(0)
        # A flip at the very start is that of the initial value, and one at the very end is the next step's.
        is_inside = (low > 0) & (high < 1)
        return is_inside & (abs(slopes[1] - slopes[0]) > _JUMP * sizes + problem.eps**0.75 * sizes.max()).any()

    return cond(has_flipped(1.0), differs, lambda: False)
