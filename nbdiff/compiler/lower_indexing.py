"""How windows are written, and how arrays of indices read and write."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from nbdiff.compiler.expr import Access, Affine, Conditions, Expr, Index, Site
from nbdiff.compiler.lower import Block, Lazy, Source, access, index_in_order, lowering
from nbdiff.compiler.steps import Loop, View, Write
from nbdiff.core.graph import Node
from nbdiff.core.op import ops
from nbdiff.core.spec import BOOL, INT64


def _update(block: Block, base: Source, loop_for: Callable[[View], Loop]) -> View:
    """A new array that starts as `base` and is changed by `loop_for(array)`."""
    start, result = block.dense(base), block.allocate(base.shape, base.dtype)
    loop_for(result).starts_from[result.buffer] = start.buffer
    return result


def _apart_from(block: Block, source: Source, base: Source) -> Source:
    """The source, moved to memory of its own if reading it would keep `base` from being updated in place."""
    overlaps = isinstance(base, View) and any(view.buffer is base.buffer for view in source.inputs)
    return block.store(source) if overlaps or source.irregular else source


@lowering("window_update")
def _window_update(block: Block, node: Node, base: Source, values: Source) -> Source:
    positions = [Affine(*position) for position in ops.window.positions(base.shape, **node.params)]
    shape, reduction, exprs = ops.window.infer(node.inputs[0].spec, **node.params).shape, node.op.reduction, block.exprs
    if 0 in shape:
        return base
    unit_steps = all(step == 1 for position in positions for _, step in position.strides)
    if not (block.specialised and unit_steps and 2 * math.prod(shape) > math.prod(base.shape)):
        values = _apart_from(block, values, base)
        how = {"reduction": reduction, "accumulates": reduction is not None}
        return _update(block, base, lambda out: block.write(out.mapped(shape, positions), values, **how))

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
                    conditions.append(exprs.make("within", BOOL, (), (shifted, shape[axis])))
        new = block.element(values, tuple(inner), (*guard, *conditions))
        if reduction and not (old.kind == "constant" and old.detail == 0):
            new = exprs.call(reduction, base.dtype, old, new)
        return exprs.make("select", base.dtype, [exprs.all(conditions), new, old]) if conditions else new

    return Lazy(base.shape, base.dtype, element, [base, values], 3, node.op.name)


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

    def element(index: Index, guard: Conditions) -> Expr:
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
