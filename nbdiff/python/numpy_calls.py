"""NumPy's functions, ufuncs and methods, called from followed code."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from nbdiff.core.tensor import Tensor, operand
from nbdiff.ops import dispatch
from nbdiff.python.composites import COMPOSITES
from nbdiff.python.shadows import promoted
from nbdiff.python.values import attribute_of, is_live, like_numpy, mapped, tensors_in

_DISPATCHER = type(np.sum)


def is_numpy(f: object) -> bool:
    return isinstance(f, _DISPATCHER | np.ufunc) or (
        type(f) is BuiltinFunctionType and isinstance(f.__self__, np.ndarray | np.generic | np.ufunc)
    )


def as_operand(x: Any) -> Any:
    """NumPy does not look for tensors inside an argument that it takes for one array."""
    if type(x) is np.ndarray and x.dtype == object and tensors_in(x):
        return operand(x.tolist())
    return operand(x) if isinstance(x, list | tuple) and tensors_in(x) else x


def _into(out: Any) -> Any:
    return mapped(promoted, out)


def _of_ufunc(ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if method == "at":
        return ufunc.at(promoted(args[0]), *args[1:])
    if method == "__call__" and not dispatch.of_ufunc(ufunc):
        composite = COMPOSITES.get(ufunc.__name__) if dispatch.is_scipys(ufunc) and not kwargs else None
        return composite(*map(operand, args)) if composite and len(args) == ufunc.nin else NotImplemented
    count = ufunc.nin if method in ("__call__", "outer") else 1
    if method == "__call__" and len(args) > count:
        args, kwargs = args[:count], kwargs | {"out": args[count:]}
    if "out" in kwargs:
        kwargs = kwargs | {"out": _into(kwargs["out"])}
    return getattr(ufunc, method)(*map(as_operand, args[:count]), *args[count:], **kwargs)


def served(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
    """The result, or NotImplemented if the function is to be followed or run as it is."""
    tensors, owner = tensors_in((args, kwargs)), getattr(f, "__self__", None)
    if not tensors:
        return NotImplemented
    if isinstance(f, np.ufunc) or isinstance(owner, np.ufunc):
        return _of_ufunc(owner or f, f.__name__ if owner else "__call__", args, kwargs)
    target = dispatch.written(f, args, kwargs)
    writes_to_tensor = isinstance(target, Tensor) or isinstance(kwargs.get("out"), Tensor)
    if not writes_to_tensor and not any(x.spec.has_derivative or is_live(x) for x in tensors):
        return f(*mapped(like_numpy, args), **mapped(like_numpy, kwargs))
    if owner is not None:
        x = promoted(owner) if f.__name__ in ("fill", "put") else operand(owner)
        return call(attribute_of(x, f.__name__), *args, **kwargs)
    args, kwargs = mapped(lambda x: promoted(x) if x is target or x is kwargs.get("out") else x, (args, kwargs))
    try:
        return dispatch.by_ours(f, args, kwargs)
    except NotImplementedError:  # an option that ours lacks
        return NotImplemented
