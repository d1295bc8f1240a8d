"""Native functions that kernels call by name. The name is resolved when code is loaded, so the code can be cached."""

import ctypes
import importlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

from nbdiff.runtime.abi import BaseContext, Signature, TypingContext, cgutils, incompatible

_CYTHON, _SPECIAL = "cython:", "scipy.special.cython_special"


def _of_doubles(exporter: ModuleType, name: str) -> str:
    """Cython numbers the variants of a function that has several, and SciPy may change the order."""
    variants = (x for x in exporter.__pyx_capi__ if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", x))
    return next(x for x in variants if re.search(r'"double \((double, )+int ', repr(exporter.__pyx_capi__[x])))


@cache
def _verify_lapack() -> None:
    """SciPy can be built with 64-bit integers, which would overwrite what lies behind ours."""
    version = np.full((3, 2), -1, np.int32)
    ilaver = get_cython_function_address("scipy.linalg.cython_lapack", "ilaver")
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(ilaver)(*(row.ctypes.data for row in version))
    if (version[:, 1] != -1).any():
        raise incompatible("it assumes that SciPy's cython_lapack has 32-bit integers, as on PyPI and conda-forge")


def address_of(symbol: str) -> int | None:
    if symbol.startswith(_CYTHON):
        _, module, name = symbol.split(":")
        exporter = importlib.import_module(module)
        if module.startswith("nbdiff."):
            return exporter.address(name)
        if module.startswith("scipy.linalg."):
            _verify_lapack()
        return get_cython_function_address(module, _of_doubles(exporter, name) if module == _SPECIAL else name)
    return llvm.address_of_symbol(symbol) or ctypes.cast(getattr(ctypes.pythonapi, symbol, 0), ctypes.c_void_p).value


def emit_call(builder: ir.IRBuilder, module: str, name: str, result: ir.Type, values: list[ir.Value]) -> ir.Value:
    """Call a function that a Cython module exports, or that a module of ours gives the `address(name)` of."""
    symbol = f"{_CYTHON}{module}:{name}"
    llvm.add_symbol(symbol, address_of(symbol))
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), values)


def cython_function(module: str, name: str, signature: Signature) -> Callable[..., Any]:
    """A function of a Cython module's C API, such as `scipy.linalg.cython_lapack`, for use in kernels."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, actual: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        result = ir.VoidType() if signature.return_type == types.void else context.get_value_type(signature.return_type)
        given = zip(cgutils.unpack_tuple(builder, arguments[0]), actual.args[0], signature.args, strict=True)
        returned = emit_call(builder, module, name, result, [context.cast(builder, *argument) for argument in given])
        return context.get_dummy_value() if signature.return_type == types.void else returned

    def define(_: TypingContext, *arguments: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

    define.__name__ = name
    return intrinsic(define)


def special_function(name: str, arity: int = 1) -> Callable[..., float]:
    """One of `scipy.special`, in float64. Cython adds a last argument, which is to be 0."""
    return cython_function(_SPECIAL, name, types.float64(*[types.float64] * arity, types.intc))
