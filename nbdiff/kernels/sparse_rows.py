"""Finding the repeated rows of a sparse gradient."""

from typing import Any

import numpy as np

from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.kernels.toolkit.families import opaque

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def _shapes(indices: Spec, *, rows: int) -> tuple[Spec, Spec]:
    return make_spec(indices.shape, INT64), make_spec((2 << indices.size.bit_length(),), INT64)


@opaque(_shapes, None, ranks=[1], multiple=True)
def first_occurrence(indices: Any, first: Any, table: Any, rows: int) -> None:
    """For each index into `rows` rows, the first position that names the same row. `table` is a scratch hash table."""
    mask = len(table) - 1
    for i in range(len(table)):
        table[i] = -1
    for position in range(len(indices)):
        if not -rows <= indices[position] < rows:
            raise IndexError("a row of a sparse gradient is out of bounds")
        row = indices[position] + rows if indices[position] < 0 else indices[position]
        slot = np.int64((np.uint64(row) * _GOLDEN_RATIO) >> np.uint64(32)) & mask
        while table[slot] >= 0 and indices[table[slot]] != row and indices[table[slot]] != row - rows:
            slot = (slot + 1) & mask
        if table[slot] < 0:
            table[slot] = position
        first[position] = table[slot]
