"""The sums that a `prange` loop carries from one iteration to the next."""

from __future__ import annotations

import operator
from dataclasses import replace

from numba import types

from nbdiff.njit.ir.builder import Builder, constant
from nbdiff.njit.ir.statements import Block, Cell, Compute, For, Get, Set, Temp, cells_entering, cells_set, walk


def _is_sum(body: Block, total: Cell, carried: list[Cell]) -> bool:
    """Whether nothing happens to a cell's value but that terms are added to it."""
    running: set[Temp | Cell] = {total}
    statements, size = list(walk(body)), 0
    while len(running) != size:
        size = len(running)
        for x in statements:
            if (isinstance(x, Get) and x.cell in running) or not running.isdisjoint(x.args):
                running.update([x.cell] if isinstance(x, Set) else x.outs)
    for x in statements:
        uses = [arg in running for arg in x.args]
        if isinstance(x, Set):
            if (x.cell in running) != uses[0] or (uses[0] and x.cell is not total and x.cell in carried):
                return False
        elif any(uses):
            adds = isinstance(x, Compute) and x.operator is operator.add and not all(uses)
            if not (adds or (isinstance(x, Compute) and x.operator is operator.sub and not uses[1])):
                return False
    return isinstance(total.type, types.Number)


def as_parallel(loop: For) -> Block:
    """The loop with each sum started from zero in each iteration. If it carries anything else, it stays serial."""
    changing = cells_set(loop.body)
    carried = [cell for cell in cells_entering(loop.body) if cell in changing]
    if not all(_is_sum(loop.body, cell, carried) for cell in carried):
        return [loop]
    b = Builder()
    totals = [b.cell(b.get(cell)) for cell in carried]
    with b.nested(repeats=True) as body:
        for cell in carried:
            b.set(cell, constant(0, cell.type))
        b.add(*loop.body)
        for cell, total in zip(carried, totals):
            b.set(total, b.get(cell), adds=True)
    b.add(replace(loop, body=body, parallel=True))
    for cell, total in zip(carried, totals):
        b.set(cell, b.get(total))
    return b.block
