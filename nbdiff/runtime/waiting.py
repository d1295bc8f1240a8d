"""What goes on while the user waits for the compiler."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nbdiff.tuning import PATIENCE_SECONDS

_state = threading.local()


def _announce(what: str) -> None:
    print(f"nbdiff is compiling {what}. The code is cached for the next time.", file=sys.stderr, flush=True)


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # there may be no stream, or a closed one
        return sys.stderr.isatty()
    return False


@contextmanager
def compiling(what: str) -> Iterator[None]:
    """Name a long wait, once. Also hold back the garbage collector, whose rounds over new nodes take half the time."""
    if getattr(_state, "is_inside", False):
        yield
        return
    collects, timer = gc.isenabled(), None
    try:
        _state.is_inside = True
        gc.disable()
        if _is_terminal():
            timer = threading.Timer(PATIENCE_SECONDS, _announce, [what])
            timer.daemon = True
            timer.start()
        yield
    finally:
        _state.is_inside = False
        if collects:
            gc.enable()
        if timer:
            timer.cancel()
