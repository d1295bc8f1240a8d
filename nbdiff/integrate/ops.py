"""The op that solves an ODE, and the op for its gradient. The derivatives of each are the two again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import compress
from typing import Any

from nbdiff.autodiff.derived import ListFunction, or_zeros, pull_back, push_forward
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, Plans, WithTangents, ops
from nbdiff.core.spec import FLOAT64, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.integrate.adjoint import gradients
from nbdiff.integrate.problem import FIRST_PARAMETER, Operands, Problem
from nbdiff.integrate.stepping import solution
from nbdiff.kernels.toolkit.rule_helpers import cast, dense, total, zeros
from nbdiff.transforms.vmap import map_vectors


def _slopes(problem: Problem, given: Operands, ys: Tensor) -> Tensor:
    return map_vectors(lambda t, rows: problem.slope_at(t, rows, given.parameters))(given.times, ys)


class _OdeOp(Op):
    """Under `vmap`, each example takes its own steps."""

    multiple = specialised = True

    def plan_cache(self, params: Params) -> Plans:
        return params["problem"].slope.derived.setdefault(self, {})

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        slope = params["problem"].slope
        used = [True, True, True, False, False, *(var in slope.used for var in slope.inputs[2:]), True]
        return tuple(x.has_derivative and is_used for x, is_used in zip(specs, used))

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs) + len(plan.results))

    def written_out(self, *operands: Tensor, **params: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Sequence[Tensor]:
        specs = [x.spec.traced for x in operands]
        make = lambda: trace(lambda *inputs: self.written_out(*inputs, **params), specs)
        return tuple(params["problem"].slope.memo((self, *specs, *params.values()), make).replay(operands))


class Solve(_OdeOp):
    """From `Operands`, the rows at each of the times."""

    def infer(self, y0: Spec, t0: Spec, times: Spec, *others: Spec, problem: Problem) -> tuple[Spec]:
        return (make_spec((*times.shape, *y0.shape), y0.dtype),)

    def written_out(self, *operands: Tensor, **params: Any) -> Sequence[Tensor]:
        return [solution(params["problem"], Operands.of(operands))]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents:
        """The tangents are solved for beside the solution, under the same error control."""
        problem, given = plan.params["problem"], Operands.of(operands)
        (of_y0, of_t0, of_times), of_parameters = tangents[:3], tangents[FIRST_PARAMETER:]
        if of_t0 is not None:
            of_y0 = total([of_y0, -of_t0 * problem.slope_at(given.t0, given.y0, given.parameters)])
        pairs = [(x, t) for x, t in zip([given.y0, *given.parameters], [of_y0, *of_parameters]) if t is not None]
        if pairs:
            # `atol` holds for a change of the inputs by their own size, and scales with the tangents.
            size = reduce(
                ops.maximum, (cast((abs(t) / ops.maximum(abs(x), 1)).max(initial=0), FLOAT64) for x, t in pairs)
            )
            wider = given._replace(
                y0=ops.concatenate(given.y0, zeros(given.y0.spec) if of_y0 is None else of_y0, axis=0),
                atol=ops.stop_gradient(ops.concatenate(given.atol, given.atol * size, axis=0)),
                parameters=[*given.parameters, *present(of_parameters)],
            )
            (both,) = self(*wider.flat(), problem=problem.with_tangents(mask_of(of_parameters)))
            ys, moved = dense(both[:, : len(given.y0)]), both[:, len(given.y0) :]
        else:
            (ys,), moved = self(*operands, problem=problem), None
        return [ys], [
            total([moved, None if of_times is None else _slopes(problem, given, ys) * of_times[:, None, None]])
        ]

    def vjp(self, needed: Mask, g: Any, out: Any, *operands: Tensor, problem: Problem) -> Gradients:
        given, chosen = Operands.of(operands), needed[FIRST_PARAMETER:]
        of_y0, of_t0, found = None, None, []
        if any((*needed[:2], *chosen)):
            of_y0, *found = solve_vjp(*operands, *g, problem=problem.differentiated_by(chosen), by=chosen)
        if needed[1]:
            of_t0 = -(of_y0 * problem.slope_at(given.t0, given.y0, given.parameters)).sum()
        of_times = (g[0] * _slopes(problem, given, *out)).sum((1, 2)) if needed[2] else None
        return [of_y0 if needed[0] else None, of_t0, of_times, None, None, *spread(chosen, found)]


class SolveVjp(_OdeOp):
    """From `Operands` and the solution's cotangent, the gradients by `y0` and the parameters that `by` chooses."""

    def infer(self, *specs: Spec, problem: Problem, by: Mask) -> tuple[Spec, ...]:
        return tuple(x.dense for x in compress(specs, _sources(by)))

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return not any(varies[:-1])

    def written_out(self, *operands: Tensor, **params: Any) -> Sequence[Tensor]:
        return gradients(params["problem"], Operands.of(operands[:-1]), operands[-1], params["by"])

    def jvp(self, tangents: Gradients, out: object, *operands: Tensor, problem: Problem, by: Mask) -> Gradients:
        run, sources = _with_tangents(problem, tangents[:-1]), _sources(by)
        _, found = pull_back(run, operands[:-1], sources, [tangents[-1], operands[-1]])
        return tuple(compress(found, sources))

    def vjp(self, needed: Mask, g: Gradients, out: object, *operands: Tensor, problem: Problem, by: Mask) -> Gradients:
        run = _with_tangents(problem, spread(_sources(by), g))
        if not any(needed[:-1]):
            return [*[None] * len(needed[:-1]), run(operands[:-1])[1]]
        outs, found = pull_back(run, operands[:-1], needed[:-1], [None, operands[-1]])
        return [*found, outs[1] if needed[-1] else None]


def _sources(by: Mask) -> Mask:
    return True, *[False] * (FIRST_PARAMETER - 1), *by


def _with_tangents(problem: Problem, tangents: Gradients) -> ListFunction:
    """The function from the operands to the solution and its tangent."""

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        outs, found = push_forward(lambda x: solve(*x, problem=problem), operands, tangents)
        return [*outs, *or_zeros(found, [outs[0].spec], [True])]

    return run


solve, solve_vjp = Solve("solve_ivp", register=False), SolveVjp("solve_ivp gradient", register=False)
