"""Building arrays out of others, and taking them apart."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import broadcast_shapes
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import broadcast
from nbdiff.ops.arguments import Axes, as_shape, numpy_function, one_axis, shaping, tensor
from nbdiff.ops.creation import array as new_array
from nbdiff.ops.creation import asarray
from nbdiff.ops.searching import along
from nbdiff.ops.shapes import broadcast_to, concatenate, flip, moveaxis, ravel, reshape


def part(a: Tensor, axis: int, start: int | None, stop: int | None = None) -> Tensor:
    """A slice along one axis."""
    return a[(*[slice(None)] * axis, slice(start, stop))]


def with_extent(a: Tensor, axis: int, extent: int) -> tuple[int, ...]:
    return *a.shape[:axis], extent, *a.shape[axis + 1 :]


def _at_least(ndim: int, a: TensorLike) -> Tensor:
    a = tensor(a)
    while a.ndim < ndim:
        a = a[..., None] if a.ndim == 2 else a[None]
    return a


def _each_at_least(ndim: int, arrays: tuple[Any, ...]) -> Any:
    return _at_least(ndim, arrays[0]) if len(arrays) == 1 else tuple(_at_least(ndim, a) for a in arrays)


@numpy_function()
def atleast_1d(*arys: TensorLike) -> Any:
    """Each array with at least one axis."""
    return _each_at_least(1, arys)


@numpy_function()
def atleast_2d(*arys: TensorLike) -> Any:
    """Each array with at least two axes. A vector becomes a row."""
    return _each_at_least(2, arys)


@numpy_function()
def atleast_3d(*arys: TensorLike) -> Any:
    """Each array with at least three axes. A matrix gets a last one."""
    return _each_at_least(3, arys)


@numpy_function()
def hstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Tensor:
    """Join along the second axis, or vectors end to end."""
    parts = [_at_least(1, a) for a in tup]
    return concatenate(parts, int(any(a.ndim > 1 for a in parts)), dtype=dtype)


@numpy_function()
def vstack(tup: Iterable[Any], *, dtype: DTypeLike | None = None) -> Tensor:
    """Join along the first axis, with vectors as rows."""
    return concatenate([_at_least(2, a) for a in tup], 0, dtype=dtype)


@numpy_function()
def dstack(tup: Iterable[Any]) -> Tensor:
    """Join along the third axis."""
    return concatenate([_at_least(3, a) for a in tup], 2)


@numpy_function()
def column_stack(tup: Iterable[Any]) -> Tensor:
    """Join along the second axis, with vectors as columns."""
    return concatenate([a if a.ndim > 1 else reshape(a, (a.size, 1)) for a in map(tensor, tup)], 1)


def _nesting(blocks: Any) -> int:
    depths = {_nesting(inner) for inner in blocks} if isinstance(blocks, list) else {-1}
    if len(depths) != 1:
        raise ValueError("block needs lists that are not empty and are nested equally deep")
    return depths.pop() + 1


@numpy_function()
def block(arrays: Any) -> Tensor:
    """Join nested lists of blocks: the innermost along the last axis, and so on outwards."""
    if not (depth := _nesting(arrays)):
        return asarray(arrays)
    parts = [block(inner) for inner in arrays]
    ndim = max(depth, *(a.ndim for a in parts))
    return concatenate([a[(None,) * (ndim - a.ndim)] for a in parts], -depth)


@numpy_function()
def append(arr: TensorLike, values: TensorLike, axis: int | None = None) -> Tensor:
    """Join two arrays along an axis, or flattened."""
    return concatenate([tensor(arr), tensor(values)], axis)


@numpy_function()
def delete(arr: TensorLike, obj: Any, axis: int | None = None) -> Tensor:
    """A copy without some positions along an axis."""
    arr, axis = along(arr, axis)
    positions = shaping(obj, "`obj`") if isinstance(obj, Tensor) else obj
    return arr.take(np.delete(np.arange(arr.shape[axis]), positions), axis)


@numpy_function()
def insert(arr: TensorLike, obj: Any, values: TensorLike, axis: int | None = None) -> Tensor:
    """A copy with values before some positions along an axis."""
    (arr, axis), values = (
        along(arr, axis),
        new_array(values, tensor(arr).dtype, ndmin=1 if axis is None else np.ndim(arr)),
    )
    positions = shaping(obj, "`obj`") if isinstance(obj, Tensor) else obj
    extent = arr.shape[axis]
    count = len(np.insert(np.empty(extent), positions, 0)) - extent
    if count == 1:  # one position takes any number of values
        values = values if isinstance(positions, slice) or np.ndim(positions) else moveaxis(values, 0, axis)
        count = values.shape[axis]
    order = np.insert(np.arange(extent), positions, np.arange(extent, extent + count))
    return concatenate([arr, broadcast(values, with_extent(arr, axis, count))], axis).take(order, axis)


@numpy_function()
def array_split(ary: TensorLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views between the given positions, or that many views of nearly equal length."""
    ary, cuts = tensor(ary), shaping(indices_or_sections, "`indices_or_sections`").tolist()
    axis = one_axis(axis, ary.ndim)
    if not isinstance(cuts, list):
        if (count := int(cuts)) <= 0:
            raise ValueError("the number of sections must be larger than 0")
        length, longer = divmod(ary.shape[axis], count)
        cuts = [i * length + min(i, longer) for i in range(1, count)]
    return [part(ary, axis, *span) for span in itertools.pairwise([0, *cuts, None])]


@numpy_function()
def split(ary: TensorLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views between the given positions, or that many views of equal length."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError("array split does not result in an equal division")
    return parts


@numpy_function()
def hsplit(ary: TensorLike, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the second axis, or the only one."""
    return split(ary, indices_or_sections, int(tensor(ary).ndim > 1))


@numpy_function()
def vsplit(ary: TensorLike, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the first axis."""
    return split(ary, indices_or_sections)


@numpy_function()
def dsplit(ary: TensorLike, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


@numpy_function()
def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The views at each position along an axis."""
    return tuple(moveaxis(x, axis, 0))


@numpy_function()
def fliplr(m: TensorLike) -> Tensor:
    """Reverse the second axis."""
    return flip(m, 1)


@numpy_function()
def flipud(m: TensorLike) -> Tensor:
    """Reverse the first axis."""
    return flip(m, 0)


@numpy_function()
def rot90(m: TensorLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of two axes towards the second."""
    m = tensor(m)
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = flip(m, second).swapaxes(first, second)
    return m


@numpy_function()
def rollaxis(a: TensorLike, axis: int, start: int = 0) -> Tensor:
    """Move an axis to just before the one that is now at `start`."""
    a = tensor(a)
    axis, start = one_axis(axis, a.ndim), start if start == a.ndim else one_axis(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


@numpy_function()
def roll(a: TensorLike, shift: Any, axis: Axes = None) -> Tensor:
    """Shift elements along axes. Those that leave at one end come back at the other."""
    a = asarray(a)
    if axis is None:
        return ops.reshape(roll(ravel(a), shift, 0), shape=a.shape)
    shifts = shift if isinstance(shift, tuple | list) or np.ndim(shift) else [shift]
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    for i, j in np.broadcast(range(len(shifts)), range(len(axes))):
        step, rolled = shifts[i], axes[j]
        if not isinstance(step, Tensor):
            a = ops.roll(a, shift=operator.index(step), axis=rolled)
        elif a.size:
            a = a.take(ops.iota(size=a.shape[rolled]) - step, rolled, mode="wrap")
    return a


@numpy_function()
def tile(A: Any, reps: Any) -> Tensor:
    """Copies of the whole array, `reps` times along each axis."""
    A, reps = tensor(A), as_shape(reps)
    pairs = list(zip((1,) * (A.ndim - len(reps)) + reps, (1,) * (len(reps) - A.ndim) + A.shape))
    spaced = reshape(A, [k for _, n in pairs for k in (1, n)])
    return ops.reshape(broadcast(spaced, tuple(itertools.chain(*pairs))), shape=tuple(r * n for r, n in pairs))


@numpy_function()
def repeat(a: TensorLike, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element several times in a row. The counts set the shape, so they must be known while tracing."""
    (a, axis), counts = along(a, axis), shaping(repeats, "`repeats`")
    if counts.size != 1 or counts.dtype.kind == "f" or counts.item() < 0:
        return a.take(np.repeat(np.arange(a.shape[axis]), counts if counts.size else 0), axis)
    count, spaced = int(counts.item()), a[(*[slice(None)] * (axis + 1), None)]
    copies = broadcast(spaced, with_extent(spaced, axis + 1, count))
    return ops.reshape(copies, shape=with_extent(a, axis, count * a.shape[axis]))


@numpy_function()
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Extend each axis at both ends. The modes are "constant", "edge", "reflect", "symmetric" and "wrap"."""
    array = asarray(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NotImplementedError(f"nbdiff's pad has no mode {mode!r}")
    if isinstance(pad_width, dict):
        by_axis = {one_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(shaping(pad_width, "`pad_width`"), (array.ndim, 2))
    if widths.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type")
    if (widths < 0).any():
        raise ValueError("`pad_width` cannot be negative")
    values = asarray(constant_values, array.dtype)
    for axis, width in enumerate(widths.tolist()):
        if any(width) and mode == "constant":
            fills = broadcast(values, (array.ndim, 2))[axis] if values.ndim else (values, values)
            head, tail = (broadcast(fill, with_extent(array, axis, n)) for fill, n in zip(fills, width))
            array = ops.concatenate(head, array, tail, axis=axis)
        elif any(width):
            array = array.take(np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return array


@numpy_function()
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    """The arrays in their common shape. Those that had another become read-only views."""
    arrays = [tensor(a) for a in args]
    shape = broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in arrays)


@numpy_function()
def meshgrid(*xi: TensorLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate arrays for the grid that some vectors span."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'`indexing` must be "xy" or "ij", not {indexing!r}')
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [reshape(x, [tensor(x).size if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(xi, axes)]
    grid = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(asarray, grid) if copy else grid)
