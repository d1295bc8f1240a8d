"""A pickle names the module of each function and class in it, so a module that has moved keeps its old name too."""

import importlib
import sys
from functools import partial
from types import ModuleType

_MOVED = {
    "autodiff.forward": "transforms.accumulator",
    "autodiff.functional": "transforms.functional",
    "autodiff.tape": "transforms.tape",
    "autodiff.trees": "transforms.trees",
    "checkpoint.trees": "checkpoint",
    "transforms.to_numba": "njit.to_numba",
    "transforms.user_ops": "njit.user_ops",
    "stats.distributions": "stats",
}


def _find(module: str, name: str) -> object:
    if name.startswith("__"):  # tools that search all modules must not load ours
        raise AttributeError(name)
    return getattr(importlib.import_module(f"nbdiff.{module}"), name)


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        alias = sys.modules[f"nbdiff.{old}"] = ModuleType(f"nbdiff.{old}")
        vars(alias)["__getattr__"] = partial(_find, new)
