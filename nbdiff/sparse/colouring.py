"""Grouping the columns of a Jacobian so that one product gives all those of a group (Curtis, Powell and Reid)."""

from __future__ import annotations

import numpy as np

from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.sparse.pattern import Pattern


def _shapes(*specs: Spec) -> tuple[Spec, Spec]:
    return (make_spec((specs[2].size - 1,), INT64),) * 2


@opaque(_shapes, *[None] * 4, multiple=True, register=False)
def _greedy(
    row_starts: np.ndarray,
    columns: np.ndarray,
    column_starts: np.ndarray,
    rows: np.ndarray,
    colours: np.ndarray,
    taken_for: np.ndarray,
) -> None:
    for j in range(len(colours)):
        taken_for[j] = -1
    for j in range(len(colours)):
        for entry in range(column_starts[j], column_starts[j + 1]):
            for other in range(row_starts[rows[entry]], row_starts[rows[entry] + 1]):
                if columns[other] < j:
                    taken_for[colours[columns[other]]] = j
        colours[j] = 0
        while taken_for[colours[j]] == j:
            colours[j] += 1


def column_colours(pattern: Pattern) -> np.ndarray:
    """A number for each column, which no other column with an entry in one of its rows has. -1 if it is empty."""
    with under(EAGER):
        colours, _ = _greedy(*pattern.tensors, *(by_columns := pattern.transposed[0]).tensors)
    return np.where(np.diff(by_columns.indptr) > 0, colours.payload, -1)


def seeds(colours: np.ndarray) -> np.ndarray:
    """For each colour, which columns have it."""
    return np.arange(colours.max(initial=-1) + 1)[:, None] == colours


def long_rows(pattern: Pattern) -> np.ndarray:
    """Which rows to leave to reverse mode. In forward mode, a full row would take a colour for each column."""
    lengths = np.diff(pattern.indptr)

    def least_colours(limit: int) -> int:
        in_reverse = np.bincount(pattern.indices[lengths[pattern.rows] > limit]).max(initial=0)
        return int(lengths[lengths <= limit].max(initial=0) + 2 * in_reverse)  # a reverse product costs about two

    return lengths > min(
        [1 << bits for bits in range(int(lengths.max(initial=0)).bit_length(), -1, -1)], key=least_colours
    )
