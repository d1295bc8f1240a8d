"""Finding what a Variable is called in its model. An optimizer is handed Variables, and never sees the model."""

from __future__ import annotations

from typing import Protocol
from weakref import WeakValueDictionary

from nbdiff.core.recorder import EAGER, under
from nbdiff.core.variable import Variable


class Holder(Protocol):
    def _paths(self) -> dict[Variable, str]: ...


holders: WeakValueDictionary[int, Holder] = WeakValueDictionary()  # every live module, by id


def full_paths() -> dict[Variable, list[str]]:
    """The paths of each Variable in the outermost modules that hold it."""
    paths: dict[Variable, list[str]] = {}
    with under(EAGER):  # no trace depends on the modules that are merely looked at
        for reference in holders.valuerefs():
            if (holder := reference()) is not None:
                for variable, path in holder._paths().items():
                    paths.setdefault(variable, []).append(path)
    return {
        variable: [path for path in found if not any(other.endswith(f".{path}") for other in found)]
        for variable, found in paths.items()
    }
