"""Loads every function of this package, and lists the NumPy names that `nbdiff` exports."""

import importlib
import pkgutil
from typing import Any

import numpy as np

import nbdiff.ops
from nbdiff.ops import methods
from nbdiff.ops.arguments import functions

for _module in pkgutil.iter_modules(nbdiff.ops.__path__):
    importlib.import_module(f"nbdiff.ops.{_module.name}")
methods.attach()

_CONSTANTS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 e inf nan newaxis pi".split()
public: dict[str, Any] = {name: getattr(np, name) for name in _CONSTANTS}
public |= {name: function for name, function in functions.items() if "." not in name}
