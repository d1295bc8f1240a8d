"""How elementwise ops, reductions, views, products and kernels become expressions and steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numba

from nbdiff.compiler.cpu import front_end
from nbdiff.compiler.expr import Affine, Conditions, Expr, Expressions, Index, Require, Site, along, combination
from nbdiff.compiler.lower import (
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
from nbdiff.compiler.steps import KernelCall, Loop, Narrow, Product, Strided, Write, whole
from nbdiff.core.graph import Node
from nbdiff.core.op import ops
from nbdiff.core.protocols import (
    BarrierOp,
    ConcatenateOp,
    ElementwiseOp,
    IotaOp,
    KernelOp,
    MatmulOp,
    Matrix,
    NarrowOp,
    Nest,
    NestedProductOp,
    PairOp,
    PartOp,
    ReductionOp,
    ReshapeOp,
    SandwichOp,
    Sweep,
    ViewOp,
)
from nbdiff.core.spec import BOOL, INT64, DType, Shape, dense_strides, real_dtype, reshaped_strides
from nbdiff.runtime import abi
from nbdiff.tuning import LIGHT_TERM_COST, MAX_LIGHT_TERMS, REUSE, SMALL_PART, TINY_AXIS


@lowering.register(ElementwiseOp)
def _elementwise(op: ElementwiseOp, block: Block, node: Node, *sources: Source, **params: object) -> Lazy:
    out, exprs = node.outputs[0].spec, block.exprs
    dtypes, _ = op.dtypes(*(var.spec for var in node.inputs), **params)
    check = op.check_for(dtypes)

    def element(index: Index, guard: Conditions) -> Expr:
        operands = [exprs.cast(block.element(x, index, guard), dtype) for x, dtype in zip(sources, dtypes)]
        value = operands[0] if op.only_casts else exprs.call(op, out.dtype, *operands)
        if check:
            holds = exprs.call(check, BOOL, *operands)
            value = exprs.intern(Require(value, holds, Site(check.error, node.source)))
        return value

    lazy = Lazy(out.shape, out.dtype, element, sources, op.cost, op.name)
    lazy.irregular |= bool(check)
    return lazy


@lowering.register(PartOp)
def _part(op: PartOp, block: Block, node: Node, source: Source) -> Lazy:
    out = node.outputs[0].spec
    element = lambda index, guard: block.element(source, index, guard).args[op.part]
    return Lazy(out.shape, out.dtype, element, [source], op.cost, op.name)


@lowering.register(PairOp)
def _pair(op: PairOp, block: Block, node: Node, *sources: Source) -> Lazy:
    out, exprs = node.outputs[0].spec, block.exprs

    def element(index: Index, guard: Conditions) -> Expr:
        return exprs.pair(
            out.dtype, (exprs.cast(block.element(x, index, guard), real_dtype(out.dtype)) for x in sources)
        )

    return Lazy(out.shape, out.dtype, element, sources, op.cost, op.name)


def _reduce(
    block: Block, op: ReductionOp, source: Source, axes: Sequence[int], shape: Shape, dtype: DType, in_order: bool
) -> Source:
    """Reduce over `axes` to an array of `shape`, which may keep them with extent 1."""
    kept = [axis for axis in range(len(source.shape)) if axis not in axes or len(shape) == len(source.shape)]
    count, exprs = math.prod(source.shape[axis] for axis in axes), block.exprs
    if count == 0:
        return block.filled(shape, op.identity(dtype), dtype)
    reads_little = REUSE * sum(map(distinct_elements, source.inputs)) <= math.prod(source.shape)
    is_light = isinstance(source, Lazy) and reads_little and source.cost <= LIGHT_TERM_COST
    most_unrolled = MAX_LIGHT_TERMS if is_light and max(shape, default=0) > count else TINY_AXIS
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
    target = Strided(result.buffer, source.shape, tuple(strides.get(axis, 0) for axis in range(len(source.shape))))
    widened = Lazy(
        source.shape,
        op.accumulator(dtype),
        lambda index, guard: exprs.cast(exprs.cast(block.element(source, index), dtype), op.accumulator(dtype)),
        [source],
        label=op.name,
    )
    block.write(target, widened, order, reduction=op)
    return result


@lowering.register(ReductionOp)
def _reduction(op: ReductionOp, block: Block, node: Node, source: Source, *, axes: Shape, **_: object) -> Source:
    out = node.outputs[0]
    in_order = out in block.demand.dense
    return _reduce(block, op, source, axes, out.spec.shape, out.spec.dtype, in_order)


def _mapped(block: Block, source: Source, shape: Shape, positions: Sequence[Affine]) -> Source:
    """A view in which the source's axis `i` is at `positions[i]`, a function of the new axes."""
    if isinstance(source, Strided):
        return source.mapped(shape, positions)

    def element(index: Index, guard: Conditions) -> Expr:
        inner = (combination(p.offset, ((index[axis], step) for axis, step in p.strides)) for p in positions)
        return block.element(source, tuple(inner), guard)

    return Lazy(shape, source.dtype, element, [source])


@lowering.register(ViewOp)
def _view(op: ViewOp, block: Block, node: Node, source: Source, **params: object) -> Source:
    positions = list(map(Affine.of, op.positions(source.shape, **params)))
    result = _mapped(block, source, node.outputs[0].spec.shape, positions)
    if node.inputs[0] in block.demand.updated and math.prod(result.shape) <= SMALL_PART * math.prod(source.shape):
        return block.store(result)  # so that the update can go in place
    return result


def _reshaped(block: Block, source: Source, shape: Shape) -> Source:
    if isinstance(source, Strided):
        if (strides := reshaped_strides(source.shape, source.strides, shape)) is not None:
            return Strided(source.buffer, shape, strides, source.offset)
    elif not merges_axes(source.shape, shape):
        new, positions = dense_strides(shape), []
        for extent, step in zip(source.shape, dense_strides(source.shape)):
            parts = [(axis, stride // step) for axis, stride in enumerate(new) if 0 < step <= stride < step * extent]
            positions.append(Affine(0, tuple(parts)))
        return _mapped(block, source, shape, positions)
    return whole(block.dense(source).buffer, shape)


@lowering.register(ReshapeOp)
def _reshape(op: ReshapeOp, block: Block, node: Node, source: Source, *, shape: Shape) -> Source:
    return _reshaped(block, source, shape)


@lowering.register(BarrierOp)
def _barrier(op: BarrierOp, block: Block, node: Node, source: Source, *, token: object) -> Strided:
    return block.store(source)


@lowering.register(IotaOp)
def _iota(op: IotaOp, block: Block, node: Node, *, size: int) -> Lazy:
    return Lazy((size,), INT64, lambda index, guard: block.exprs.index(index[0]))


@lowering.register(ConcatenateOp)
def _concatenate(op: ConcatenateOp, block: Block, node: Node, *sources: Source, axis: int) -> Strided:
    out, start = node.outputs[0].spec, 0
    result = block.allocate(out.shape, out.dtype)
    for source in sources:
        block.write(Strided(result.buffer, source.shape, result.strides, start * result.strides[axis]), source)
        start += source.shape[axis]
    return result


def _broadcast(view: Strided, shape: Shape) -> Strided:
    lead = len(shape) - len(view.shape)
    return view.mapped(shape, [Affine() if n == 1 else along(lead + axis) for axis, n in enumerate(view.shape)])


@lowering.register(MatmulOp)
def _matmul(op: MatmulOp, block: Block, node: Node, left: Source, right: Source) -> Source:
    out = node.outputs[0].spec
    left = _reshaped(block, left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = _reshaped(block, right, (*right.shape, 1)) if len(right.shape) == 1 else right
    (m, k), n = left.shape[-2:], right.shape[-1]
    batch = out.shape[: max(len(left.shape), len(right.shape)) - 2]
    if k == 0:
        return block.filled(out.shape, 0, out.dtype)
    a, b = _broadcast(block.in_memory(left), (*batch, m, k)), _broadcast(block.in_memory(right), (*batch, k, n))
    if node.outputs[0] in block.demand.turned and out.shape == (*batch, m, n):
        return _swapped(_product(block, _swapped(b), _swapped(a)))
    return _reshaped(block, _product(block, a, b), out.shape)


def _swapped(view: Strided) -> Strided:
    (*batch, m, n), (*steps, down, across) = view.shape, view.strides
    return view._replace(shape=(*batch, n, m), strides=(*steps, across, down))


def _product(block: Block, a: Strided, b: Strided) -> Strided:
    (*batch, m, k), n = a.shape, b.shape[-1]
    result = block.allocate((*batch, m, n), a.dtype)
    rows = (math.prod(batch) * m, k)
    if not any(b.strides[:-2]) and (strides := reshaped_strides(a.shape, a.strides, rows)):  # one tall product
        flat = whole(result.buffer, (rows[0], n))
        step = Product(
            Strided(a.buffer, rows, strides, a.offset), Strided(b.buffer, (k, n), b.strides[-2:], b.offset), flat
        )
    else:
        step = Product(a, b, result)
    block.steps.append(step)
    return result


@lowering.register(NestedProductOp)
def _nested_product(
    op: NestedProductOp, block: Block, node: Node, x: Source, right: Source, *, rows: Nest, depth: Nest, strides: Shape
) -> Strided:
    (result,), b = block.allocate_for(node.outputs), block.in_memory(right)
    a = Strided(block.dense(x).buffer, (*result.shape[:-1], b.shape[-2]), (*strides, 0, 0))
    first = -2 if math.prod(result.shape[:-2]) == 1 else 0  # a lone product can be cut along its rows
    a, b, c = (x._replace(shape=x.shape[first:], strides=x.strides[first:]) for x in (a, b, result))
    block.steps.append(Product(a, b, c, nests=(rows, depth)))
    return result


@lowering.register(NarrowOp)
def _narrow(
    op: NarrowOp,
    block: Block,
    node: Node,
    images: Source,
    kernel: Source,
    *,
    sweeps: tuple[Sweep, Sweep],
    group: int,
    apart: bool,
) -> Strided:
    """As a product with a row for each position, so that it is cut into chunks and joins bands as one."""
    (result,) = block.allocate_for(node.outputs)
    rows, columns = math.prod(result.shape[:-2]), math.prod(result.shape[-2:])
    depth = math.prod(-(-x.part // x.steps[0]) for x in sweeps) * (1 if apart else group)
    a = Strided(block.dense(images).buffer, (rows, depth), (0, 0))
    b = Strided(block.dense(kernel).buffer, (depth, columns), (math.prod(kernel.shape[1:]) * apart, 1))
    block.steps.append(Product(a, b, whole(result.buffer, (rows, columns)), narrow=Narrow(sweeps, group, apart)))
    return result


@lowering.register(SandwichOp)
def _sandwich(
    op: SandwichOp,
    block: Block,
    node: Node,
    x: Source,
    *,
    matrix: Matrix,
    from_image: bool = False,
    to_image: bool = False,
    **_: object,
) -> Strided:
    """One loop, which reads a whole square and writes one."""
    (result,), exprs = block.allocate_for(node.outputs), block.exprs

    def tiled(image: Strided, side: int) -> Strided:
        pixel = (Affine(0, ((axis, 1), (3 + axis, op.step))) for axis in (0, 1))
        return image.mapped((side, side, *op.tiles(image.shape, side)), [along(2), *pixel, along(5)])

    def mixed(elements: Sequence[Expr]) -> list[Expr]:
        return [_weighted_sum(exprs, row, elements) for row in matrix]

    source = tiled(block.in_memory(x), len(matrix[0])) if from_image else block.in_memory(x)
    order = [axis for axis, extent in enumerate(source.shape[2:]) if extent != 1]
    order.sort(key=lambda axis: -abs(source.strides[2 + axis]))
    if not to_image:  # a transposed operand gives a transposed result, which a product reads as well
        result = result._replace(strides=strides_in_order(result.shape, [0, 1, *(2 + axis for axis in order)]))
    target = tiled(result, len(matrix)) if to_image else result
    index, side = index_in_order(len(source.shape) - 2, order), range(len(matrix[0]))
    rows = [mixed([block.element(source, (Affine(a), Affine(b), *index)) for b in side]) for a in side]
    writes = [
        Write(access(target, (Affine(i), Affine(j), *index)), value)
        for j, column in enumerate(zip(*rows))
        for i, value in enumerate(mixed(column))
    ]
    block.steps.append(Loop(tuple(source.shape[2 + axis] for axis in order), writes, [op.name]))
    return result


def _weighted_sum(exprs: Expressions, weights: Sequence[float], elements: Sequence[Expr]) -> Expr:
    dtype, total = elements[0].dtype, None
    add, subtract, multiply = (cast(ElementwiseOp, op) for op in (ops.add, ops.subtract, ops.multiply))
    for weight, x in sorted(((w, x) for w, x in zip(weights, elements) if w), key=lambda term: term[0] < 0):
        factor = weight if total is None else abs(weight)
        term = x if factor == 1 else exprs.call(multiply, dtype, x, exprs.constant(factor, dtype))
        total = term if total is None else exprs.call(add if weight > 0 else subtract, dtype, total, term)
    assert total is not None
    return total


def _numbered(block: Block, shares: int) -> Strided:
    table, exprs = block.allocate((shares, 2), INT64), block.exprs
    columns = Lazy((shares,), INT64, lambda index, _: exprs.index(index[0])), block.filled((shares,), shares, INT64)
    for offset, column in enumerate(columns):
        block.write(table.mapped((shares,), [along(0), Affine(offset)]), column)
    return table


@lowering.register(KernelOp)
def _kernel(op: KernelOp, block: Block, node: Node, *sources: Source, **params: object) -> list[Strided]:
    specs = [var.spec for var in node.inputs]
    batch, inputs = op.batch_shape(specs, params), []
    for source, rank in zip(sources, op.core_ranks(specs, params)):
        view = source if isinstance(source, Strided) and source.is_dense else block.dense(source)
        inputs.append(_broadcast(view, batch + view.shape[len(view.shape) - rank :]))
    written = outputs = block.allocate_for(node.outputs)
    if shares := op.shares(specs, params):
        batch = (shares,)
        inputs = [_numbered(block, shares), *(_broadcast(view, batch + view.shape) for view in inputs)]
        written = [_broadcast(view, batch + view.shape) for view in outputs]
    integers = op.integers(params)
    types = [front_end.array_type(x.dtype, len(x.shape) - len(batch), x in written) for x in (*inputs, *written)]
    address = op.address(specs, (*types, *[numba.int64] * len(integers)), front_end.array_kernel)
    site = Site(op.error or abi.raised_exception, node.source)
    block.steps.append(KernelCall(op, address, batch, inputs, written, integers, site, max(shares, 1)))
    return outputs
