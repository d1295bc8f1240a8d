"""The loop ops and their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from nbdiff.autodiff.derived import backward_graph, or_zeros, pull_back, push_forward, with_residuals
from nbdiff.core.graph import Graph
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, Plan
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import move_axis, total, with_batch, zeros
from nbdiff.transforms.control_flow.regions import RegionOp, tangent_graph
from nbdiff.transforms.vmap import batched_graph, example_spec


def _split(values: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Consecutive parts of the given lengths, and then the rest."""
    parts, start = [], 0
    for count in counts:
        parts.append(list(values[start : start + count]))
        start += count
    return [*parts, list(values[start:])]


def _settled(body: Graph, carries: int, tracked: Mask) -> Mask:
    """`tracked`, and the carries that come to depend on those inputs in some round."""
    while True:
        reached = (*(old or new for old, new in zip(tracked, body.flows(tracked)[:carries])), *tracked[carries:])
        if reached == tracked:
            return tracked
        tracked = reached


def _interleaved(values: Sequence[Any], tangents: Sequence[Any], given: Mask, *counts: int) -> list[Any]:
    """Each part of the values, followed by its tangents. Only those that are `given` have one."""
    parts = zip(_split(values, *counts), _split(spread(given, tangents), *counts))
    return [x for part, extra in parts for x in (*part, *(t for t in extra if t is not None))]


def _separated(results: Sequence[Tensor], flows: Mask, carries: int) -> tuple[tuple[Tensor, ...], Gradients]:
    """The inverse of `_interleaved`, for the results of a loop."""
    state, of_state, stacked, of_stacked = _split(results, carries, sum(flows[:carries]), len(flows) - carries)
    return (*state, *stacked), spread(flows, [*of_state, *of_stacked])


def _tangent_body(body: Graph, live: Mask, flows: Mask, carries: int, *counts: int) -> Graph:
    def make() -> Graph:
        graph = tangent_graph(body, live, flows)
        (inputs, of_inputs), (outs, of_outs) = _split(graph.inputs, len(live)), _split(graph.outputs, len(flows))
        inputs = _interleaved(inputs, of_inputs, live, carries, *counts)
        return Graph(inputs, _interleaved(outs, of_outs, flows, carries))

    return body.memo(("tangent body", live, flows), make)


class Scan(RegionOp):
    """Operands are `(*carries, *sequences, *constants)`. The body maps one round's to `(*carries, *rows)`."""

    graph_parameter = "body"

    def infer(self, *specs: Spec, body: Graph, carries: int, scanned: int, length: int, reverse: bool) -> Any:
        rows = (make_spec((length, *spec.shape), spec.dtype) for spec in body.output_specs[carries:])
        return *body.output_specs[:carries], *rows

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        body, carries = plan.params["body"], plan.params["carries"]
        live = _settled(body, carries, tracked)
        return *live[:carries], *body.flows(live)[carries:]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """Also stack each round's carries and residuals. The compiler drops those that the backward pass ignores."""
        body, carries, scanned = (plan.params[name] for name in ("body", "carries", "scanned"))
        body = with_residuals(body, _settled(body, carries, tracked), carries, carries + scanned)
        if missing := [var for var in body.inputs[:carries] if var not in body.outputs[carries:]]:
            body = Graph(body.inputs, [*body.outputs, *missing])
        return Plan(self, plan.specs, {**plan.params, "body": body})

    def vjp(self, needed: Mask, g: Gradients, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        body, carries, scanned = (params[name] for name in ("body", "carries", "scanned"))
        live, rows = _settled(body, carries, needed), list(out[carries:])
        _, sequences, constants = _split(operands, carries, scanned)
        backward, found = backward_graph(body, live, (*live[:carries], *mask_of(g[carries:])), carries)
        _, of_sequences, of_constants = _split(found, carries, scanned)
        state = or_zeros(g, body.output_specs, live[:carries])
        totals = [zeros(x._spec) for x in compress(constants, of_constants)]
        history = [rows[body.outputs.index(var, carries) - carries] for var in body.inputs[:carries]]
        stacked = [*history, *sequences, *rows, *present(g[carries:])]
        backward_inputs = _split(backward.inputs, carries + scanned, len(constants), len(rows), len(state))
        used = [var in backward.used for var in (*backward_inputs[0], *backward_inputs[2], *backward_inputs[4])]

        def step(*values: Tensor) -> list[Any]:
            cotangents, sums, current, fixed = _split(values, len(state), len(totals), sum(used))
            inputs, saved, seeds = _split(spread(used, current), carries + scanned, len(rows))
            gradients = spread(found, backward.replay([*inputs, *fixed, *saved, *cotangents, *seeds]))
            of_state, of_row, of_fixed = _split(gradients, carries, scanned)
            sums = [total(pair) for pair in zip(sums, present(of_fixed))]
            return [*or_zeros(of_state, body.input_specs, live[:carries]), *sums, *present(of_row)]

        stacked = list(compress(stacked, used))
        specs = [
            *(x._spec for x in (*state, *totals)),
            *map(example_spec, stacked),
            *body.input_specs[carries + scanned :],
        ]
        changed = {
            "body": backward.memo("scan", lambda: trace(step, specs)),
            "carries": len(state) + len(totals),
            "scanned": len(stacked),
            "reverse": not params["reverse"],
        }
        results = self(*state, *totals, *stacked, *constants, **params | changed)
        state, totals, stacked = _split(results, len(state), len(totals))
        gradients = [*spread(live[:carries], state), *spread(of_sequences, stacked), *spread(of_constants, totals)]
        return [gradient if wanted else None for gradient, wanted in zip(gradients, needed)]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> Any:
        body, carries, scanned = (plan.params[name] for name in ("body", "carries", "scanned"))
        live, flows = _settled(body, carries, mask_of(tangents)), self.flows(plan, mask_of(tangents))
        changed = {
            "body": _tangent_body(body, live, flows, carries, scanned),
            "carries": carries + sum(live[:carries]),
            "scanned": scanned + sum(live[carries : carries + scanned]),
        }
        inputs = _interleaved(operands, or_zeros(tangents, plan.specs, live), live, carries, scanned)
        return _separated(self(*inputs, **plan.params | changed), flows, carries)

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Any:
        carries, scanned = params["carries"], params["scanned"]
        state, sequences, constants = _split(list(zip(operands, batched)), carries, scanned)
        results = self(
            *(with_batch(x, is_batched, size) for x, is_batched in state),
            *(move_axis(x, 0, 1) if is_batched else x for x, is_batched in sequences),
            *(x for x, _ in constants),
            **params | {"body": batched_graph(params["body"], size, (*[True] * carries, *batched[carries:]))},
        )
        return *results[:carries], *(move_axis(x, 1, 0) for x in results[carries:])

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], **params: Any) -> Any:
        body, carries, scanned = (params[name] for name in ("body", "carries", "scanned"))
        kept = list(used)
        while True:  # a carry is needed if a needed output reads it
            read = Graph(body.inputs, compress(body.outputs, kept)).used
            if not (missing := [i for i in range(carries) if body.inputs[i] in read and not kept[i]]):
                break
            kept = [wanted or i in missing for i, wanted in enumerate(kept)]
        inputs = [*kept[:carries], *(var in read for var in body.inputs[carries:])]
        if all(kept) and all(inputs):
            return None
        changed = {
            "body": Graph(compress(body.inputs, inputs), compress(body.outputs, kept)),
            "carries": sum(kept[:carries]),
            "scanned": sum(inputs[carries : carries + scanned]),
        }
        return spread(kept, self(*compress(operands, inputs), **params | changed))


class While(RegionOp):
    """Operands are `(*carries, *constants)`. `body` maps them to new carries for as long as `test` holds."""

    graph_parameter = "body"

    def infer(self, *specs: Spec, test: Graph, body: Graph) -> tuple[Spec, ...]:
        return body.output_specs

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        return _settled(plan.params["body"], len(plan.results), tracked)[: len(plan.results)]

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> Any:
        test, body, carries = plan.params["test"], plan.params["body"], len(plan.results)
        live = _settled(body, carries, mask_of(tangents))
        wider = _tangent_body(body, live, live[:carries], carries)
        primal = _interleaved([True] * len(live), [False] * sum(live), live, carries)
        wider_test = wider.memo(
            "test", lambda: trace(lambda *x: test.replay(list(compress(x, primal))), wider.input_specs)
        )
        inputs = _interleaved(operands, or_zeros(tangents, plan.specs, live), live, carries)
        return _separated(self(*inputs, test=wider_test, body=wider), live[:carries], carries)

    def vjp(self, needed: Mask, g: Gradients, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        body, carries = params["body"], len(g)
        live = _settled(body, carries, needed)

        def back(*values: Tensor) -> list[Any]:
            inputs, cotangents, sums = _split(values, len(live), sum(live[:carries]))
            _, gradients = pull_back(body.replay, inputs, live, spread(live[:carries], cotangents))
            sums = [total(pair) for pair in zip(sums, compress(gradients[carries:], live[carries:]))]
            return [*or_zeros(gradients, body.input_specs, live[:carries]), *sums]

        specs = [*body.input_specs, *(spec.dense for spec in compress(body.input_specs, live))]
        graph = body.memo(("back", live), lambda: trace(back, specs))
        results = while_vjp(*operands, *or_zeros(g, body.output_specs, live[:carries]), **params, back=graph, live=live)
        return [gradient if wanted else None for gradient, wanted in zip(spread(live, results), needed)]


class WhileVjp(RegionOp):
    """The gradient of a while loop by its `live` operands, given the loop's operands and its results' cotangents.

    The history of the loop, whose length is known only at run time, never leaves this op. Its own derivatives need
    no history of histories: both are gradients of the loop that also carries tangents, which is another while loop.
    """

    graph_parameter = "back"

    def infer(self, *specs: Spec, test: Graph, body: Graph, back: Graph, live: Mask) -> tuple[Spec, ...]:
        return back.output_specs

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    @staticmethod
    def _with_tangents(tangents: Gradients, test: Graph, body: Graph, live: Mask, **_: Any) -> Callable[..., Any]:
        """The function from the loop's operands to its live results, followed by their tangents."""

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            outs, found = push_forward(lambda x: while_loop(*x, test=test, body=body), inputs, tangents)
            return [*compress(outs, live), *or_zeros(found, body.output_specs, live)]

        return run

    def jvp(self, tangents: Gradients, out: Any, *operands: Tensor, **params: Any) -> Any:
        live = params["live"]
        (inputs, cotangents), (of_inputs, of_cotangents) = _split(operands, len(live)), _split(tangents, len(live))
        _, gradients = pull_back(self._with_tangents(of_inputs, **params), inputs, live, [*of_cotangents, *cotangents])
        return tuple(compress(gradients, live))

    def vjp(self, needed: Mask, g: Gradients, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        live = params["live"]
        inputs, cotangents = _split(operands, len(live))
        loop = self._with_tangents(spread(live, g), **params)
        outs, gradients = pull_back(loop, inputs, needed[: len(live)], [*[None] * len(cotangents), *cotangents])
        return [*gradients, *(x if wanted else None for x, wanted in zip(outs[len(cotangents) :], needed[len(live) :]))]


scan = Scan("scan")
while_loop = While("while")
while_vjp = WhileVjp("while_vjp")
