"""`Op.forward` and `Op.backward`: Numba functions that write their own source for the types that they meet."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import compress

import numpy as np
from numba import types
from numba.extending import is_jitted, overload

from nbdiff.autodiff.derived import or_zeros, pull_back
from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, Op, Params, Plan, ops
from nbdiff.core.protocols import ElementwiseOp, IotaOp, ReductionOp, ReshapeOp
from nbdiff.core.spec import Shape, make_spec
from nbdiff.core.tensor import Tensor, to_array
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.opaque import Opaque
from nbdiff.kernels.toolkit.rule_helpers import filled, move_axis, reshape
from nbdiff.njit.generated import define, tuple_of
from nbdiff.njit.op_kernels.extents import Extents, symbolic_shapes
from nbdiff.njit.op_kernels.graphs import cores_of, parts_at, store, write_graph, write_op
from nbdiff.njit.op_kernels.moves import moves_of
from nbdiff.njit.op_kernels.source import Buffer, Source, Value
from nbdiff.njit.user_ops import UserOp
from nbdiff.runtime.abi import CPUDispatcher, Dispatcher, as_dtype

Writer = Callable[[Source, Sequence[Value], Sequence[types.Type]], str]  # gives the expression to return
Frozen = tuple[tuple[str, Hashable], ...]  # parameters


class Kernel(CPUDispatcher):
    """Called from Python, it takes arrays in any form, and keywords choose the kernel for those parameters."""

    with_params: Callable[[Frozen], Dispatcher] | None = None

    def __call__(self, *arrays: object, **params: Hashable) -> object:
        if params and self.with_params:
            kernel = self.with_params(tuple(sorted(params.items())))
            return kernel(*arrays) if arrays else kernel
        return super().__call__(*map(_native, arrays), **params)


def _native(x: object) -> object:
    """Numba's dispatcher can misread a byte-swapped array, and takes no lists or Tensors."""
    if isinstance(x, list | Tensor) or (isinstance(x, np.ndarray) and not x.dtype.isnative):
        return (array := to_array(x)).astype(array.dtype.newbyteorder("="))
    return x


def _kernel(name: str, write: Writer) -> Kernel:
    def call(arrays: tuple[np.ndarray, ...]) -> object:
        raise NotImplementedError

    @overload(call, jit_options={"error_model": "numpy", "no_cfunc_wrapper": True})
    def implement(arrays):  # type: ignore[no-untyped-def]
        source, given = Source(), []
        for i, kind in enumerate(map(types.unliteral, arrays)):
            if not isinstance(kind, types.Array | types.Number | types.Boolean):
                raise TypeError(f"the kernel {name} takes arrays and scalars, not {kind}")
            dtype, ndim = (as_dtype(kind.dtype), kind.ndim) if isinstance(kind, types.Array) else (as_dtype(kind), 0)
            is_cell = isinstance(kind, types.Array) and not ndim
            given.append(Value(source.let(f"arrays[{i}]{'[()]' * is_cell}"), dtype, ndim))
        with symbolic_shapes():
            source.line(f"return {write(source, given, list(arrays))}")
        return define(["arrays"], source.lines, **source.namespace)

    def kernel(*arrays: np.ndarray) -> object:
        return call(arrays)

    kernel.__name__ = kernel.__qualname__ = name
    return Kernel(kernel, targetoptions={"nopython": True, "nogil": True, "no_cfunc_wrapper": True})


def _is_inner_call(op: Op, kinds: Sequence[types.Type]) -> bool:
    """Whether these are the arguments of the function that the op was defined by."""
    if isinstance(op, ElementwiseOp):
        return not any(isinstance(kind, types.Array) for kind in kinds)
    return len(kinds) == 2 if isinstance(op, ReductionOp) else isinstance(op, Opaque) and len(kinds) > len(op.rules)


@cache
def forward_kernel(op: Op, params: Frozen = ()) -> Dispatcher:
    def write(source: Source, operands: Sequence[Value], kinds: Sequence[types.Type]) -> str:
        if not params and isinstance(op, ElementwiseOp | ReductionOp | Opaque) and _is_inner_call(op, kinds):
            return f"{source.refer(op.kernel)}(*arrays)"
        try:
            results = [f"np.asarray({y.name})" for y in write_op(source, op, operands, dict(params), Extents())]
        except KeyError as missing:
            raise TypeError(f"{op.name} needs the parameter {missing}: use `forward(**params)`") from None
        return tuple_of(results) if op.multiple else results[0]

    kernel = _kernel(op.name, write)
    kernel.with_params = None if params else partial(forward_kernel, op)
    return kernel


def backward_kernel(op: Op, needed: Mask, params: Params) -> Dispatcher:
    return _backward_kernel(op, needed, tuple(sorted(params.items())))


@cache
def _backward_kernel(op: Op, needed: Mask, frozen: Frozen) -> Dispatcher:
    params = dict(frozen)
    misfit = f"the backward kernel of {op.name} takes cotangents and results of the results' shapes, then the inputs"

    def write(source: Source, given: Sequence[Value], kinds: Sequence[types.Type]) -> str:
        count, remainder = divmod(len(given) - len(needed), 2)
        if count < 1 or remainder or (count > 1 and not op.multiple):
            raise ValueError(misfit)
        cotangents, results, inputs = given[:count], given[count : 2 * count], given[2 * count :]
        for g, y in zip(cotangents, results):
            source.require_shape(g.shape, y.shape, misfit)
        gradients = [source.buffer(x.dtype, x.shape, "0") if wanted else None for x, wanted in zip(inputs, needed)]
        if isinstance(op, UserOp):
            _call_user_kernels(source, op, given, gradients)
        elif isinstance(op, Linear):
            _transpose(source, op, params, cotangents[0], inputs, gradients, misfit)
        elif not isinstance(op, IotaOp):
            _run_rule(source, op, params, given, gradients, misfit)
        return tuple_of("None" if gradient is None else gradient.name for gradient in gradients)

    return _kernel(f"{op.name}_backward", write)


def _call_user_kernels(source: Source, op: UserOp, given: Sequence[Value], gradients: Sequence[Buffer | None]) -> None:
    arguments = ", ".join(f"np.ascontiguousarray({x.name})" if x.ndim else x.name for x in given)
    needed = tuple(gradient is not None for gradient in gradients)
    is_joint = is_jitted(op.backward_kernels)
    joint = source.let(f"{source.refer(op.backward_kernels)}({arguments}, {needed})") if is_joint else ""
    for i, gradient in enumerate(gradients):
        if gradient is not None:
            call = f"{joint}[{i}]" if is_joint else f"{source.refer(op.backward_kernel(i))}({arguments})"
            found = Buffer(source.let(f"np.asarray({call})"), gradient.dtype, gradient.ndim)
            source.require([f"{found.name}.shape == {gradient.name}.shape"], "a gradient has the wrong shape")
            store(source, gradient, [], found, "=")


def _transpose(
    source: Source,
    op: Linear,
    params: Params,
    g: Value,
    inputs: Sequence[Value],
    gradients: Sequence[Buffer | None],
    misfit: str,
) -> None:
    passes = op.differentiable(*(make_spec((), x.dtype) for x in inputs), **params)
    gradients = [gradient if flows else None for gradient, flows in zip(gradients, passes)]
    if op is ops.reassigned:
        inputs, gradients = inputs[1:], gradients[1:]
    if isinstance(op, ReshapeOp):
        source.require_shape(g.shape, Extents().spell_all(params["shape"]), misfit)
        g = source.reshaped(g, inputs[0].shape)
    moves = moves_of(op, source, inputs, params, Extents())
    source.require_shape(g.shape, moves.shape, misfit)
    moves.backward(source, g, gradients)


def _run_rule(
    source: Source, op: Op, params: Params, given: Sequence[Value], gradients: Sequence[Buffer | None], misfit: str
) -> None:
    """Trace the op's rule for one element of the batch, and add up what it gives for each."""
    vectors, inputs = given[: -len(gradients)], given[-len(gradients) :]
    cores = cores_of(op, inputs, params)
    batch, names = cores.bind(source, inputs, op.name)

    def write(source: Source, extents: Extents) -> list[Value]:
        plan = Plan(op, tuple(cores.specs(inputs, extents)), params)
        if [x.dtype for x in vectors] != [y.dtype for y in plan.results * 2]:
            raise TypeError(f"the results of {op.name} and their cotangents have {[y.dtype for y in plan.results]}")
        for x, y in zip(vectors, plan.results * 2):
            source.require_shape(x.shape, [*batch, *extents.spell_all(y.shape)], misfit)
        has_derivative = any(y.has_derivative for y in plan.results)
        needed = tuple(bool(x and passes and has_derivative) for x, passes in zip(gradients, plan.differentiable))
        if any(needed):
            with source.loops(batch) as index:
                parts = parts_at(source, index, given, [x.ndim for x in (*plan.results * 2, *plan.specs)])
                found = write_graph(source, _rule(plan, needed), parts, extents)
                for (gradient, rank), part in zip(compress(zip(gradients, cores.ranks), needed), found):
                    assert gradient is not None
                    store(source, gradient, gradient.spread(index, rank), part, "+=")
        return []

    cores.by_cases(source, names, write)


def _rule(plan: Plan, needed: Mask) -> Graph:
    count = len(plan.results)

    def rule(*values: Tensor) -> list[Tensor]:
        g, out, inputs = values[:count], values[count : 2 * count], values[2 * count :]
        if plan.op is ops.prod:  # its own rule halves the axis again and again, so it holds for one length only
            _, found = pull_back(lambda x: [_running_product(x[0], plan.params["axes"], g[0].shape)], inputs, needed, g)
        else:
            found = plan.op.vjp(needed, plan.pack(g), plan.pack(out), *inputs, **plan.params)
        return or_zeros(found, plan.specs, needed)

    return trace(rule, [*plan.results, *plan.results, *plan.specs])


def _running_product(x: Tensor, axes: Shape, shape: Shape) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = move_axis(x, axis, -1)
        ones = filled(make_spec((*x.shape[:-1], 1), x.dtype), 1)
        x = ops.cumprod(ops.concatenate(ones, x, axis=x.ndim - 1))[..., -1]
    return reshape(x, shape)
