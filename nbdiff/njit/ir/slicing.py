"""The part of a function that some of its statements depend on."""

from __future__ import annotations

from collections.abc import Sequence

from numba import types

from nbdiff.njit.ir.memory import Memory, Name, written_by
from nbdiff.njit.ir.statements import Block, Call, Foreign, Function, Get, Load, Role, Set, Statement, Temp, While, walk
from nbdiff.njit.ir.values import is_reference


def _contents_read(statement: Statement) -> Sequence[Temp]:
    if isinstance(statement, Foreign) and not statement.is_view and statement.role is not Role.BLANK:
        return [x for x in statement.args if is_reference(x.type)]
    return statement.args[:1] if isinstance(statement, Load) else ()


def slice_for(main: Function, target: Temp) -> tuple[Function, list[Temp]]:
    """What it takes to fill one array, and the parameters whose elements that reads.

    A slice drops the user's `raise` statements, so a `while` loop in it might never end. If it would need such a loop,
    a call with side effects or a recursive call, the whole function is returned.
    """
    memory, statements = Memory(main), list(walk(main.body))
    names: set[Name] = set()
    roots, needed, size = {target}, set[Statement](), -1
    while len(needed) != size:
        size = len(needed)
        for statement in reversed(statements):
            gives = [statement.cell] if isinstance(statement, Set) else statement.outs
            writes = any(not roots.isdisjoint(memory.roots[x]) for x in written_by(statement))
            if writes or not names.isdisjoint(gives) or any(not needed.isdisjoint(block) for block in statement.blocks):
                needed.add(statement)
                names.update([statement.cell] if isinstance(statement, Get) else statement.args)
                roots.update(root for x in _contents_read(statement) for root in memory.roots[x])
    is_open_ended = any(isinstance(x, While) or (isinstance(x, Foreign) and x.has_effects) for x in needed)
    calls_write = any(isinstance(x, Call) and (x in needed or len(roots) > 1) for x in statements)
    if is_open_ended or calls_write:
        return main, list(main.parameters)

    def sliced(block: Block) -> Block:
        return [x.with_blocks(*map(sliced, x.blocks)) for x in block if x in needed]

    read = [x for x in main.parameters if x in roots and isinstance(x.type, types.Array)]
    return Function(main.parameters, sliced(main.body)), read
