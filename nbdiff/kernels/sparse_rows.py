"""Finding the repeated rows of a sparse gradient."""

import numpy as np

from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.kernels.toolkit.opaque import opaque

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def _shapes(indices: Spec, *, rows: int) -> tuple[Spec, Spec]:
    return make_spec(indices.shape, INT64), make_spec((3 * indices.size + 1,), INT64)


@opaque(_shapes, None, cores=lambda n: [(n,)], multiple=True)
def first_occurrence(indices: np.ndarray, first: np.ndarray, table: np.ndarray, rows: int) -> None:
    """For each index into `rows` rows, the first position that names the same row. `table` is a scratch hash table."""
    size = np.uint64(len(table))
    for i in range(len(table)):
        table[i] = -1
    for position in range(len(indices)):
        if not -rows <= indices[position] < rows:
            raise IndexError("a row of a sparse gradient is out of bounds")
        row = indices[position] + rows if indices[position] < 0 else indices[position]
        fraction = (np.uint64(row) * _GOLDEN_RATIO) >> _HALF  # the hash, in fixed point
        slot = int(np.int64((fraction * size) >> _HALF))
        while table[slot] >= 0 and indices[table[slot]] != row and indices[table[slot]] != row - rows:
            slot = slot + 1 if slot + 1 < len(table) else 0
        if table[slot] < 0:
            table[slot] = position
        first[position] = table[slot]
