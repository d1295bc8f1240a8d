"""How elementwise ops, reductions, views, products and kernels become expressions and steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from nbdiff.compiler.cpu import front_end
from nbdiff.compiler.expr import Affine, Conditions, Expr, Index, Site, along, combination
from nbdiff.compiler.lower import (
    REUSE,
    TINY_AXIS,
    Block,
    Lazy,
    Source,
    distinct_elements,
    lowering,
    merges_axes,
    strides_in_order,
)
from nbdiff.compiler.steps import KernelCall, Product, View, whole
from nbdiff.core.graph import Node
from nbdiff.core.op import ops
from nbdiff.core.spec import BOOL, INT64, DType, Shape, dense_strides, reshaped_strides


@lowering("elementwise")
def _elementwise(block: Block, node: Node, *sources: Source) -> Lazy:
    op, out, exprs = node.op, node.outputs[0].spec, block.exprs
    dtypes, _ = op.signature(*(var.spec for var in node.inputs), **node.params)
    check = op.check_for(dtypes)

    def element(index: Index, guard: Conditions) -> Expr:
        operands = [exprs.cast(block.element(x, index, guard), dtype) for x, dtype in zip(sources, dtypes)]
        value = operands[0] if op is ops.astype else exprs.call(op, out.dtype, *operands)
        if check:
            holds = exprs.call(check, BOOL, *operands)
            value = exprs.make("require", out.dtype, [value, holds], Site(check.error, node.source))
        return value

    lazy = Lazy(out.shape, out.dtype, element, sources, op.cost, op.name)
    lazy.irregular |= bool(check)
    return lazy


def _reduce(
    block: Block, op: Any, source: Source, axes: Sequence[int], shape: Shape, dtype: DType, in_order: bool
) -> Source:
    """Reduce over `axes` to an array of `shape`, which may keep them with extent 1."""
    kept = [axis for axis in range(len(source.shape)) if axis not in axes or len(shape) == len(source.shape)]
    count, exprs = math.prod(source.shape[axis] for axis in axes), block.exprs
    if count == 0:
        return block.filled(shape, op.identity(dtype), dtype)
    reads_little = REUSE * sum(map(distinct_elements, source.inputs)) <= math.prod(source.shape)
    is_light = isinstance(source, Lazy) and reads_little and source.cost <= TINY_AXIS
    most_unrolled = 4 * TINY_AXIS if is_light and max(shape, default=0) > count else TINY_AXIS
    if block.specialised and count <= most_unrolled:  # the vectors then run along a longer axis

        def unrolled(index: Index, guard: Conditions) -> Expr:
            total = None
            for point in itertools.product(*(range(source.shape[axis]) for axis in axes)):
                position = dict(zip(kept, index)) | {axis: Affine(i) for axis, i in zip(axes, point)}
                place = tuple(position[axis] for axis in sorted(position))
                term = exprs.cast(block.element(source, place, guard), dtype)
                total = term if total is None else exprs.call(op, dtype, total, term)
            assert total is not None
            return total

        return Lazy(shape, dtype, unrolled, [source], (count - 1) * (1 + source.cost), op.name)
    order = block.loop_order(source)
    result = block.allocate(shape, dtype)
    if not in_order:
        result = result._replace(strides=strides_in_order(shape, [kept.index(axis) for axis in order if axis in kept]))
    strides = dict(zip(kept, result.strides))
    target = View(result.buffer, source.shape, tuple(strides.get(axis, 0) for axis in range(len(source.shape))))
    widened = Lazy(
        source.shape,
        op.accumulator(dtype),
        lambda index, guard: exprs.cast(exprs.cast(block.element(source, index), dtype), op.accumulator(dtype)),
        [source],
        label=op.name,
    )
    block.write(target, widened, order, reduction=op)
    return result


@lowering("reduction")
def _reduction(block: Block, node: Node, source: Source) -> Source:
    out = node.outputs[0]
    in_order = out in block.demand.dense
    return _reduce(block, node.op, source, node.params["axes"], out.spec.shape, out.spec.dtype, in_order)


def _mapped(block: Block, source: Source, shape: Shape, positions: Sequence[Affine]) -> Source:
    """A view in which the source's axis `i` is at `positions[i]`, a function of the new axes."""
    if isinstance(source, View):
        return source.mapped(shape, positions)

    def element(index: Index, guard: Conditions) -> Expr:
        inner = (combination(p.offset, ((index[axis], step) for axis, step in p.strides)) for p in positions)
        return block.element(source, tuple(inner), guard)

    return Lazy(shape, source.dtype, element, [source])


@lowering("view")
def _view(block: Block, node: Node, source: Source) -> Source:
    positions = [Affine(*position) for position in node.op.positions(source.shape, **node.params)]
    result = _mapped(block, source, node.outputs[0].spec.shape, positions)
    if node.inputs[0] in block.demand.updated and 2 * math.prod(result.shape) <= math.prod(source.shape):
        return block.store(result)  # so that the update can go in place
    return result


def _reshaped(block: Block, source: Source, shape: Shape) -> Source:
    if isinstance(source, View):
        if (strides := reshaped_strides(source.shape, source.strides, shape)) is not None:
            return View(source.buffer, shape, strides, source.offset)
    elif not merges_axes(source.shape, shape):
        new, positions = dense_strides(shape), []
        for extent, step in zip(source.shape, dense_strides(source.shape)):
            parts = [(axis, stride // step) for axis, stride in enumerate(new) if 0 < step <= stride < step * extent]
            positions.append(Affine(0, tuple(parts)))
        return _mapped(block, source, shape, positions)
    return whole(block.dense(source).buffer, shape)


@lowering("reshape")
def _reshape(block: Block, node: Node, source: Source) -> Source:
    return _reshaped(block, source, node.outputs[0].spec.shape)


@lowering("barrier")
def _barrier(block: Block, node: Node, source: Source) -> View:
    return block.store(source)


@lowering("iota")
def _iota(block: Block, node: Node) -> Lazy:
    return Lazy(node.outputs[0].spec.shape, INT64, lambda index, guard: block.exprs.index(index[0]))


@lowering("concatenate")
def _concatenate(block: Block, node: Node, *sources: Source) -> View:
    out, axis, start = node.outputs[0].spec, node.params["axis"], 0
    result = block.allocate(out.shape, out.dtype)
    for source in sources:
        block.write(View(result.buffer, source.shape, result.strides, start * result.strides[axis]), source)
        start += source.shape[axis]
    return result


def _broadcast(view: View, shape: Shape) -> View:
    lead = len(shape) - len(view.shape)
    return view.mapped(shape, [Affine() if n == 1 else along(lead + axis) for axis, n in enumerate(view.shape)])


@lowering("matmul")
def _matmul(block: Block, node: Node, left: Source, right: Source) -> Source:
    out = node.outputs[0].spec
    left = _reshaped(block, left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = _reshaped(block, right, (*right.shape, 1)) if len(right.shape) == 1 else right
    (m, k), n = left.shape[-2:], right.shape[-1]
    batch = out.shape[: max(len(left.shape), len(right.shape)) - 2]
    if k == 0:
        return block.filled(out.shape, 0, out.dtype)
    a, b = _broadcast(block.in_memory(left), (*batch, m, k)), _broadcast(block.in_memory(right), (*batch, k, n))
    result = block.allocate((*batch, m, n), out.dtype)
    rows = (math.prod(batch) * m, k)
    if not any(b.strides[:-2]) and (strides := reshaped_strides(a.shape, a.strides, rows)):  # one tall product
        flat = whole(result.buffer, (rows[0], n))
        step = Product(View(a.buffer, rows, strides, a.offset), View(b.buffer, (k, n), b.strides[-2:], b.offset), flat)
    else:
        step = Product(a, b, result)
    block.steps.append(step)
    return _reshaped(block, result, out.shape)


@lowering("kernel")
def _kernel(block: Block, node: Node, *sources: Source) -> Any:
    op, specs = node.op, [var.spec for var in node.inputs]
    batch = op.batch_shape(*specs)
    inputs = []
    for source, rank in zip(sources, op.core_ranks(*specs)):
        view = source if isinstance(source, View) and source.is_dense else block.dense(source)
        inputs.append(_broadcast(view, batch + view.shape[len(view.shape) - rank :]))
    outputs = block.allocate_for(node.outputs)
    integers = op.integers(**node.params)
    types = [front_end.array_type(x.dtype, len(x.shape) - len(batch), x in outputs) for x in (*inputs, *outputs)]
    load = front_end.foreign_array_kernel if op.foreign else front_end.own_array_kernel
    address = load(op.kernel_for(*specs), (*types, *[front_end.types.int64] * len(integers)))
    site = Site(front_end.raised_exception, node.source)
    block.steps.append(KernelCall(op, address, batch, inputs, outputs, integers, site))
    return outputs if op.multiple else outputs[0]
