"""The maximum of each group of rows."""

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import cast, zeros


def _share(g: Tensor, out: Tensor, rows: Tensor, ids: Tensor, lowest: Tensor, count: int) -> Tensor:
    """Ties share the gradient equally."""
    wins = (rows == ops.gather(out, ids, axis=0)) | ops.isnan(rows)
    ties = ops.scatter_add(zeros(make_spec(out.shape, INT64)), cast(wins, INT64), ids, axis=0)
    return ops.where(wins, ops.gather(g / cast(ops.maximum(ties, 1), g.dtype), ids, axis=0), 0)


@opaque(
    lambda rows, ids, lowest, count: make_spec((count, rows.shape[1]), rows.dtype),
    _share,
    None,
    None,
    cores=lambda n, k: [(n, k), (n,), ()],
)
def segment_max(rows: np.ndarray, ids: np.ndarray, lowest: np.ndarray, out: np.ndarray) -> None:
    for segment in range(len(out)):
        for j in range(out.shape[1]):
            out[segment, j] = lowest.item()
    for i in range(len(rows)):
        if not 0 <= ids[i] < len(out):
            raise IndexError("a segment id is out of range")
        row, peak = rows[i], out[ids[i]]
        for j in range(len(row)):
            peak[j] = row[j] if row[j] > peak[j] or row[j] != row[j] else peak[j]
