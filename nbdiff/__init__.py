"""Automatic differentiation of NumPy-style array code, compiled by Numba."""

import importlib as _importlib
import typing as _typing

from nbdiff import _moved, linalg, special
from nbdiff import kernels as _kernels  # noqa: F401 (fills the registry)
from nbdiff.autodiff.slices import IndexedSlices
from nbdiff.compiler import eager as _eager
from nbdiff.core import hooks as _hooks
from nbdiff.core.errors import (
    ConvergenceError,
    Error,
    GradientError,
    RetraceWarning,
    StaleGradientWarning,
    TapeError,
    TracingError,
)
from nbdiff.core.op import registry
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.core.version import __version__ as __version__
from nbdiff.njit import tensors as _tensors  # noqa: F401 (teaches Numba about Tensors)
from nbdiff.ops import namespace as _namespace
from nbdiff.python import from_python
from nbdiff.runtime import launcher as _launcher
from nbdiff.transforms.accumulator import ForwardAccumulator
from nbdiff.transforms.control_flow import regions as _regions
from nbdiff.transforms.control_flow.functions import cond, recompute_grad, scan, while_loop
from nbdiff.transforms.custom.decorators import custom_gradient, custom_jvp
from nbdiff.transforms.functional import grad, hessian, hvp, implicit_value_and_grad, jacobian, jvp, value_and_grad, vjp
from nbdiff.transforms.tape import GradientTape
from nbdiff.transforms.trees import ravel_tree, stop_gradient
from nbdiff.transforms.vmap import vmap

if _typing.TYPE_CHECKING:
    from nbdiff import distribute as distribute
    from nbdiff import fft as fft
    from nbdiff import integrate as integrate
    from nbdiff import interpolate as interpolate
    from nbdiff import nn, optim, random, stats
    from nbdiff import optimize as optimize
    from nbdiff import scipy as scipy
    from nbdiff import signal as signal
    from nbdiff import sparse as sparse
    from nbdiff._names import *  # noqa: F403
    from nbdiff.checkpoint import load, restore, save
    from nbdiff.debug.anomaly import detect_anomaly
    from nbdiff.debug.check import check_gradients
    from nbdiff.debug.explain import explain_jit
    from nbdiff.debug.profile import profile
    from nbdiff.implicit.functions import custom_linear_solve, custom_root
    from nbdiff.njit.op import from_numba
    from nbdiff.njit.to_numba import to_numba
    from nbdiff.njit.user_ops import register_op
    from nbdiff.sparse.derivatives import sparse_hessian, sparse_jacobian
    from nbdiff.transforms.callbacks import debug_assert, debug_print, pure_callback
    from nbdiff.transforms.jit.function import jit

__all__ = [
    "ConvergenceError",
    "Error",
    "ForwardAccumulator",
    "GradientError",
    "GradientTape",
    "IndexedSlices",
    "RetraceWarning",
    "StaleGradientWarning",
    "TapeError",
    "Tensor",
    "TracingError",
    "Variable",
    "check_gradients",
    "cond",
    "custom_gradient",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "debug_assert",
    "debug_print",
    "detect_anomaly",
    "explain_jit",
    "from_numba",
    "from_python",
    "grad",
    "hessian",
    "hvp",
    "implicit_value_and_grad",
    "jacobian",
    "jit",
    "jvp",
    "linalg",
    "load",
    "nn",
    "optim",
    "profile",
    "pure_callback",
    "random",
    "ravel_tree",
    "recompute_grad",
    "register_op",
    "registry",
    "restore",
    "save",
    "scan",
    "sparse_hessian",
    "sparse_jacobian",
    "special",
    "stats",
    "stop_gradient",
    "to_numba",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

globals().update(_namespace.public)
__all__ += _namespace.public
_hooks.stack, _hooks.compile_plan = _namespace.public["stack"], _eager.compile_plan
_hooks.fused_call = _regions.fused_call
_hooks.from_numba = lambda f: _loaded("njit.op").from_numba(f)
_hooks.numba_forward = lambda op: _loaded("njit.op_kernels.dispatchers").forward_kernel(op)
_hooks.numba_backward = lambda *arguments: _loaded("njit.op_kernels.dispatchers").backward_kernel(*arguments)
_moved.keep_old_names()
_launcher.abort_on_error()

# These are loaded on first use, so that the import stays quick.
_ON_FIRST_USE = "distribute fft integrate interpolate nn optim optimize random scipy signal sparse stats".split()
_HOMES = {
    "check_gradients": "debug.check",
    "custom_linear_solve": "implicit.functions",
    "custom_root": "implicit.functions",
    "debug_assert": "transforms.callbacks",
    "debug_print": "transforms.callbacks",
    "detect_anomaly": "debug.anomaly",
    "explain_jit": "debug.explain",
    "from_numba": "njit.op",
    "jit": "transforms.jit.function",
    "load": "checkpoint",
    "profile": "debug.profile",
    "pure_callback": "transforms.callbacks",
    "register_op": "njit.user_ops",
    "restore": "checkpoint",
    "save": "checkpoint",
    "sparse_hessian": "sparse.derivatives",
    "sparse_jacobian": "sparse.derivatives",
    "to_numba": "njit.to_numba",
}


def _loaded(module: str) -> _typing.Any:
    return _importlib.import_module(f"nbdiff.{module}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_ON_FIRST_USE, "__version__"})


def _find(name: str) -> object:
    if name in _ON_FIRST_USE:
        return _loaded(name)
    if name in _HOMES:
        return globals().setdefault(name, getattr(_loaded(_HOMES[name]), name))
    return _namespace.missing(name)


if not _typing.TYPE_CHECKING:  # a checker that saw it would accept any misspelt name
    __getattr__ = _find
