"""The two ops behind all solvers of equations. Each rule solves a linear system, so all orders follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from nbdiff.autodiff.derived import or_zeros, pull_back, push_forward
from nbdiff.compiler.simplify import replay_pruned
from nbdiff.core.graph import Graph
from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, Plans, Runner, ops
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import conform, dense, total, with_batch, zeros
from nbdiff.transforms.vmap import batched_graph

LazyGraph = Callable[[], Graph]


def transposed_graph(graph: Graph) -> Graph:
    """Of a graph from `(vector, *parameters)` to a vector like it, which is linear in the first."""

    def run(vector: Tensor, *parameters: Tensor) -> list[Tensor]:
        _, found = pull_back(lambda x: graph.replay([*x, *parameters]), [zeros(vector.spec)], (True,), [vector])
        return or_zeros(found, [vector.spec], [True])

    return graph.memo("transposed", lambda: trace(run, graph.input_specs))


def linearised_graph(residual: Graph) -> Graph:
    """From `(vector, x, *parameters)`, the product of the residual's Jacobian by `x` with the vector."""

    def run(vector: Tensor, x: Tensor, *parameters: Tensor) -> list[Tensor]:
        _, found = push_forward(lambda x: residual.replay([*x, *parameters]), [x], [vector])
        return or_zeros(found, [x.spec], [True])

    return residual.memo("linearised", lambda: trace(run, [residual.input_specs[0], *residual.input_specs]))


class System:
    """A linear system as three graphs of `(vector, *parameters)`, each made when it is first needed."""

    def __init__(self, matvec: LazyGraph, solve: LazyGraph, transpose_solve: LazyGraph) -> None:
        self.matvec, self.solve, self.transpose_solve = map(cache, (matvec, solve, transpose_solve))
        self.transposed, self.batched = cache(self._transposed), cache(self._batched)
        self.plans: Plans = {}

    def _transposed(self) -> System:
        return System(lambda: transposed_graph(self.matvec()), self.transpose_solve, self.solve)

    def _batched(self, size: int, batched: Mask) -> System:
        wide = lambda graph: batched_graph(graph(), size, batched)
        return System(*(partial(wide, graph) for graph in (self.matvec, self.solve, self.transpose_solve)))


def _by_parameters(graph: Graph, x: Tensor) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    return lambda parameters: graph.replay([x, *parameters])


def _minus_one(x: Tensor) -> Tensor:
    """-1, computed from `x`. A derivative with no other use for the root then still raises the solver's failure."""
    return ops.where(ops.isnan(x), ops.stop_gradient(x), -1)


class _Implicit(Op):
    """Its operands are a vector, and then parameters."""

    def infer(self, vector: Spec, *parameters: Spec, **params: object) -> Spec:
        return vector.dense

    def plan_cache(self, params: Params) -> Plans:
        return params["system"].plans

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(1, len(plan.specs) + 1)


class LinearSolve(_Implicit):
    """From `(b, *parameters)`, the `x` for which `system.matvec(x, *parameters) == b`."""

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return not any(varies[1:])

    def runner(self, plan: Plan) -> Runner:
        def run(*operands: Tensor) -> Tensor:
            with under(EAGER):
                return dense(plan.params["system"].solve().replay(operands)[0])

        return run

    def simplify(self, specialised: bool, *operands: Tensor, system: System) -> Tensor:
        return ops.alias(replay_pruned(system.solve(), operands)[0])

    def jvp(self, tangents: Gradients, x: Tensor, b: Tensor, *parameters: Tensor, system: System) -> Tensor | None:
        _, (moved,) = push_forward(_by_parameters(system.matvec(), x), parameters, tangents[1:])
        right = total([tangents[0], None if moved is None else -moved])
        return None if right is None else self(right, *parameters, system=system)

    def vjp(self, needed: Mask, g: Tensor, x: Tensor, b: Tensor, *parameters: Tensor, system: System) -> Gradients:
        of_b = self(g, *parameters, system=system.transposed())
        if not any(needed[1:]):
            return [of_b, *[None] * len(parameters)]
        _, found = pull_back(_by_parameters(system.matvec(), x), parameters, needed[1:], [-of_b])
        return [of_b if needed[0] else None, *found]

    def batch(self, size: int, batched: Mask, b: Tensor, *parameters: Tensor, system: System) -> Tensor:
        return self(with_batch(b, batched[0], size), *parameters, system=system.batched(size, (True, *batched[1:])))


class Root(_Implicit):
    """Hands on an `x` for which `residual(x, *parameters) == 0`, with the derivative that keeps this so.

    `system` is the residual's Jacobian, whose parameters are `(x, *parameters)`.
    """

    aliases = cheap = cannot_fail = True

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        residual = params["residual"]
        return False, *(x.has_derivative and var in residual.used for x, var in zip(specs[1:], residual.inputs[1:]))

    def runner(self, plan: Plan) -> Runner:
        return lambda x, *parameters: Tensor(np.ascontiguousarray(x.payload), plan.results[0])

    def simplify(self, specialised: bool, x: Tensor, *parameters: Tensor, **params: object) -> Tensor:
        return x

    def jvp(self, tangents: Gradients, x: Tensor, *operands: Tensor, residual: Graph, system: System) -> Tensor | None:
        _, (moved,) = push_forward(_by_parameters(residual, x), operands[1:], tangents[1:])
        return None if moved is None else linear_solve(moved * _minus_one(x), x, *operands[1:], system=system)

    def vjp(self, needed: Mask, g: Tensor, x: Tensor, *operands: Tensor, residual: Graph, system: System) -> Gradients:
        multipliers = linear_solve(g * _minus_one(x), x, *operands[1:], system=system.transposed())
        _, found = pull_back(_by_parameters(residual, x), operands[1:], needed[1:], [multipliers])
        # A parameter that only a comparison reads may still move a jump, which the solver has to rule out.
        zero = lambda spec: conform(0 * multipliers.sum(), spec)
        return [
            None,
            *(zero(p.spec) if y is None and wanted else y for y, p, wanted in zip(found, operands[1:], needed[1:])),
        ]

    def batch(
        self, size: int, batched: Mask, x: Tensor, *parameters: Tensor, residual: Graph, system: System
    ) -> Tensor:
        mask = True, *batched[1:]
        wide = {"residual": batched_graph(residual, size, mask), "system": system.batched(size, (True, *mask))}
        return self(with_batch(x, batched[0], size), *parameters, **wide)


linear_solve, root = LinearSolve("linear_solve", register=False), Root("root", register=False)
