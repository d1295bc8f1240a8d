import numpy as np

import nbdiff as nd
from support.records import INF, NAN, Record, normal

ROWS = 6


def segment_ids(rng, shape):
    return rng.permutation(np.arange(shape[0]) % 3)


def by_segment(ufunc, start):
    def reference(data, ids):
        out = np.full((3, *data.shape[1:]), start, data.dtype)
        ufunc.at(out, ids, data)
        return out

    return reference


def segments(name, ufunc, start):
    return Record(
        name,
        lambda xp, data, ids: getattr(nd, name)(data, ids, 3),
        [[(7, 2), (7,)], [(70,), (70,)], [(0, 2), (0,)], [(4, 2, 67), (4,)]],
        [normal, segment_ids],
        by_segment(ufunc, start),
        points=[[[1.0, NAN, 2.0, -INF, 3.0], [0, 0, 0, 1, 2]]],
    )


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
    ),
    segments("segment_sum", np.add, 0),
    segments("segment_max", np.maximum, -INF),
    Record(
        "top_k",
        lambda xp, x: nd.top_k(x, 2).values,
        [[(3, 5)], [(2,)], [(0, 4)], [(2, 700)]],
        reference=lambda x: np.sort(x)[..., :-3:-1],
        points=[[[1.0, NAN, INF, 1.0]]],
    ),
]
