"""Which Variables other threads are overwriting just now, with the GIL released.

An update enters itself in `updating` and then checks that nobody else holds the array. A reader takes the array and
then looks here. So either the update works on a copy, or the reader waits for it.
"""

import time
from collections.abc import Sequence
from threading import get_ident

from nbdiff.core.forks import in_each_child

_PAUSE = 1e-4

updating: dict[int, list[Sequence[object]]] = {}  # by thread, with a new list of groups of Variables for each update
in_each_child(updating.clear)


def wait_for(variable: object) -> None:
    if get_ident() in updating:  # two updates would wait for each other
        return
    for thread, groups in list(updating.items()):
        if any(x is variable for group in groups for x in group):
            while updating.get(thread) is groups:
                time.sleep(_PAUSE)
