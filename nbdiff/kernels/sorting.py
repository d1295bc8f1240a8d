"""Sorting and searching along the last axis. Both give positions, so the values and gradients come from a gather."""

import numpy as np

from nbdiff.core.spec import INT64, make_spec
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.scalar import kernel

_SHORT = 8  # runs of this length are sorted by insertion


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


@opaque(lambda x: make_spec(x.shape, INT64), None, cores=lambda n: [(n,)], takes_complex=True)
def argsort(x: np.ndarray, order: np.ndarray) -> None:
    """A stable merge sort. Numba's own takes seconds to compile for each dtype."""
    count = len(x)
    for i in range(count):
        j = i
        while j % _SHORT and _precedes(x[i], x[order[j - 1]]):
            order[j] = order[j - 1]
            j -= 1
        order[j] = i
    if count <= _SHORT:
        return
    merged, width = np.empty(count, np.int64), _SHORT
    while width < count:
        for start in range(0, count, 2 * width):
            middle, end = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for i in range(start, end):
                from_right = left == middle or (right < end and _precedes(x[order[right]], x[order[left]]))
                merged[i] = order[right if from_right else left]
                left, right = left + 1 - from_right, right + from_right
        for i in range(count):
            order[i] = merged[i]
        width *= 2


@opaque(
    lambda table, values, right: make_spec(values.shape, INT64),
    None,
    None,
    cores=lambda n, k: [(n,), (k,)],
    takes_complex=True,
)
def searchsorted(table: np.ndarray, values: np.ndarray, positions: np.ndarray, right: int) -> None:
    """Where each value would go in a sorted table: before its equals, or after them if `right`."""
    for i in range(len(values)):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) >> 1
            after = not _precedes(values[i], table[middle]) if right else _precedes(table[middle], values[i])
            low, high = (middle + 1, high) if after else (low, middle)
        positions[i] = low
