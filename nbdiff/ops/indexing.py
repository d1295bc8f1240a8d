"""NumPy's indexing, for reading and writing: a window, then a gather or scatter for the arrays in the index."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbdiff.core.aliasing import consume, view, view_links, write
from nbdiff.core.op import Op, ops
from nbdiff.core.parts import is_small_share
from nbdiff.core.recorder import current
from nbdiff.core.spec import BOOL, INT64, Shape
from nbdiff.core.tensor import Tensor, TensorLike, from_array, is_concrete, literal, operand, snapshot, to_array
from nbdiff.core.variable import Variable
from nbdiff.kernels.slicing import WindowIndex
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.ops.arguments import numpy_function, one_axis, shaping, tensor
from nbdiff.ops.masked import MaskedPart


@dataclass(slots=True)
class _Index:
    window: WindowIndex
    arrays: list[Tensor]
    axes: list[int]  # the axes of the window that the arrays index
    adjacent: bool  # if not, NumPy puts the picked axes first


def _span(entry: slice, extent: int) -> range:
    span = range(extent)[entry]
    return span if len(span) > 1 else range(span.start, span.start + 1) if span else range(0)


def _position(entry: int, axis: int, extent: int) -> int:
    if not -extent <= entry < extent:
        raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {extent}")
    return entry % extent


def index_array(entry: Any) -> Tensor:
    """Indices as a tensor. An empty list counts as integers."""
    array = operand(entry, borrow=True)
    return cast(array, INT64) if isinstance(entry, list | tuple) and not array.size else array


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or type(entry) in (slice, int):
        return entry
    if isinstance(entry, np.integer):
        return operator.index(entry)
    array = index_array(entry) if not isinstance(entry, str | float) else None
    if array is None or array.spec.real_floating:
        raise IndexError("only integers, slices, `...`, None and integer or boolean arrays are valid indices")
    return array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype.kind == "b"


def true_positions(mask: Tensor) -> list[Tensor]:
    return [from_array(positions) for positions in np.atleast_1d(shaping(cast(mask, BOOL), "a mask")).nonzero()]


def _window(entries: Sequence[Any], shape: Shape) -> WindowIndex | None:
    """The window for an index of plain integers, slices, None and `...`. For any other, None."""
    window: list[Any] = []
    axis, ndim = 0, len(shape)
    for entry in entries:
        if entry is None:
            window.append(None)
        elif entry is ...:
            skipped = ndim - sum([x is not None and x is not ... for x in entries])
            is_basic = all([x is None or x is ... or type(x) in (slice, int) for x in entries])
            if not is_basic or skipped < 0 or sum([x is ... for x in entries]) > 1:
                return None
            window += map(range, shape[axis : axis + skipped])
            axis += skipped
        elif axis == ndim or type(entry) not in (slice, int):
            return None
        else:
            window.append(_span(entry, shape[axis]) if type(entry) is slice else _position(entry, axis, shape[axis]))
            axis += 1
    return (*window, *map(range, shape[axis:]))


def _parse(key: Any, shape: Shape) -> _Index:
    given = key if isinstance(key, tuple) else (key,)
    if (window := _window(given, shape)) is not None:
        return _Index(window, [], [], True)
    entries = [_entry(entry) for entry in given]
    widths = [x.ndim if _is_mask(x) else int(x is not None and x is not ...) for x in entries]  # in axes of the array
    if (taken := sum(widths)) > len(shape):
        raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional, but {taken} were indexed")
    if sum([entry is ... for entry in entries]) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if not any([isinstance(entry, Tensor) for entry in entries]):
        return _parse(tuple(entries), shape)
    # The window keeps whole the axes that arrays index. Beside an array, an integer counts as one.
    basic: list[Any] = []
    arrays: list[Tensor] = []
    axes: list[int] = []
    places, axis = [], 0
    for place, (entry, width) in enumerate(zip(entries, widths)):
        width = len(shape) - taken if entry is ... else width
        if entry is None or type(entry) is slice:
            basic.append(entry)
        elif entry is ...:
            basic += [slice(None)] * width
        else:
            found = _as_arrays(entry, axis, shape[axis : axis + width])
            arrays += found
            axes += range(len(basic), len(basic) + len(found))
            basic += [slice(None)] * width or [None]
            places.append(place)
        axis += width
    return _Index(_parse(tuple(basic), shape).window, arrays, axes, places[-1] - places[0] < len(places))


def _as_arrays(entry: Tensor | int, axis: int, covered: Shape) -> list[Tensor]:
    if isinstance(entry, int):
        return [literal(_position(entry, axis, covered[0]))]
    if not _is_mask(entry):
        return [entry]
    if any(n not in (0, m) for n, m in zip(entry.shape, covered)):  # as in NumPy, an empty axis fits any
        raise IndexError(f"a boolean index of shape {entry.shape} does not match axes of sizes {covered}")
    return true_positions(entry)


def _element(window: Sequence[Any]) -> list[Tensor]:
    """Eagerly, one element's position as operands, so that a loop over elements needs one plan and not one each."""
    for entry in window:
        if type(entry) is not int:
            return []
    return [] if current().tracer else [literal(entry) for entry in window]


def _arranged(x: Tensor, index: _Index) -> tuple[Tensor, list[Tensor], int]:
    """A view of `x`, arrays that index adjacent axes of it, and the first of those axes."""
    is_whole = index.window == tuple(map(range, x.shape))
    if not (is_whole and index.adjacent) and (direct := _as_arrays_alone(x, index)):
        return x, *direct
    if not is_whole:
        x = view(ops.window, x, index=index.window)
    if index.adjacent:
        return x, index.arrays, index.axes[0]
    others = (axis for axis in range(x.ndim) if axis not in index.axes)
    return view(ops.transpose, x, axes=(*index.axes, *others)), index.arrays, 0


def _as_arrays_alone(x: Tensor, index: _Index) -> tuple[list[Tensor], int] | None:
    """For a small part, the slices as arrays too. Going through a view would cost the whole of that."""
    spans = [span for span in index.window if isinstance(span, range)]
    free = [axis for axis in range(len(spans)) if axis not in index.axes]
    size = math.prod(len(spans[axis]) for axis in free) * math.prod(array.size for array in index.arrays)
    if len(spans) != len(index.window) or not size or not is_small_share(size * x.dtype.itemsize, x.spec.nbytes):
        return None
    touched = [axis for axis, span in enumerate(spans) if axis in index.axes or span != range(x.shape[axis])]
    first = touched[0] if index.adjacent else 0
    before = [axis for axis in free if first <= axis < index.axes[0]] if index.adjacent else []
    after = [axis for axis in free if first <= axis <= touched[-1] and axis not in before]
    picked = max(array.ndim for array in index.arrays)
    arrays = {axis: reshape(array, array.shape + (1,) * len(after)) for axis, array in zip(index.axes, index.arrays)}
    for place, axis in (*enumerate(reversed(after)), *enumerate(reversed(before), len(after) + picked)):
        span = spans[axis]
        arrays[axis] = reshape(ops.iota(size=len(span)) * span.step + span.start, (len(span), *(1,) * place))
    return [arrays[axis] for axis in sorted(arrays)], first


def get_item(x: Tensor, key: Any) -> Tensor:
    shape = x.spec.shape
    if len(shape) == 1 and type(key) is slice:  # the commonest keys go the short way
        if (links := view_links(x)) and links.slices_are_copies:
            return ops.window(x, index=(_span(key, shape[0]),))
        return view(ops.window, x, index=(_span(key, shape[0]),))
    if len(shape) == 1 and type(key) is int and current().tracer is None:
        return ops.gather(x, literal(_position(key, 0, shape[0])), axis=0)
    if type(key) is Tensor and key.spec.dtype.kind == "i":
        return ops.gather(x, key, axis=0)
    if type(key) is Tensor and _is_mask(key) and not is_concrete(key) and key.ndim and key.shape == shape[: key.ndim]:
        return MaskedPart(x, key)
    index = _parse(key, shape)
    if index.arrays:
        table, arrays, axis = _arranged(x, index)
        return ops.gather(table, *arrays, axis=axis)
    if position := _element(index.window):
        return ops.gather(x, *position, axis=0)
    return view(ops.window, x, index=index.window)


def _values(value: Any, x: Tensor, ndim: int) -> Tensor:
    values = (
        from_array(to_array(value, x.dtype))
        if type(value) in (int, float, bool, complex)
        else cast(operand(value), x.dtype)
    )
    spare = values.shape[: max(0, values.ndim - ndim)]
    return reshape(values, values.shape[len(spare) :]) if set(spare) == {1} else snapshot(values)


def _fill_masked(x: Tensor, entries: list[Any], value: Any) -> bool:
    """Write one value through an index whose only array is a mask. No shape depends on the mask, so this traces."""
    arrays = [place for place, entry in enumerate(entries) if isinstance(entry, Tensor)]
    if len(arrays) != 1 or not _is_mask(mask := entries[arrays[0]]) or operand(value, borrow=True).ndim:
        return False
    before, after = entries[: arrays[0]], entries[arrays[0] + 1 :]
    if not mask.ndim and len(entries) > 1:
        return False
    window = _parse((*before, *[slice(None)] * mask.ndim, *after), x.shape).window
    target = x if window == tuple(map(range, x.shape)) else view(ops.window, x, index=window)
    if any(entry is ... for entry in before):
        axis = target.ndim - mask.ndim - sum(type(entry) is not int for entry in after)
    else:
        axis = sum(type(entry) is not int for entry in before)
    if mask.shape != target.shape[axis : axis + mask.ndim]:
        return False
    values, mask = _values(value, x, 0), snapshot(reshape(mask, mask.shape + (1,) * (target.ndim - axis - mask.ndim)))
    write(target, lambda old: ops.where(mask, values, old))
    return True


def add_at(x: Tensor, key: Any, value: Any) -> None:
    """`x[key] += value`, except that repeated positions add up."""
    index = _parse(key, x.shape)
    if not index.arrays:
        return set_item(x, key, get_item(x, key) + value)
    return _scatter(ops.scatter_add, x, index, value)


def _scatter(op: Op, x: Tensor, index: _Index, value: Any) -> None:
    target, arrays, axis = _arranged(x, replace(index, arrays=[snapshot(array) for array in index.arrays]))
    values = _values(value, x, target.ndim - len(arrays) + max(array.ndim for array in arrays))
    write(target, lambda old: consume(op, old, values, *arrays, axis=axis))


def set_item(x: Tensor, key: Any, value: Any) -> None:
    if isinstance(value, MaskedPart) and value.fits(x, key):
        return write(x, lambda old: ops.where(value.condition(), cast(value.whole, x.dtype), old))
    if type(key) not in (int, slice):
        key = tuple(map(_entry, key if isinstance(key, tuple) else (key,)))
        if _fill_masked(x, list(key), value):
            return None
    index = _parse(key, x.shape)
    if not index.arrays:
        links = view_links(value) if isinstance(value, Tensor) else None
        if links and links.base is x and links.plan.params.get("index") == index.window and not isinstance(x, Variable):
            return None  # the second half of `x[i] += v`, whose first half has already written through
        values = _values(value, x, sum(not isinstance(entry, int) for entry in index.window))
        if position := _element(index.window):
            return write(x, lambda old: consume(ops.scatter_set, old, values, *position, axis=0))
        return write(x, lambda old: consume(ops.window_set, old, values, index=index.window))
    return _scatter(ops.scatter_set, x, index, value)


@numpy_function()
def take(a: TensorLike, indices: TensorLike, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """Elements along an axis, or of the flattened array. Repeated indices add their gradients."""
    a = a if type(a) is Tensor else operand(a, borrow=True)
    if axis is None:
        a, axis = reshape(a, (a.size,)), 0
    indices = index_array(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"take needs integer indices, not {indices.dtype}")
    axis = one_axis(axis, a.ndim)
    if mode != "raise":
        if mode not in ("wrap", "clip"):
            raise ValueError(f'`mode` must be "raise", "wrap" or "clip", not {mode!r}')
        indices = cast(indices, INT64)
        indices = indices % a.shape[axis] if mode == "wrap" else indices.clip(0, a.shape[axis] - 1)
    return ops.gather(a, indices, axis=axis)


@numpy_function()
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """For each position in the other axes, the elements at that position's own indices."""
    arr, indices = tensor(arr), index_array(indices)
    if axis is None:
        arr, axis = reshape(arr, (arr.size,)), 0
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    axis = one_axis(axis, arr.ndim)
    grid = [
        indices if i == axis else reshape(ops.iota(size=n), (n, *(1,) * (arr.ndim - 1 - i)))
        for i, n in enumerate(arr.shape)
    ]
    return ops.gather(arr, *grid, axis=0)
