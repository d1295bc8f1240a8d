"""How windows are written, and how arrays of indices read and write."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from nbdiff.compiler.expr import Access, Affine, CheckedIndex, Conditions, Constant, Expr, Index, Site, Within
from nbdiff.compiler.lower import Block, Lazy, Source, access, index_in_order, lowering
from nbdiff.compiler.steps import Loop, Strided, Write
from nbdiff.core.graph import Node
from nbdiff.core.protocols import GatherOp, ScatterOp, WindowUpdateOp
from nbdiff.core.spec import INT64
from nbdiff.tuning import INDEX_COST, SMALL_PART, WINDOW_COST


def _update(block: Block, base: Source, loop_for: Callable[[Strided], Loop]) -> Strided:
    """A new array that starts as `base` and is changed by `loop_for(array)`."""
    start, result = block.dense(base), block.allocate(base.shape, base.dtype)
    loop_for(result).starts_from[result.buffer] = start.buffer
    return result


def _apart_from(block: Block, source: Source, base: Source) -> Source:
    """The source, moved to memory of its own if reading it would keep `base` from being updated in place."""
    overlaps = isinstance(base, Strided) and any(view.buffer is base.buffer for view in source.inputs)
    return block.store(source) if overlaps or source.irregular else source


@lowering.register(WindowUpdateOp)
def _window_update(
    op: WindowUpdateOp, block: Block, node: Node, base: Source, values: Source, **params: object
) -> Source:
    positions = list(map(Affine.of, op.positions(base.shape, **params)))
    shape, reduction, exprs = op.part_shape(*(var.spec for var in node.inputs), **params), op.reduction, block.exprs
    if 0 in shape:
        return base
    unit_steps = all(step == 1 for position in positions for _, step in position.strides)
    if not (block.specialised and unit_steps and math.prod(shape) > SMALL_PART * math.prod(base.shape)):
        values = _apart_from(block, values, base)
        return _update(
            block, base, lambda out: block.write(out.mapped(shape, positions), values, None, reduction, bool(reduction))
        )

    # The window covers most of the array, so one pass over all of it is cheapest.
    if values.irregular:
        values = block.in_memory(values)

    def element(index: Index, guard: Conditions) -> Expr:
        old, inner, conditions = block.element(base, index, guard), [Affine()] * len(shape), []
        for position, at, extent in zip(positions, index, base.shape):
            for axis, _ in position.strides:
                inner[axis] = shifted = Affine(at.offset - position.offset, at.strides)
                if not shifted.strides and not 0 <= shifted.offset < shape[axis]:
                    return old
                if shifted.strides and shape[axis] != extent:
                    conditions.append(exprs.intern(Within(shifted, shape[axis])))
        new = block.element(values, tuple(inner), (*guard, *conditions))
        if reduction and not (isinstance(old, Constant) and old.value == 0):
            new = exprs.call(reduction, base.dtype, old, new)
        return exprs.select(exprs.all(conditions), new, old) if conditions else new

    return Lazy(base.shape, base.dtype, element, [base, values], WINDOW_COST, op.name)


def _out_of_range(extent: int, index: int | None) -> IndexError:
    which = "an index" if index is None else f"index {index}"
    return IndexError(f"{which} is out of bounds for an axis of size {extent}")


def _positions(block: Block, node: Node, indices: Source, extent: int, stored: bool) -> Source:
    """Indices, checked and counted from the start."""
    if ("positions", indices, extent) in block.memo:
        return block.memo["positions", indices, extent]
    site, exprs = Site(partial(_out_of_range, extent), node.source), block.exprs

    def element(index: Index, guard: Conditions) -> Expr:
        x = block.element(indices, index)
        if isinstance(x, Constant) and -extent <= x.value < extent:
            return exprs.constant(x.value % extent, INT64)
        return exprs.intern(CheckedIndex(x, extent, site))

    lazy = Lazy(indices.shape, INT64, element, [indices], INDEX_COST)
    lazy.irregular = True
    if stored:
        block.memo["positions", indices, extent] = block.store(lazy)
    return block.memo.get(("positions", indices, extent), lazy)


def _looked_up(block: Block, table: Strided, axis: int, positions: Sequence[Source], index: Index) -> Access:
    after = len(table.shape) - axis - len(positions)
    middle = index[axis : len(index) - after]
    direct = access(table, (*index[:axis], *[Affine()] * len(positions), *index[len(index) - after :]))
    lookups = [(block.element(p, middle), stride) for p, stride in zip(positions, table.strides[axis:])]
    offset = sum(int(x.value) * stride for x, stride in lookups if isinstance(x, Constant))
    affine = Affine(direct.affine.offset + offset, direct.affine.strides)
    return Access(table.buffer, affine, tuple(item for item in lookups if not isinstance(item[0], Constant)))


@lowering.register(GatherOp)
def _gather(op: GatherOp, block: Block, node: Node, source: Source, *indices: Source, axis: int) -> Lazy:
    out, table = node.outputs[0].spec, block.in_memory(source)
    is_shared = lambda var: block.specialised and var.spec.size > 1 and block.demand.uses[var] > 1
    positions = [
        _positions(block, node, x, extent, block.checks_first or is_shared(var))
        for x, var, extent in zip(indices, node.inputs[1:], table.shape[axis:])
    ]

    def element(index: Index, guard: Conditions) -> Expr:
        return block.exprs.load(_looked_up(block, table, axis, positions, index))

    lazy = Lazy(out.shape, out.dtype, element, [table, *positions], INDEX_COST, op.name)
    lazy.irregular = True
    return lazy


@lowering.register(ScatterOp)
def _scatter(
    op: ScatterOp, block: Block, node: Node, base: Source, values: Source, *indices: Source, axis: int
) -> Source:
    shape, reduction = op.part_shape(*(var.spec for var in node.inputs), axis=axis), op.reduction
    if 0 in shape:
        return base
    # The indices are checked first, so that a bad one leaves the array as it was.
    positions = [_positions(block, node, x, extent, True) for x, extent in zip(indices, base.shape[axis:])]
    values = _apart_from(block, values, base)

    def loop_for(out: Strided) -> Loop:
        order = [i for i, extent in enumerate(shape) if extent != 1]  # C order, so that the last write wins
        index = index_in_order(len(shape), order)
        target = _looked_up(block, out, axis, positions, index)
        write = Write(target, block.element(values, index), reduction, reduction is not None)
        block.steps.append(loop := Loop(tuple(shape[i] for i in order), [write], [op.name]))
        return loop

    return _update(block, base, loop_for)
