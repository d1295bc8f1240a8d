"""Gives each temporary a place in the workspace. Temporaries that are never alive together share memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from nbdiff.compiler.expr import Buffer
from nbdiff.compiler.steps import Band, Step, storages
from nbdiff.runtime.guard_bytes import GUARD_BYTES
from nbdiff.tuning import REGISTER_BYTES

ALIGNMENT = 64


class Workspace:
    def __init__(self, block: Sequence[Step], given: set[Buffer], registers: bool, guarded: bool) -> None:
        """With `registers`, tiny buffers become locals, which can stay in registers from one iteration to the next.

        If `guarded`, no memory is shared, and there is a gap before each buffer.
        """
        self._gap = GUARD_BYTES * guarded
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._registers, self._placed = registers, set(given)
        self._taken: list[tuple[int, int]] = []
        self._plan(block)

    def extents(self) -> list[tuple[int, int]]:
        return [(offset, buffer.nbytes) for buffer, offset in self.offsets.items()]

    def _plan(self, block: Sequence[Step]) -> None:
        born: dict[int, list[Buffer]] = defaultdict(list)
        last_use: dict[Buffer, int] = {}
        for position, step in enumerate(block):
            scratch = step.scratch if isinstance(step, Band) else {}
            for buffer in sorted(storages(step) - self._placed - scratch.keys(), key=lambda buffer: buffer.number):
                if not (self._registers and buffer.nbytes <= REGISTER_BYTES):
                    if buffer not in last_use:
                        born[position].append(buffer)
                    last_use[buffer] = position
        self._placed.update(last_use)
        dying: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for position, step in enumerate(block):
            for buffer in born[position]:
                dying[last_use[buffer]].append(self._take(buffer))
            self._placed.update(row.buffer for row in step.rows)
            for inner in step.blocks:
                self._plan(inner)
            for interval in () if self._gap else dying.pop(position, ()):
                del self._taken[bisect.bisect_left(self._taken, interval)]

    def _take(self, buffer: Buffer) -> tuple[int, int]:
        """The first gap that fits."""
        size, start = max(1, -(-buffer.nbytes // ALIGNMENT)) * ALIGNMENT + self._gap, 0
        for low, high in self._taken:
            if start + size <= low:
                break
            start = high
        self.offsets[buffer], self.size = start + self._gap, max(self.size, start + size)
        bisect.insort(self._taken, (start, start + size))
        return start, start + size
