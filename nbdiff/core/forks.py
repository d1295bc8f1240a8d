"""A forked child has only the thread that forked it, so it must not inherit what the others held."""

import os
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

_register: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)  # Windows cannot fork


class Lock(Protocol):
    def acquire(self) -> object: ...

    def release(self) -> object: ...


def in_each_child(reset: Callable[[], object]) -> None:
    _register(after_in_child=reset)


def hold_across_fork(lock: Lock) -> None:
    """Have a fork wait for a lock, because the child needs what it protects. Register inner locks first."""
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Locking:
    """An object whose `_lock` a fork does not wait for. The child gets a free one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locking.add(self)


_locking: WeakSet[Locking] = WeakSet()


def _renew_locks() -> None:
    for owner in _locking:
        owner._lock = threading.RLock()


in_each_child(_renew_locks)
