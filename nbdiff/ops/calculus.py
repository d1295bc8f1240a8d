"""Running totals, differences, integrals, interpolation and convolution of sampled values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, INT64
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.composites import in_one_pass
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, conj, move_axis
from nbdiff.ops.arguments import Axes, doubled, inexact, numpy_function, one_axis, tensor
from nbdiff.ops.assembly import atleast_1d, pad, part, with_extent
from nbdiff.ops.creation import asarray, full, zeros_like
from nbdiff.ops.reductions import widened
from nbdiff.ops.searching import along, argsort, searchsorted
from nbdiff.ops.shapes import concatenate


def _running(op: Callable[[Tensor], Tensor], a: TensorLike, axis: int | None, dtype: DTypeLike | None) -> Tensor:
    a, axis = along(a, axis)
    a = widened(a, dtype)
    if not a.size:
        return asarray(a)
    return asarray(move_axis(op(widened(move_axis(a, axis, -1), None)), -1, axis), a.dtype)


@numpy_function()
def cumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along an axis, or of the flattened array. float32 is added up in float64."""
    return _running(lambda rows: ops.cumsum(rows, reverse=False), a, axis, dtype)


@numpy_function()
def cumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along an axis, or of the flattened array. Its derivatives are right where elements are zero."""
    return _running(ops.cumprod, a, axis, dtype)


def _cumulative(
    running: Callable[..., Tensor], x: TensorLike, axis: int | None, dtype: DTypeLike | None, initial: int | None
) -> Tensor:
    if axis is None and tensor(x).ndim > 1:
        raise ValueError("`axis` is required for an array of more than one dimension")
    result, axis = along(running(x, axis, dtype), axis)
    if initial is None:
        return result
    return concatenate([full(with_extent(result, axis, 1), initial, result.dtype), result], axis)


@numpy_function()
def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """`cumsum`, optionally starting with 0."""
    return _cumulative(cumsum, x, axis, dtype, 0 if include_initial else None)


@numpy_function()
def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """`cumprod`, optionally starting with 1."""
    return _cumulative(cumprod, x, axis, dtype, 1 if include_initial else None)


@numpy_function()
def diff(
    a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    """Differences between neighbours, taken `n` times."""
    a = tensor(a)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n == 0:
        return a
    axis = one_axis(axis, a.ndim)
    if prepend is not None or append is not None:
        parts = [tensor(x) for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else broadcast(x, with_extent(a, axis, 1)) for x in parts], axis)
    for _ in range(n):
        a = (ops.not_equal if a.dtype.kind == "b" else ops.subtract)(part(a, axis, 1), part(a, axis, 0, -1))
    return a


def _slopes(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis, from the parabola through each point and its neighbours."""
    if f.shape[-1] <= edge_order:
        raise ValueError(f"a gradient with edge_order={edge_order} needs at least {edge_order + 1} elements")
    spacing = inexact(spacing)
    if spacing.shape not in ((), f.shape[-1:]):
        raise ValueError(f"the spacing must be a scalar or {f.shape[-1]} coordinates, not of shape {spacing.shape}")
    steps = cast(diff(spacing) if spacing.ndim else spacing, f.dtype)
    chords = diff(f) / steps
    first, last = chords[..., :1], chords[..., -1:]
    if spacing.ndim:
        share = steps[:-1] / (steps[:-1] + steps[1:])
        inner = (1 - share) * chords[..., :-1] + share * chords[..., 1:]
    else:
        inner = (f[..., 2:] - f[..., :-2]) / (2 * steps)
    if edge_order == 2:  # a chord's slope is the mean of the parabola's slopes at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return concatenate([first, inner, last], -1)


@numpy_function()
def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    """Finite differences of samples along each axis, given their spacing or coordinates. For autodiff, see `grad`."""
    f = inexact(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not tensor(spacings[0]).ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"`edge_order` must be 1 or 2, not {edge_order}")
    slopes = tuple(move_axis(_slopes(move_axis(f, i, -1), dx, edge_order), -1, i) for i, dx in zip(axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


@numpy_function()
def trapezoid(y: TensorLike, x: TensorLike | None = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral of samples by the trapezoidal rule."""
    y = tensor(y)
    axis = one_axis(axis, y.ndim) - y.ndim
    if x is not None:
        x = tensor(x)
        dx = diff(x)[(..., *[None] * (-1 - axis))] if x.ndim == 1 else diff(x, axis=axis)
    return (ops.multiply(dx, part(y, axis % y.ndim, 1) + part(y, axis % y.ndim, 0, -1)) / 2.0).sum(axis)


@numpy_function()
def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
    period: float | None = None,
) -> Tensor:
    """Linear interpolation, differentiable in all its arrays.

    At a knot the slope is that of the segment to its right, and at the last knot that of the last segment.
    """
    x, xp, fp = cast(tensor(x), FLOAT64), cast(tensor(xp), FLOAT64), asarray(fp, doubled(fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"xp and fp must be vectors of one nonzero length, not of shapes {xp.shape} and {fp.shape}")
    if period is not None:
        if not isinstance(period, Tensor) and period == 0:
            raise ValueError("period must be a non-zero value")
        period, left, right = abs(period), None, None
        order = argsort(xp % period)
        x, xp, fp = x % period, xp[order] % period, pad(fp[order], 1, "wrap")
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
    ends = fp[0] if left is None else operand(left), fp[-1] if right is None else operand(right)
    return _on_segments(x, searchsorted(xp, x, "right"), xp, fp, *ends)


@in_one_pass
def _on_segments(x: Tensor, found: Tensor, xp: Tensor, fp: Tensor, left: Tensor, right: Tensor) -> Tensor:
    after = ops.minimum(ops.maximum(found, 1), len(xp) - 1)
    x0, x1, f0, f1 = xp[after - 1], xp[after], fp[after - 1], fp[after]
    line = ops.where(x0 == x1, f1, f0 + ops.chain(f1 - f0, (x - x0) / (x1 - x0)))
    line = ops.where(ops.isinf(f0) | ops.isinf(f1), ops.where(x == x0, f0, ops.where(x == x1, f1, f0 + f1)), line)
    line = ops.where(x > xp[-1], right, ops.where(x != x, x, line))
    return ops.where(x < xp[0], left, line)


@numpy_function()
def polyval(p: TensorLike, x: TensorLike) -> Tensor:
    """The polynomial with coefficients `p`, highest power first."""
    x = operand(x)
    result = zeros_like(x)
    for coefficient in tensor(p):
        result = result * x + coefficient
    return result


def _vectors(*arrays: TensorLike) -> list[Tensor]:
    vectors = [atleast_1d(a) for a in arrays]
    if any(a.ndim != 1 or not a.size for a in vectors):
        raise ValueError(f"expected vectors that are not empty, not shapes {[a.shape for a in vectors]}")
    return vectors


@numpy_function()
def correlate(a: TensorLike, v: TensorLike, mode: str = "valid") -> Tensor:
    """The dot products of one vector as it slides along another. `mode` is "valid", "same" or "full".

    The longer vector is padded with zeros, so NaN or infinity in the shorter one reaches the ends too.
    """
    a, v = _vectors(a, v)
    if len(v) > len(a):
        return asarray(conj(correlate(v, a, mode)[::-1]))
    margins = {"valid": 0, "same": (len(v) // 2, (len(v) - 1) // 2), "full": len(v) - 1}
    if mode not in margins:
        raise ValueError(f'`mode` must be "valid", "same" or "full", not {mode!r}')
    dtype = np.promote_types(a.dtype, v.dtype)
    wide = doubled(a, v) if dtype.kind in "fc" else INT64
    signal, taps = pad(cast(a, wide), margins[mode]), conj(cast(v, wide))
    return cast((signal @ taps)[None] if len(signal) == len(taps) else ops.correlate(signal, taps), dtype)


@numpy_function()
def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """The discrete convolution of two vectors. `mode` is "full", "same" or "valid". NaN spreads as in `correlate`."""
    longer, shorter = sorted(_vectors(a, v), key=operator.attrgetter("size"), reverse=True)
    return correlate(longer, conj(shorter[::-1]), mode)
