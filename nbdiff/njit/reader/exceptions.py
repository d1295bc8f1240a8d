"""`try`, as flags."""

from __future__ import annotations

from dataclasses import replace

from nbdiff.njit.ir.builder import FALSE, TRUE, Builder
from nbdiff.njit.ir.statements import Block, Cell, For, If, Raise, While, walk


def caught(block: Block, failed: Cell) -> Block:
    """The block with each `raise` turned into setting `failed`, after which nothing more of it runs."""
    b = Builder()
    for position, statement in enumerate(block):
        if not any(isinstance(x, Raise) for x in walk([statement])):
            b.add(statement)
            continue
        if isinstance(statement, Raise):
            b.set(failed, TRUE)
            break
        if isinstance(statement, If):
            b.add(statement.with_blocks(*(caught(x, failed) for x in statement.blocks)))
        elif isinstance(statement, For):
            with b.nested(repeats=True) as body:
                b.add(If((b.get(failed),), (), [], caught(statement.body, failed)))
            b.add(replace(statement, body=body, parallel=False))
        elif isinstance(statement, While):
            again = Cell(TRUE.type)
            with b.nested() as rest:
                b.add(*statement.body)
                b.set(again, statement.again)
            with b.nested(repeats=True) as body:
                b.set(again, FALSE)
                b.add(*caught(rest, failed))
                goes_on = b.get(again)
            b.add(replace(statement, body=body, again=goes_on))
        b.add(If((b.get(failed),), (), [], caught(block[position + 1 :], failed)))
        break
    return b.block
