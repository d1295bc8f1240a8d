"""What the reverse of a block needs from its forward pass: each value is either kept on the tape or computed again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numba import types

from nbdiff.njit.ir.builder import ONE, ZERO, Builder
from nbdiff.njit.ir.statements import (
    Allocate,
    Block,
    Cell,
    Foreign,
    Get,
    Keep,
    Record,
    Reserve,
    Restore,
    Set,
    Statement,
    Temp,
    While,
    free_temps,
)  # fmt: skip
from nbdiff.njit.ir.values import is_reference


class Sweeps(NamedTuple):
    forward: Block
    reverse: Block


def new_record(rows: Temp = ONE, row: Temp = ZERO) -> Record:
    return Record(Temp(types.intp), rows, row)


def reserve(record: Record) -> Block:
    return [Reserve((record.rows,), (record.address,), record)] if record.temps else []


def keep(record: Record, temps: Sequence[Temp], new: Sequence[Temp] = ()) -> Sweeps:
    """Statements that write temps into a record, and that read them back. `new` ones count towards its size."""
    record.temps += temps
    return Sweeps(
        [Keep((*record.place, x), (), record, x in new) for x in temps],
        [Restore(record.place, (x,), record) for x in temps],
    )


def connect(sweeps: Sweeps, record: Record, can_repeat: Callable[[Statement], bool]) -> Sweeps:
    """Make the temps of the forward block that the reverse one reads available there."""
    makers = {out: statement for statement in sweeps.forward for out in statement.outs}
    needed = {x for x in free_temps(sweeps.reverse) if x in makers}
    for statement in reversed(sweeps.forward):  # a view is never kept, as it must see the very array that its base does
        if _is_repeated_array(statement, can_repeat) and not needed.isdisjoint(statement.outs):
            needed.update(x for x in statement.args if x in makers)
    kept = {x for x in needed if not can_repeat(makers[x])}
    missing: dict[Temp, set[Temp]] = {}  # what else would have to be kept to compute each again
    for statement in sweeps.forward:
        upstream = {y for x in statement.args for y in missing.get(x, ())} - kept
        for out in statement.outs:
            missing[out] = upstream if can_repeat(statement) else {out}
            if out in needed and out not in kept and upstream:
                is_cheaper = len(upstream) == 1 and not any(is_reference(x.type) for x in upstream)
                kept |= upstream if is_cheaper or is_reference(out.type) else {out}
            if out in kept:
                missing[out] = set()
    again: Block = []
    wanted = needed - kept
    for statement in reversed(sweeps.forward):
        if not wanted.isdisjoint(statement.outs):
            again.append(statement)
            wanted.update(x for x in statement.args if x not in kept)
    new = [x for x in kept if isinstance(makers[x], Allocate | Foreign)]
    writes, reads = keep(record, [x for x in makers if x in kept], new)
    return Sweeps([*sweeps.forward, *writes], [*reads, *again[::-1], *sweeps.reverse])


def _is_repeated_array(statement: Statement, can_repeat: Callable[[Statement], bool]) -> bool:
    return any(is_reference(out.type) for out in statement.outs) and can_repeat(statement)


class Chain:
    """The records of a loop whose length is not known beforehand. Each holds the address of the one before."""

    def __init__(self) -> None:
        self.record, self.last, self._before = new_record(), Cell(types.intp), Temp(types.intp)
        self._link = keep(self.record, [self._before])

    def extend(self, b: Builder) -> None:
        """Start the next record."""
        b.add(*reserve(self.record), Get((), (self._before,), self.last), *self._link.forward)
        b.set(self.last, self.record.address)

    def unwind(self, body: Block) -> While:
        """A loop that runs a body for each record, from the last."""
        b = Builder()
        b.add(Get((), (self.record.address,), self.last), *self._link.reverse, *body)
        b.set(self.last, self._before)
        again = b.apply(operator.ne, self._before, ZERO)
        return While((), (), b.block, again)

    def bookmark(self) -> Sweeps:
        """Statements that hand the last address from sweep to sweep, as an enclosing loop starts many such chains."""
        last = Temp(types.intp)
        return Sweeps([Get((), (last,), self.last)], [Set((last,), (), self.last)])
