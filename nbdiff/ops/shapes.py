"""Rearranging and joining arrays."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from nbdiff.core.aliasing import freeze, view, view_links
from nbdiff.core.op import ops
from nbdiff.core.spec import Shape, dense_strides, supported
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import cast, check_fits, common_dtype
from nbdiff.kernels.views import strides_after
from nbdiff.ops.arguments import Axes, all_axes, as_shape, numpy_function, one_axis, tensor


def _strides(a: Tensor) -> Shape:
    """The strides that NumPy's array would have, which decide whether a reshape is a view. Each view keeps its own."""
    unknown = []
    while (links := view_links(a)) is not None and links.strides is None:
        unknown.append(links)
        a = links.base
    strides = links.strides if links is not None and links.strides is not None else dense_strides(a.shape)
    for links in reversed(unknown):
        strides = links.strides = strides_after(links.plan, strides) or dense_strides(links.plan.results[0].shape)
    return strides


def _in_c_order(a: Tensor, order: str) -> Tensor:
    if order not in ("C", "F"):
        raise ValueError(f'a tensor has no memory order of its own: `order` must be "C" or "F", not {order!r}')
    return a if order == "C" else transpose(a)


@numpy_function()
def reshape(a: TensorLike, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in a new shape, read in order "C" or "F". One extent may be -1."""
    a, shape = tensor(a), as_shape(shape)
    if order != "C":
        return transpose(reshape(_in_c_order(a, order), shape[::-1], copy=copy))
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0 and a.size % known == 0:
        shape = tuple(a.size // known if extent == -1 else extent for extent in shape)
    if copy or (view_links(a) and strides_after(ops.reshape.plan([a], {"shape": shape}), _strides(a)) is None):
        if copy is False:
            raise ValueError(f"reshaping this view to {shape} needs a copy")
        return ops.reshape(a, shape=shape)  # NumPy would copy, so writes must not go through
    return view(ops.reshape, a, shape=shape)


@numpy_function()
def ravel(a: TensorLike, order: str = "C") -> Tensor:
    """The elements in one dimension: a view if they are contiguous."""
    a = _in_c_order(tensor(a), order)
    contiguous = all(n == 1 or s == d for n, s, d in zip(a.shape, _strides(a), dense_strides(a.shape)))
    return reshape(a, a.size, copy=None if contiguous else True)


@numpy_function("permute_dims")
def transpose(a: TensorLike, axes: Any = None) -> Tensor:
    """Permute the axes, or reverse them."""
    a = tensor(a)
    axes = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return view(ops.transpose, a, axes=axes)


@numpy_function()
def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    a = tensor(a)
    axes, first, second = list(range(a.ndim)), one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return view(ops.transpose, a, axes=tuple(axes))


@numpy_function()
def moveaxis(a: TensorLike, source: Any, destination: Any) -> Tensor:
    """Move axes to new positions. The others keep their order."""
    a = tensor(a)
    source, destination = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    axes = [axis for axis in range(a.ndim) if axis not in source]
    for position, axis in sorted(zip(destination, source, strict=True)):
        axes.insert(position, axis)
    return transpose(a, axes)


@numpy_function()
def expand_dims(a: TensorLike, axis: int | tuple[int, ...] = 0) -> Tensor:
    """Insert axes of extent 1."""
    a = tensor(a)
    ndim, extents = a.ndim + len(as_shape(axis)), iter(a.shape)
    added = all_axes(axis, ndim)
    return reshape(a, [1 if i in added else next(extents) for i in range(ndim)])


@numpy_function()
def squeeze(a: TensorLike, axis: Axes = None) -> Tensor:
    """Remove axes of extent 1."""
    a = tensor(a)
    axes = all_axes(axis, a.ndim)
    if axis is not None and any(a.shape[i] != 1 for i in axes):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return reshape(a, [extent for i, extent in enumerate(a.shape) if extent != 1 or i not in axes])


@numpy_function()
def flip(m: TensorLike, axis: Axes = None) -> Tensor:
    """Reverse the order along some axes."""
    m = tensor(m)
    axes = all_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@numpy_function()
def broadcast_to(array: Any, shape: Any) -> Tensor:
    """A read-only view that repeats the array."""
    result = view(ops.broadcast_to, tensor(array), shape=as_shape(shape))
    return freeze(result, "it is the result of broadcast_to")


@numpy_function("concat")
def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join arrays along an existing axis."""
    parts = [operand(part, borrow=True) for part in arrays]
    if not parts:
        raise ValueError("need at least one array to concatenate")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    dtype = common_dtype(*{part.spec for part in parts}) if dtype is None else supported(dtype)
    return ops.concatenate(*(cast(part, dtype) for part in parts), axis=one_axis(axis, parts[0].ndim))


@numpy_function()
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join arrays of one shape along a new axis. Python scalars among them do not widen the others."""
    parts = [operand(part) for part in arrays]
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"stack needs one or more arrays of the same shape, not {[part.shape for part in parts]}")
    axis, shape = one_axis(axis, parts[0].ndim + 1), parts[0].shape
    dtype = common_dtype(*{part.spec for part in parts}) if dtype is None else dtype
    for part in parts:
        check_fits(part, np.dtype(dtype))
    layers = [ops.reshape(part, shape=(*shape[:axis], 1, *shape[axis:])) for part in parts]
    return concatenate(layers, axis, dtype=dtype)
