"""What followed code calls in place of functions that would lose a derivative. Each may decline with NotImplemented."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbdiff.transforms.wrappers import Function

_replacements: dict[int, tuple[object, Function]] = {}
_waiting: list[tuple[str, str, Function]] = []
_module_count = 0
ALWAYS: set[Function] = set()  # the others serve only calls that have a tensor among their arguments


def replaces(module: str, *names: str) -> Callable[[Function], Function]:
    """A name may have dots, for a method. One that this version of the module lacks is passed over."""

    def register(replacement: Function) -> Function:
        _waiting.extend((module, name, replacement) for name in names or [replacement.__name__.lstrip("_")])
        return replacement

    return register


def _look_up() -> None:
    """We import no module for this: nobody can call a function of one that is not loaded."""
    for module, path, replacement in _waiting:
        found: Any = sys.modules.get(module)
        if found is not None:
            for name in path.split("."):
                found = getattr(found, name, None)
            if found is not None:
                _replacements[id(found)] = found, replacement


def find(f: object) -> Function | None:
    global _module_count
    if _module_count != (count := len(sys.modules)):
        _look_up()
        _module_count = count
    return entry[1] if (entry := _replacements.get(id(f))) else None
