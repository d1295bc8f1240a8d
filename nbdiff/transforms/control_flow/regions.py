"""Ops that hold graphs: a compiled call, a recomputed one, and a branch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

from nbdiff.autodiff.derived import backward_graph, or_zeros, pull_back, push_forward, with_parts, with_residuals
from nbdiff.compiler.simplify import pruned, replay_pruned, simplify
from nbdiff.core.graph import Graph, Node
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, Params, Plan, Plans, Runner, WithTangents, ops
from nbdiff.core.parts import updated_input
from nbdiff.core.protocols import CondOp, RegionOp
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import aligned, with_batch, zeros
from nbdiff.transforms.vmap import batched_graph, replay_batched


class Region(RegionOp):
    """Its rules build other graphs, so they run as they are, and may read every operand and result."""

    cut_reason = "is a traced function: run it without jit to see what cuts the path inside"
    graph_parameter = "graph"

    def plan_cache(self, params: Params) -> Plans:
        graph = params[self.graph_parameter]
        return (graph[0] if isinstance(graph, tuple) else graph).derived.setdefault(self, {})

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs) + len(plan.results))


def tangent_graph(graph: Graph, given: Mask, wanted: Mask) -> Graph:
    """A graph from `(*inputs, *given tangents)` to `(*outputs, *wanted tangents)`."""

    def run(*values: Tensor) -> list[Tensor]:
        outs, tangents = push_forward(graph.replay, values[: len(given)], spread(given, values[len(given) :]))
        return [*outs, *or_zeros(tangents, graph.output_specs, wanted)]

    specs = [*graph.input_specs, *(spec.dense for spec in compress(graph.input_specs, given))]
    return graph.memo(("tangent", given, wanted), lambda: trace(run, specs))


def _without_unused_inputs(graph: Graph, operands: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    used = [var in graph.used for var in graph.inputs]
    smaller = graph.memo("used inputs", lambda: Graph(compress(graph.inputs, used), graph.outputs))
    return smaller, list(compress(operands, used))


class Call(Region):
    """A `jit` function, as the tapes and accumulators outside it see it."""

    def infer(self, *specs: Spec, graph: Graph) -> tuple[Spec, ...]:
        return graph.output_specs

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        graph = plan.params["graph"]
        return graph.memo(("flows", tracked), lambda: graph.flows(tracked))

    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        return [(plan.params["graph"], varies)]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        return Plan(self, plan.specs, {"graph": with_residuals(plan.params["graph"], tracked)})

    def vjp(self, needed: Mask, g: Gradients, out: Sequence[Tensor], *operands: Tensor, graph: Graph) -> Gradients:
        backward, found = backward_graph(graph, needed, mask_of(g))
        backward, inputs = _without_unused_inputs(backward, [*operands, *out, *present(g)])
        return spread(found, self(*inputs, graph=backward) if any(found) else ())

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents:
        given, count = mask_of(tangents), len(plan.results)
        flows = self.flows(plan, given)
        results = self(*operands, *present(tangents), graph=tangent_graph(plan.params["graph"], given, flows))
        return results[:count], spread(flows, results[count:])

    def batch(self, size: int, batched: Mask, *operands: Tensor, graph: Graph) -> Sequence[Tensor]:
        return self(*operands, graph=batched_graph(graph, size, batched))

    def simplify(self, specialised: bool, *operands: Tensor, graph: Graph) -> Sequence[Tensor]:
        return tuple(ops.alias(out) for out in replay_pruned(graph, operands))


class FusedCall(Call):
    """One of our own functions of many ops, in eager code. Like any eager op, it has one program for all shapes."""

    specialised = False

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        backward, _ = backward_graph(plan.params["graph"], tracked, self.flows(plan, tracked))
        return [i for i in super().reads(plan, tracked) if backward.inputs[i] in backward.used]


@cache
def fused_call(name: str) -> FusedCall:
    return FusedCall(name, register=False)


class Recompute(Call):
    """A function whose backward pass runs it again, so that nothing but its inputs is saved."""

    def runner(self, plan: Plan) -> Runner:
        def run(*operands: Tensor) -> tuple[Tensor, ...]:
            with under(EAGER):
                return tuple(ops.alias(out) for out in plan.params["graph"].replay(operands))

        return run

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        return plan

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    def vjp(self, needed: Mask, g: Gradients, out: Sequence[Tensor], *operands: Tensor, graph: Graph) -> Gradients:
        token = object()
        inputs = [ops.barrier(x, token=token) if x.ndim else x for x in operands]
        given = mask_of(g)
        wanted = graph.memo(("pruned", given), lambda: pruned(Graph(graph.inputs, compress(graph.outputs, given))))
        return pull_back(wanted.replay, inputs, needed, present(g))[1]


class Cond(Region, CondOp):
    """`branches[0](*inputs) if predicate else branches[1](*inputs)`.

    The backward pass runs the branch again, from its inputs and from the small parts that it has read of large ones.
    """

    graph_parameter = "branches"

    def infer(self, predicate: Spec, *inputs: Spec, branches: tuple[Graph, Graph]) -> tuple[Spec, ...]:
        return branches[0].output_specs

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        return tuple(map(any, zip(*(graph.flows(tracked[1:]) for graph in plan.params["branches"]))))

    def inner_graphs(self, plan: Plan, varies: Mask) -> list[tuple[Graph, Mask]]:
        return [(graph, varies[1:]) for graph in plan.params["branches"]]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """Each branch gives its own parts, and zeros for the other's."""
        count, longer = len(plan.results), [with_parts(graph, tracked[1:]) for graph in plan.params["branches"]]
        if all(len(graph.outputs) == count for graph in longer):
            return plan

        def run(own: int, *inputs: Tensor) -> list[Tensor]:
            outs = longer[own].replay(inputs)
            parts = [outs[count:] if i == own else map(zeros, x.output_specs[count:]) for i, x in enumerate(longer)]
            return [*outs[:count], *parts[0], *parts[1]]

        branches = tuple(trace(partial(run, i), graph.input_specs) for i, graph in enumerate(longer))
        return Plan(self, plan.specs, {"branches": branches})

    def vjp(
        self, needed: Mask, g: Gradients, out: Sequence[Tensor], *operands: Tensor, branches: Sequence[Graph]
    ) -> Gradients:
        given, values = mask_of(g), [*operands[1:], *out, *present(g)]

        def backward(graph: Graph) -> Graph:
            sparse, found = backward_graph(graph, needed[1:], given)
            run = lambda *values: or_zeros(spread(found, sparse.replay(values)), graph.input_specs, needed[1:])
            return sparse.memo("with zeros", lambda: trace(run, sparse.input_specs))

        graphs = list(map(backward, branches))
        used = tuple(any(graph.inputs[i] in graph.used for graph in graphs) for i in range(len(values)))
        smaller = tuple(x.memo(used, partial(Graph, compress(x.inputs, used), x.outputs)) for x in graphs)
        return spread(needed, self(operands[0], *compress(values, used), branches=smaller))

    def added_onto(self, total: Tensor, node: Node, result: int) -> Tensor | None:
        """Where each branch adds a little to zeros, it can add that to the total."""

        def run(graph: Graph, *inputs: Tensor) -> list[Tensor]:
            return [inputs[-1] + Graph(graph.inputs, [graph.outputs[result]]).replay(inputs[:-1])[0]]

        branches = [
            simplify(trace(partial(run, graph), [*graph.input_specs, total.spec.dense]), True)
            for graph in node.params["branches"]
        ]
        if any(updated_input(graph, graph.outputs[0]) != len(graph.inputs) - 1 for graph in branches):
            return None
        return self(*(var.as_tensor() for var in node.inputs), total, branches=tuple(branches))[0]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents:
        given, count = mask_of(tangents), len(plan.results)
        flows = self.flows(plan, given)
        branches = tuple(tangent_graph(graph, given[1:], flows) for graph in plan.params["branches"])
        results = self(*operands, *present(tangents), branches=branches)
        return results[:count], spread(flows, results[count:])

    def batch(self, size: int, batched: Mask, *operands: Tensor, branches: Sequence[Graph]) -> Any:
        predicate, *inputs = operands
        if not batched[0]:
            return self(*operands, branches=tuple(batched_graph(graph, size, batched[1:]) for graph in branches))
        # Both branches may run for every example only if the wrong one can neither fail nor spread a NaN.
        if not all(node.op.cannot_fail and node.op.confines_nan for graph in branches for node in graph.nodes):
            return NotImplemented
        sides = [
            [with_batch(x, varies, size) for x, varies in zip(*replay_batched(graph, size, batched[1:], inputs))]
            for graph in branches
        ]
        return tuple(ops.where(aligned(predicate, True, x.ndim - 1), x, y) for x, y in zip(*sides))

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], params: Params) -> Gradients | None:
        if all(used):
            return None
        branches = tuple(Graph(graph.inputs, compress(graph.outputs, used)) for graph in params["branches"])
        return spread(used, self(*operands, branches=branches))


call = Call("call")
Recompute("recompute")
Cond("cond")
