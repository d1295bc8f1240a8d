"""Many elementwise ops as one node. A model's weights all take one update, and the passes then see it only once."""

from __future__ import annotations

from nbdiff.core.graph import Graph, Node
from nbdiff.core.op import Mask, Params, Plans, ops
from nbdiff.core.protocols import ElementwiseOp, MapOp
from nbdiff.core.spec import Spec


class Map(MapOp):
    cannot_fail = True
    cut_reason = "computes what is assigned to a Variable, and no gradient passes through an assignment"

    def plan_cache(self, params: Params) -> Plans:
        return params["graph"].derived.setdefault(self, {})

    def infer(self, *specs: Spec, graph: Graph) -> tuple[Spec, ...]:
        return graph.output_specs

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return (False,) * len(specs)


mapped = Map("update", register=False)
mapped.is_unique = True


def _is_plain(node: Node) -> bool:
    if not isinstance(node.op, ElementwiseOp):
        return node.op is ops.weaken
    dtypes, _ = node.op.dtypes(*(var.spec for var in node.inputs), **node.params)
    return not node.op.check_for(dtypes)


def is_map(graph: Graph) -> bool:
    """Whether a simplified graph is one that a `MapOp` takes."""
    specs = [var.spec for var in graph.used]
    has_one_shape = len({spec.shape for spec in specs} - {()}) == 1
    has_reals = all(spec.size and not spec.is_complex for spec in specs)
    return has_one_shape and has_reals and all(map(_is_plain, graph.nodes))
