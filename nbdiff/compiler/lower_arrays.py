"""How each family of array ops becomes expressions and steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from nbdiff.compiler import numba_bridge
from nbdiff.compiler.expr import Access, Affine, Expr, Guard, Index, Site, along, combination
from nbdiff.compiler.lower import (
    REUSE,
    TINY_AXIS,
    Block,
    Lazy,
    Source,
    access,
    distinct_elements,
    index_in_order,
    lowering,
    merges_axes,
    strides_in_order,
)
from nbdiff.compiler.steps import KernelCall, Loop, Product, View, Write
from nbdiff.core.graph import Node
from nbdiff.core.op import ops
from nbdiff.core.spec import BOOL, INT64, DType, Shape, dense_strides, reshaped_strides


def _apply(block: Block, op: Any, dtype: DType, *operands: Expr) -> Expr:
    return block.exprs.make("call", dtype, operands, op)


@lowering("elementwise")
def _elementwise(block: Block, node: Node, *sources: Source) -> Lazy:
    op, out, exprs = node.op, node.outputs[0].spec, block.exprs
    dtypes, _ = op.signature(*(var.spec for var in node.inputs), **node.params)
    check = op.check_for(dtypes)

    def element(index: Index, guard: Guard) -> Expr:
        operands = [exprs.cast(block.element(x, index, guard), dtype) for x, dtype in zip(sources, dtypes)]
        value = operands[0] if op is ops.astype else _apply(block, op, out.dtype, *operands)
        if check:
            holds = _apply(block, check, BOOL, *operands)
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
    is_light = isinstance(source, Lazy) and REUSE * sum(map(distinct_elements, source.inputs)) <= math.prod(
        source.shape
    )
    is_light = is_light and max(shape, default=0) > count and getattr(source, "cost", 0) <= TINY_AXIS
    if block.specialised and count <= (
        4 * TINY_AXIS if is_light else TINY_AXIS
    ):  # the vectors then run along a longer axis

        def unrolled(index: Index, guard: Guard) -> Expr:
            total = None
            for point in itertools.product(*(range(source.shape[axis]) for axis in axes)):
                position = dict(zip(kept, index)) | {axis: Affine(i) for axis, i in zip(axes, point)}
                term = exprs.cast(
                    block.element(source, tuple(position[axis] for axis in sorted(position)), guard), dtype
                )
                total = term if total is None else _apply(block, op, dtype, total, term)
            assert total is not None
            return total

        return Lazy(shape, dtype, unrolled, [source], (count - 1) * (1 + getattr(source, "cost", 0)), op.name)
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
    return _reduce(
        block, node.op, source, node.params["axes"], out.spec.shape, out.spec.dtype, out in block.demand.dense
    )


def _mapped(block: Block, source: Source, shape: Shape, positions: Sequence[Affine]) -> Source:
    """A view in which the source's axis `i` is at `positions[i]`, a function of the new axes."""
    if isinstance(source, View):
        affine = access(source, tuple(positions)).affine
        strides = tuple(affine.stride(axis) if extent != 1 else 0 for axis, extent in enumerate(shape))
        return View(source.buffer, shape, strides, affine.offset)

    def element(index: Index, guard: Guard) -> Expr:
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
    return View(block.dense(source).buffer, shape, dense_strides(shape))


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


def _update(block: Block, base: Source, loop_for: Any) -> View:
    """A new array that starts as `base` and is changed by `loop_for(array)`."""
    start, result = block.dense(base), block.allocate(base.shape, base.dtype)
    loop_for(result).starts_from[result.buffer] = start.buffer
    return result


def _apart_from(block: Block, source: Source, base: Source) -> Source:
    """The source, moved to memory of its own if reading it would keep `base` from being updated in place."""
    views = source.inputs if isinstance(source, Lazy) else {source}
    overlaps = isinstance(base, View) and any(view.buffer is base.buffer for view in views)
    return block.store(source) if overlaps or getattr(source, "irregular", False) else source


@lowering("window_update")
def _window_update(block: Block, node: Node, base: Source, values: Source) -> Source:
    positions = [Affine(*position) for position in ops.window.positions(base.shape, **node.params)]
    shape, reduction, exprs = ops.window.infer(node.inputs[0].spec, **node.params).shape, node.op.reduction, block.exprs
    if 0 in shape:
        return base
    unit_steps = all(step == 1 for position in positions for _, step in position.strides)
    if not (unit_steps and 2 * math.prod(shape) > math.prod(base.shape)):
        values = _apart_from(block, values, base)
        how = {"reduction": reduction, "accumulates": reduction is not None}
        return _update(block, base, lambda out: block.write(_mapped(block, out, shape, positions), values, **how))  # type: ignore[arg-type]

    # The window covers most of the array, so one pass over all of it is cheapest.
    if getattr(values, "irregular", False):
        values = block.in_memory(values)

    def element(index: Index, guard: Guard) -> Expr:
        old, inner, conditions = block.element(base, index, guard), [Affine()] * len(shape), []
        for position, at, extent in zip(positions, index, base.shape):
            for axis, _ in position.strides:
                inner[axis] = shifted = Affine(at.offset - position.offset, at.strides)
                if not shifted.strides and not 0 <= shifted.offset < shape[axis]:
                    return old
                if shifted.strides and shape[axis] != extent:
                    conditions.append(exprs.make("within", BOOL, (), (shifted, shape[axis])))
        new = block.element(values, tuple(inner), (*guard, *conditions))
        if reduction and not (old.kind == "constant" and old.detail == 0):
            new = _apply(block, reduction, base.dtype, old, new)
        return exprs.make("select", base.dtype, [exprs.all(conditions), new, old]) if conditions else new

    return Lazy(base.shape, base.dtype, element, [base, values], 3, node.op.name)


def _out_of_range(extent: int, index: int | None) -> IndexError:
    return IndexError(
        f"{'an index' if index is None else f'index {index}'} is out of bounds for an axis of size {extent}"
    )


def _positions(block: Block, node: Node, indices: Source, extent: int, stored: bool) -> Source:
    """Indices, checked and counted from the start."""
    if ("positions", indices, extent) in block.memo:
        return block.memo["positions", indices, extent]
    site, exprs = Site(partial(_out_of_range, extent), node.source), block.exprs

    def element(index: Index, guard: Guard) -> Expr:
        x = block.element(indices, index)
        if x.kind == "constant" and -extent <= x.detail < extent:
            return exprs.constant(x.detail % extent, INT64)
        return exprs.make("position", INT64, [x], (extent, site))

    lazy = Lazy(indices.shape, INT64, element, [indices], 4)
    lazy.irregular = True
    if stored:
        block.memo["positions", indices, extent] = block.store(lazy)
    return block.memo.get(("positions", indices, extent), lazy)


def _looked_up(block: Block, table: View, axis: int, positions: Sequence[Source], index: Index) -> Access:
    after = len(table.shape) - axis - len(positions)
    middle = index[axis : len(index) - after]
    direct = access(table, (*index[:axis], *[Affine()] * len(positions), *index[len(index) - after :]))
    lookups = [(block.element(p, middle), stride) for p, stride in zip(positions, table.strides[axis:])]
    offset = sum(x.detail * stride for x, stride in lookups if x.kind == "constant")
    affine = Affine(direct.affine.offset + offset, direct.affine.strides)
    return Access(table.buffer, affine, tuple(item for item in lookups if item[0].kind != "constant"))


@lowering("gather")
def _gather(block: Block, node: Node, source: Source, *indices: Source) -> Lazy:
    out, axis, table = node.outputs[0].spec, node.params["axis"], block.in_memory(source)
    positions = [
        _positions(block, node, x, extent, block.specialised and var.spec.size > 1 and block.demand.uses[var] > 1)
        for x, var, extent in zip(indices, node.inputs[1:], table.shape[axis:])
    ]

    def element(index: Index, guard: Guard) -> Expr:
        return block.exprs.load(_looked_up(block, table, axis, positions, index))

    lazy = Lazy(out.shape, out.dtype, element, [table, *positions], 4, node.op.name)
    lazy.irregular = True
    return lazy


@lowering("scatter")
def _scatter(block: Block, node: Node, base: Source, values: Source, *indices: Source) -> Source:
    axis, reduction = node.params["axis"], node.op.reduction
    shape = ops.gather.infer(node.inputs[0].spec, *(var.spec for var in node.inputs[2:]), axis=axis).shape
    if 0 in shape:
        return base
    # The indices are checked first, so that a bad one leaves the array as it was.
    positions = [_positions(block, node, x, extent, True) for x, extent in zip(indices, base.shape[axis:])]
    values = _apart_from(block, values, base)

    def loop_for(out: View) -> Loop:
        order = [i for i, extent in enumerate(shape) if extent != 1]  # C order, so that the last write wins
        index = index_in_order(len(shape), order)
        target = _looked_up(block, out, axis, positions, index)
        write = Write(target, block.element(values, index), reduction, reduction is not None)
        block.steps.append(loop := Loop(tuple(shape[i] for i in order), [write], [node.op.name]))
        return loop

    return _update(block, base, loop_for)


def _broadcast(block: Block, source: Any, shape: Shape) -> Any:
    lead = len(shape) - len(source.shape)
    positions = [Affine() if extent == 1 else along(lead + axis) for axis, extent in enumerate(source.shape)]
    return _mapped(block, source, shape, positions)


@lowering("matmul")
def _matmul(block: Block, node: Node, left: Source, right: Source) -> Source:
    out = node.outputs[0].spec
    left = _reshaped(block, left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = _reshaped(block, right, (*right.shape, 1)) if len(right.shape) == 1 else right
    (m, k), n = left.shape[-2:], right.shape[-1]
    batch = out.shape[: max(len(left.shape), len(right.shape)) - 2]
    if k == 0:
        return block.filled(out.shape, 0, out.dtype)
    a, b = (
        _broadcast(block, block.in_memory(left), (*batch, m, k)),
        _broadcast(block, block.in_memory(right), (*batch, k, n)),
    )
    result = block.allocate((*batch, m, n), out.dtype)
    rows = (math.prod(batch) * m, k)
    if not any(b.strides[:-2]) and (strides := reshaped_strides(a.shape, a.strides, rows)):  # one tall product
        flat = View(result.buffer, (rows[0], n), dense_strides((rows[0], n)))
        step = Product(View(a.buffer, rows, strides, a.offset), View(b.buffer, (k, n), b.strides[-2:], b.offset), flat)
    else:
        step = Product(a, b, result)
    block.steps.append(step)
    return _reshaped(block, result, out.shape)


@lowering("kernel")
def _kernel(block: Block, node: Node, *sources: Source) -> Any:
    op = node.op
    batch = op.batch_shape(*(var.spec for var in node.inputs))
    inputs = []
    for source, rank in zip(sources, op.core_ranks(*(var.spec for var in node.inputs))):
        view = source if isinstance(source, View) and source.is_dense else block.dense(source)
        inputs.append(_broadcast(block, view, batch + view.shape[len(view.shape) - rank :]))
    outputs = [block.allocate(var.spec.shape, var.spec.dtype) for var in node.outputs]
    integers = op.integers(**node.params)
    types = [numba_bridge.array_type(x.dtype, len(x.shape) - len(batch), x in outputs) for x in (*inputs, *outputs)]
    load = numba_bridge.foreign_array_kernel if op.foreign else numba_bridge.own_array_kernel
    address = load(
        op.kernel_for(*(var.spec for var in node.inputs)), (*types, *[numba_bridge.types.int64] * len(integers))
    )
    site = Site(numba_bridge.raised_exception, node.source)
    block.steps.append(KernelCall(op, address, batch, inputs, outputs, integers, site))
    return outputs if op.multiple else outputs[0]
