"""What the two loop ops share: finding the carries that have a derivative, and carrying tangents beside them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import compress
from typing import TypeVar

from nbdiff.core.graph import Graph
from nbdiff.core.masks import split, spread
from nbdiff.core.op import Mask, WithTangents
from nbdiff.core.tensor import Tensor
from nbdiff.transforms.control_flow.regions import tangent_graph

T = TypeVar("T")


def settled(body: Graph, carries: int, tracked: Mask) -> Mask:
    """`tracked`, and the carries that come to depend on those inputs in some iteration."""
    for _ in range(carries):  # each pass but the last finds at least one more
        reached = (*map(operator.or_, tracked, body.flows(tracked)[:carries]), *tracked[carries:])
        if reached == tracked:
            break
        tracked = reached
    return tracked


def needed_outputs(body: Graph, carries: int, wanted: Sequence[bool]) -> list[bool]:
    """The `wanted` outputs, and the carries that the body reads to compute them."""
    kept = list(wanted)
    for _ in range(carries):  # each pass but the last finds at least one more
        read = Graph(body.inputs, compress(body.outputs, kept)).used
        if (more := [is_kept or var in read for is_kept, var in zip(kept[:carries], body.inputs)]) == kept[:carries]:
            break
        kept[:carries] = more
    return kept


def interleaved(values: Sequence[T], tangents: Sequence[T], given: Mask, *counts: int) -> list[T]:
    """Each part of the values, followed by its tangents. Only those that are `given` have one."""
    parts = zip(split(values, *counts), split(spread(given, tangents), *counts))
    return [x for part, extra in parts for x in (*part, *(t for t in extra if t is not None))]


def separated(results: Sequence[Tensor], flows: Mask, carries: int) -> WithTangents:
    """The inverse of `interleaved`, for the results of a loop."""
    state, of_state, stacked, of_stacked = split(results, carries, sum(flows[:carries]), len(flows) - carries)
    return (*state, *stacked), spread(flows, [*of_state, *of_stacked])


def tangent_body(body: Graph, tracked: Mask, flows: Mask, carries: int, *counts: int) -> Graph:
    def make() -> Graph:
        graph = tangent_graph(body, tracked, flows)
        (inputs, of_inputs), (outs, of_outs) = split(graph.inputs, len(tracked)), split(graph.outputs, len(flows))
        inputs = interleaved(inputs, of_inputs, tracked, carries, *counts)
        return Graph(inputs, interleaved(outs, of_outs, flows, carries))

    return body.memo(("tangent body", tracked, flows), make)
