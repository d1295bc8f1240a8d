"""The walk from targets back to sources."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from nbdiff.core.op import Mask, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.rules import Pullback
from nbdiff.core.tensor import Tensor

# A recorded op: how to differentiate it, the serials of its operands and then its results, and what it saved.
Entry = tuple[Pullback, list[int], list[Any]]


def reached_from(entries: Iterable[Entry], sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to the sources."""
    reached = set(sources)
    for pullback, serials, _ in entries:
        if pullback.live and not reached.isdisjoint(serials):
            if any(tracked and serial in reached for tracked, serial in zip(pullback.tracked, serials)):
                reached.update(serials[len(pullback.tracked) :])
    return reached


def walk(
    entries: Sequence[Entry],
    pending: dict[int, Tensor],
    sources: Container[int],
    reached: set[int] | None,
    release: bool,
    rows: Mapping[int, list[tuple[Any, Tensor]]],
) -> dict[int, Tensor]:
    """Carry the cotangents in `pending` back to the sources, through the `reached` values only if that is given.

    Lookups in the tables named in `rows` are listed there, and left out of the result.
    """
    found: dict[int, Tensor] = {}
    recorder = current()
    plain, add = recorder is EAGER, ops.add
    for pullback, serials, saved in reversed(entries):
        needed: Mask = pullback.tracked
        results = serials[len(needed) :]
        if pullback.live and not pending.keys().isdisjoint(results):
            cotangents = [pending.pop(serial, None) for serial in results]
            for serial, g in zip(results, cotangents):
                if serial in sources and g is not None:
                    found[serial] = g
            if reached is not None:
                needed = tuple([tracked and serial in reached for tracked, serial in zip(needed, serials)])
            if True in needed:
                if not plain:
                    recorder.note_backward(results[0])
                op = pullback.plan.op
                if op.updates:  # a handle of its own, so that the rule can tell whether it may overwrite the buffer
                    cotangents, g = [g._snapshot()], None  # type: ignore[union-attr]
                if op is ops.gather_rows and serials[0] in rows:
                    rows[serials[0]].append((cotangents[0], pullback.restore(serials, saved)[1]))
                elif op.accumulate and serials[0] in pending:
                    operands = pullback.restore(serials, saved)[:-1]
                    total = pending.pop(serials[0])._snapshot()
                    pending[serials[0]] = op.accumulate(total, cotangents[0], *operands, **pullback.plan.params)
                    del total, operands
                else:
                    for serial, g in zip(serials, pullback(needed, cotangents, serials, saved)):
                        if g is not None:
                            pending[serial] = add(pending[serial], g) if serial in pending else g
                g = None
        if release:
            saved.clear()
    recorder.note_backward(None)
    return found | {serial: g for serial, g in pending.items() if serial in sources}
