"""Turns a sum of shallow products over a scan's iterations into one deep product after it.

The gradient of a recurrent weight is such a sum. Inside the loop, each term would read and write the whole weight.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.op import Params, ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import reshape, swapped
from nbdiff.tuning import DEFERRED_PRODUCT


class _Term(NamedTuple):
    """`views(left.T @ right)`, which each iteration adds to a carry."""

    left: Var
    right: Var
    views: Sequence[Node]


def _peeled(var: Var, *kinds: object) -> tuple[Var, list[Node]]:
    """What a value is a view of, and the views that lead from there to it."""
    views: list[Node] = []
    while (node := var.node) and node.op in (ops.alias, *kinds):
        var, views = node.inputs[0], [node, *views]
    return var, views


def _term(carry: Var, new: Var, uses: Counter[Var]) -> _Term | None:
    if not (new.node and new.node.op is ops.add and new.node.inputs[0] is carry and uses[carry] == uses[new] == 1):
        return None
    product, views = _peeled(addend := new.node.inputs[1], ops.reshape, ops.transpose)
    if not (product.node and product.node.op is ops.matmul and addend.spec.matches(carry.spec)):
        return None
    (a, b), turned = product.node.inputs, product.node.inputs[0].node
    if not (
        a.spec.ndim == b.spec.ndim == 2 and turned and turned.op is ops.transpose and turned.params["axes"] == (1, 0)
    ):
        return None
    pays = product.spec.size >= DEFERRED_PRODUCT and b.spec.shape[0] <= min(product.spec.shape)
    return _Term(_peeled(turned.inputs[0], ops.reshape)[0], _peeled(b, ops.reshape)[0], views) if pays else None


def with_products_after(operands: Sequence[Tensor], params: Params) -> list[Tensor] | None:
    """The results of a scan, or None if it sums no such product."""
    body, carries, scanned, length = (params[name] for name in ("body", "carries", "scanned", "length"))
    uses = Counter([*body.outputs, *(var for node in body.nodes for var in node.inputs)])
    terms = {i: term for i in range(carries) if (term := _term(body.inputs[i], body.outputs[i], uses))}
    if not terms or length < 2:
        return None
    stacks = dict(zip(body.inputs[carries : carries + scanned], operands[carries:]))
    rows = [_peeled(var, ops.reshape)[0] for var in body.outputs[carries:]]
    needed = dict.fromkeys(var for term in terms.values() for var in term[:2])
    missing = [var for var in needed if var not in stacks and var not in rows]
    outputs = [body.inputs[i] if i in terms else var for i, var in enumerate(body.outputs)]
    results = list(ops.scan(*operands, **params | {"body": Graph(body.inputs, [*outputs, *missing])}))
    stacks |= dict(zip([*rows, *missing], results[carries:]))
    for i, (left, right, views) in terms.items():
        m, n = (views[0].inputs[0] if views else body.outputs[i]).spec.shape
        depth = length * math.prod(left.spec.shape) // m
        total = swapped(reshape(stacks[left], (depth, m))) @ reshape(stacks[right], (depth, n))
        for view in views:
            total = view.op(total, **view.params)
        results[i] = operands[i] + total
    return results[: len(body.outputs)]
