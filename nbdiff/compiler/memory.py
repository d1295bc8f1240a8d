"""Gives each temporary a place in the workspace. Temporaries that are never alive together share memory."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterable, Sequence

from nbdiff.compiler.expr import Buffer
from nbdiff.compiler.steps import Band, Step, storages
from nbdiff.runtime.guard_bytes import GUARD_BYTES
from nbdiff.tuning import LARGEST_FIRST, REGISTER_BYTES

ALIGNMENT = 64
Span = tuple[int, int]  # of bytes, or of time


class Workspace:
    def __init__(self, block: Sequence[Step], given: set[Buffer], registers: bool, guarded: bool) -> None:
        """With `registers`, tiny buffers become locals, which can stay in registers from one iteration to the next.

        If `guarded`, no memory is shared, and there is a gap before each buffer.
        """
        self._gap, self._registers = GUARD_BYTES * guarded, registers
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._lives: dict[Buffer, Span] = {}
        self._clock = itertools.count()
        self._note_lives(block, set(given))
        # The largest go first, which leaves the fewest gaps. That takes quadratic time, so the rest go as they come.
        largest = [] if guarded else sorted(self._lives, key=lambda x: (-x.nbytes, x.number))[:LARGEST_FIRST]
        self._place_by_size(largest)
        self._place_by_birth(self.size)

    def extents(self) -> list[tuple[int, int]]:
        return [(offset, buffer.nbytes) for buffer, offset in self.offsets.items()]

    def _note_lives(self, block: Sequence[Step], placed: set[Buffer]) -> None:
        used = [storages(step) - placed - set(step.scratch if isinstance(step, Band) else ()) for step in block]
        placed = placed.union(*used) if any(step.blocks for step in block) else placed
        for step, buffers in zip(block, used):
            start = next(self._clock)
            for inner in step.blocks:
                self._note_lives(inner, placed | {row.buffer for row in step.rows})
            end = next(self._clock)
            for buffer in buffers:
                if not (self._registers and buffer.nbytes <= REGISTER_BYTES):
                    self._lives[buffer] = self._lives.get(buffer, (start,))[0], end

    def _place_by_size(self, buffers: Sequence[Buffer]) -> None:
        placed: list[tuple[Span, Span]] = []
        for buffer in buffers:
            born, dead = life = self._lives[buffer]
            taken = [span for span, (first, last) in placed if first <= dead and born <= last]
            bisect.insort(placed, (self._take(buffer, taken, 0), life))

    def _place_by_birth(self, start: int) -> None:
        edges: list[int] = []  # where taken memory begins and ends, with neighbours joined so that few are left
        deaths: list[tuple[int, Span]] = []
        for buffer in sorted(self._lives.keys() - self.offsets.keys(), key=lambda x: (self._lives[x][0], x.number)):
            born, dead = self._lives[buffer]
            while deaths and deaths[0][0] < born and not self._gap:
                _flip(edges, heapq.heappop(deaths)[1])
            _flip(edges, span := self._take(buffer, zip(edges[::2], edges[1::2]), start))
            heapq.heappush(deaths, (dead, span))

    def _take(self, buffer: Buffer, taken: Iterable[Span], start: int) -> Span:
        """The first gap that fits."""
        size = max(1, -(-buffer.nbytes // ALIGNMENT)) * ALIGNMENT + self._gap
        for low, high in taken:
            if start + size <= low:
                break
            start = max(start, high)
        self.offsets[buffer], self.size = start + self._gap, max(self.size, start + size)
        return start, start + size


def _flip(edges: list[int], span: Span) -> None:
    """Take a span that is free, or free one that is taken."""
    for edge in span:
        place = bisect.bisect_left(edges, edge)
        if edges[place : place + 1] == [edge]:
            del edges[place]
        else:
            edges.insert(place, edge)
