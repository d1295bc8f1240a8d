"""The walk from targets back to sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Gradients, Mask, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.rules import Pullback
from nbdiff.core.tensor import Tensor

IN_PLACE_BYTES = 128 << 10  # from here on, adding to a cotangent in place saves more than its checks cost

# A recorded op: how to differentiate it, the serials of its operands and then its results, and what it saved.
Entry = tuple[Pullback, list[int], list[Any]]


def reached_from(entries: Iterable[Entry], sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to the sources."""
    reached = set(sources)
    for pullback, serials, _ in entries:
        if not reached.isdisjoint(compress(serials, pullback.tracked)):
            reached.update(serials[len(pullback.tracked) :])
    return reached


def walk(
    entries: Sequence[Entry],
    pending: dict[int, Tensor],
    sources: set[int],
    reached: set[int] | None,
    release: bool,
    rows: Mapping[int, list[tuple[Any, Tensor]]],
) -> dict[int, Tensor]:
    """Carry the cotangents in `pending` back to the sources, through the `reached` values only if that is given.

    Lookups in the tables named in `rows` are listed there, and left out of the result.
    """
    found: dict[int, Tensor] = {}
    recorder = current()
    plain = recorder is EAGER
    for pullback, serials, saved in reversed(entries):
        needed: Mask = pullback.tracked
        if reached is not None and not reached.issuperset(compress(serials, needed)):
            needed = tuple([tracked and serial in reached for tracked, serial in zip(needed, serials)])
        gradients: Gradients = ()
        if plain and pullback.is_simple:  # most ops, so this way is kept short
            if (g := pending.pop(serials[-1], None)) is not None:
                if serials[-1] in sources:
                    found[serials[-1]] = g
                if True in needed:
                    gradients = (pullback.kernels.get((needed, g._spec)) or pullback.kernel(needed, g._spec))(g, *saved)
        elif pullback.live:
            cotangents = []
            for serial in serials[len(needed) :]:
                cotangents.append(g := pending.pop(serial, None))
                if serial in sources and g is not None:
                    found[serial] = g
            g = None
            if True in needed and any(map(is_not, cotangents, repeat(None))):
                recorder.note_backward(serials[len(needed)])
                gradients = _step(pullback, needed, cotangents, serials, saved, pending, rows)
        for serial, g in zip(serials, gradients):
            if g is None:
                continue
            if serial not in pending:
                pending[serial] = g
            elif plain and g._spec.nbytes > IN_PLACE_BYTES:
                pending[serial] = consume(ops.add, pending.pop(serial)._snapshot(), g)
            else:
                pending[serial] = pending[serial] + g
        if release:
            saved.clear()
    recorder.note_backward(None)
    for serial in pending.keys() & sources:
        found[serial] = pending[serial]
    return found


def _step(
    pullback: Pullback,
    needed: Mask,
    cotangents: list[Any],
    serials: list[int],
    saved: list[Any],
    pending: dict[int, Tensor],
    rows: Mapping[int, list[tuple[Any, Tensor]]],
) -> Gradients:
    op = pullback.plan.op
    if op is ops.gather_rows and serials[0] in rows:
        rows[serials[0]].append((cotangents[0], pullback.restore(serials, saved)[1]))
        return ()
    if op.accumulate and serials[0] in pending:
        operands, total = pullback.restore(serials, saved)[:-1], pending.pop(serials[0])._snapshot()
        return (op.accumulate(total, cotangents[0], *operands, **pullback.plan.params),)
    if op.updates:  # a handle of its own, so that the rule can tell whether it may overwrite the buffer
        cotangents[0] = cotangents[0]._snapshot()
    return pullback(needed, cotangents, serials, saved)
