"""Writes to immutable values: a write points a handle, and the views of it, at new values."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nbdiff.core.errors import TapeError
from nbdiff.core.op import Op, Plan, ops
from nbdiff.core.recorder import EAGER, Recorder, current, under
from nbdiff.core.tensor import Tensor


class Links:
    """How a handle is tied to others."""

    frozen = ""  # why it cannot be written to
    strides: tuple[int, ...] | None = None  # for a view: those that NumPy's would have, once asked for
    slices_are_copies = False  # as those of NumPy's `flat` are
    seen = 0  # for a view of a Variable: the serial of the value that it shows,
    taken_under: Any = None  # a weak reference to the innermost recorder when it was taken,
    is_source = False  # and whether a user has asked for derivatives by it
    recorder = EAGER  # for a stale view: the recorders that saw the write
    was_written = False  # for a root
    prune_at = 16

    def __init__(self, base: Tensor | None = None, plan: Any = None, root: Any = None) -> None:
        self.base, self.plan = base, plan  # for a view: how it is taken from its base
        self.root = root  # for a view: the handle that owns the memory
        self.views: list[weakref.ref[Tensor]] = []  # for a root: the views that are up to date


class _StaleView(Tensor):
    """A view whose base was written to. It holds no value until somebody asks for it."""

    __slots__ = ()
    _links: Links

    def __getattr__(self, name: str) -> Any:
        if name not in ("_data", "_spec", "_serial"):
            raise AttributeError(name)
        stale = [self]
        while type(base := stale[-1]._links.base) is _StaleView:
            stale.append(base)
        for handle in reversed(stale):
            links = handle._links
            with under(links.recorder):
                _point(handle, _apart(links.plan.op(links.base, **links.plan.params), links.root))
            handle.__class__, links.recorder = Tensor, EAGER  # type: ignore[assignment]
            _enlist(handle, links)
        return getattr(self, name)


class _VariableView(Tensor):
    """A view of a Variable. Native code updates those without telling anyone, so the view checks at each read."""

    __slots__ = ()
    _links: Links

    def _read(self) -> Tensor:
        links, recorder = self._links, current()
        value = links.root._read()
        # A tape that was opened after the view was taken has to see it taken, as in tied weights.
        is_known = links.taken_under() is recorder or (links.is_source and recorder.tracks(self))
        if value._serial == links.seen and (is_known or not recorder.tracks(value)):
            return self._snapshot()
        return _take(value, lineage(self)[1])


def viewed_variable(handle: Any) -> Tensor | None:
    return handle._links.root if type(handle) is _VariableView else None


def make_sources(handles: Iterable[Tensor]) -> None:
    """Before these are differentiated by, bring each view of a Variable up to date, in sight of the open recorders."""
    for handle in handles:
        if type(handle) is _VariableView:
            handle._links.is_source, tracer = True, current().tracer
            if tracer and handle._serial < tracer.start:
                raise TapeError("cannot watch a slice of a Variable from outside a traced function. Take it inside.")
            _point(handle, handle._read())
            _enlist(handle, handle._links)


def view(op: Op, base: Tensor, **params: Any) -> Tensor:
    """Apply a view op, and tie the result to its base as NumPy would."""
    value = base if type(base) is Tensor else base._read()
    plan = op.plans.get((value._spec, *params.items())) or op.plan((value,), params)
    result = current().apply(plan, (value,))
    if result._spec.shape:
        root = base if base._links is None or base._links.base is None else base._links.root
        if root._links is not None and root._links.was_written:
            result = _apart(result, root)
        result._links = Links(base, plan, root)
        _enlist(result, result._links)
    return result


def _apart(part: Tensor, root: Tensor) -> Tensor:
    """A small view of an array that is being filled, as a copy. Saved by a tape, it would force a copy of the whole."""
    recorder = current()
    is_saved = recorder is not EAGER and recorder.tracer is None
    return ops.astype(part, dtype=part.dtype) if is_saved and 2 * part.size < root.size else part


def freeze(handle: Tensor, reason: str) -> Tensor:
    handle._links = handle._links or Links()
    handle._links.frozen = reason
    return handle


def lineage(handle: Tensor) -> tuple[Tensor, list[Plan]]:
    """The handle that owns the memory, and the view ops that lead from it to this one."""
    plans = []
    while (links := handle._links) is not None and links.base is not None:
        plans.append(links.plan)
        handle = links.base
    return handle, plans[::-1]


def _enlist(handle: Tensor, own: Links) -> None:
    root = own.root
    if root._is_variable:
        handle.__class__, own.seen, own.taken_under = _VariableView, root._read()._serial, weakref.ref(current())
        return
    if (links := root._links) is None:
        links = root._links = Links()
    links.views.append(weakref.ref(handle))
    if len(links.views) > links.prune_at:
        links.views = [reference for reference in links.views if reference() is not None]
        links.prune_at = 2 * len(links.views) + 16


def _point(handle: Tensor, value: Tensor) -> None:
    handle._data, handle._spec, handle._serial = value._data, value._spec, value._serial


def owns_buffer(handle: Tensor) -> bool:
    """Whether nothing but this handle can see its array, so that it may be written in place."""
    return (
        sys.getrefcount(handle._data) == 2
        and type(handle._data) is np.ndarray
        and handle._data.base is None
        and handle._spec.contiguous
        and not weakref.getweakrefcount(handle._data)
    )


def consume(op: Op, handle: Tensor, *others: Any, **params: Any) -> Tensor:
    """Apply an op to a handle whose old value the caller gives up. The buffer is reused if nothing else holds it."""
    recorder = current()
    operands = op.admit((handle, *others))[1:]
    if (
        (recorder is EAGER or (op.updates and recorder.tracer is None))
        and owns_buffer(handle)
        and not any(other is handle for other in operands)
    ):
        operands = (handle._read(), *operands)
        plan = op.plan(operands, params)
        return recorder.apply(plan.overwriting() if plan.results[0] is handle._spec else plan, operands)
    return op(handle, *operands, **params)


def write(handle: Tensor, change: Callable[[Tensor], Tensor], force: bool = False) -> None:
    """Point a handle at `change(handle)`, which may `consume` its argument. Its base and views follow.

    With `force`, even a watched source or an argument of a transform moves on, for the code that follows.
    """
    root, plans = lineage(handle)
    recorder = current()
    links = None if force and not plans else handle._links
    while links is not None:
        if links.frozen:
            raise ValueError(f"assignment destination is read-only: {links.frozen}")
        links = None if links.base is None else links.base._links
    root._links = root._links or Links()
    root._links.was_written = True
    if root._is_variable:
        root.assign(_changed(root, plans, change))
        return
    if not force:
        recorder.check_writable(root)
    elif recorder.tracer and root._serial < recorder.tracer.start:
        return  # a scratch array from outside a trace keeps its value
    _release_views(root._links, recorder)
    _point(root, _changed(root, plans, change))
    _release_views(root._links, recorder)  # `change` may have read some of them again


def _take(root: Tensor, plans: list[Plan]) -> Tensor:
    for plan in plans:
        root = plan.op(root, **plan.params)
    return root


def _changed(root: Tensor, plans: list[Plan], change: Callable[[Tensor], Tensor]) -> Tensor:
    """The root after a change to the view that `plans` lead to."""
    bases = [root]
    for plan in plans:
        bases.append(plan.op(bases[-1], **plan.params))
    value = change(_apart(bases.pop(), root))
    for plan in reversed(plans):
        value = plan.op.put_back(bases.pop(), value, **plan.params)
    return value


def _release_views(links: Links, recorder: Recorder) -> None:
    views: list[Any] = [view for reference in links.views if (view := reference()) is not None]
    for view in views:
        recorder.check_writable(view)
    links.views.clear()
    for view in views:
        del view._data, view._spec, view._serial
        view.__class__, view._links.recorder = _StaleView, recorder
