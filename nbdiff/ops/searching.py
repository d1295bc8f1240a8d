"""Sorting, searching and sets."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, TensorLike, from_array, operand
from nbdiff.kernels import sorting
from nbdiff.kernels.toolkit.rule_helpers import cast, common_dtype, dense, move_axis
from nbdiff.ops.arguments import numpy_function, one_axis, shaping, tensor
from nbdiff.ops.creation import full_like
from nbdiff.ops.indexing import take_along_axis, true_positions
from nbdiff.ops.shapes import ravel
from nbdiff.tuning import SELECTED_LENGTH, SELECTED_RANKS


def along(a: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """An array and one of its axes. None stands for the only axis of the flattened array."""
    a = tensor(a)
    if axis is None or not a.ndim:
        a = ravel(a)
    return a, one_axis(axis or 0, a.ndim)


@numpy_function()
def argsort(
    a: TensorLike,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    """The positions that sort an array. The sort is always stable, and NaN counts as largest."""
    a, axis = along(a, axis)
    rows = move_axis(a, axis, -1)
    if not descending:
        return move_axis(ops.argsort(rows), -1, axis)
    from_the_end = ops.argsort(rows[..., ::-1])[..., ::-1]  # reversed twice, so that equal elements keep their order
    return move_axis(a.shape[axis] - 1 - from_the_end, -1, axis)


@numpy_function()
def sort(
    a: TensorLike,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    """A sorted copy. Equal elements keep their order, and each gets the gradient of the place where it lands."""
    a, axis = along(a, axis)
    rows = move_axis(a, axis, -1)
    rows = rows[..., ::-1] if descending else rows
    needs_order = rows.spec.is_complex or (rows.spec.has_derivative and current() is not EAGER)
    ordered = sorting.sort_with_order(rows)[0] if needs_order else sorting.sort(rows)
    return dense(move_axis(ordered[..., ::-1] if descending else ordered, -1, axis))


def positions_of_ranks(rows: Tensor, ranks: Tensor) -> Tensor:
    """`argsort(rows)[..., ranks]`, for a vector of ranks."""
    if rows.shape[-1] < SELECTED_LENGTH or len(ranks) > SELECTED_RANKS or rows.spec.is_complex:
        return ops.argsort(rows).take(ranks, -1)
    return sorting.positions_of_ranks(rows, ranks)


@numpy_function()
def argpartition(a: TensorLike, kth: int | Sequence[int], axis: int | None = -1, kind: str = "introselect") -> Tensor:
    """The positions that `partition` takes its elements from."""
    a, axis = along(a, axis)
    if not all(-a.shape[axis] <= operator.index(k) < a.shape[axis] for k in np.ravel(kth)) and a.size:
        raise ValueError(f"kth={kth} is out of bounds for an axis of size {a.shape[axis]}")
    if np.size(kth) != 1 or not a.size or a.spec.is_complex:
        return argsort(a, axis)
    rows = move_axis(a, axis, -1)
    pivot = positions_of_ranks(rows, ops.iota(size=1) + int(np.ravel(kth)[0]) % rows.shape[-1])[..., 0]
    return move_axis(sorting.order_around(rows, pivot), -1, axis)


@numpy_function()
def partition(a: TensorLike, kth: int | Sequence[int], axis: int | None = -1, kind: str = "introselect") -> Tensor:
    """A copy with element `kth` where sorting would put it, none larger before it, and none smaller after it."""
    a, axis = along(a, axis)
    return take_along_axis(a, argpartition(a, kth, axis), axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@numpy_function()
def top_k(a: TensorLike, k: int, /, *, axis: int = -1, mode: str = "largest") -> TopK:
    """The `values` and `indices` of the `k` largest or "smallest" elements, in order. NaN counts as largest.

    Of equal elements, the first comes first.
    """
    if mode not in ("largest", "smallest"):
        raise ValueError(f'`mode` must be "largest" or "smallest", not {mode!r}')
    a = tensor(a)
    rows, k = move_axis(a, axis := one_axis(axis, a.ndim), -1), operator.index(k)
    if not 0 <= k <= (n := rows.shape[-1]):
        raise ValueError(f"k={k} is out of bounds for an axis of size {n}")
    if not k or n < SELECTED_LENGTH or not a.size:
        order = argsort(rows, descending=mode == "largest")[..., :k]
    else:
        is_top = mode == "largest"  # then the rows are reversed, so that the first of equal elements ranks highest
        chosen = argpartition(rows[..., ::-1], n - k)[..., n - k :] if is_top else argpartition(rows, k - 1)[..., :k]
        chosen = sort(n - 1 - chosen if is_top else chosen)
        order = take_along_axis(chosen, argsort(take_along_axis(rows, chosen, -1), descending=is_top), -1)
    order = dense(move_axis(order, -1, axis))
    return TopK(take_along_axis(a, order, axis), order)


@numpy_function()
def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Where each of `v` would go in the sorted vector `a`."""
    a, v = tensor(a), tensor(v)
    if a.ndim != 1:
        raise ValueError(f"searchsorted searches a vector, not an array of shape {a.shape}")
    if side not in ("left", "right"):
        raise ValueError(f'`side` must be "left" or "right", not {side!r}')
    dtype = np.promote_types(a.dtype, v.dtype)
    table = cast(a if sorter is None else a[sorter], dtype)
    return ops.reshape(ops.searchsorted(table, cast(ravel(v), dtype), right=side == "right"), shape=v.shape)


@numpy_function()
def isin(element: TensorLike, test_elements: TensorLike, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Which elements are among `test_elements`."""
    element, tests = tensor(element), tensor(test_elements)
    if not tests.size:
        return full_like(element, invert, bool)
    table = sort(cast(tests, common_dtype(element.spec, tests.spec)), None)
    nearest = table.take(searchsorted(table, element), mode="clip")
    return nearest != element if invert else nearest == element


@numpy_function()
def nonzero(a: TensorLike) -> tuple[Tensor, ...]:
    """The positions of the nonzero elements, one array per axis. It cannot be traced."""
    a = tensor(a)
    if not a.ndim:
        raise ValueError("nonzero needs an array of at least 1 dimension")
    return tuple(true_positions(a))


@numpy_function()
def flatnonzero(a: TensorLike) -> Tensor:
    """The positions of the nonzero elements in the flattened array. It cannot be traced."""
    return from_array(np.flatnonzero(shaping(tensor(a) != 0, "a mask")))


@numpy_function()
def argwhere(a: TensorLike) -> Tensor:
    """The positions of the nonzero elements, one row each. It cannot be traced."""
    return from_array(np.argwhere(shaping(tensor(a) != 0, "a mask")))


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _distinct(x: TensorLike, axis: int | None = None, equal_nan: bool = False) -> UniqueAll:
    _, *positions = np.unique(shaping(x, "the array"), True, True, True, axis, equal_nan=equal_nan)
    first, inverse, counts = map(from_array, positions)
    return UniqueAll(operand(x).take(first, axis), first, inverse, counts)


@numpy_function()
def unique(
    ar: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct values in order. The gradient goes to the first occurrence of each. It cannot be traced."""
    values, *others = _distinct(ar, axis, equal_nan)
    wanted = [x for x, flag in zip(others, (return_index, return_inverse, return_counts)) if flag]
    return (values, *wanted) if wanted else values


@numpy_function()
def unique_all(x: TensorLike, /) -> UniqueAll:
    """`unique` with all its results. Each NaN is distinct."""
    return _distinct(x)


@numpy_function()
def unique_counts(x: TensorLike, /) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    found = _distinct(x)
    return UniqueCounts(found.values, found.counts)


@numpy_function()
def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = _distinct(x)
    return UniqueInverse(found.values, found.inverse_indices)


@numpy_function()
def unique_values(x: TensorLike, /) -> Tensor:
    """The `values` of `unique_all`."""
    return _distinct(x).values
