"""Writes to immutable values: a write points a handle, and the views of it, at new values.

The fast paths test `type(x) is Tensor` and then trust the attributes. So a view that needs attention changes its class,
to one of the two subclasses here, and ordinary tensors pay nothing for it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import NamedTuple

import numpy as np

from nbdiff.core.errors import TapeError
from nbdiff.core.op import Op, Params, Plan, ops
from nbdiff.core.recorder import EAGER, Recorder, current, under, unpaused
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, TensorLike, snapshot
from nbdiff.core.updating import updating


class OwnerLinks:
    """What a handle that owns its memory knows of its views."""

    frozen = ""  # why it cannot be written to
    was_written = False
    origin: Origin | None = None
    prune_at = 16  # the length of `views` at which the dead ones are dropped

    def __init__(self) -> None:
        self.views: list[weakref.ref[Tensor]] = []  # those that are up to date


class ViewLinks:
    """How a view is taken: `plan` gives it from `base`, which is `owner` or another view of that."""

    frozen = ""  # why it cannot be written to
    strides: Shape | None = None  # those that NumPy's view would have, once asked for
    slices_are_copies = False  # as those of NumPy's `flat` are
    written_under = EAGER  # while it is stale: the recorders that saw the write to its owner
    shown: _Shown  # if the owner is a Variable
    is_source = False  # whether a user has asked for derivatives by this view of a Variable
    origin: Origin | None = None

    def __init__(self, base: Tensor, plan: Plan, owner: Tensor) -> None:
        self.base, self.plan, self.owner = base, plan, owner


class Origin:
    """Where a handle's value came from. It takes the place of the handle's links until there are any."""

    frozen = ""
    recorder: weakref.ref[Recorder]
    steerings: int

    @property
    def origin(self) -> Origin:
        return self


def set_origin(handle: Tensor, origin: Origin) -> Tensor:
    """For a result that may be differentiated. Graphs of our own rules are left as they are written."""
    recorder = current()
    if handle.spec.real_floating and (recorder.tracer.of_user if recorder.tracer else recorder.tracks(handle)):
        origin.recorder, origin.steerings = weakref.ref(recorder), recorder.steerings
        if type(handle._links) is ViewLinks:
            handle._links.origin = origin
        else:
            handle._links = origin
    return handle


def origin_of(handle: Tensor) -> Origin | None:
    """Only while the recorders that saw it made are recording just as they were then."""
    if handle._links is None or (origin := handle._links.origin) is None:
        return None
    return origin if origin.recorder() is current() and origin.steerings == current().steerings else None


class _Shown(NamedTuple):
    """Which value of a Variable a view shows, and the innermost recorder when it was taken."""

    serial: int
    recorder: weakref.ref[Recorder]


def _after_refresh(name: str) -> property:
    return property(lambda view: getattr(view.refresh(), name))


class _StaleView(Tensor):
    """A view whose owner was written to. It is taken again when somebody next looks at it."""

    __slots__ = ()
    _links: ViewLinks
    payload, spec, serial = map(_after_refresh, ("payload", "spec", "serial"))

    def refresh(self) -> Tensor:
        """Become an ordinary view again. A loop, since a chain of views can be longer than Python's stack."""
        stale = [self]
        while type(base := stale[-1]._links.base) is _StaleView:
            stale.append(base)
        for handle in reversed(stale):
            links = handle._links
            with under(links.written_under), unpaused():
                value = _apart(links.plan.op(links.base, **links.plan.params), links.owner)
            handle.__class__, links.written_under = Tensor, EAGER  # type: ignore[assignment]
            _point(handle, value)
            _enlist(handle, links)
        return self


class _VariableView(Tensor):
    """A view of a Variable. Native code updates those without telling anyone, so the view checks at each read."""

    __slots__ = ()
    _links: ViewLinks

    def _read(self) -> Tensor:
        links, recorder = self._links, current()
        value = links.owner._read()
        # A tape that was opened after the view was taken has to see it taken, as in tied weights.
        is_known = links.shown.recorder() is recorder or (links.is_source and recorder.tracks(self))
        if value.serial == links.shown.serial and (is_known or not recorder.tracks(value)):
            return snapshot(self)
        return _take(value, lineage(self)[1])


def view_links(handle: Tensor) -> ViewLinks | None:
    return links if type(links := handle._links) is ViewLinks else None


def _owner_links(owner: Tensor) -> OwnerLinks:
    if type(owner._links) is not OwnerLinks:
        origin, owner._links = None if owner._links is None else owner._links.origin, OwnerLinks()
        owner._links.origin = origin
    return owner._links


def viewed_variable(handle: object) -> Tensor | None:
    return handle._links.owner if type(handle) is _VariableView else None


def make_sources(handles: Iterable[Tensor]) -> None:
    """Before these are differentiated by, bring each view of a Variable up to date, in sight of the open recorders."""
    for handle in handles:
        if type(handle) is _VariableView:
            handle._links.is_source, tracer = True, current().tracer
            if tracer and handle.serial < tracer.start:
                raise TapeError("cannot watch a slice of a Variable from outside a traced function. Take it inside.")
            _point(handle, handle._read())
            _enlist(handle, handle._links)


def view(op: Op, base: Tensor, **params: object) -> Tensor:
    """Apply a view op, and tie the result to its base as NumPy would."""
    value = base if type(base) is Tensor else base._read()
    plan = op.plans.get((value.spec, *params.items())) or op.plan((value,), params)
    result, has_origin = current().apply(plan, (value,)), base._links is not None and base._links.origin is not None
    if result.spec.shape:
        owner = links.owner if type(links := base._links) is ViewLinks else base
        if type(owner._links) is OwnerLinks and owner._links.was_written:
            result = _apart(result, owner)
        result._links = ViewLinks(base, plan, owner)
        _enlist(result, result._links)
    return op.follow(result, base, **params) if has_origin and op.follow else result


def _apart(part: Tensor, owner: Tensor) -> Tensor:
    """A small view of an array that is being filled, as a copy. Saved by a tape, it would force a copy of the whole."""
    recorder = current()
    is_saved = recorder is not EAGER and recorder.tracer is None
    return ops.astype(part, dtype=part.dtype) if is_saved and 2 * part.size < owner.size else part


def freeze(handle: Tensor, reason: str) -> Tensor:
    (view_links(handle) or _owner_links(handle)).frozen = reason
    return handle


def is_frozen(handle: Tensor) -> bool:
    return handle._links is not None and bool(handle._links.frozen)


def lineage(handle: Tensor) -> tuple[Tensor, list[Plan]]:
    """The handle that owns the memory, and the view ops that lead from it to this one."""
    plans = []
    while type(links := handle._links) is ViewLinks:
        plans.append(links.plan)
        handle = links.base
    return handle, plans[::-1]


def _enlist(handle: Tensor, own: ViewLinks) -> None:
    """See to it that a view will learn of the next write to its owner."""
    if own.owner._is_variable:
        handle.__class__, own.shown = _VariableView, _Shown(own.owner._read().serial, weakref.ref(current()))
        return
    links = _owner_links(own.owner)
    links.views.append(weakref.ref(handle))
    if len(links.views) > links.prune_at:
        links.views = [reference for reference in links.views if reference() is not None]
        links.prune_at = 2 * len(links.views) + 16


def _point(handle: Tensor, value: Tensor) -> None:
    handle.payload, handle.spec, handle.serial = value.payload, value.spec, value.serial


def owns_buffer(handle: Tensor) -> bool:
    """Whether nothing but this handle can see its array, so that it may be written in place.

    Any other handle, view or saved value holds a reference, so the count must be the handle's and the argument's.
    `runtime/abi.py` has the same test as native code, and checks at first use that the two agree.
    """
    return (
        sys.getrefcount(handle.payload) == 2
        and type(handle.payload) is np.ndarray
        and handle.payload.base is None
        and handle.spec.contiguous
        and not weakref.getweakrefcount(handle.payload)
    )


def consume(op: Op, handle: Tensor, *others: TensorLike, **params: object) -> Tensor:
    """Apply an op to a handle whose old value the caller gives up. The buffer is reused if nothing else holds it."""
    operands = op.admit((handle, *others))[1:]
    if not handle._is_variable:
        return _consume(op, handle, operands, params)
    thread = get_ident()
    try:
        updating[thread] = [(handle,)]
        return _consume(op, handle, operands, params)
    finally:
        updating.pop(thread, None)


def _consume(op: Op, handle: Tensor, operands: tuple[Tensor, ...], params: Params) -> Tensor:
    recorder = current()
    may_reuse = recorder is EAGER or (op.updates and recorder.tracer is None)
    may_reuse = may_reuse and not any(other is handle for other in operands)
    if may_reuse and recorder is not EAGER and not handle._is_variable and sys.getrefcount(handle.payload) == 2:
        recorder.let_go(handle)
    if may_reuse and owns_buffer(handle):
        operands = (handle._read(), *operands)
        plan = op.plan(operands, params)
        return recorder.apply(plan.overwriting() if plan.results[0] is handle.spec else plan, operands)
    return op(handle, *operands, **params)


def write(handle: Tensor, change: Callable[[Tensor], Tensor], force: bool = False) -> None:
    """Point a handle at `change(handle)`, which may `consume` its argument. Its base and views follow.

    With `force`, even a watched source or an argument of a transform moves on, for the code that follows.
    """
    owner, plans = lineage(handle)
    recorder = current()
    links = None if force and not plans else handle._links
    while links is not None:
        if links.frozen:
            raise ValueError(f"assignment destination is read-only: {links.frozen}")
        links = links.base._links if type(links) is ViewLinks else None
    owned = _owner_links(owner)
    owned.was_written, owned.origin = True, None
    if owner._is_variable:
        owner.assign(_changed(owner, plans, change))  # type: ignore[attr-defined]
        return
    if not force:
        recorder.check_writable(owner)
    elif recorder.tracer and owner.serial < recorder.tracer.start:
        return  # a scratch array from outside a trace keeps its value
    _release_views(owned, recorder)
    _point(owner, _changed(owner, plans, change))
    _release_views(owned, recorder)  # `change` may have read some of them again


def _take(owner: Tensor, plans: list[Plan]) -> Tensor:
    for plan in plans:
        owner = plan.op(owner, **plan.params)
    return owner


def _changed(owner: Tensor, plans: list[Plan], change: Callable[[Tensor], Tensor]) -> Tensor:
    """The owner after a change to the view that `plans` lead to."""
    bases = [owner]
    for plan in plans:
        bases.append(plan.op(bases[-1], **plan.params))
    value = change(_apart(bases.pop(), owner))
    for plan in reversed(plans):
        value = plan.op.put_back(bases.pop(), value, plan.params)
    return value


def _release_views(links: OwnerLinks, recorder: Recorder) -> None:
    """Make the views stale. They let go of the array, so that the write can reuse it."""
    views = [view for reference in links.views if (view := reference()) is not None]
    for view in views:
        recorder.check_writable(view)
    links.views.clear()
    for view in views:
        assert type(view._links) is ViewLinks
        view.payload, view._links.origin, view._links.written_under = None, None, recorder
        view.__class__ = _StaleView
