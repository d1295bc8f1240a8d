import numpy as np

import nbdiff as nd
from support.records import Record

ROWS = 6


def first_positions(indices):
    rows = indices % ROWS
    return np.argmax(rows[..., :, None] == rows[..., None, :], axis=-1) if rows.size else rows


RECORDS = [
    Record(
        "first_occurrence",
        lambda xp, indices: nd.registry["first_occurrence"](indices, rows=ROWS)[0],
        [[(9,)], [(0,)], [(1,)], [(2, 70)]],
        lambda rng, shape: rng.integers(-ROWS, ROWS, shape),
        reference=first_positions,
        points=[[[0, -ROWS, ROWS - 1, -1, 0]]],
        differentiable=False,
    )
]
