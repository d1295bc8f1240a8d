"""What we know about the functions that `@njit` code can call."""

from __future__ import annotations

import builtins
import cmath
import math
import operator
import random
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numba import types
from numba.types import Type

from nbdiff import linalg
from nbdiff.core.op import ops, registry
from nbdiff.core.tensor import Tensor
from nbdiff.njit.ir.statements import Rule
from nbdiff.njit.ir.values import INEXACT
from nbdiff.njit.reader import library
from nbdiff.ops.namespace import public


def _numpy(names: str) -> set[Hashable]:
    return {getattr(np, name) for name in names.split() if hasattr(np, name)}


# Functions of scalars

IN_PLACE = {
    getattr(operator, f"i{name}"): getattr(operator, plain)
    for name, plain in [
        *((x, x) for x in "add sub mul truediv floordiv mod pow lshift rshift xor matmul".split()),
        ("and", "and_"),
        ("or", "or_"),
    ]
}
_OTHER_NAMES = {
    "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "mod": "remainder",
    "pow": "power", "float_power": "power", "neg": "negative", "pos": "positive", "float": "positive",
    "fabs": "absolute", "abs": "absolute", "lgamma": "gammaln", "asin": "arcsin",
    "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh",
}  # fmt: skip


def _greater(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(y != y, x, ops.where(x != x, y, ops.maximum(x, y)))


def _lesser(x: Tensor, y: Tensor) -> Tensor:
    return ops.where(y != y, x, ops.where(x != x, y, ops.minimum(x, y)))


def _gamma(x: Tensor) -> Tensor:
    is_negative = (x < 0) & (ops.remainder(ops.floor(x), 2) == 1)
    return ops.where(is_negative, -1, 1) * ops.exp(ops.gammaln(x))


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "max": _greater, "fmax": _greater, "min": _lesser, "fmin": _lesser, "gamma": _gamma,  # the first four skip NaN
    "radians": lambda x: x * (math.pi / 180), "deg2rad": lambda x: x * (math.pi / 180),
    "degrees": lambda x: x * (180 / math.pi), "rad2deg": lambda x: x * (180 / math.pi),
    "logaddexp2": lambda x, y: ops.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    "complex": lambda re, im=0.0: re + 1j * im, "phase": public["angle"], "rect": lambda r, phi: r * ops.exp(1j * phi),
    "ldexp": lambda x, n: x * ops.exp2(ops.stop_gradient(n)),
}  # fmt: skip
_BUILTINS = {abs, min, max, pow, int, float, complex, bool, round}
STEPS = {round, math.floor, math.ceil, math.trunc} | _numpy("floor ceil trunc rint round around sign fix spacing")


def is_scalar_function(function: object) -> bool:
    """Whether it is a pure function where its arguments are numbers."""
    name = getattr(function, "__name__", "")
    is_standard = any(getattr(home, name, False) is function for home in (math, cmath, operator))
    return is_standard or isinstance(function, np.ufunc) or function in _BUILTINS


def scalar_rule(function: object, count: int) -> Rule | None:
    name = getattr(function, "__name__", "")
    if name in _FORMULAS:
        return Rule(_FORMULAS[name])
    op = registry.get(_OTHER_NAMES.get(name, name))
    is_ours = op is not None and op.elementwise and len(getattr(op, "rules", ())) == count
    return Rule(op) if op and is_ours and function is not math.remainder else None  # which is not NumPy's


# Functions of arrays

METHODS = {
    name: getattr(np, name)
    for name in """sum prod mean var std max min ptp dot cumsum cumprod clip argmax argmin argsort nonzero any all take
    repeat copy ravel reshape transpose conj conjugate trace squeeze swapaxes""".split()
}
REPEATING_VIEWS = {np.broadcast_to, np.lib.stride_tricks.sliding_window_view}
VIEWS = REPEATING_VIEWS | _numpy("""reshape transpose swapaxes moveaxis expand_dims squeeze flip flipud fliplr real
    atleast_1d atleast_2d atleast_3d""")
VIEWS_OR_COPIES = _numpy("""asarray ascontiguousarray asfortranarray asarray_chkfinite ravel split array_split hsplit
    vsplit dsplit broadcast_arrays frombuffer rot90 trim_zeros imag real_if_close diff nditer ndenumerate""")
VIEWS_OR_COPIES.add(np.lib.stride_tricks.as_strided)
BLANKS = _numpy("empty zeros ones empty_like zeros_like ones_like eye identity tri shape size ndim")
WRITERS = _numpy("fill_diagonal put putmask place copyto put_along_axis") | {np.random.shuffle, random.shuffle}

# They only move the elements of the arguments at these positions, and may add zeros.
MOVERS: dict[Hashable, Sequence[int]] = dict.fromkeys(
    _numpy("""concatenate stack hstack vstack dstack column_stack roll repeat take take_along_axis tril triu diag
    diagflat diagonal delete rot90 resize tile"""),
    (0,),
) | {np.append: (0, 1), np.insert: (0, 2), np.extract: (1,)}

LIST_METHODS = {"append", "extend", "insert", "pop", "reverse", "clear", "copy"}
LIST_FUNCTIONS = {list, operator.add, operator.mul, operator.iadd, operator.imul}


def is_numpys(function: object) -> bool:
    return isinstance(function, np.ufunc) or (getattr(function, "__module__", None) or "").startswith("numpy")


def is_standard(function: object) -> bool:
    homes = "math", "cmath", "_operator", builtins.__name__
    return is_numpys(function) or getattr(function, "__module__", None) in homes


def stream_of(function: object) -> str:
    """The module of the global random state that a function uses, if any."""
    if function is np.random.seed or function is np.random.ranf or function is np.random.sample:
        return "np.random"
    owner = getattr(function, "__self__", None)
    return "np.random" if isinstance(owner, np.random.RandomState) else "random" * isinstance(owner, random.Random)


_MATRIX_RULES: dict[Hashable, Rule] = {
    np.linalg.inv: Rule(linalg.inv, shapes=("ii",)),
    np.linalg.det: Rule(linalg.det, shapes=("ii",)),
    np.linalg.slogdet: Rule(linalg.slogdet, shapes=("ii",)),
    np.linalg.cholesky: Rule(linalg.cholesky, shapes=("ii",)),
    np.linalg.eigh: Rule(linalg.eigh, shapes=("ii",)),
    np.linalg.eigvalsh: Rule(linalg.eigvalsh, shapes=("ii",)),
    np.linalg.qr: Rule(linalg.qr, shapes=("ij",)),
    np.linalg.pinv: Rule(linalg.pinv, shapes=("ij",)),
    library.reduced_svd: Rule(linalg.svd, (("full_matrices", False),), ("ij",)),
}


def array_rule(function: Hashable, kinds: Sequence[Type]) -> Rule | None:
    """The registry's rule for a function of whole arrays."""
    if not all(isinstance(kind, types.Array) and isinstance(kind.dtype, INEXACT) for kind in kinds):
        return None
    ranks = [kind.ndim for kind in kinds]
    if function in (np.dot, np.vdot, operator.matmul) and len(ranks) == 2:
        return Rule(
            public["vdot" if function is np.vdot else "matmul"], shapes=("ik"[2 - ranks[0] :], "kj"[: ranks[1]])
        )
    if function is np.linalg.solve:
        return Rule(linalg.solve, shapes=("ii", "ij"[: ranks[1]]))
    return _MATRIX_RULES.get(function) if len(ranks) == 1 else None
