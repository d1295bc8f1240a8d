"""What rewritten code calls to handle values that may or may not be traced. Numba picks the version by type."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from nbdiff.core.errors import GradientError
from nbdiff.njit.generated import define, numbered, tuple_of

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
    if isinstance(x, types.BaseTuple) and is_traced(x):
        return define(["x"], ["return " + tuple_of(f"value(x[{i}])" for i in range(len(x)))], value=value)
    return (lambda x: x.real) if is_traced(x) else (lambda x: x)


@by_type
def writable(x: Any) -> Any:
    """A new array as one that can hold traced numbers."""
    return (lambda x: x.astype(np.complex128)) if is_real_array(x) else (lambda x: x)


@by_type
def loosened(x: Any) -> Any:
    """Like `writable`, for an array that has other names. Only a read-only one can be copied unnoticed."""
    return (lambda x: x.astype(np.complex128)) if is_real_array(x) and not x.mutable else (lambda x: x)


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
def as_type(x: Any, dtype: Any) -> Any:
    """`x.astype(dtype)`."""
    if isinstance(getattr(dtype, "dtype", None), types.Integer | types.Boolean):
        return lambda x, dtype: value(x).astype(dtype)
    return lambda x, dtype: as_float(x)


@by_type
def mutable(x: Any) -> Any:
    """An identity function that does not compile for a read-only array."""
    return (lambda x: x) if getattr(x, "mutable", True) else None


@by_type
def in_c_order(x: Any) -> Any:
    if not isinstance(x, types.Array) or x.mutable or not x.ndim:
        return lambda x: np.ascontiguousarray(x)
    return (lambda x: x) if x.layout == "C" else (lambda x: x.copy())


@by_type
def in_fortran_order(x: Any) -> Any:
    return lambda x: in_c_order(x.T).T


@by_type
def unraveled(x: Any, i: Any) -> Any:
    """The index of `x.flat[i]`."""
    lines = ["if not -x.size <= i < x.size:", "    raise IndexError('index is out of bounds')", "rest = np.int64(i)"]
    lines += [f"rest, i{axis} = divmod(rest, x.shape[{axis}])" for axis in reversed(range(x.ndim))]
    return define(["x", "i"], [*lines, f"return {tuple_of(numbered('i', x.ndim))}"])


@cache
def conversion_to(kind: Any) -> Any:
    """What a signature does to a scalar that it declares as `kind`."""

    def choose(x: Any) -> Any:
        return (lambda x: x) if is_traced(x) and isinstance(kind, types.Float) else (lambda x: kind(value(x)))

    return by_type(choose)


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


def _only(is_allowed: Callable[[Any], bool], what: str, place: str) -> Any:
    """An identity function that refuses some types while compiling."""

    def choose(x: Any) -> Any:
        if not is_allowed(x):
            raise unsupported(what, place)
        return lambda x: x

    return by_type(choose)


def constant_only(what: str, place: str) -> Any:
    return _only(lambda kind: not is_traced(kind), what, place)


def copy_only(place: str) -> Any:
    """For a function that is held in a variable. All `@njit` functions have been replaced by their copies."""
    return _only(lambda kind: isinstance(kind, types.Dispatcher), "a variable function that is not `@njit`", place)
