"""The operators, functions and constructs that `@njit` code may use, by how each treats a traced number."""

from __future__ import annotations

import ast
import builtins
import math
from typing import Any

import numba
import numpy as np

from nbdiff.core.op import registry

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
OF_THE_VALUE = {  # piecewise constant, or not numbers
    int, bool, round, print, math.floor, math.ceil, math.trunc, math.isnan, math.isinf, math.isfinite, np.floor,
    np.ceil, np.trunc, np.rint, np.round, np.sign, np.isnan, np.isinf, np.isfinite, np.argmax, np.argmin, np.argsort,
    np.searchsorted, np.any, np.all, np.nonzero, np.count_nonzero, np.allclose, np.isclose, np.int32, np.int64, np.intp,
}  # fmt: skip
VIEWS = {
    len,
    enumerate,
    zip,
    np.shape,
    np.size,
    np.asarray,
    np.ascontiguousarray,
    np.reshape,
    np.ravel,
    np.transpose,
    np.flip,
    np.ndenumerate,
}
COPIES = {
    np.zeros, np.ones, np.full, np.zeros_like, np.ones_like, np.full_like, np.array, np.copy, np.concatenate, np.stack,
    np.vstack, np.hstack, np.column_stack, np.append, np.diag, np.roll, np.repeat, np.take, np.tril, np.triu, np.eye,
}  # fmt: skip
STAND_INS = {numba.prange: range, np.empty: np.zeros, np.empty_like: np.zeros_like}  # garbage would name places
FLOAT_TYPES = (float, np.float64, np.float32, numba.float64, numba.float32)
METHODS = {
    name: getattr(np, name) for name in "sum prod mean var std max min dot cumsum clip argmax argmin any all".split()
}
REFUSED = {
    ast.Try: "`try`", ast.With: "`with`", ast.Lambda: "a lambda", ast.FunctionDef: "a nested function",
    ast.Yield: "a generator", ast.YieldFrom: "a generator", ast.Global: "`global`", ast.Nonlocal: "`nonlocal`",
    ast.Dict: "a dict", ast.DictComp: "a dict", ast.Set: "a set", ast.SetComp: "a set", ast.Match: "`match`",
    ast.Import: "`import`", ast.ImportFrom: "`import`", ast.ClassDef: "a class",
}  # fmt: skip


def scalar_op(function: Any, count: int) -> str | None:
    """The elementwise op that a function of NumPy, `math` or the builtins computes."""
    name = getattr(function, "__name__", "")
    if function is np.where or (function in (min, max) and count > 1):
        return _OTHER_NAMES.get(name, name) if function is not np.where or count == 3 else None
    if function in (min, max, math.remainder) or not any(
        getattr(home, name, None) is function for home in (np, math, builtins)
    ):
        return None
    op: Any = registry.get(_OTHER_NAMES.get(name, name))
    is_smooth = op is not None and op.lowering == "elementwise" and len(op.rules) == count and any(op.rules)
    return op.name if is_smooth and function not in OF_THE_VALUE else None


def is_complex(thing: Any) -> bool:
    if isinstance(thing, type):
        return issubclass(thing, complex | np.complexfloating)
    return getattr(thing, "__module__", "") in ("cmath", "numpy.fft") or (
        isinstance(thing, complex | np.ndarray) and np.iscomplexobj(thing)
    )
