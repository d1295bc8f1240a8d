"""The walk from targets back to sources."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

from nbdiff.autodiff.pullback import Pullback
from nbdiff.core.aliasing import consume, owns_buffer
from nbdiff.core.op import Gradients, Mask, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, snapshot
from nbdiff.tuning import IN_PLACE_BYTES

Entry = tuple[Pullback, tuple[int, ...]]  # a recorded op, with the serials of its operands and then its results
Saved = Sequence[Any]  # the arrays that its backward pass reads
Lookup = tuple[Tensor, Tensor]  # the cotangent of some rows of a table, and their indices


def reached_from(entries: Iterable[Entry], sources: Iterable[int]) -> set[int]:
    """The values that have a derivative with respect to the sources."""
    reached = set(sources)
    for pullback, serials in entries:
        if not reached.isdisjoint(compress(serials, pullback.tracked)):
            reached.update(serials[len(pullback.tracked) :])
    return reached


def walk(
    entries: Sequence[Entry],
    all_saved: list[Saved],
    pending: dict[int, Tensor],
    sources: set[int],
    reached: set[int] | None,
    lookups: Mapping[int, list[Lookup]],
) -> dict[int, Tensor]:
    """Carry the cotangents in `pending` back to the sources, through the `reached` values only if that is given.

    It empties `all_saved` as it goes. The gradients of the tables named in `lookups` are listed there by rows, and
    left out of the result.
    """
    found: dict[int, Tensor] = {}
    recorder = current()
    plain, additions = recorder is EAGER, ops.add.plans
    for pullback, serials in reversed(entries):
        saved, needed = all_saved.pop(), pullback.tracked
        if reached is not None and not reached.issuperset(compress(serials, needed)):
            needed = tuple([tracked and serial in reached for tracked, serial in zip(needed, serials)])
        gradients: Gradients = ()
        if plain and pullback.has_kernel:  # most ops, so this way is kept short
            if (g := pending.pop(serials[-1], None)) is None:
                continue
            if serials[-1] in sources:
                found[serials[-1]] = g
            if needed is pullback.tracked and (kernel := pullback.whole.get(g.spec)):
                gradients = kernel(g, *saved)
            elif True in needed:
                if pullback.plan.op.overwrites:
                    g = snapshot(g)  # so that `owns_buffer` can tell whether others hold it
                gradients = _by_kernel(pullback, needed, g, serials[0], saved, pending)
        elif pullback.is_differentiable:
            cotangents = []
            for serial in serials[len(needed) :]:
                cotangents.append(g := pending.pop(serial, None))
                if serial in sources and g is not None:
                    found[serial] = g
            g = None  # this and the `del` drop our references, so that `owns_buffer` lets later steps work in place
            if True in needed and any(map(is_not, cotangents, repeat(None))):
                recorder.note_backward(serials[len(needed)])
                gradients = _by_ops(pullback, needed, cotangents, serials, saved, pending, lookups)
            del cotangents
        position = 0  # counted by hand, as `zip` would take a tenth of the whole step
        for g in gradients:
            serial = serials[position]
            position += 1
            if g is None:
                continue
            if serial not in pending:
                pending[serial] = g
            elif not plain:
                pending[serial] = pending[serial] + g
            elif g.spec.nbytes <= IN_PLACE_BYTES and (plan := additions.get((pending[serial].spec, g.spec))):
                pending[serial] = plan.run(pending[serial], g)
            else:
                pending[serial] = consume(ops.add, snapshot(pending.pop(serial)), g)
    recorder.note_backward(None)
    for serial in pending.keys() & sources:
        found[serial] = pending[serial]
    return found


def _by_kernel(
    pullback: Pullback, needed: Mask, g: Tensor, first: int, saved: Saved, pending: dict[int, Tensor]
) -> Gradients:
    """One op's gradients. If it reads or writes part of its `first` operand, their cost follows that part."""
    op = pullback.plan.op
    if op.overwrites and needed[0]:
        g = _writable(g)
        return pullback.kernel(needed, g.spec, True)(g, *saved)
    if op.accumulate and first in pending:
        return pullback.kernel(needed, g.spec, True)(_writable(snapshot(pending.pop(first))), g, *saved)
    return pullback.kernel(needed, g.spec, False)(g, *saved)


def _writable(handle: Tensor) -> Tensor:
    """A handle that the caller gives up or, if anything else can see its array, a copy."""
    return handle if owns_buffer(handle) else ops.positive(handle)


def _by_ops(
    pullback: Pullback,
    needed: Mask,
    cotangents: list[Any],
    serials: Sequence[int],
    saved: Saved,
    pending: dict[int, Tensor],
    lookups: Mapping[int, list[Lookup]],
) -> Gradients:
    """One op's gradients, as ops that open recorders see."""
    op = pullback.plan.op
    if op.gives_rows and serials[0] in lookups:
        lookups[serials[0]].append((cotangents[0], pullback.restore(serials, saved)[1]))
        return ()
    if op.accumulate and serials[0] in pending:
        operands, total = pullback.restore(serials, saved)[:-1], snapshot(pending.pop(serials[0]))
        return (op.accumulate(total, cotangents[0], *operands, **pullback.plan.params),)
    if op.overwrites:  # a handle of its own, so that the rule can tell whether it may reuse the buffer
        cotangents[0] = snapshot(cotangents[0])
    return pullback(needed, cotangents, serials, saved)
