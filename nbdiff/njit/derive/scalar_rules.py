"""The derivatives of scalar statements, from the registry's rules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple

from numba import from_dtype, types

from nbdiff.autodiff.derived import pull_back, push_forward
from nbdiff.compiler.simplify import simplify
from nbdiff.core.graph import Graph, Var
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, Op
from nbdiff.core.protocols import ElementwiseOp
from nbdiff.core.spec import BOOL, DType, complex_dtype, make_spec, real_dtype
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.tracer import trace_optional
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import Builder, constant
from nbdiff.njit.ir.statements import Compute, Rule, Temp
from nbdiff.runtime.abi import as_dtype

_OPERATORS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


class _Operand(NamedTuple):
    dtype: DType
    text: str  # of its value if that is known. As text, -0.0 differs from 0.0.


@cache
def _graph(
    rule: Rule, dtype: DType, operands: tuple[_Operand, ...], mask: Mask, is_forward: bool
) -> tuple[Graph, Mask]:
    """From `(*vectors, out, *operands)` to the tangent or the gradients, and which of those are not zero."""
    function, params, count = rule.function, dict(rule.params), sum(mask) if is_forward else 1

    def derivative(*values: Tensor) -> Gradients:
        vectors, (out, *given) = values[:count], values[count:]
        x = [
            operand((complex if known.dtype.kind == "c" else float)(known.text)) if known.text else value
            for known, value in zip(operands, given)
        ]
        if isinstance(function, Op):
            if not is_forward:
                return function.vjp(mask, vectors[0], out, *x, **params)
            if (tangent := function.jvp(spread(mask, vectors), out, *x, **params)) is not NotImplemented:
                return [tangent]
        whole = lambda x: [cast(function(*x, **params), dtype)]
        return (push_forward(whole, x, spread(mask, vectors)) if is_forward else pull_back(whole, x, mask, vectors))[1]

    kinds = [x.dtype for x in operands]
    specs = [make_spec((), kind) for kind in (*(compress(kinds, mask) if is_forward else [dtype]), dtype, *kinds)]
    graph, found = trace_optional(derivative, specs)
    return simplify(graph, True), found


def _operand(x: Temp, result: DType) -> _Operand:
    if x.type == types.boolean:
        return _Operand(BOOL, "")
    if isinstance(x.type, types.Complex):
        return _Operand(complex_dtype(result), "" if x.constant is None else repr(complex(x.constant)))
    return _Operand(real_dtype(result), "" if x.constant is None else repr(float(x.constant.real)))


def _apply(b: Builder, statement: Compute, mask: Mask, vectors: Sequence[Temp], is_forward: bool) -> list[Temp | None]:
    (out,), rule = statement.outs, statement.rule
    assert rule is not None
    dtype = as_dtype(out.type)
    operands = [_operand(x, dtype) for x in statement.args]
    graph, found = _graph(rule, dtype, tuple(operands), mask, is_forward)
    values = dict(zip(graph.inputs, (*vectors, out, *statement.args)))

    def value(var: Var, dtype: DType) -> Temp:
        if var.constant is not None:
            return constant(var.constant.astype(dtype).item(), from_dtype(dtype))
        return b.cast(values[var], from_dtype(dtype))

    for node in graph.nodes:
        (result,), op = node.outputs, node.op
        if not isinstance(op, ElementwiseOp) or op.only_casts:
            is_cut = not node.plan().differentiable[0]
            x = value(node.inputs[0], result.spec.dtype)
            values[result] = b.compute(operations.first(x.type), [x], op).temp if is_cut else x
            continue
        dtypes, returned = op.dtypes(*(var.spec for var in node.inputs), **node.params)
        args, own = list(map(value, node.inputs, dtypes)), Rule(op, tuple(node.params.items()))
        if op.name in _OPERATORS and returned.kind == "f":
            values[result] = b.apply(_OPERATORS[op.name], *args, rule=own, cheap=op.cheap, fast=statement.is_fast)
        else:
            kernel = operations.kernel(op.kernel, [x.type for x in args], from_dtype(returned))
            values[result] = b.compute(kernel, args, own, own if returned.kind in "fc" else None, op.cheap).temp
    return spread(found, [value(var, var.spec.dtype) for var in graph.outputs])


def _passes(statement: Compute) -> Mask:
    """Which operands the rule has a derivative for."""
    rules = getattr(statement.rule and statement.rule.function, "rules", None)
    return tuple(rule is not None for rule in rules) if rules else (True,) * len(statement.args)


def pull(b: Builder, statement: Compute, needed: Mask, g: Temp) -> list[Temp | None]:
    found = _apply(b, statement, tuple(map(operator.and_, needed, _passes(statement))), [g], is_forward=False)
    return [part and b.cast(part, x.type) for part, x in zip(found, statement.args)]


def push(b: Builder, statement: Compute, tangents: Sequence[Temp | None]) -> Temp | None:
    tangents = [tangent if passes else None for tangent, passes in zip(tangents, _passes(statement))]
    if not any(tangents):
        return None
    (found,) = _apply(b, statement, mask_of(tangents), present(tangents), is_forward=True)
    return found and b.cast(found, statement.outs[0].type)
