"""NumPy's dispatch protocols: how `np.exp(t)` and `np.sum(t)` reach our functions."""

import inspect
import sys
from collections import UserList
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import optree

from nbdiff.core.foreign import takes_precedence
from nbdiff.core.op import Op, ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, TensorLike, operand, untracked
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops.arguments import counterpart, functions, tensor
from nbdiff.ops.indexing import add_at, set_item

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Call = Callable[[], Any]

_UFUNC_METHODS: dict[tuple[np.ufunc, str], str] = {
    (np.add, "reduce"): "sum",
    (np.multiply, "reduce"): "prod",
    (np.maximum, "reduce"): "max",
    (np.minimum, "reduce"): "min",
    (np.logical_and, "reduce"): "all",
    (np.logical_or, "reduce"): "any",
    (np.add, "accumulate"): "cumsum",
    (np.multiply, "accumulate"): "cumprod",
}
_OF_THE_SPEC = {
    *(np.shape, np.ndim, np.size, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from),
    *(np.iscomplexobj, np.isrealobj),
}
_OF_THE_DTYPE = {np.result_type, np.can_cast}
# These write to their first argument, which has this name.
_WRITERS: dict[Callable[..., Any], str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.nan_to_num: "x",  # unless it copies
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
_NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default
_RENAMED = {"newshape": "shape"}  # as older versions of NumPy call it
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


def _in_numpy(name: str, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """Call NumPy's own function on plain arrays, unless that would lose a gradient."""

    def plain(x: Any) -> Any:
        if isinstance(x, Tensor):
            return untracked(x, name).copy()
        is_sequence = isinstance(x, list | tuple | UserList) or (type(x) is np.ndarray and x.dtype == object and x.ndim)
        # NumPy finds tensors in any sequence, and would dispatch to us again.
        return [optree.tree_map(plain, y) for y in x] if is_sequence and any(isinstance(y, Tensor) for y in x) else x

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
    except ValueError:  # a C function of an older NumPy. Two of those take `out` by position, which must be seen.
        stand_ins: dict[Any, Any] = {
            np.dot: lambda a, b, out=None: None,
            np.concatenate: lambda arrays, axis=0, out=None: None,
        }
        return inspect.signature(stand_ins.get(function, lambda: None))


@cache
def _positional(function: Callable[..., Any]) -> list[str] | None:
    """The names of the positional parameters, or None if there can be any number."""
    parameters = _signature(function).parameters.values()
    if not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _named_after(count: int, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> tuple[Any, Keywords]:
    """The same call with at most `count` arguments by position."""
    names = _positional(function)
    return (args[:count], dict(zip(names[count:], args[count:])) | kwargs) if names else (args, kwargs)


def _bound(ours: Callable[..., Any], theirs: Any, args: Arguments, kwargs: Keywords) -> Call | None:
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


def _stored(result: Any, out: Tensor | None, where: TensorLike = True) -> Any:
    """The result, written through `out` if there is one. That keeps its gradient."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot write a {result.dtype} result into `out`, which is {out.dtype}")
    set_item(out, ..., result if where is True else ops.where(where, result, out))
    return out


def of_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Our function for a ufunc of NumPy or SciPy. Anybody else's may share its name and compute something else."""
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return functions.get(name)
    return counterpart(f"special.{name}") if is_scipys(ufunc) else None


def is_scipys(ufunc: np.ufunc) -> bool:
    return getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc


def _at(ufunc: np.ufunc, target: Tensor, index: Any, values: Any = None) -> None:
    if ufunc not in (np.add, np.subtract):
        raise TypeError(f"numpy.{ufunc.__name__}.at cannot write into a Tensor")
    if ufunc is np.subtract:  # an unsigned value must widen before it is negated
        values = -cast(tensor(values), np.promote_types(tensor(values).dtype, target.dtype))
    add_at(target, index, values)


def _in_dtype(inputs: Arguments, options: Keywords) -> tuple[Arguments, Keywords]:
    """The same call of a ufunc, with its `dtype` applied to the inputs where NumPy would do so."""
    dtype = options.get("dtype")
    if dtype is None or not all(np.can_cast(operand(x).dtype, dtype, "same_kind") for x in inputs):
        return inputs, options
    return tuple(cast(operand(x), np.dtype(dtype)) for x in inputs), options | {"dtype": None}


def _bound_ufunc(ours: Any, ufunc: np.ufunc, method: str, inputs: Arguments, options: Keywords) -> Call | None:
    if method == "__call__":
        return _bound(ours, ufunc.__call__, *_in_dtype(inputs, options))
    if method == "outer":
        a, b = map(tensor, inputs)
        return None if options else partial(ours, a[(..., *[None] * b.ndim)], b)
    return _bound(ours, getattr(ufunc, method), inputs, {"axis": 0} | options)


def array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    for x in (*inputs, *kwargs.get("out", ())):
        if type(x) is not Tensor and takes_precedence(type(x)):
            return NotImplemented
    if method in ("__call__", "outer"):
        ours = of_ufunc(ufunc)
    else:
        ours = functions.get(_UFUNC_METHODS.get((ufunc, method), ""))
    if ours and method == "__call__" and not kwargs:
        return ours(*inputs)
    if method == "at" and isinstance(inputs[0], Tensor):
        return _at(ufunc, *inputs)
    options = dict(kwargs)
    out, *other_outs = options.pop("out", (None,))
    where = options.pop("where", True) if method == "__call__" and out is not None else True
    if ours and not other_outs and isinstance(out, Tensor | None):
        if call := _bound_ufunc(ours, ufunc, method, inputs, options):
            return _stored(call(), out, where)
    name = f"the ufunc {ufunc.__name__}.{method}".removesuffix(".__call__")
    return _in_numpy(_lacking(name, ours, kwargs), getattr(ufunc, method), inputs, kwargs)


def _blank(x: TensorLike) -> Any:
    """For a tensor, an array of its shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x


def written(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """The argument that a call changes in place, other than `out`, or None."""
    copies = function is np.nan_to_num and (args[1] if len(args) > 1 else kwargs.get("copy", True))
    if copies or function not in _WRITERS:
        return None
    return args[0] if args else kwargs[_WRITERS[function]]


def _ours_for(function: Callable[..., Any]) -> Callable[..., Any] | None:
    return counterpart(f"{function.__module__}.{function.__name__}".removeprefix("numpy."))


@cache
def _taking_as_is(function: Callable[..., Any], count: int, *keywords: str) -> Callable[..., Any] | None:
    """Our function, if it reads so many arguments and these keywords just as NumPy's does. Most calls are such."""
    ours = _ours_for(function)
    if not ours or function in _WRITERS or "out" in (*(_positional(function) or [])[:count], *keywords):
        return None
    args, kwargs = (object(),) * count, dict.fromkeys(keywords, object())
    call = _bound(ours, function, args, kwargs)
    return ours if isinstance(call, partial) and (call.args, call.keywords) == (args, kwargs) else None


def by_ours(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
    """The result of one of NumPy's functions, or NotImplemented if we have none that does the same."""
    ours = _ours_for(function)
    if "out" in (names := _positional(function) or []):
        args, kwargs = _named_after(names.index("out"), function, args, kwargs)
    out, others = kwargs.get("out"), {key: value for key, value in kwargs.items() if key != "out"}
    if ours and isinstance(out, Tensor | None) and isinstance(written(function, args, kwargs), Tensor | None):
        if call := _bound(ours, function, args, others):
            return _stored(call(), out)
    return NotImplemented


def array_function(self: Tensor, function: Callable[..., Any], types: Any, args: Arguments, kwargs: Keywords) -> Any:
    if len(types) > 1 and any(takes_precedence(kind, "__array_function__") for kind in types):
        return NotImplemented
    if function in _OF_THE_SPEC:
        return function(*map(_blank, args), **{key: _blank(value) for key, value in kwargs.items()})
    if current() is not EAGER and (direct := _taking_as_is(function, len(args), *kwargs)):
        if id(_NO_VALUE) not in map(id, kwargs.values()):
            return direct(*args, **kwargs)
    name = f"{function.__module__}.{function.__name__}"
    ours = _ours_for(function)
    if "out" in (names := _positional(function) or []):
        args, kwargs = _named_after(names.index("out"), function, args, kwargs)
    out, target = kwargs.get("out"), written(function, args, kwargs)
    into_tensor = isinstance(out, Tensor) or isinstance(target, Tensor)
    if current() is not EAGER or into_tensor or function in _OF_THE_DTYPE:
        if (result := by_ours(function, args, kwargs)) is not NotImplemented:
            return result
    if isinstance(target, Tensor):
        raise TypeError(f"{name} cannot write into a Tensor. Assign with `t[index] = values`.")
    return _in_numpy(_lacking(name, ours, kwargs), function, args, kwargs)
