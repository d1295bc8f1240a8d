"""Tensors as followed code sees them: as ndarrays, NumPy scalars and floats."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbdiff.core.aliasing import lineage, view_links
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, concrete, from_array, is_concrete, value_of
from nbdiff.kernels.views import NumPyView
from nbdiff.ops.arguments import functions
from nbdiff.ops.creation import asarray

_SEARCHED = frozenset([list, tuple, dict, slice])
_arrays_without_axes: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def mapped(f: Callable[[Any], Any], tree: Any) -> Any:
    """Over lists, tuples, dicts and slices. One in which nothing changes stays the same object."""
    if (kind := type(tree)) not in _SEARCHED:
        return f(tree)
    old = tree.values() if kind is dict else (tree.start, tree.stop, tree.step) if kind is slice else tree
    new = [mapped(f, x) for x in old]
    if all(x is y for x, y in zip(old, new)):
        return tree
    return dict(zip(tree, new)) if kind is dict else slice(*new) if kind is slice else kind(new)


def tensors_in(tree: Any, depth: int = 8) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree).__module__ == "nbdiff.sparse":  # by name, so that the package need not be loaded
        return [tree.data]
    if type(tree) is np.ndarray and tree.dtype == object:
        return tensors_in(tree.ravel().tolist(), depth - 1)
    if not depth or not isinstance(tree, list | tuple | dict):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    return [y for x in items if type(x) not in (int, float, str) for y in tensors_in(x, depth - 1)]


def is_live(x: Tensor) -> bool:
    """Whether its values are unknown, or something would be lost if NumPy had them."""
    return (
        not is_concrete(value := value_of(x))
        or current().tracks(value)
        or (current().tracer is not None and x.spec.has_derivative)
    )


def known(x: Tensor) -> np.ndarray:
    """The elements. Those of traced flags and integers are assumed: see `Tracer.assume`."""
    return concrete(value_of(x), "code that from_python does not follow")


def like_numpy(x: Any) -> Any:
    """A tensor of integers or flags as NumPy's own."""
    return known(x)[()] if isinstance(x, Tensor) and not x.spec.has_derivative else x


def as_array(x: Tensor) -> Tensor:
    """Mark a tensor as what `np.asarray` gives. Any other without axes stands for a scalar."""
    if not x.ndim:
        _arrays_without_axes[id(x)] = x
    return x


def as_python(x: Tensor) -> Any:
    """One element as a Python number, which does not widen float32."""
    if x.size != 1:
        raise TypeError(f"only an array of one element converts to a Python scalar, not one of shape {x.shape}")
    if not x.spec.has_derivative:
        return known(x).item()
    return ops.weaken(asarray(x.reshape(()), complex if x.spec.is_complex else float))


def kind_of(x: Tensor) -> type:
    return type(stand_in(x))


def stand_in(x: Any) -> Any:
    """What NumPy would have in place of a tensor. Only its type, shape and dtype mean anything."""
    if not isinstance(x, Tensor):
        return x
    if x.spec.weak:
        return x.dtype.type(0).item()
    return np.empty(x.shape, x.dtype) if x.ndim or id(x) in _arrays_without_axes else x.dtype.type(0)


def laid_out(x: Tensor) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The tensor that owns the memory, a stand-in for that, and the same view of the stand-in as `x` is."""
    owner, plans = lineage(x)
    whole = part = np.empty(owner.shape, owner.dtype)
    for plan in plans:
        op = plan.op
        part = (
            op.viewer(from_array(part).spec, **plan.params)(part)
            if isinstance(op, NumPyView)
            else getattr(part, op.name)
        )
    return owner, whole, part


def _to_list(x: Tensor) -> Any:
    return [_to_list(row) for row in x] if x.ndim else as_python(x)


def _view(x: Tensor, dtype: Any = None, type: type | None = None) -> Tensor:
    if not all(y is None or y is np.ndarray or y == x.dtype for y in (dtype, type)):
        raise TypeError(f"from_python cannot view a tensor as {type or dtype}")
    return x[...]


def _astype(
    x: Tensor, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
) -> Tensor:
    np.empty(0, x.dtype).astype(dtype, casting=casting)  # type: ignore[call-overload]  # which raises if it must
    result = functions["astype"](x, dtype, copy=copy)
    return as_array(result) if kind_of(x) is np.ndarray else result


_METHODS: dict[str, Callable[..., Any]] = {
    "item": lambda x, *index: as_python(x if not index else x.flat[index[0]] if len(index) == 1 else x[index]),
    "tolist": _to_list,
    "view": _view,
    "compress": lambda x, condition, axis=None: functions["take"](x, np.flatnonzero(like_numpy(condition)), axis),
    "astype": _astype,
    "copy": lambda x, order="C": as_array(x.copy()) if kind_of(x) is np.ndarray else x.copy(),
    "__float__": as_python,
    "__array__": lambda x, dtype=None, copy=None: functions["astype"](x, dtype or x.dtype, copy=bool(copy)),
    "__array_wrap__": lambda x, result, *_: result,
    "setflags": lambda x, **_: None,
    "is_integer": lambda x: bool(x == ops.floor(x)),
}
_AS_FUNCTIONS = "all any argmax argmin clip cumprod cumsum dot max mean min prod round std sum take trace var".split()


def attribute_of(x: Tensor, name: str) -> Any:
    if name in _METHODS:
        return partial(_METHODS[name], x)
    if name in _AS_FUNCTIONS:  # which take all of NumPy's arguments
        return partial(getattr(np, name), x)
    if name in ("flags", "strides"):
        return getattr(laid_out(x)[2], name)
    if name == "base":
        return lineage(x)[0] if view_links(x) else None
    if name == "__class__":
        return kind_of(x)
    return getattr(x, name)
