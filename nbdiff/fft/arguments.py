"""What the transforms share: their lengths, axes and norms."""

import math
import operator
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_tuple

from nbdiff.core.op import Op
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import reshape
from nbdiff.ops.arguments import as_shape, numpy_function
from nbdiff.ops.assembly import pad, part, with_extent

Norm = str | None
Integers = Sequence[int] | int | None

fft_function = numpy_function(namespace="fft")
_HALVES = {None: 0, "backward": 0, "ortho": 1, "forward": 2}  # of the power of the length that divides the result


def halves(norm: Norm, inverse: bool) -> int:
    if norm not in _HALVES:
        raise ValueError(f'`norm` must be "backward", "ortho" or "forward", not {norm!r}')
    return 2 - _HALVES[norm] if inverse else _HALVES[norm]


def checked_length(n: int) -> int:
    if (n := operator.index(n)) < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    return n


def along_axis(op: Op, x: Tensor, n: int | None, axis: int, **params: object) -> Tensor:
    """Apply a transform, after cutting an axis to `n` elements or padding it with zeros."""
    extent = x.shape[axis]
    n = checked_length(extent if n is None else n)
    if n != extent:
        x = part(x, axis, 0, n) if n < extent else pad(x, {axis: (0, n - extent)})
    result = op(reshape(x, (math.prod(x.shape[:axis]), n, math.prod(x.shape[axis + 1 :]))), **params)
    return reshape(result, with_extent(x, axis, result.shape[1]))


def lengths_and_axes(x: Tensor, s: Integers, axes: Integers) -> list[tuple[int | None, int]]:
    """For each axis of a transform in several dimensions, its length or None, and its number."""
    lengths = None if s is None else as_shape(s)
    axes = range(-(x.ndim if lengths is None else len(lengths)), 0) if axes is None else as_shape(axes)
    axes = normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
    if lengths is None:
        return [(None, axis) for axis in axes]
    if len(lengths) != len(axes):
        raise ValueError(f"`s` has {len(lengths)} lengths for {len(axes)} axes")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, axes)]
