"""Decides what is written in place: updates over their base, results over their destination, and temporaries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdiff.compiler.expr import Access, Affine, Buffer, Expressions, along
from nbdiff.compiler.steps import Loop, Step, Write
from nbdiff.tuning import REUSED_SIZE


def _copy(exprs: Expressions, target: Buffer, source: Buffer) -> Loop:
    shape, position = ((source.size,), along(0)) if source.size > 1 else ((), Affine())
    return Loop(shape, [Write(Access(target, position), exprs.load(Access(source, position)))], ["copy"])


def _replaces(loop: Loop, write: Write, old: Buffer) -> bool:
    """Whether a loop reads `old` only at the element that `write` is about to store, and stores them all."""
    new, reads = write.target.buffer, {load.access for load in loop.loads if load.access.buffer is old}
    is_whole = loop.size == new.size == old.size and new.dtype == old.dtype and not write.reduction
    return is_whole and reads == {write.target._replace(buffer=old)}


def place(
    steps: Sequence[Step], results: Mapping[Buffer, Buffer], given: set[Buffer], protected: bool, exprs: Expressions
) -> list[Step]:
    """Merge buffers where that is safe, and add copies where it is not.

    `results` maps each result to its destination. One that is also `given` holds an input until it is overwritten.
    """
    first_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for position, step in enumerate(steps):
        last_use.update(dict.fromkeys(step.needs, position))
        for buffer in step.writes:
            first_write.setdefault(buffer, position)
    last_use.update(dict.fromkeys(results, len(steps)))
    last_failure = max((i for i, step in enumerate(steps) if step.fallible), default=-1) if protected else -1

    def is_last_reader(position: int, base: Buffer) -> bool:
        step = steps[position]
        return last_use[base] == position and base not in step.reads and [*step.starts_from.values()].count(base) == 1

    for position, step in enumerate(steps):
        for buffer, base in step.starts_from.items():
            if base in first_write and is_last_reader(position, base):
                base.merged_into, first_write[buffer] = buffer, first_write[base]

    def may_overwrite(result: Buffer, destination: Buffer) -> bool:
        position = first_write[result]
        step = steps[position]
        if position <= last_failure or last_use.get(destination, -1) > position:
            return False
        if last_use.get(destination, -1) < position:
            return True
        if any(base is destination and buffer.storage is result for buffer, base in step.starts_from.items()):
            return is_last_reader(position, destination)
        if not isinstance(step, Loop) or step.starts_from:
            return False
        write = next(write for write in step.statements if write.target.buffer.storage is result)
        return _replaces(step, write, destination)

    copies = []
    for result, destination in results.items():
        if destination not in given or may_overwrite(result, destination):
            result.merged_into = destination
        else:
            copies.append(_copy(exprs, destination, result))
    kept = {*results, *results.values()}
    for position, step in enumerate(steps):  # a large temporary takes over the memory of one that dies as it is made
        if isinstance(step, Loop) and not step.starts_from and step.size >= REUSED_SIZE:
            dying = [x for x in step.reads if x in first_write and last_use[x] == position]
            dying.sort(key=lambda x: x.number)
            for write in (write for write in step.statements if write.target.buffer.storage not in kept):
                if old := next((x for x in dying if x.merged_into is None and _replaces(step, write, x)), None):
                    old.merged_into = write.target.buffer
    placed: list[Step] = []
    for step in steps:
        placed += [_copy(exprs, new, old) for new, old in step.starts_from.items() if new.storage is not old.storage]
        placed.append(step)
    return [*placed, *copies]
