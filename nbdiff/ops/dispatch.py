"""NumPy's dispatch protocols: how `np.exp(t)` and `np.sum(t)` reach our functions."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import optree

from nbdiff.core.op import Op, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, operand
from nbdiff.kernels.families import cast
from nbdiff.ops.arguments import functions, tensor
from nbdiff.ops.indexing import add_at, set_item

Keywords = dict[str, Any]

_UFUNC_METHODS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "logical_and.reduce": "all",
    "logical_or.reduce": "any",
    "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}
_OF_THE_SPEC = {np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.tril_indices_from, np.triu_indices_from}
_OF_THE_DTYPE = {np.result_type, np.can_cast}
_WRITERS = {np.copyto, np.put, np.place, np.putmask, np.put_along_axis, np.fill_diagonal}  # to their first argument
_NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# Where our function lacks one of these arguments, these values of it change nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "order": (None, "C", "K", "A", "F"),
    "subok": (True, False),
    "overwrite_input": (True, False),
    "casting": ("same_kind", "safe"),
    "where": (True,),
    "method": ("linear",),
    "dtype": (None,),
}


def _in_numpy(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call NumPy's own function on plain arrays, unless that would lose a gradient."""

    def plain(x: Any) -> Any:
        return x._untracked(name).copy() if isinstance(x, Tensor) else x

    if any(isinstance(out, Tensor) for out in optree.tree_leaves(kwargs.get("out"))):
        raise TypeError(f"{name} cannot write into a Tensor through `out`. Assign the result with `t[...] =`.")
    return function(*optree.tree_map(plain, args), **optree.tree_map(plain, kwargs))


def _lacking(name: str, ours: Any, kwargs: Keywords) -> str:
    """How an error speaks of a call that only NumPy can serve."""
    if ours is None:
        return f"{name}, which nbdiff does not provide,"
    if kwargs.get("out") is not None and not isinstance(optree.tree_leaves(kwargs["out"])[0], Tensor):
        return f"{name} into an ndarray, as by `out=` or `array += tensor` (write `array = array + tensor`),"
    return f"{name} with the arguments {', '.join(kwargs) or 'given'}, which nbdiff does not provide,"


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, Op):
        return inspect.signature(lambda *operands: None)
    try:
        return inspect.signature(function)
    except ValueError:  # a C function of an older NumPy
        return inspect.Signature()


@cache
def _positional(function: Callable[..., Any]) -> list[str] | None:
    """The names of the positional parameters, or None if there can be any number."""
    parameters = _signature(function).parameters.values()
    if not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _named_after(count: int, function: Callable[..., Any], args: Any, kwargs: Keywords) -> tuple[Any, Keywords]:
    """The same call with at most `count` arguments by position."""
    names = _positional(function)
    return (args[:count], dict(zip(names[count:], args[count:])) | kwargs) if names else (args, kwargs)


def _bound(ours: Callable[..., Any], theirs: Any, args: Any, kwargs: Keywords) -> Callable[[], Any] | None:
    """A call of NumPy's function as a call of ours, or None if ours cannot do the same."""
    signature, defaults = _signature(ours), _signature(theirs).parameters
    if (names := _positional(ours)) is not None:
        args, kwargs = _named_after(len(names), theirs, args, kwargs)
    given = {}
    for key, value in kwargs.items():
        is_default = key in defaults and value is defaults[key].default
        is_idle = isinstance(value, str | bool | None) and value in _IDLE.get(key, ())
        if value is not _NO_VALUE and (key in signature.parameters or not (is_default or is_idle)):
            given[_RENAMED.get(key, key)] = value
    try:
        signature.bind(*args, **given)
    except TypeError:
        return None
    return partial(ours, *args, **given)


def _stored(result: Any, out: Tensor | None, where: Any = True) -> Any:
    """The result, written through `out` if there is one. That keeps its gradient."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot write a {result.dtype} result into `out`, which is {out.dtype}")
    set_item(out, ..., result if where is True else ops.where(where, result, out))
    return out


def _outer(ours: Callable[..., Any], a: Any, b: Any) -> Tensor:
    a, b = tensor(a), tensor(b)
    return ours(a[(..., *[None] * b.ndim)], b)


def array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    name = ufunc.__name__
    ours = functions.get(name if getattr(np, name, None) is ufunc else f"special.{name}")
    if ours and method == "__call__" and not kwargs:
        return ours(*inputs)
    if method == "at" and isinstance(inputs[0], Tensor):
        if ufunc not in (np.add, np.subtract):
            raise TypeError(f"numpy.{name}.at cannot write into a Tensor")
        return add_at(inputs[0], inputs[1], inputs[2] if ufunc is np.add else -tensor(inputs[2]))
    options, args, where = dict(kwargs), inputs, True
    out, *more = options.pop("out", (None,))
    if method != "__call__":
        name = f"{name}.{method}"
        if method == "outer" and ours:
            ours = partial(_outer, ours)
        else:
            ours, options = functions.get(_UFUNC_METHODS.get(name, "")), {"axis": 0} | options
    elif ours:
        if out is not None:
            where = options.pop("where", True)
        dtype = options.get("dtype")
        if dtype is not None and all(np.can_cast(operand(x).dtype, dtype, "same_kind") for x in inputs):
            args, options["dtype"] = tuple(cast(operand(x), np.dtype(dtype)) for x in inputs), None
    if ours and not more and isinstance(out, Tensor | None):
        if method == "outer" and not options:
            return _stored(ours(*args), out)
        if method != "outer" and (call := _bound(ours, getattr(ufunc, method), args, options)):
            return _stored(call(), out, where)
    return _in_numpy(_lacking(f"the ufunc {name}", ours, kwargs), getattr(ufunc, method), inputs, kwargs)


def array_function(self: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Keywords) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    ours = functions.get(name.removeprefix("numpy."))
    if function in _OF_THE_SPEC:
        blank = lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x
        return function(*map(blank, args), **{key: blank(value) for key, value in kwargs.items()})
    if "out" in (names := _positional(function) or []):
        args, kwargs = _named_after(names.index("out"), function, args, kwargs)
    out, first = kwargs.get("out"), args[0] if args else kwargs.get(names[0] if names else "")
    in_place = function is np.nan_to_num and not (args[1] if len(args) > 1 else kwargs.get("copy", True))
    writes = (function in _WRITERS or in_place) and isinstance(first, Tensor)
    wanted = current() is not EAGER or writes or isinstance(out, Tensor) or function in _OF_THE_DTYPE
    into_ndarray = not isinstance(out, Tensor | None) or (function in _WRITERS and not writes)
    if ours and wanted and not into_ndarray:
        if call := _bound(ours, function, args, {key: value for key, value in kwargs.items() if key != "out"}):
            return _stored(call(), out)
    if writes:
        raise TypeError(f"{name} cannot write into a Tensor. Assign with `t[index] = values`.")
    return _in_numpy(_lacking(name, ours, kwargs), function, args, kwargs)
