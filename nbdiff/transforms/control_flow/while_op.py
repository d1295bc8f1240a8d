"""The op behind `while_loop`, and the op for its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

from nbdiff.autodiff.derived import ListFunction, or_zeros, pull_back, push_forward
from nbdiff.core.graph import Graph
from nbdiff.core.masks import mask_of, present, split, spread
from nbdiff.core.op import Gradients, Mask, Params, Plan, WithTangents
from nbdiff.core.parts import parts_read
from nbdiff.core.protocols import WhileOp, WhileVjpOp
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import total
from nbdiff.transforms.control_flow.loops import interleaved, needed_outputs, separated, settled, tangent_body
from nbdiff.transforms.control_flow.regions import Region


def _step_and_back(test: Graph, body: Graph, tracked: Mask) -> tuple[Graph, Graph]:
    """The `step` and `back` of a `WhileVjpOp`."""
    carries, count = len(body.outputs), len(body.inputs)

    def both(*values: Tensor) -> list[Tensor]:
        inputs, cotangents, sums = split(values, count, sum(tracked[:carries]))
        outs, gradients = pull_back(body.replay, inputs, tracked, spread(tracked[:carries], cotangents))
        sums = present(map(total, zip(sums, compress(gradients[carries:], tracked[carries:]))))
        return [*outs, *or_zeros(gradients, body.input_specs, tracked[:carries]), *sums]

    joint = trace(both, [*body.input_specs, *(spec.dense for spec in compress(body.input_specs, tracked))])
    inputs, (state, gradients) = joint.inputs[:count], split(joint.outputs, carries)
    parts = parts_read(Graph(inputs, state).nodes, inputs[:carries])
    parts = list(filter(Graph([*joint.inputs, *parts], gradients).used.__contains__, parts))
    # The second run leaves out the carries that the gradient does not need, and so repeats no print.
    read = Graph(joint.inputs, gradients).used
    wanted = [var in read or own in test.used for var, own in zip(inputs[:carries], test.inputs)]
    state = [new if kept else old for new, old, kept in zip(state, inputs, needed_outputs(body, carries, wanted))]
    return Graph(inputs, [*state, *parts]), Graph([*joint.inputs, *parts], gradients)


class While(Region, WhileOp):
    graph_parameter = "body"

    def infer(self, *specs: Spec, test: Graph, body: Graph) -> tuple[Spec, ...]:
        return body.output_specs

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        return settled(plan.params["body"], len(plan.results), tracked)[: len(plan.results)]

    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        """The test counts too: a loop that iterates until the varying values converge is not linear in them."""
        varies = settled(plan.params["body"], len(plan.results), varies)
        return [(plan.params["body"], varies), (plan.params["test"], varies)]

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents:
        test, body, carries = plan.params["test"], plan.params["body"], len(plan.results)
        tracked = settled(body, carries, mask_of(tangents))
        wider = tangent_body(body, tracked, tracked[:carries], carries)
        primal = interleaved([True] * len(tracked), [False] * sum(tracked), tracked, carries)
        wider_test = wider.memo(
            "test", lambda: trace(lambda *x: test.replay(list(compress(x, primal))), wider.input_specs)
        )
        inputs = interleaved(operands, or_zeros(tangents, plan.specs, tracked), tracked, carries)
        return separated(self(*inputs, test=wider_test, body=wider), tracked[:carries], carries)

    def vjp(self, needed: Mask, g: Gradients, out: object, *operands: Tensor, **params: Any) -> Gradients:
        body, carries = params["body"], len(g)
        tracked = settled(body, carries, needed)

        step, back = body.memo(("back", tracked), lambda: _step_and_back(params["test"], body, tracked))
        cotangents = or_zeros(g, body.output_specs, tracked[:carries])
        results = while_vjp(*operands, *cotangents, **params, step=step, back=back, tracked=tracked)
        return [gradient if wanted else None for gradient, wanted in zip(spread(tracked, results), needed)]

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], params: Params) -> Gradients | None:
        test, body = params["test"], params["body"]
        kept = needed_outputs(body, len(used), [wanted or var in test.used for wanted, var in zip(used, test.inputs)])
        if all(kept):
            return None
        inputs = [*kept, *[True] * (len(operands) - len(kept))]
        test = Graph(compress(test.inputs, inputs), test.outputs)
        body = Graph(compress(body.inputs, inputs), compress(body.outputs, kept))
        return spread(kept, self(*compress(operands, inputs), test=test, body=body))


class WhileVjp(Region, WhileVjpOp):
    """The gradient of a while loop by its `tracked` operands, given the loop's operands and its results' cotangents.

    The history of the loop, whose length is known only at run time, never leaves this op. Its own derivatives need
    no history of histories: both are gradients of the loop that also carries tangents, which is another while loop.
    """

    graph_parameter = "back"

    def infer(self, *specs: Spec, back: Graph, **params: object) -> tuple[Spec, ...]:
        return back.output_specs

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        body, back = plan.params["body"], plan.params["back"]
        of_loop = settled(body, len(body.outputs), varies[: len(body.inputs)])
        of_back = *of_loop, *[True] * len(back.outputs), *plan.params["step"].flows(of_loop)[len(body.outputs) :]
        return [(plan.params["test"], of_loop), (body, of_loop), (back, of_back)]

    @staticmethod
    def _with_tangents(tangents: Gradients, test: Graph, body: Graph, tracked: Mask, **_: object) -> ListFunction:
        """The function from the loop's operands to its tracked results, followed by their tangents."""

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            outs, found = push_forward(lambda x: while_loop(*x, test=test, body=body), inputs, tangents)
            return [*compress(outs, tracked), *or_zeros(found, body.output_specs, tracked)]

        return run

    def jvp(self, tangents: Gradients, out: object, *operands: Tensor, **params: Any) -> Gradients:
        tracked = params["tracked"]
        (inputs, cotangents), (of_inputs, of_cotangents) = split(operands, len(tracked)), split(tangents, len(tracked))
        _, gradients = pull_back(
            self._with_tangents(of_inputs, **params), inputs, tracked, [*of_cotangents, *cotangents]
        )
        return tuple(compress(gradients, tracked))

    def vjp(self, needed: Mask, g: Gradients, out: object, *operands: Tensor, **params: Any) -> Gradients:
        tracked = params["tracked"]
        inputs, cotangents = split(operands, len(tracked))
        loop = self._with_tangents(spread(tracked, g), **params)
        outs, gradients = pull_back(loop, inputs, needed[: len(tracked)], [*[None] * len(cotangents), *cotangents])
        return [
            *gradients,
            *(x if wanted else None for x, wanted in zip(outs[len(cotangents) :], needed[len(tracked) :])),
        ]


while_loop = While("while")
while_vjp = WhileVjp("while_vjp")
