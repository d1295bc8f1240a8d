"""A loop whose record outgrows its budget.

The loop runs in segments, and each starts with a snapshot of what the loop reads and changes. When the record is full,
it is dropped and a new segment begins. So the last segment can be reversed at once, and each earlier one after it has
been run again. A loop that stays within the budget has one segment, and nothing is run twice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from numba import types

from nbdiff.njit.derive.records import Chain, Sweeps, keep
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import FALSE, ONE, ZERO, Builder, constant
from nbdiff.njit.ir.memory import Memory, Name, written_by
from nbdiff.njit.ir.statements import (
    Block,
    Call,
    Cell,
    Compute,
    For,
    Foreign,
    Get,
    Load,
    Loop,
    OnTape,
    Role,
    Set,
    Statement,
    Store,
    Temp,
    While,
    cells_entering,
    cells_set,
    free_temps,
    has_loops,
    walk,
)  # fmt: skip
from nbdiff.njit.ir.values import is_reference
from nbdiff.tuning import STRIP_LENGTH


class LongLoop(NamedTuple):
    arrays: list[Name]  # those that a snapshot holds
    is_nested: bool


def long_loops(body: Block, memory: Memory, undone: Collection[Statement]) -> dict[Statement, LongLoop]:
    """The loops to checkpoint: outermost ones, and those just inside that step arrays made by the same iteration.

    The second kind is a time loop in a loop over experiments. Its first snapshot costs no more than making the arrays.
    """
    found: dict[Statement, LongLoop] = {}
    for outer in _loops_in(body):
        if (arrays := _arrays_to_restore(outer, memory, undone)) is not None:
            found[outer] = LongLoop(arrays, is_nested=False)
        made = {out for statement in walk(outer.body) for out in statement.outs}
        for inner in _loops_in(outer.body):
            arrays = _arrays_to_restore(inner, memory, undone)
            if arrays and has_loops(inner.body) and all(memory.roots[x] <= made for x in arrays):
                found[inner] = LongLoop(arrays, is_nested=True)
    return found


def _loops_in(block: Block) -> Iterator[Loop]:
    for statement in block:
        if isinstance(statement, Loop):
            yield statement
        else:
            yield from (loop for arm in statement.blocks for loop in _loops_in(arm))


def _arrays_to_restore(loop: Loop, memory: Memory, undone: Collection[Statement]) -> list[Name] | None:
    """Those that an iteration may read, and that do not stay as they are.

    None if the loop cannot be run again, or would gain nothing by it.
    """
    if isinstance(loop, For) and (loop.parallel or _covers_an_array(loop)):
        return None
    statements = list(walk(loop.body))
    local = {out for statement in statements for out in statement.outs}
    changing = cells_set(loop.body)
    entering: list[Name] = [*free_temps(loop.body), *cells_entering(loop.body)]
    if any(isinstance(x, Call) or (isinstance(x, Foreign) and x.has_effects) for x in statements):
        return None
    readers: list[Statement] = [
        x
        for x in statements
        if isinstance(x, Load) or (isinstance(x, Foreign) and not x.is_view and x.role is not Role.BLANK)
    ]
    readers += [x for x in statements if x in undone]  # such a store reads what it overwrites
    read = {root for x in readers for arg in (*x.args, *written_by(x)) for root in memory.roots[arg]}
    found = []
    for name in entering:
        if not is_reference(name.type):
            continue
        is_array = isinstance(name.type, types.Array) and (name.type.ndim > 0 or name not in changing)
        varies = any(
            root in read and memory.last_write.get(root, -1) >= memory.first_time[loop] for root in memory.roots[name]
        )
        if not is_array and (name in changing or varies or not local.isdisjoint(memory.roots[name])):
            return None
        found += [name] * varies
    return None if found and isinstance(loop, For) and not has_loops(loop.body) else found


def _covers_an_array(loop: Loop, indices: Sequence[Temp] = ()) -> bool:
    """Whether a nest of loops has an element of some array for each iteration, so that its record is no larger."""
    if not isinstance(loop, For):
        return False
    indices = (*indices, loop.index)
    if has_loops(loop.body):
        inner = [x for x in loop.body if has_loops([x])]
        return all(isinstance(x, For) and _covers_an_array(x, indices) for x in inner)
    return any(isinstance(x, Load | Store) and set(indices) <= set(x.index) for x in loop.body)


def part_of(loop: For, start: Temp, length: Temp) -> For:
    """Some iterations of a loop."""
    step, addition = Temp(types.intp), operations.call(operator.add, [types.intp] * 2)
    return For((length,), (), [Compute((start, step), (loop.index,), addition, operator.add), *loop.body], step)


def as_while(b: Builder, loop: For) -> While:
    """A counted loop that runs at least once. One without inner loops goes in strips, so that those still vectorise."""
    (count,), done = loop.args, b.cell(ZERO)
    with b.nested(repeats=True) as body:
        if has_loops(loop.body):
            b.add(Get((), (loop.index,), done), *loop.body)
            reached = b.plus(loop.index, ONE)
        else:
            start = b.get(done)
            length = b.least(b.apply(operator.sub, count, start), constant(STRIP_LENGTH))
            b.add(part_of(loop, start, length))
            reached = b.plus(start, length)
        b.set(done, reached)
        again = b.apply(operator.lt, reached, count)
    return While((), (), body, again)


def on_tape(b: Builder, name: str, *args: Temp, result: types.Type | None = None) -> Temp:
    b.add(OnTape(args, outs := (Temp(result),) if result else (), name))
    return outs[0] if outs else ZERO


class Iteration(NamedTuple):
    """One pass through a `While`."""

    forward: Block  # which extends the chain
    again: Temp
    chain: Chain
    reverse: Block


def checkpointed(iteration: Iteration, loop: LongLoop, shadow_cells: Sequence[Cell]) -> Sweeps:
    arrays, chain, segments, b = loop.arrays, iteration.chain, Chain(), Builder()
    changing = cells_set(iteration.forward)
    cells = [cell for cell in cells_entering(iteration.forward) if cell in changing and cell is not chain.last]
    steps, mark, goes_on = b.cell(ZERO), Cell(types.intp), Cell(types.boolean)

    def run(b: Builder, has_more: Callable[[], Temp]) -> None:
        def step() -> Temp:
            b.add(*iteration.forward)
            b.set(steps, b.plus(b.get(steps), ONE))
            return has_more()

        b.set(mark, on_tape(b, "mark", result=types.intp))
        b.set(chain.last, ZERO)
        b.repeat(step)

    def has_room() -> Temp:
        b.set(goes_on, iteration.again)
        return b.select(on_tape(b, "is_full", b.get(mark), result=types.boolean), FALSE, iteration.again)

    with b.nested(repeats=True) as body:
        first, values = b.get(steps), {cell: b.get(cell) for cell in cells}
        originals = [b.get(name) if isinstance(name, Cell) else name for name in arrays]
        copies = [b.copy(array, on_tape=True) for array in originals]
        held = dict.fromkeys([first, *values.values(), *copies, *(x for x in originals if x not in arrays)])
        writes, reads = keep(segments.record, list(held))
        segments.extend(b)
        b.add(*writes)
        run(b, has_room)
        b.branch(again := b.get(goes_on), lambda: on_tape(b, "reset", b.get(mark)))
    b.block.insert(0, _set(segments.last, ZERO))
    forward = [*b.block, While((), (), body, again)]

    b = Builder()
    end = Cell(types.intp)
    following = {cell: Cell(cell.type) for cell in shadow_cells if cell in values}

    def run_again() -> None:
        for cell, value in values.items():
            b.set(cell, value)
        for original, copy in zip(originals, copies):
            _restore(b, original, copy)
        b.set(steps, first)
        run(b, lambda: b.apply(operator.lt, b.get(steps), b.get(end)))
        for cell, old in following.items():
            _hand_over(b, b.get(old), b.get(cell))

    b.add(*reads)
    b.branch(b.apply(operator.gt, b.get(end), ZERO), run_again)
    b.add(chain.unwind(iteration.reverse))
    for cell, old in following.items():
        b.set(old, values[cell])
    on_tape(b, "reset", b.get(mark))
    b.set(end, first)
    unwinding, b = segments.unwind(b.block), Builder()
    if loop.is_nested:
        for leave, resume in chain.bookmark(), segments.bookmark():
            forward += leave
            b.add(*resume)
        b.set(mark, on_tape(b, "mark", result=types.intp))  # the enclosing loop's values lie after the last record
    return Sweeps(forward, [*b.block, _set(end, ZERO), unwinding])


def _set(cell: Cell, value: Temp) -> Set:
    return Set((value,), (), cell)


def _restore(b: Builder, array: Temp, copy: Temp) -> None:
    """Only what differs is written, as the array may be one that the loop never changes, in read-only memory."""
    with b.loops(b.shape(array), array.type.layout) as index:
        old, now = b.load(copy, index), b.load(array, index)
        b.branch(
            b.compute(operations.same_bits(old.type), [old, now], "same").temp,
            tuple,
            partial(b.store, array, index, old),
        )


def _hand_over(b: Builder, old: Temp, new: Temp) -> None:
    """An array that the segment makes has a new shadow in each run, and the cotangent is still in the old one."""

    def move() -> None:
        with b.loops(b.shape(new)) as index:
            g = b.load(old, index)
            b.store(old, index, constant(0))
            b.store(new, index, g, adds=True)

    b.branch(b.overlap(old, new), tuple, move)
