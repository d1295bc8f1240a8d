"""NumPy's dispatch protocols: how `np.exp(t)` and `np.sum(t)` reach our functions."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import optree

from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor
from nbdiff.ops.arguments import functions

_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_OF_THE_SPEC = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast}


def _in_numpy(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call NumPy's own function on plain arrays, unless that would lose a gradient."""

    def plain(x: Any) -> Any:
        return x._untracked(f"{name}, which nbdiff does not provide,").copy() if isinstance(x, Tensor) else x

    if any(isinstance(out, Tensor) for out in optree.tree_leaves(kwargs.get("out"))):
        raise TypeError(f"{name} cannot write into a Tensor through `out`. Assign the result with `t[...] =`.")
    args, kwargs = optree.tree_map(plain, (args, kwargs))
    return function(*args, **kwargs)


def array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__
    ours = functions.get(name if getattr(np, name, None) is ufunc else f"special.{name}")
    if ours and method == "__call__" and not kwargs:
        return ours(*inputs)
    if ours and method == "outer" and not kwargs:
        first, second = (functions["asarray"](x) for x in inputs)
        return ours(first[(..., *[None] * second.ndim)], second)
    if method == "reduce" and name in _REDUCTIONS and kwargs.keys() <= {"axis", "keepdims"}:
        return functions[_REDUCTIONS[name]](*inputs, **{"axis": 0, **kwargs})
    if method == "at" and isinstance(inputs[0], Tensor):
        raise TypeError(f"numpy.{name}.at cannot write into a Tensor")
    label = name if method == "__call__" else f"{name}.{method}"
    return _in_numpy(
        f"the ufunc {label}" + "".join(f" with `{key}`" for key in kwargs), getattr(ufunc, method), inputs, kwargs
    )


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _accepts(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def array_function(self: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function in _OF_THE_SPEC:
        blank = (np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x for x in args)
        return function(*blank, **kwargs)
    if function in (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis) and isinstance(
        args[0], Tensor
    ):
        raise TypeError(f"{name} cannot write into a Tensor. Assign with `t[index] = values`.")
    if current() is not EAGER and (ours := functions.get(name.removeprefix("numpy."))):
        given = {key: value for key, value in kwargs.items() if not (key == "out" and value is None)}
        if _accepts(ours, args, given):
            return ours(*args, **given)
        name += " with these arguments"
    return _in_numpy(name, function, args, kwargs)
