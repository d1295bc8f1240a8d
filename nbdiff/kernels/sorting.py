"""Sorting, selecting and searching along the last axis. Gradients come from gathering at the positions found."""

import math
from collections.abc import Sequence

import numpy as np

from nbdiff.core.op import Gradients, Params, ops
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit import numpy_routines
from nbdiff.kernels.toolkit.lapack import helper
from nbdiff.kernels.toolkit.opaque import Cores, Opaque, opaque
from nbdiff.kernels.toolkit.rule_helpers import reshape, zeros
from nbdiff.kernels.toolkit.scalar import kernel, select

_VECTOR: Cores = lambda n: [(n,)]
_SEARCHES = 256  # values that `searchsorted` bisects for at once
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples sample evenly, and in step with no period


@kernel
def _is_below(x: float, y: float) -> bool:
    """NumPy's order, with NaN last."""
    return (x < y) | ((y != y) & (x == x))


@kernel
def _precedes(x: complex, y: complex) -> bool:
    if isinstance(x, (np.complex64, complex)):  # NaN in the real part comes after NaN in the other
        x_rank, y_rank = 2 * np.isnan(x.real) + np.isnan(x.imag), 2 * np.isnan(y.real) + np.isnan(y.imag)
        if x_rank != y_rank:
            return x_rank < y_rank
        return _is_below(x.real, y.real) or (not _is_below(y.real, x.real) and _is_below(x.imag, y.imag))
    return _is_below(x, y)


def _positions(x: Spec) -> Spec:
    return make_spec(x.shape, INT64)


@helper
def _stable_order(x: np.ndarray, order: np.ndarray) -> None:
    """NumPy's quickest sort is not stable, so the positions of equal elements are sorted afterwards."""
    count, is_sorted = len(order), True
    for i in range(count):
        order[i] = i
        is_sorted = is_sorted and not (i and _precedes(x[i], x[i - 1]))
    if is_sorted:
        return
    numpy_routines.argsort(x, order)
    start = 0
    for i in range(1, count + 1):
        if i == count or _precedes(x[order[start]], x[order[i]]):
            if i - start > 1:
                numpy_routines.sort(order[start:i])
            start = i


@opaque(_positions, None, cores=_VECTOR, takes_complex=True)
def argsort(x: np.ndarray, order: np.ndarray) -> None:
    _stable_order(x, order)


def _grid(positions: Tensor) -> list[Tensor]:
    """The indices that pick, from each row, the elements at its own positions."""
    *batch, _ = positions.shape
    return [*(reshape(ops.iota(size=n), (n, *[1] * (len(batch) - axis))) for axis, n in enumerate(batch)), positions]


def _taken(x: Tensor, order: Tensor) -> Tensor:
    return ops.gather(x, *_grid(order), axis=0)


def _put_back(g: Tensor, order: Tensor) -> Tensor:
    return ops.scatter_add(zeros(g.spec), g, *_grid(order), axis=0)


@opaque(
    lambda x: x,
    lambda g, out, x: _put_back(g, argsort(x)),
    jvp=lambda tangents, out, x: _taken(tangents[0], argsort(x)),
    cores=_VECTOR,
    register=False,
)
def sort(x: np.ndarray, out: np.ndarray) -> None:
    """Of real numbers. Zeros and NaN differ among themselves, so they are put in their old order afterwards."""
    below = special = 0
    for i in range(len(x)):
        out[i] = x[i]
        below, special = below + (x[i] < 0), special + (x[i] == 0) + (x[i] != x[i])
    numpy_routines.sort(out)
    if special and isinstance(x[0], (np.float32, float)):
        last = len(x)
        for i in range(len(x)):
            if x[i] == 0:
                out[min(below, len(x) - 1)], below = x[i], below + 1
            if x[len(x) - 1 - i] != x[len(x) - 1 - i]:
                out[last - 1], last = x[len(x) - 1 - i], last - 1


@kernel
def _sort_with_order(x: np.ndarray, out: np.ndarray, order: np.ndarray) -> None:
    _stable_order(x, order)
    for i in range(len(x)):
        out[i] = x[order[i]]


class SortWithOrder(Opaque):
    """What a derivative needs. A compiled program that takes none sorts the values alone, which is quicker."""

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], params: Params) -> Gradients | None:
        return None if used[1] or operands[0].spec.is_complex else (sort(*operands), None)


sort_with_order = SortWithOrder(
    _sort_with_order,
    lambda x: (x, _positions(x)),
    lambda g, out, x: _put_back(g[0], out[1]),
    name="sort with order",
    jvp=lambda tangents, out, x: (_taken(tangents[0], out[1]), None),
    cores=_VECTOR,
    multiple=True,
    register=False,
    takes_complex=True,
)


@helper
def _between(
    x: np.ndarray, low: float, high: float, open_below: bool, open_above: bool, found: np.ndarray
) -> tuple[int, int]:
    """Note the positions of the elements from `low` to `high`. Returns the number before those, and their number."""
    before = count = 0
    for i in range(len(x)):
        is_before = _is_below(x[i], low) & ~open_below
        found[np.uint64(count)] = i
        before, count = before + is_before, count + (~is_before & (open_above | ~_is_below(high, x[i])))
    return before, count


@opaque(lambda x, ranks: ranks, None, None, cores=lambda n, k: [(n,), (k,)], register=False)
def positions_of_ranks(x: np.ndarray, ranks: np.ndarray, positions: np.ndarray) -> None:
    """`argsort(x)[ranks]`, for an x that is not empty. It sorts only what a sample puts near each rank.

    That is Floyd and Rivest's idea. Where the sample misleads, the bounds widen.
    """
    n = len(x)
    sample, near = np.empty(int(n ** (2 / 3)) + 1, x.dtype), np.empty(n, np.int64)
    for i in range(len(sample)):
        sample[i] = x[min(int(i * _GOLDEN % 1.0 * n), n - 1)]
    numpy_routines.sort(sample)
    before = count = 0
    order = near[:0]
    for k in range(len(ranks)):
        rank, margin = min(max(ranks[k], 0), n - 1), int(1.25 * math.sqrt(len(sample))) + 1
        while not before <= rank < before + count:
            low, high = int(rank / n * len(sample)) - margin, int(rank / n * len(sample)) + margin
            bounds = sample[max(low, 0)], sample[min(high, len(sample) - 1)]
            before, count = _between(x, bounds[0], bounds[1], low < 0, high >= len(sample), near)
            values, order, margin = np.empty(count, x.dtype), np.empty(count, np.int64), 3 * margin
            for i in range(count):
                values[i] = x[near[i]]
            _stable_order(values, order)
        positions[k] = near[order[rank - before]]


@opaque(lambda x, pivot: _positions(x), None, None, cores=lambda n: [(n,), ()], register=False)
def order_around(x: np.ndarray, pivot: np.ndarray, order: np.ndarray) -> None:
    """The positions of the elements that a stable sort puts before the one at `pivot`, then that, and then the rest."""
    middle, low, high = min(max(int(pivot.item()), 0), len(x) - 1), 0, len(x) - 1
    for i in range(len(x)):
        is_before = _is_below(x[i], x[middle]) | ((i < middle) & ~_is_below(x[middle], x[i]))
        order[np.uint64(low)] = order[np.uint64(high)] = i
        low, high = low + is_before, high - (~is_before & (i != middle))
    order[low] = middle


@opaque(lambda x, largest: make_spec((1,), INT64), None, cores=_VECTOR, register=False)
def position_of_extreme(x: np.ndarray, position: np.ndarray, largest: int) -> None:
    if largest:
        numpy_routines.argmax(x, position)
    else:
        numpy_routines.argmin(x, position)


for _op in sort, sort_with_order, positions_of_ranks, order_around, position_of_extreme:
    _op.is_unique = True


@helper
def _search(table: np.ndarray, values: np.ndarray, found: np.ndarray, low: int, high: int, right: int) -> None:
    """Bisect for all values in step, so that no search waits for another, or for a branch."""
    for i in range(len(values)):
        found[i] = low
    count = high - low
    while count > 0:
        half = (count + 1) >> 1
        for i in range(len(values)):
            entry = table[np.uint64(found[i] + half - 1)]
            found[i] += half * select(right != 0, not _precedes(values[i], entry), _precedes(entry, values[i]))
        count -= half


@opaque(
    lambda table, values, right: make_spec(values.shape, INT64),
    None,
    None,
    cores=lambda n, k: [(n,), (k,)],
    takes_complex=True,
)
def searchsorted(table: np.ndarray, values: np.ndarray, positions: np.ndarray, right: int) -> None:
    """Where each value would go in a sorted table: before its equals, or after them if `right`."""
    for start in range(0, len(values), _SEARCHES):
        some, found = values[start : start + _SEARCHES], positions[start : start + _SEARCHES]
        low, high, is_sorted = np.int64(0), len(table), len(some) > 2
        for i in range(len(some) - 1):
            is_sorted &= not _precedes(some[i + 1], some[i])
        if is_sorted:  # then its ends bound the rest
            _search(table, some[:1], found, low, high, right)
            low = found[0]
            _search(table, some[len(some) - 1 :], found, low, high, right)
            high = found[0]
        _search(table, some, found, low, high, right)
