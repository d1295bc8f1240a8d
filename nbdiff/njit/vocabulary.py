"""The operators, functions and constructs that `@njit` code may use, by how each treats a traced number."""

from __future__ import annotations

import ast
import builtins
import math
import random
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from nbdiff.core.op import registry
from nbdiff.njit import values

OPERATORS = {
    ast.Add: ("add", "{} + {}"), ast.Sub: ("subtract", "{} - {}"), ast.Mult: ("multiply", "{} * {}"),
    ast.Div: ("divide", "{} / {}"), ast.Pow: ("power", "{} ** {}"), ast.Mod: ("remainder", "{} % {}"),
    ast.FloorDiv: ("floor_divide", "{} // {}"), ast.USub: ("negative", "-{}"), ast.UAdd: ("positive", "+{}"),
}  # fmt: skip
_OTHER_NAMES = {
    "fabs": "absolute", "abs": "absolute", "pow": "power", "max": "maximum", "min": "minimum", "lgamma": "gammaln",
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "asinh": "arcsinh", "acosh": "arccosh",
    "atanh": "arctanh",
}  # fmt: skip
_INPUTS_BEFORE_OUT = {np.dot: 2, np.outer: 2, np.round: 2, np.around: 2, np.clip: 3}
_COMPLEX_MODULES = "cmath", "numpy.fft"
OF_THE_VALUE = {  # piecewise constant, or not numbers
    int, bool, round, print, math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, np.floor,
    np.ceil, np.trunc, np.rint, np.round, np.around, np.sign, np.signbit, np.isnan, np.isinf, np.isfinite, np.argmax,
    np.argmin, np.argsort, np.argwhere, np.searchsorted, np.digitize, np.any, np.all, np.nonzero, np.flatnonzero,
    np.count_nonzero, np.allclose, np.isclose, np.array_equal, np.int8, np.int16, np.int32, np.int64, np.uint8,
    np.uint16, np.uint32, np.uint64, np.bool_, numba.int32, numba.int64,
}  # fmt: skip
VIEWS = {
    len, list, enumerate, zip, np.shape, np.size, np.ndim, np.asarray, np.reshape, np.ravel, np.ndindex,
    np.transpose, np.swapaxes, np.expand_dims, np.atleast_1d, np.atleast_2d, np.broadcast_to, np.flip, np.flipud,
    np.fliplr, np.ndenumerate, values.in_c_order, values.in_fortran_order, values.loosened, values.unraveled,
}  # fmt: skip
COPIES = {
    np.zeros, np.ones, np.full, np.zeros_like, np.ones_like, np.full_like, np.array, np.copy, np.concatenate, np.stack,
    np.vstack, np.hstack, np.column_stack, np.append, np.diag, np.roll, np.repeat, np.take, np.tril, np.triu, np.eye,
}  # fmt: skip
STAND_INS = {
    numba.prange: range,
    np.empty: np.zeros,  # garbage would name places on the trail
    np.empty_like: np.zeros_like,
    np.ascontiguousarray: values.in_c_order,  # Numba's own would make a read-only array writable
    np.asfortranarray: values.in_fortran_order,
}
SEEDS = np.random.seed, random.seed
FLOAT_TYPES = (float, np.float64, np.float32, numba.float64, numba.float32)
METHODS = {  # that are NumPy's functions of the same name
    name: getattr(np, name)
    for name in "sum prod mean var std max min dot cumsum cumprod clip argmax argmin argsort nonzero any all".split()
}
VIEWING_METHODS = {"reshape", "ravel", "transpose"}
MOVING_METHODS = {"copy", "flatten", "fill", "take", "repeat", "item", "append", "extend", "insert", "pop", "reverse"}
ATTRIBUTES_OF_STORAGE = {"real", "imag", "ctypes", "strides", "itemsize", "nbytes"}  # a traced number's would differ
REFUSED = {
    ast.Try: "`try`", ast.With: "`with`", ast.Lambda: "a lambda", ast.FunctionDef: "a nested function",
    ast.Yield: "a generator", ast.YieldFrom: "a generator", ast.Global: "`global`", ast.Nonlocal: "`nonlocal`",
    ast.Dict: "a dict", ast.DictComp: "a dict", ast.Set: "a set", ast.SetComp: "a set", ast.Match: "`match`",
    ast.Import: "`import`", ast.ImportFrom: "`import`", ast.ClassDef: "a class",
}  # fmt: skip


def scalar_op(function: Any, count: int) -> str | None:
    """The elementwise op that a function of NumPy, `math` or the builtins computes."""
    name = getattr(function, "__name__", "")
    if function is np.where:
        return name if count == 3 else None
    if function in (min, max):
        return _OTHER_NAMES[name] if count > 1 else None
    is_standard = any(getattr(home, name, None) is function for home in (np, math, builtins))
    if not is_standard or function in OF_THE_VALUE or function is math.remainder:  # which is not NumPy's remainder
        return None
    op: Any = registry.get(_OTHER_NAMES.get(name, name))
    is_smooth = op is not None and op.elementwise and len(op.rules) == count and any(op.rules)
    return op.name if is_smooth else None


def has_output(function: Any, count: int, keywords: Sequence[str | None]) -> bool:
    """Whether a call of a NumPy function passes `out`."""
    inputs = function.nin if isinstance(function, np.ufunc) else _INPUTS_BEFORE_OUT.get(function, math.inf)
    return count > inputs or "out" in keywords


def stream_of(function: Any) -> str:
    """The module of the global random state that a function uses, if any."""
    if function is np.random.seed or function is np.random.ranf or function is np.random.sample:
        return "np.random"
    owner = getattr(function, "__self__", None)
    return "np.random" if isinstance(owner, np.random.RandomState) else "random" * isinstance(owner, random.Random)


def is_complex(thing: Any) -> bool:
    """Whether an object is, holds or makes complex numbers, which would be taken for traced ones."""
    if isinstance(thing, type):
        return issubclass(thing, complex | np.complexfloating)
    if isinstance(thing, tuple):
        return any(map(is_complex, thing))
    if isinstance(thing, np.ndarray | np.generic):
        return is_complex(thing.dtype)
    if isinstance(thing, np.dtype):
        return thing.base.kind == "c" or any(is_complex(thing[name]) for name in thing.names or ())
    return isinstance(thing, complex | numba.types.Complex) or getattr(thing, "__module__", "") in _COMPLEX_MODULES
