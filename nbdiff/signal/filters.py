"""Linear filters."""

from __future__ import annotations

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand.recurrences import feedback
from nbdiff.kernels.toolkit.rule_helpers import cast, move_axis
from nbdiff.ops.arguments import inexact, one_axis
from nbdiff.ops.assembly import atleast_1d, pad


def _convolved(x: Tensor, taps: Tensor, length: int) -> Tensor:
    """The first elements of the convolution of each row."""
    return ops.correlate(pad(x, {-1: (len(taps) - 1, length - x.shape[-1])}), taps[::-1])


def lfilter(
    b: TensorLike, a: TensorLike, x: TensorLike, axis: int = -1, zi: TensorLike | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """The `y` for which `convolve(a, y)` starts like `convolve(b, x)`. With a first state `zi`, also the last one."""
    arrays = [atleast_1d(inexact(b)), atleast_1d(inexact(a)), inexact(x), *([] if zi is None else [inexact(zi)])]
    dtype = np.result_type(*(array.dtype for array in arrays))
    b, a, x, *state = (cast(array, dtype) for array in arrays)
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size):
        raise ValueError(f"the coefficients must be vectors that are not empty, not of shapes {b.shape} and {a.shape}")
    axis, order = one_axis(axis, x.ndim), max(len(a), len(b)) - 1
    if state and (state[0].ndim != x.ndim or state[0].shape[axis] != order):
        raise ValueError(f"`zi` needs {x.ndim} dimensions and {order} elements along the axis, not {state[0].shape}")
    b, a, rows, n = b / a[0], a / a[0], move_axis(x, axis, -1), x.shape[axis]
    driven = _convolved(rows, b, n + order) if n + order else rows
    if state:
        driven = driven + pad(move_axis(state[0], axis, -1), {-1: (0, n)})
    y = feedback(a[1:], driven[..., :n]) if n and len(a) > 1 else driven[..., :n]
    if not state:
        return move_axis(y, -1, axis)
    last = (driven - _convolved(y, a, n + order) if order else driven)[..., n:]
    return move_axis(y, -1, axis), move_axis(last, -1, axis)
