"""Arrays that are read far more often than they are written.

For those it is cheaper to keep what each store overwrites, and put it back in the reverse sweep, than to keep what each
load has read. The loads can then be repeated.
"""

from __future__ import annotations

from collections import defaultdict

from nbdiff.njit.ir.memory import Memory, Name, written_by
from nbdiff.njit.ir.statements import Block, For, Function, Load, Loop, Statement, Store, functions_of, walk

_NEVER = 1 << 30  # the depth of a write that cannot be undone


def undone(main: Function, memory: Memory) -> set[Statement]:
    """The stores to undo, and the loads that this makes repeatable. How often either runs is judged by its depth."""
    stores: dict[Name, list[tuple[int, Statement]]] = defaultdict(list)
    loads: dict[Name, list[tuple[int, Statement]]] = defaultdict(list)

    def visit(block: Block, depth: int, can_undo: bool) -> None:
        written = {memory.group(x) for statement in walk(block) for x in written_by(statement)}
        for statement in block:
            for x in written_by(statement):
                stores[memory.group(x)].append(
                    (depth if can_undo and isinstance(statement, Store) else _NEVER, statement)
                )
            if isinstance(statement, Load) and memory.group(statement.args[0]) not in written:
                if not memory.is_stable(statement.args[0], statement):
                    loads[memory.group(statement.args[0])].append((depth, statement))
            for inner in statement.blocks:
                is_parallel = isinstance(statement, For) and statement.parallel
                visit(inner, depth + isinstance(statement, Loop), can_undo and not is_parallel)

    for function in functions_of(main):
        visit(function.body, 0, can_undo=function is main)
    deepest = lambda accesses: max(depth for depth, _ in accesses)
    groups = [group for group, found in loads.items() if deepest(found) > deepest(stores[group])]
    return {statement for group in groups for _, statement in (*stores[group], *loads[group])}
