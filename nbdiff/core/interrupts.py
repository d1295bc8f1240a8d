"""Ctrl-C can raise between any two bytecodes. These are the two ways in which we leave nothing half done."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol


class Closable(Protocol):
    is_open: bool
    watchdog: object

    def close(self, *_: object) -> None:
        """It must be safe to call at any point of opening or closing, and again."""


class Exit:
    """An `__exit__` that closes its object even if the interrupt comes inside `__enter__`, or as `__exit__` starts.

    A `with` statement looks up `__exit__` first, and lets go of it however the block is left. So each lookup gives a
    new function, and a weak reference to that closes whatever is still open then.
    """

    def __init__(self, attribute: str = "") -> None:
        self._attribute = attribute  # which holds what is to be closed, unless that is the object itself

    def _target(self, instance: Any) -> Closable:
        return getattr(instance, self._attribute) if self._attribute else instance

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., None]:
        if instance is None:
            return lambda instance, *_: self._target(instance).close()
        target = self._target(instance)
        leave = partial(close := target.close)
        if not target.is_open:
            target.watchdog = weakref.ref(leave, close)
        return leave


def whole(action: Callable[[], object]) -> None:
    """Run an action that can safely start again. If it is interrupted, finish it before the interrupt goes on."""
    try:
        action()
    except BaseException as error:
        if not isinstance(error, Exception):
            action()
        raise
