"""Splines through the samples of a regular grid, as in `scipy.ndimage`."""

import itertools
import math
from functools import reduce

from nbdiff import fft
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, INT64
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import by_parts, cast, move_axis, total
from nbdiff.ops.arguments import doubled, tensor
from nbdiff.ops.assembly import pad
from nbdiff.ops.creation import arange, asarray

# How each mode continues the coefficients. A spline's are found after a margin of so many samples, as SciPy does.
_CONTINUED = {
    "constant": "mirror", "wrap": "mirror", "mirror": "mirror", "grid-constant": "mirror",
    "reflect": "reflect", "grid-mirror": "reflect", "nearest": "reflect", "grid-wrap": "grid-wrap",
}  # fmt: skip
_MARGIN = 12


def _period(n: int, continued: str) -> int:
    return max({"mirror": 2 * n - 2, "reflect": 2 * n, "grid-wrap": n}[continued], 1)


def _folded(index: Tensor, n: int, continued: str) -> Tensor:
    period = _period(n, continued)
    index = index % period
    return ops.where(index < n, index, period - (continued == "reflect") - index)


def _weights(fraction: Tensor, order: int) -> list[Tensor]:
    """The B-splines that are not zero on an interval, by de Boor's recursion."""
    weights = [fraction * 0 + 1]
    for k in range(1, order + 1):
        pairs = enumerate(itertools.pairwise([0.0, *weights, 0.0]))
        weights = [((fraction + (k - j)) * left + (j + 1 - fraction) * right) / k for j, (left, right) in pairs]
    return weights


def _coefficients(samples: Tensor, order: int, continued: str) -> Tensor:
    """Continued, the samples are a periodic convolution of the coefficients, which the FFT undoes."""
    heights = _weights(asarray(0.5 * (1 - order % 2)), order)
    for axis, n in enumerate(samples.shape):
        period = _period(n, continued)
        angles = 2 * math.pi * fft.rfftfreq(period)
        response = total(height * ops.cos((j - order // 2) * angles) for j, height in enumerate(heights))
        rows = move_axis(samples, axis, -1).take(_folded(arange(period), n, continued), -1)
        samples = move_axis(fft.irfft(fft.rfft(rows) / response, period)[..., :n], -1, axis)
    return samples


def _neighbours(x: Tensor, n: int, order: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the positions of the coefficients that a point reads, each with its weight."""
    if mode == "wrap" and n > 1:
        x = ops.where((x < 0) | (x > n - 1), x % (n - 1), x)
    shifted = x + 0.5 * (1 - order % 2)
    cell = ops.floor(shifted)
    first, found = cast(ops.where(abs(cell) < 2.0**62, cell, 0), INT64) - order // 2, []
    for j, weight in enumerate(_weights(shifted - cell, order)):
        index = first + j
        if mode == "grid-constant":
            weight = ops.where((index < 0) | (index >= n), 0, weight)
        found.append((index.clip(0, n - 1) if mode == "nearest" else _folded(index, n, _CONTINUED[mode]), weight))
    return found


def map_coordinates(
    input: TensorLike,
    coordinates: TensorLike,
    output: None = None,
    order: int = 3,
    mode: str = "constant",
    cval: TensorLike = 0.0,
    prefilter: bool = True,
) -> Tensor:
    """The array at fractional indices, by a spline of order 0 to 5. `coordinates` has one row for each axis."""
    given, points = tensor(input), cast(tensor(coordinates), FLOAT64)
    if output is not None or mode not in _CONTINUED or order not in range(6):
        raise ValueError(f"map_coordinates takes no `output`, an order from 0 to 5, and a mode of {list(_CONTINUED)}")
    if not (given.ndim and given.size) or points.shape[:1] != (given.ndim,):
        raise ValueError(f"coordinates of shape {points.shape} do not fit an array of shape {given.shape}")
    samples, is_spline = cast(given, doubled(given)), prefilter and order > 1
    samples = samples - cval if mode == "grid-constant" else samples
    if is_spline and mode in ("nearest", "grid-constant"):
        samples, points = pad(samples, _MARGIN, "edge" if mode == "nearest" else "constant"), points + _MARGIN
    if is_spline:
        samples = by_parts(lambda part: _coefficients(part, order, _CONTINUED[mode]), samples)
    corners = itertools.product(*(_neighbours(x, n, order, mode) for x, n in zip(points, samples.shape)))
    result = total(
        reduce(ops.multiply, weights, samples[index]) for index, weights in (zip(*corner) for corner in corners)
    )
    assert result is not None
    if mode == "constant":
        result = ops.where(
            reduce(ops.logical_or, ((x < 0) | (x > n - 1) for x, n in zip(points, given.shape))), cval, result
        )
    result = result + cval if mode == "grid-constant" else result
    return cast(result if given.spec.has_derivative else ops.trunc(result + ops.copysign(0.5, result)), given.dtype)
