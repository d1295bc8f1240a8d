"""Reductions over groups of rows, with the names and arguments that JAX gives them."""

import math
import operator

from nbdiff.core.op import ops
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels import reductions, segments
from nbdiff.kernels.toolkit.rule_helpers import filled, reshape, zeros
from nbdiff.ops.arguments import numpy_function, shaping, tensor
from nbdiff.ops.indexing import index_array
from nbdiff.ops.reductions import widened


def _segments(data: Tensor, segment_ids: TensorLike, num_segments: int | None) -> tuple[Tensor, int]:
    """The ids, which are then in range, and their number."""
    ids = index_array(segment_ids)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"segment_ids must be integers, not {ids.dtype}")
    if not data.ndim or ids.shape != data.shape[:1]:
        raise ValueError(f"data of shape {data.shape} needs one segment id for each row, not shape {ids.shape}")
    if num_segments is None:
        num_segments = int(shaping(ids, "`segment_ids` (unless `num_segments` is given)").max(initial=0)) + bool(
            len(ids)
        )
    if (count := operator.index(num_segments)) < 0:
        raise ValueError(f"num_segments cannot be negative, but is {count}")
    return ops.checked_label(ids, count), count


@numpy_function()
def segment_sum(data: TensorLike, segment_ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """Row `i` is the sum of the rows of `data` whose id is `i`. The ids need not be sorted. One out of range raises.

    Traced ids need `num_segments`.
    """
    data = tensor(data)
    ids, count = _segments(data, segment_ids, num_segments)
    data = widened(data, None)
    return ops.scatter_add(zeros(make_spec((count, *data.shape[1:]), data.dtype)), data, ids, axis=0)


@numpy_function()
def segment_max(data: TensorLike, segment_ids: TensorLike, num_segments: int | None = None) -> Tensor:
    """As `segment_sum`, for the maximum. Ties share the gradient. An empty segment gets -inf, or the least integer."""
    data = tensor(data)
    ids, count = _segments(data, segment_ids, num_segments)
    lowest = reductions.max.identity(data.dtype)
    rows = reshape(data, (len(data), math.prod(data.shape[1:])))
    peaks = segments.segment_max(rows, ids, filled(make_spec((), data.dtype), lowest), count=count)
    return reshape(peaks, (count, *data.shape[1:]))
