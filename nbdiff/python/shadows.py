"""ndarrays that followed code writes tensors into.

An ndarray cannot hold a derivative. So at the first such write a Tensor, its *shadow*, takes over the memory's content.
From then on, followed code gets a view of that in place of any view of the memory. The ndarray is filled with NaN
meanwhile, so that code which we do not follow cannot compute with old numbers unnoticed.
"""

from __future__ import annotations

import gc
import math
import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.aliasing import freeze
from nbdiff.core.errors import warn
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, fill_array, is_concrete, operand, snapshot
from nbdiff.ops.shapes import broadcast_to
from nbdiff.transforms.structures import flatten


class _Shadow(NamedTuple):
    owner: weakref.ref[np.ndarray]
    tensor: Tensor  # with its axes in the order of the memory
    before: np.ndarray


_shadows: ContextVar[dict[int, _Shadow] | None] = ContextVar("nbdiff_shadows", default=None)
active = _shadows.get


def _owner(array: np.ndarray) -> np.ndarray:
    base: Any = array
    while (base := getattr(base, "base", None)) is not None:
        array = base if isinstance(base, np.ndarray) else array
    return array


def _order(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _in_memory_order(array: np.ndarray) -> np.ndarray:
    return array.view(np.ndarray).transpose(_order(array))


def _sliced(whole: Tensor, start: int, array: np.ndarray) -> Tensor | None:
    """The array as slices of `whole` in some order, if it is that. It starts at the flat position `start`."""
    spans = [range(at, at + 1) for at in map(int, np.unravel_index(start, whole.shape))]
    strides, axes = [math.prod(whole.shape[k + 1 :]) * array.itemsize for k in range(whole.ndim)], []
    for extent, stride in zip(array.shape, array.strides):
        if extent > 1 and stride:
            k = next((k for k, own in enumerate(strides) if stride % own == 0 and whole.shape[k] > 1), None)
            if k is None or k in axes:
                return None
            spans[k] = range(spans[k].start, spans[k].start + extent * (step := stride // strides[k]), step)
            if not 0 <= spans[k][-1] < whole.shape[k]:
                return None
            axes.append(k)
    part = whole[tuple(slice(x.start, x.stop if x.stop >= 0 else None, x.step) for x in spans)] if spans else whole
    ordered = part.transpose([*axes, *(k for k in range(whole.ndim) if k not in axes)])
    found = ordered.reshape([extent if stride else 1 for extent, stride in zip(array.shape, array.strides)])
    return found if found.shape == array.shape else broadcast_to(found, array.shape)


def _view_of(shadow: Tensor, owner: np.ndarray, array: np.ndarray) -> Tensor:
    if not array.size or (array is owner and not array.ndim):
        return shadow if array.size else operand(array)
    if array.dtype == owner.dtype:
        start, flat = (array.ctypes.data - owner.ctypes.data) // array.itemsize, shadow.reshape(-1)
        if (found := _sliced(shadow, start, array)) is not None or (found := _sliced(flat, start, array)) is not None:
            return found if array.flags.writeable else freeze(found, "so is the ndarray that it stands for")
        if (ordered := _in_memory_order(array)).flags.c_contiguous:
            return flat[start : start + array.size].reshape(ordered.shape).transpose(np.argsort(_order(array)))
    if array.dtype == shadow.real.dtype:
        start, is_imaginary = divmod((array.ctypes.data - owner.ctypes.data) // array.itemsize, 2)
        whole = np.ndarray(array.shape, owner.dtype, _in_memory_order(owner), start * owner.itemsize, array.strides)
        return getattr(_view_of(shadow, owner, whole), "imag" if is_imaginary else "real")
    raise TypeError(
        "from_python cannot follow this view of an ndarray that holds tensors. Take it after the first write."
    )


def is_shadowed(value: object) -> bool:
    return isinstance(value, np.ndarray) and id(_owner(value)) in (active() or ())


def is_held_elsewhere() -> bool:
    """Whether some ndarray with a shadow is still alive, now that the function has returned."""
    gc.collect(1)
    return bool(active())


def standing_for(value: Any) -> Any:
    """What followed code gets in place of a value."""
    if not (shadows := active()):
        return value
    if isinstance(value, np.ndarray) and (shadow := shadows.get(id(owner := _owner(value)))):
        return _view_of(shadow.tensor, owner, value)
    return standing_for(value.base).flat if isinstance(value, np.flatiter) and is_shadowed(value.base) else value


def with_shadows(result: Any, depth: int = 3) -> Any:
    """A function's result, with shadows in place of their ndarrays, also in the attributes of objects."""

    def of_leaf(leaf: Any) -> Any:
        state = leaf if isinstance(leaf, dict) else {} if callable(leaf) else getattr(leaf, "__dict__", {})
        for name, held in list(state.items()) if depth and not isinstance(leaf, ModuleType) else ():
            if (new := with_shadows(held, depth - 1)) is not held:
                state[name] = new
        return standing_for(leaf)

    leaves, structure = flatten(result)
    found = list(map(of_leaf, leaves))
    return result if all(map(operator.is_, found, leaves)) else structure.unflatten(found)


def each_anew(value: Any) -> Any:
    """An ndarray of floats as an iterator that notices if a shadow takes over during the loop."""
    if type(value) is not np.ndarray or value.ndim != 1 or value.dtype.kind not in "fc":
        return value
    return (standing_for(value)[i] for i in range(len(value)))


def promoted(array: Any) -> Any:
    """The Tensor to write to in place of an ndarray of floats. Anything else stays as it is."""
    if isinstance(array, np.flatiter):
        return promoted(array.base).flat
    shadows = active()
    if shadows is None or type(array) is not np.ndarray or array.dtype.kind not in "fc" or is_shadowed(array):
        return standing_for(array)
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    memory = _in_memory_order(owner := _owner(array))
    if not memory.flags.c_contiguous or owner.dtype.kind not in "fc":
        raise TypeError(
            "from_python cannot write a tensor into this ndarray, as it is a view of other memory. Copy it."
        )
    tensor, key = snapshot(operand(memory)), id(owner)
    shadows[key] = _Shadow(weakref.ref(owner, lambda _: shadows.pop(key, None)), tensor, memory.copy())
    memory[...] = math.nan
    return standing_for(array)


@contextmanager
def shadowing() -> Iterator[None]:
    """Afterwards, an ndarray that somebody still holds has its shadow's values."""
    outer = active()
    token = _shadows.set(shadows := {} if outer is None else outer)
    earlier = set(shadows)
    try:
        yield
    finally:
        _shadows.reset(token)
        if shadows and outer is None:
            gc.collect(1)  # so that an array in a young cycle is not taken for one that somebody holds
        for key in shadows.keys() - earlier if outer is None or current().tracer else ():
            if (shadow := shadows.pop(key, None)) and (owner := shadow.owner()) is not None:
                _hand_back(owner, shadow.tensor, shadow.before)


def _hand_back(owner: np.ndarray, tensor: Tensor, before: np.ndarray) -> None:
    _in_memory_order(owner)[...] = before
    if is_concrete(tensor):
        fill_array(owner, snapshot(tensor.transpose(np.argsort(_order(owner)))))
    if not is_concrete(tensor) or current().tracks(tensor):
        fate = "has no derivative" if is_concrete(tensor) else "keeps its old values"
        warn(f"followed code wrote a tensor into an ndarray that outlives the call, and the ndarray {fate}")
