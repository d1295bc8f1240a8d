"""What rewritten code calls to handle values that may or may not be traced. Numba picks the version by type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from nbdiff.core.errors import GradientError

# Numba compiles its own library anew for each set of options, so all our code shares one.
OPTIONS = {"error_model": "numpy", "boundscheck": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
native_only = numba.njit(**OPTIONS)
inlined = numba.njit(**OPTIONS | {"boundscheck": False}, forceinline=True)


def by_type(choose: Callable[..., Any], **options: Any) -> Any:
    """A function for Numba code, whose body is `choose(*argument types)`."""

    def stub(*arguments: Any) -> Any:
        raise NotImplementedError("this is called only from Numba code")

    overload(stub, jit_options=OPTIONS | options, strict=False)(choose)
    return stub


def is_traced(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(is_traced, kind))
    inner = getattr(kind, "dtype", None) or getattr(kind, "yield_type", None) or getattr(kind, "type", None)
    return isinstance(kind, types.Complex) or (isinstance(inner, types.Type) and is_traced(inner))


def is_real_array(kind: Any) -> bool:
    return isinstance(kind, types.Array) and isinstance(kind.dtype, types.Float)


def unsupported(what: str, place: str) -> GradientError:
    return GradientError(f"cannot differentiate {what}, at {place}")


@by_type
def value(x: Any) -> Any:
    """Without its derivative, for comparing and rounding."""
    return (lambda x: x.real) if is_traced(x) else (lambda x: x)


@by_type
def writable(x: Any) -> Any:
    """A new array as one that can hold traced numbers."""
    return (lambda x: x.astype(np.complex128)) if is_real_array(x) else (lambda x: x)


@by_type
def as_traced(x: Any) -> Any:
    """A float as a traced constant, so that lists of both have one type."""
    return (lambda x: complex(x)) if isinstance(x, types.Float) else (lambda x: x)


@by_type
def as_float(x: Any) -> Any:
    if isinstance(x, types.Array):
        return lambda x: x.astype(np.complex128)
    return (lambda x: x) if is_traced(x) else (lambda x: float(x))


@by_type
def assigned(target: Any, result: Any) -> Any:
    """The outcome of `target += ...`, which changes an array and rebinds anything else."""

    def in_place(target, result):  # type: ignore[no-untyped-def]
        if result.shape != target.shape:
            raise ValueError("the result of an in-place operation does not fit its array")
        for index in np.ndindex(target.shape):  # a slice assignment takes seconds to compile
            target[index] = result[index]
        return target

    return in_place if isinstance(target, types.Array) else (lambda target, result: result)


def constant_only(what: str, place: str) -> Any:
    """An identity function that refuses, while compiling, anything traced."""

    def choose(x: Any) -> Any:
        if is_traced(x):
            raise unsupported(what, place)
        return lambda x: x

    return by_type(choose)


def define(source: list[str], **namespace: Any) -> Any:
    """The function `generated`, from the lines of its definition. They hold only our own names and numbers."""
    namespace |= {"np": np, "__name__": __name__}
    exec("\n    ".join(source), namespace)
    return namespace["generated"]
