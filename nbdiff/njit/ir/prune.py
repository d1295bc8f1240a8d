"""Removes the statements whose results nothing reads."""

from __future__ import annotations

from nbdiff.njit.ir.statements import (
    Block,
    Call,
    Cell,
    For,
    Foreign,
    Function,
    Get,
    Keep,
    OnTape,
    Raise,
    Role,
    Set,
    Statement,
    Store,
    Temp,
    While,
    functions_of,
)  # fmt: skip


def _has_effects(statement: Statement) -> bool:
    if isinstance(statement, Foreign):  # one that is not a constant may raise, which its caller may rely on
        return (
            bool(statement.writes) or statement.has_effects or statement.role in (Role.FRESH, Role.UNKNOWN, Role.ESCAPE)
        )
    return isinstance(statement, Store | Raise | Call | Keep | OnTape | While)


def _pruned(block: Block, live: set[Temp], cells: set[Cell]) -> Block:
    """Updates `live` to what the block reads, and adds the cells that it reads to `cells`."""
    kept: Block = []
    for statement in reversed(block):
        inside = [{statement.again} if isinstance(statement, While) else set() for _ in statement.blocks]
        statement = statement.with_blocks(*(_pruned(x, needs, cells) for x, needs in zip(statement.blocks, inside)))
        is_read = statement.cell in cells if isinstance(statement, Set) else not live.isdisjoint(statement.outs)
        if is_read or _has_effects(statement) or any(statement.blocks):
            kept.append(statement)
            live.difference_update(statement.outs)
            live.update(statement.args, *(x - {statement.index} if isinstance(statement, For) else x for x in inside))
            if isinstance(statement, Get):
                cells.add(statement.cell)
    return kept[::-1]


def prune(main: Function) -> Function:
    for function in functions_of(main):
        cells: set[Cell] = set()
        known = -1
        while len(cells) != known:
            known, body = len(cells), _pruned(function.body, set(function.results), cells)
        function.body = body
    return main
