"""Graphs derived from a graph by replaying it under a tape or an accumulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress

from nbdiff.autodiff.recording import Recording
from nbdiff.autodiff.tangents import Tangents
from nbdiff.core.errors import GradientError
from nbdiff.core.graph import Graph, Var
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, ops
from nbdiff.core.parts import parts_read
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import Tracer
from nbdiff.kernels.toolkit.rule_helpers import zeros

ListFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def or_zeros(values: Gradients, specs: Sequence[Spec], wanted: Sequence[bool]) -> list[Tensor]:
    return [zeros(spec) if value is None else value for value, spec in compress(zip(values, specs), wanted)]


def renamed(x: Tensor) -> Tensor:
    """The same value as a new one for recorders. A Python scalar stays weak."""
    return ops.weaken(x) if x.spec.weak else ops.alias(x)


def _distinct(inputs: Sequence[Tensor], chosen: Sequence[object]) -> list[Tensor]:
    """The inputs, with a value of its own for each chosen one, so that no other use counts towards its derivative."""
    return [renamed(x) if wanted else x for x, wanted in zip(inputs, chosen)]


def push_forward(
    function: ListFunction, inputs: Sequence[Tensor], tangents: Gradients
) -> tuple[Sequence[Tensor], Gradients]:
    """The results of `function(inputs)`, and their tangents."""
    inputs = _distinct(inputs, mask_of(tangents))
    with Tangents(list(compress(inputs, mask_of(tangents))), present(tangents)) as carried:
        outs = list(function(inputs))
    return outs, [carried.of(out) for out in outs]


def pull_back(
    function: ListFunction, inputs: Sequence[Tensor], needed: Mask, cotangents: Gradients
) -> tuple[Sequence[Tensor], Gradients]:
    """The results of `function(inputs)`, and the gradients of the needed inputs."""
    inputs = _distinct(inputs, needed)
    sources = list(compress(inputs, needed))
    with Recording(sources) as tape:
        outs = function(inputs)
    return outs, spread(needed, tape.backward(outs, cotangents, sources, release=True))


def _joint(graph: Graph, needed: Mask, given: Mask) -> tuple[Graph, list[Var], list[Var | None], Tracer]:
    """The forward pass again, and the cotangents and gradients of a backward pass that continues it."""
    with under(EAGER), Tracer() as tracer:
        inputs = [tracer.new_input(spec) for spec in graph.input_specs]
        cotangents = [tracer.new_input(spec) for spec in compress(graph.output_specs, given)]
        outs, gradients = pull_back(graph.replay, inputs, needed, spread(given, cotangents))
        forward = Graph([x.payload for x in inputs], map(tracer.var, outs))
        return (
            forward,
            [g.payload for g in cotangents],
            [None if g is None else tracer.var(g) for g in gradients],
            tracer,
        )


def backward_graph(graph: Graph, needed: Mask, given: Mask, first_saved: int = 0) -> tuple[Graph, Mask]:
    """A graph from `(*inputs, *outputs[first_saved:], *given cotangents)` to gradients, and which inputs get one.

    What it needs of the forward pass and is not among those outputs, it computes again.
    """

    def make() -> tuple[Graph, Mask]:
        forward, cotangents, gradients, tracer = _joint(graph, needed, given)
        saved, seen = [], set(forward.inputs)
        for var in forward.outputs[first_saved:]:
            saved.append(Var(var.spec.dense, tracer) if var in seen or var.node is None or var.spec.weak else var)
            seen.add(var)
        return Graph([*forward.inputs, *saved, *cotangents], filter(None, gradients)), mask_of(gradients)

    return graph.memo(("backward", needed, given, first_saved), make)


def _program_order(var: Var) -> tuple[int, int]:
    assert var.node is not None
    return var.node.order, var.node.outputs.index(var)


def with_parts(graph: Graph, tracked: Mask) -> Graph:
    """The graph with more outputs: the small parts of large arrays that its backward pass reads."""
    try:
        forward, cotangents, gradients, _ = _joint(graph, tracked, graph.flows(tracked))
    except GradientError:  # raised again if somebody asks for that gradient
        return graph
    parts = [var for var in parts_read(forward.nodes, forward.inputs) if var not in forward.outputs]
    read = Graph([*forward.inputs, *forward.outputs, *parts, *cotangents], filter(None, gradients)).used
    return Graph(forward.inputs, [*forward.outputs, *extra]) if (extra := [x for x in parts if x in read]) else graph


def with_residuals(graph: Graph, tracked: Mask, first_saved: int = 0, varying: int | None = None) -> Graph:
    """The graph with more outputs: what its backward pass needs and could not cheaply compute again.

    Values that depend on none of the first `varying` inputs are never saved. The first `first_saved` inputs are a
    loop's carries, so a small part of one is saved in place of the whole.
    """
    try:
        forward, _, gradients, _ = _joint(graph, tracked, graph.flows(tracked))
    except GradientError:  # raised again if somebody asks for that gradient
        return graph
    early = set(forward.nodes)
    late = [node for node in Graph(forward.inputs, filter(None, gradients)).nodes if node not in early]
    read = {var for node in late for var in node.inputs}.union(filter(None, gradients))
    moving, saved = set(forward.inputs[:varying]), dict.fromkeys(forward.outputs[first_saved:])
    needs: dict[Var, set[Var]] = {}  # what has to be saved for each value to be available
    parts = set(parts_read(forward.nodes, forward.inputs[:first_saved]))
    for node in forward.nodes:
        if moving.isdisjoint(node.inputs) and varying is not None:
            continue
        moving.update(node.outputs)
        upstream = {x for var in node.inputs for x in needs.get(var, ()) if x not in saved}
        for var in node.outputs:
            upstream_bytes = sum(x.spec.nbytes for x in upstream)
            smaller = upstream_bytes <= var.spec.nbytes if node.op.aliases else upstream_bytes < var.spec.nbytes
            needs[var] = (
                upstream if node.op.cheap and var not in parts and (smaller or not upstream or var.spec.weak) else {var}
            )
            if var in read:
                saved.update(dict.fromkeys(sorted(needs[var], key=_program_order)))
    known = set(forward.outputs[first_saved:])
    extra = [var for var in saved if var not in known]
    return Graph(forward.inputs, [*forward.outputs, *extra]) if extra else graph
