"""Source for each family of ops, and for graphs of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from nbdiff.compiler.simplify import simplify
from nbdiff.core.graph import Graph, Var
from nbdiff.core.op import Op, Params, Plan
from nbdiff.core.protocols import ElementwiseOp, IotaOp, MatmulOp, ReductionOp, ReshapeOp, ViewOp
from nbdiff.core.spec import INT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.opaque import Opaque
from nbdiff.kernels.views import Transpose
from nbdiff.njit.generated import define, internal, numbered, scalar_type, tuple_of
from nbdiff.njit.op_kernels.extents import Cores, Extents
from nbdiff.njit.op_kernels.moves import moves_of
from nbdiff.njit.op_kernels.source import Buffer, Expressions, Source, Value
from nbdiff.runtime.abi import BaseContext, Dispatcher, Signature, TypingContext, cgutils
from nbdiff.tuning import HEAVY


def write_graph(source: Source, graph: Graph, inputs: Sequence[Value], extents: Extents) -> list[Value]:
    values = dict(zip(graph.inputs, inputs))

    def value(var: Var) -> Value:
        if var.constant is None:
            return values[var]
        if var.spec.dtype == INT64 and extents.went_into(int(var.constant)):  # as in a rule's `rows < n`
            return Value(source.let(extents.spell(int(var.constant))), INT64, 0)
        return Value(source.refer(var.constant[()]), var.spec.dtype, 0)

    for node in graph.nodes:
        operands = list(map(value, node.inputs))
        if isinstance(node.op, ElementwiseOp):  # only the graph knows which operands are Python scalars
            dtypes, _ = node.op.dtypes(*(var.spec for var in node.inputs), **node.params)
            operands = [x if x.ndim else _cast(x, dtype) for x, dtype in zip(operands, dtypes)]
        values.update(zip(node.outputs, _call(source, node.op, operands, node.params, extents)))
    return list(map(value, graph.outputs))


def _call(source: Source, op: Op, operands: Sequence[Value], params: Params, extents: Extents) -> Sequence[Value]:
    """An op as a function of its own, because Numba's compile time grows faster than a function does."""
    if isinstance(op, MatmulOp | Transpose) or (op.elementwise and not any(x.ndim for x in operands)):
        return write_op(source, op, operands, params, extents)
    inner, names = Source(), numbered("n", len(extents.names))
    parameters = [x._replace(name=f"x{i}") for i, x in enumerate(operands)]
    results = write_op(inner, op, parameters, params, extents._replace(names=names))
    inner.line(f"return {tuple_of(y.name for y in results)}")
    signature = *(x.name for x in parameters), *names
    function = _compiled(signature, tuple(inner.lines), tuple((k, repr(x), x) for k, x in inner.namespace.items()))
    found = source.let(f"{source.refer(function)}({', '.join([*(x.name for x in operands), *extents.names])})")
    return [y._replace(name=source.let(f"{found}[{i}]")) for i, y in enumerate(results)]


@cache
def _compiled(parameters: Expressions, lines: Expressions, names: Sequence[tuple[str, str, object]]) -> Dispatcher:
    """Each name comes with the text of its value, as 0.0 equals -0.0."""
    return internal(define(parameters, lines, **{name: thing for name, _, thing in names}))


def write_op(source: Source, op: Op, operands: Sequence[Value], params: Params, extents: Extents) -> Sequence[Value]:
    if isinstance(op, ReshapeOp):
        return [source.reshaped(operands[0], extents.spell_all(params["shape"]))]
    if isinstance(op, Transpose) and params["axes"] == (1, 0) and operands[0].ndim == 2:  # BLAS takes it as it is
        return [operands[0]._replace(name=source.let(f"{operands[0].name}.T"))]
    if isinstance(op, Linear):
        return [moves_of(op, source, operands, params, extents).forward(source, operands)]
    if isinstance(op, IotaOp):
        return [Value(source.let(f"np.arange({extents.spell(params['size'])})"), INT64, 1)]
    if isinstance(op, ReductionOp):
        return [_fold(source, op, operands[0], params)]
    if isinstance(op, Opaque) and len({x.dtype for x in operands if x.dtype.kind == "f"}) > 1:
        raise TypeError(f"the floats that {op.name} takes must have one dtype")
    cores = cores_of(op, operands, params)
    batch, names = cores.bind(source, operands, op.name)

    def write(source: Source, extents: Extents) -> list[Value]:
        plan = Plan(op, tuple(cores.specs(operands, extents)), params)
        if not batch and not isinstance(op, Opaque):
            return [_core(source, plan, operands)]
        results = [source.buffer(y.dtype, [*batch, *extents.spell_all(y.shape)]) for y in plan.results]
        with source.loops(batch) as index:
            parts = parts_at(source, index, operands, cores.ranks)
            if isinstance(op, Opaque):
                arguments = [f"np.ascontiguousarray({x.name})" for x in parts] + [y.part(index) for y in results]
                source.line(f"{source.refer(op.kernel)}({', '.join([*arguments, *map(str, op.integers(params))])})")
            else:
                store(source, results[0], index, _core(source, plan, parts), "=")
        return [y.value for y in results]

    return cores.by_cases(source, names, write)


def cores_of(op: Op, operands: Sequence[Value], params: Params) -> Cores:
    if isinstance(op, ElementwiseOp):
        return Cores(lambda: [()] * len(operands), 0)
    if isinstance(op, ReductionOp):
        return Cores(lambda *shape: [shape], operands[0].ndim)
    if isinstance(op, MatmulOp):
        rows, columns = (int(x.ndim > 1) for x in operands)
        return Cores(lambda k, *ends: [(*ends[:rows], k), (k, *ends[rows:])], 1 + rows + columns)
    if isinstance(op, Opaque) and op.cores:
        return Cores(lambda *free: op.core_shapes(free, params), op.cores.__code__.co_argcount, are_compared=True)
    if isinstance(op, Opaque) and type(op).shares is not Opaque.shares:  # the FFT, which divides its lengths
        raise TypeError(f"{op.name} has no kernel that serves all shapes. Compile it with nd.to_numba.")
    if isinstance(op, Opaque) and not op.foreign:
        return Cores(lambda *shape: [shape], operands[0].ndim)
    raise TypeError(f"{op.name} holds a function, so it has no kernel of its own. Compile that with nd.to_numba.")


def parts_at(source: Source, index: Expressions, operands: Sequence[Value], ranks: Sequence[int]) -> list[Value]:
    """Each operand's core at one position in the batch."""
    return [Value(source.let(x.at(x.spread(index, rank))), x.dtype, rank) for x, rank in zip(operands, ranks)]


def store(source: Source, target: Buffer, index: Expressions, x: Value, operator: str) -> None:
    with source.loops(x.shape) as inner:
        source.line(f"{target.at([*index, *inner])} {operator} {x.at(inner)}")


def _cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    return Value(
        f"{x.name}.astype({scalar_type(dtype)})" if x.ndim else f"{scalar_type(dtype)}({x.name})", dtype, x.ndim
    )


def _core(source: Source, plan: Plan, operands: Sequence[Value]) -> Value:
    if isinstance(plan.op, MatmulOp):
        return _product(source, plan, *operands)
    op: Callable[..., Tensor] = plan.op
    return write_scalars(source, trace(lambda *x: [op(*x, **plan.params)], plan.specs), operands)[0]


def write_scalars(source: Source, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """A graph of elementwise ops on scalars, as calls of their kernels."""
    graph = simplify(graph, True)
    values = dict(zip(graph.inputs, inputs))

    def value(var: Var, dtype: np.dtype) -> Value:
        if var.constant is not None:
            return Value(source.refer(var.constant.astype(dtype)[()]), dtype, 0)
        return _cast(values[var], dtype)

    for node in graph.nodes:
        (out,), op = node.outputs, node.op
        if isinstance(op, ViewOp | ReshapeOp) or (isinstance(op, ElementwiseOp) and op.only_casts):
            values[out] = value(node.inputs[0], out.spec.dtype)
            continue
        assert isinstance(op, ElementwiseOp)
        dtypes, result = op.dtypes(*(var.spec for var in node.inputs), **node.params)
        arguments = ", ".join(value(var, dtype).name for var, dtype in zip(node.inputs, dtypes))
        kernel = source.refer(_out_of_line(op.kernel) if op.cost > HEAVY and result.kind in "iu" else op.kernel)
        if check := op.check_for(dtypes):
            source.require([f"{source.refer(check.kernel)}({arguments})"], check.message, check.exception)
        values[out] = Value(
            source.let(f"{scalar_type(result)}({kernel}({arguments}))"),
            result,
            0,
        )
    return [value(var, var.spec.dtype) for var in graph.outputs]


@cache
def _out_of_line(kernel: Dispatcher) -> Callable[..., object]:
    """LLVM's analysis of a loop can take hours if a long hash is inlined into it."""
    inner = internal(kernel.py_func)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        compiled = inner.overloads[kinds := tuple(signature.args[0])]
        context.add_linking_libs([compiled.library])
        callee, values = (
            context.declare_function(builder.module, compiled.fndesc),
            cgutils.unpack_tuple(builder, args[0]),
        )
        return context.call_conv.call_function(builder, callee, signature.return_type, kinds, values, ["noinline"])[1]

    def define(_: TypingContext, *kinds: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        inner.compile(kinds)
        return inner.overloads[kinds].signature.return_type(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(define)


def _fold(source: Source, op: ReductionOp, x: Value, params: Params) -> Value:
    dtype, axes = op.infer(make_spec((1,) * x.ndim, x.dtype), **params).dtype, params["axes"]
    wide = op.accumulator(dtype)

    def kept(items: Expressions, reduced: str) -> list[str]:
        return [reduced if k in axes else item for k, item in enumerate(items) if params["keepdims"] or k not in axes]

    result = source.buffer(wide, kept(x.shape, "1"), source.refer(wide.type(op.identity(wide))))
    with source.loops(x.shape) as index:
        total = result.at(kept(index, "0"))
        source.line(f"{total} = {source.refer(op.kernel)}({total}, {scalar_type(wide)}({x.at(index)}))")
    return Value(source.let(_cast(result.value, dtype).name), dtype, result.ndim)


def _for_blas(x: np.ndarray) -> np.ndarray:
    raise NotImplementedError


@overload(_for_blas)
def _choose_for_blas(x):  # type: ignore[no-untyped-def]
    is_dense = isinstance(x, types.Array) and x.layout in "CF"
    return (lambda x: x) if is_dense else lambda x: np.ascontiguousarray(x)


def _product(source: Source, plan: Plan, a: Value, b: Value) -> Value:
    dtype, shape = plan.results[0].dtype, [*a.shape[:-1], *b.shape[1:]]
    a, b = (x._replace(name=source.let(x.name)) for x in (_cast(a, dtype), _cast(b, dtype)))
    if dtype.kind in "fc":
        dense = source.refer(_for_blas)
        return Value(source.let(f"np.dot({dense}({a.name}), {dense}({b.name}))"), dtype, len(shape))
    result = source.buffer(dtype, shape, "0")
    with source.loops([*a.shape, *b.shape[1:]]) as index:
        rows, inner, columns = index[: a.ndim - 1], index[a.ndim - 1], index[a.ndim :]
        source.line(f"{result.at([*rows, *columns])} += {a.at([*rows, inner])} * {b.at([inner, *columns])}")
    return result.value
