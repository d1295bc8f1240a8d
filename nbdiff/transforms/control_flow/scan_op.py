"""The op behind `scan`. Its gradient is another scan, which runs the other way."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Generic, TypeVar

from nbdiff.autodiff.derived import backward_graph, or_zeros, with_residuals
from nbdiff.core.graph import Graph
from nbdiff.core.masks import mask_of, present, split, spread
from nbdiff.core.op import Gradients, Mask, Params, Plan, WithTangents
from nbdiff.core.parts import uses_parts
from nbdiff.core.protocols import CondOp, ScanOp
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import move_axis, with_batch, zeros
from nbdiff.transforms.control_flow.loops import interleaved, needed_outputs, separated, settled, tangent_body
from nbdiff.transforms.control_flow.regions import Region
from nbdiff.transforms.control_flow.summed_products import with_products_after
from nbdiff.transforms.vmap import batched_graph, example_spec

T = TypeVar("T")


@dataclass
class Parts(Generic[T]):
    """One thing for each operand of a scan, or for each input of its body."""

    carries: list[T]
    sequences: list[T]
    constants: list[T]

    @staticmethod
    def of(values: Sequence[T], params: Params) -> Parts[T]:
        return Parts(*split(values, params["carries"], params["scanned"]))

    def flat(self) -> list[T]:
        return [*self.carries, *self.sequences, *self.constants]


def _branches_over_parts(body: Graph, batched: Mask) -> bool:
    """Whether examples may branch apart around indexing a large array, which in a batch would copy it each time."""
    varying = set(compress(body.inputs, batched))
    for node in body.nodes:
        if isinstance(node.op, CondOp) and node.inputs[0] in varying and any(map(uses_parts, node.params["branches"])):
            return True
        varying.update(() if varying.isdisjoint(node.inputs) else node.outputs)
    return False


class Scan(Region, ScanOp):
    graph_parameter = "body"

    def infer(
        self, *specs: Spec, body: Graph, carries: int, scanned: int, length: int, reverse: bool
    ) -> tuple[Spec, ...]:
        rows = (make_spec((length, *spec.shape), spec.dtype) for spec in body.output_specs[carries:])
        return *body.output_specs[:carries], *rows

    def run(self, operands: Parts[Tensor], body: Graph, length: int, reverse: bool) -> tuple[Tensor, ...]:
        counts = {"carries": len(operands.carries), "scanned": len(operands.sequences)}
        return self(*operands.flat(), body=body, **counts, length=length, reverse=reverse)

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        body, carries = plan.params["body"], plan.params["carries"]
        tracked = settled(body, carries, tracked)
        return *tracked[:carries], *body.flows(tracked)[carries:]

    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        return [(plan.params["body"], settled(plan.params["body"], plan.params["carries"], varies))]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """Also stack each iteration's carries and residuals. The compiler drops those that the gradient ignores."""
        body, carries, scanned = (plan.params[name] for name in ("body", "carries", "scanned"))
        body = with_residuals(body, settled(body, carries, tracked), carries, carries + scanned)
        if missing := [var for var in body.inputs[:carries] if var not in body.outputs[carries:]]:
            body = Graph(body.inputs, [*body.outputs, *missing])
        return Plan(self, plan.specs, {**plan.params, "body": body})

    def vjp(self, needed: Mask, g: Gradients, out: Sequence[Tensor], *operands: Tensor, **params: Any) -> Gradients:
        """The backward scan carries the carries' cotangents and the constants' gradients so far.

        It scans what the body read and made in each iteration, and stacks the gradients of the sequences.
        """
        body, carries = params["body"], params["carries"]
        given, tracked = Parts.of(operands, params), Parts.of(settled(body, carries, needed), params)
        backward, found = backward_graph(body, (*tracked.flat(),), (*tracked.carries, *mask_of(g[carries:])), carries)
        has_gradient = Parts.of(found, params)

        stacked = dict(zip(body.outputs[carries:], out[carries:]))
        history = [stacked[var] for var in body.inputs[:carries]]
        cotangents = or_zeros(g, body.output_specs, tracked.carries)
        sums = [zeros(x.spec) for x in compress(given.constants, has_gradient.constants)]

        # `backward` takes the body's inputs, its stacked outputs, and the cotangents of the carries and of the rows.
        of_body, saved, of_carries, of_rows = split(backward.inputs, len(operands), len(out) - carries, len(cotangents))
        inputs = Parts.of(of_body, params)
        by_iteration = zip(
            [*inputs.carries, *inputs.sequences, *saved, *of_rows],
            [*history, *given.sequences, *out[carries:], *present(g[carries:])],
        )
        scanned = {var: values for var, values in by_iteration if var in backward.used}

        def iteration(*values: Tensor) -> list[Tensor]:
            arriving, so_far, rows, constants = split(values, len(cotangents), len(sums), len(scanned))
            known = dict(zip([*of_carries, *scanned, *inputs.constants], [*arriving, *rows, *constants]))
            gradients = Parts.of(spread(found, backward.replay([known.get(var) for var in backward.inputs])), params)
            return [
                *or_zeros(gradients.carries, body.input_specs, tracked.carries),
                *map(operator.add, so_far, present(gradients.constants)),
                *present(gradients.sequences),
            ]

        reversed_operands = Parts([*cotangents, *sums], list(scanned.values()), given.constants)
        specs = Parts(
            [x.spec for x in reversed_operands.carries],
            list(map(example_spec, reversed_operands.sequences)),
            [var.spec for var in inputs.constants],
        )
        reversed_body = backward.memo("scan", lambda: trace(iteration, specs.flat()))
        results = self.run(reversed_operands, reversed_body, params["length"], not params["reverse"])
        cotangents, sums, stacks = split(results, len(cotangents), len(sums))
        gradients = Parts(
            spread(tracked.carries, cotangents),
            spread(has_gradient.sequences, stacks),
            spread(has_gradient.constants, sums),
        )
        return [gradient if wanted else None for gradient, wanted in zip(gradients.flat(), needed)]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents:
        body, carries, scanned = (plan.params[name] for name in ("body", "carries", "scanned"))
        tracked, flows = settled(body, carries, mask_of(tangents)), self.flows(plan, mask_of(tangents))
        changed = {
            "body": tangent_body(body, tracked, flows, carries, scanned),
            "carries": carries + sum(tracked[:carries]),
            "scanned": scanned + sum(tracked[carries : carries + scanned]),
        }
        inputs = interleaved(operands, or_zeros(tangents, plan.specs, tracked), tracked, carries, scanned)
        return separated(self(*inputs, **plan.params | changed), flows, carries)

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Any:
        carries, scanned = params["carries"], params["scanned"]
        if _branches_over_parts(params["body"], (*[True] * carries, *batched[carries:])):
            return NotImplemented
        state, sequences, constants = split(list(zip(operands, batched)), carries, scanned)
        results = self(
            *(with_batch(x, is_batched, size) for x, is_batched in state),
            *(move_axis(x, 0, 1) if is_batched else x for x, is_batched in sequences),
            *(x for x, _ in constants),
            **params | {"body": batched_graph(params["body"], size, (*[True] * carries, *batched[carries:]))},
        )
        return *results[:carries], *(move_axis(x, 1, 0) for x in results[carries:])

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> list[Tensor] | None:
        return with_products_after(operands, params)

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], params: Params) -> Gradients | None:
        body, carries, scanned = (params[name] for name in ("body", "carries", "scanned"))
        kept = needed_outputs(body, carries, used)
        read = Graph(body.inputs, compress(body.outputs, kept)).used
        inputs = [*kept[:carries], *(var in read for var in body.inputs[carries:])]
        if all(kept) and all(inputs):
            return None
        changed = {
            "body": Graph(compress(body.inputs, inputs), compress(body.outputs, kept)),
            "carries": sum(kept[:carries]),
            "scanned": sum(inputs[carries : carries + scanned]),
        }
        return spread(kept, self(*compress(operands, inputs), **params | changed))


scan = Scan("scan")
