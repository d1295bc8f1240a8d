"""A pickle names the module of each function and class in it, so a module that has moved keeps its old name too."""

import importlib
import sys

_MOVED = {
    "autodiff.forward": "transforms.accumulator",
    "autodiff.functional": "transforms.functional",
    "autodiff.tape": "transforms.tape",
    "autodiff.trees": "transforms.trees",
    "transforms.to_numba": "njit.to_numba",
    "transforms.user_ops": "njit.user_ops",
}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"nbdiff.{old}"] = importlib.import_module(f"nbdiff.{new}")
