"""Finding the small parts that a graph reads or writes of large arrays, so that cost can follow the part."""

from __future__ import annotations

from collections.abc import Iterable

from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.protocols import CondOp, GatherOp, RegionOp, ScanOp, ViewOp, WhileOp
from nbdiff.tuning import SMALL_ARRAY_BYTES, SMALL_SHARE


def is_small_share(part_bytes: int, whole_bytes: int) -> bool:
    return whole_bytes > SMALL_ARRAY_BYTES and SMALL_SHARE * part_bytes <= whole_bytes


def parts_read(nodes: Iterable[Node], changing: Iterable[Var]) -> list[Var]:
    """The small values that nodes take out of large ones, where those depend on the `changing` inputs."""
    reached, parts = set(changing), []
    for node in nodes:
        if sizes := [var.spec.nbytes for var in node.inputs if var in reached]:
            reached.update(node.outputs)
            if isinstance(node.op, GatherOp | ViewOp | RegionOp):
                parts += [var for var in node.outputs if is_small_share(var.spec.nbytes, max(sizes))]
    return parts


def uses_parts(graph: Graph) -> bool:
    """Whether a graph reads or writes a small part of a large array."""
    writes = (node.inputs for node in graph.nodes if node.op.updates)
    is_small = (is_small_share(values.spec.nbytes, base.spec.nbytes) for base, values, *_ in writes)
    return any(is_small) or bool(parts_read(graph.nodes, graph.inputs))


def updated_input(graph: Graph, var: Var) -> int | None:
    """The position of the input that a value is, after any number of writes to it."""
    while var not in graph.inputs:
        if (node := var.node) is None or (position := updated_operand(node, node.outputs.index(var))) is None:
            return None
        var = node.inputs[position]
    return graph.inputs.index(var)


def updated_operand(node: Node, result: int) -> int | None:
    """The position of the operand that a result is, after some writes to it."""
    if isinstance(node.op, CondOp):
        found = (updated_input(graph, graph.outputs[result]) for graph in node.params["branches"])
        return next((position + 1 for position in found if position is not None), None)
    if isinstance(node.op, WhileOp) or (isinstance(node.op, ScanOp) and result < node.params["carries"]):
        return result
    return 0 if node.op.updates else None
