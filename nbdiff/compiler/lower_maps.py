"""How a graph of elementwise ops becomes one loop, with no decision to take for each of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from nbdiff.compiler.expr import Conditions, Expr, Index
from nbdiff.compiler.lower import Block, Lazy, Source, lowering
from nbdiff.compiler.steps import Loop, Strided
from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.protocols import ElementwiseOp, MapOp
from nbdiff.core.spec import DType


class _Formulas:
    """Some values of a graph, as functions of others."""

    def __init__(self, inputs: Iterable[Var], outputs: Iterable[Var]) -> None:
        self.graph = graph = Graph(inputs, outputs)
        self.labels = list(dict.fromkeys(node.op.name for node in graph.nodes if isinstance(node.op, ElementwiseOp)))
        self._leaves = graph.used.difference(*(node.outputs for node in graph.nodes))
        self._dtypes = list(map(_promoted, graph.nodes))

    def lazies(self, block: Block, sources: dict[Var, Source]) -> list[Lazy]:
        exprs, leaves = block.exprs, {x: sources.get(x) or block.source(x) for x in self._leaves}

        @cache
        def elements(index: Index, guard: Conditions) -> dict[Var, Expr]:
            values = {var: block.element(source, index, guard) for var, source in leaves.items()}
            for node, dtypes in zip(self.graph.nodes, self._dtypes):
                op, (out,) = node.op, node.outputs
                operands = [exprs.cast(values[x], dtype) for x, dtype in zip(node.inputs, dtypes)]
                if isinstance(op, ElementwiseOp) and not op.only_casts:
                    values[out] = exprs.call(op, out.spec.dtype, *operands)
                else:
                    values[out] = operands[0]
            return values

        def element_of(var: Var) -> Callable[[Index, Conditions], Expr]:
            return lambda index, guard: elements(index, guard)[var]

        return [Lazy(x.spec.shape, x.spec.dtype, element_of(x)) for x in self.graph.outputs]


def _promoted(node: Node) -> Sequence[DType]:
    specs = [var.spec for var in node.inputs]
    return node.op.dtypes(*specs, **node.params).operands if isinstance(node.op, ElementwiseOp) else [specs[0].dtype]


class _Stages(NamedTuple):
    factors: _Formulas  # the scalars that the arrays need
    arrays: _Formulas
    scalars: _Formulas  # among the results, which may have to wait before they overwrite an input


def _stages(graph: Graph) -> _Stages:
    met = (x for node in graph.nodes if node.outputs[0].spec.shape for x in node.inputs)
    factors = dict.fromkeys(x for x in met if x.node and not x.spec.shape)
    return _Stages(
        _Formulas(graph.inputs, factors),
        _Formulas([*graph.inputs, *factors], (x for x in graph.outputs if x.spec.shape)),
        _Formulas(graph.inputs, (x for x in graph.outputs if not x.spec.shape)),
    )


def _in_one_loop(block: Block, formulas: _Formulas, sources: dict[Var, Source]) -> dict[Var, Strided]:
    if not (lazies := formulas.lazies(block, sources)):
        return {}
    targets, order = block.allocate_for(formulas.graph.outputs), block.loop_order(lazies[0])
    writes = [block.statement(target, lazy, order) for target, lazy in zip(targets, lazies)]
    block.steps.append(Loop(tuple(lazies[0].shape[axis] for axis in order), writes, formulas.labels))
    return dict(zip(formulas.graph.outputs, targets))


@lowering.register(MapOp)
def _map(op: MapOp, block: Block, node: Node, *operands: Source, graph: Graph) -> list[Source]:
    sources = dict(zip(graph.inputs, operands))
    found: dict[Var, Source] = {}
    for stage in graph.memo("stages", lambda: _stages(graph)):
        found |= _in_one_loop(block, stage, found | sources)
    return [found[var] for var in graph.outputs]
