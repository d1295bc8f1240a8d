"""Loads every function of this package, and lists the NumPy names that `nbdiff` exports."""

import importlib
import pkgutil
from typing import Any

import numpy as np

import nbdiff.ops
from nbdiff.ops import joiners, methods, standard
from nbdiff.ops.arguments import functions

for _module in pkgutil.iter_modules(nbdiff.ops.__path__):
    importlib.import_module(f"nbdiff.ops.{_module.name}")
methods.attach()

_CONSTANTS = [*standard.DTYPES, "e", "inf", "nan", "newaxis", "pi"]
public: dict[str, Any] = {name: getattr(np, name) for name in _CONSTANTS} | {"r_": joiners.r_, "c_": joiners.c_}
public |= {name: function for name, function in functions.items() if "." not in name}
public |= {"__array_api_version__": standard.VERSIONS[-1], "__array_namespace_info__": standard.Info}
# What users of JAX, PyTorch and TensorFlow look for, and what it is called here.
_ELSEWHERE = {
    "tensor": "asarray", "constant": "asarray", "function": "jit", "compile": "jit", "jacfwd": "jacobian",
    "jacrev": "jacobian", "fori_loop": "scan", "custom_vjp": "custom_gradient", "no_grad": "stop_gradient",
    "remat": "recompute_grad", "relu": "nn.relu", "sigmoid": "nn.sigmoid",
    "softmax": "nn.softmax", "logsumexp": "special.logsumexp",
}  # fmt: skip


def missing(name: str) -> Any:
    """The `__getattr__` of the package, which explains a familiar name that it lacks."""
    hint = f". NumPy's {name} takes tensors that need no gradient" if callable(vars(np).get(name)) else ""
    hint = f". See nd.{_ELSEWHERE[name]}" if name in _ELSEWHERE else hint
    raise AttributeError(f"module 'nbdiff' has no attribute {name!r}{hint}")
