"""Convolution in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.fft import next_fast_len

from nbdiff import fft
from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, Shape
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import cast, conj, total
from nbdiff.ops.arguments import all_axes, inexact, tensor
from nbdiff.ops.assembly import pad
from nbdiff.ops.creation import zeros
from nbdiff.ops.shapes import flip
from nbdiff.tuning import DIRECT_ROWS, DIRECT_TAPS


def _kept(a: Tensor, b: Tensor, mode: str, axes: Sequence[int]) -> list[range]:
    """Along each of the axes, the part of the full convolution that a mode keeps."""
    if a.ndim != b.ndim:
        raise ValueError(f"both arrays need the same number of dimensions, not shapes {a.shape} and {b.shape}")
    pairs = [(a.shape[axis], b.shape[axis]) for axis in axes]
    if mode == "full":
        return [range(n + k - 1) for n, k in pairs]
    if mode == "same":
        return [range((k - 1) // 2, (k - 1) // 2 + n) for n, k in pairs]
    if mode != "valid":
        raise ValueError(f'`mode` must be "valid", "same" or "full", not {mode!r}')
    if any(n > k for n, k in pairs) and any(n < k for n, k in pairs):
        raise ValueError(f'in mode "valid", one array must cover the other, unlike shapes {a.shape} and {b.shape}')
    return [range(min(n, k) - 1, max(n, k)) for n, k in pairs]


def fftconvolve(
    in1: TensorLike, in2: TensorLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Tensor:
    """The convolution along some axes, or all, by the FFT. The other axes broadcast."""
    a, b = inexact(in1), inexact(in2)
    axes = all_axes(axes if axes is None or isinstance(axes, int) else tuple(axes), min(a.ndim, b.ndim))
    kept = dict(zip(axes, _kept(a, b, mode, axes)))
    if not (a.size and b.size and axes):
        return a * b if a.size and b.size else zeros(0, np.promote_types(a.dtype, b.dtype))
    is_real = not (a.spec.is_complex or b.spec.is_complex)
    forward, back = (fft.rfftn, fft.irfftn) if is_real else (fft.fftn, fft.ifftn)
    lengths = [next_fast_len(a.shape[axis] + b.shape[axis] - 1, is_real) for axis in axes]
    full = back(forward(a, lengths, axes) * forward(b, lengths, axes), lengths, axes)
    return ops.window(full, index=tuple(kept.get(axis, range(n)) for axis, n in enumerate(full.shape)))


def _direct(signal: Tensor, taps: Tensor, kept: Sequence[range]) -> Tensor:
    """One sliding dot product for each row of the taps."""
    padded, taps = pad(signal, [(k - 1, k - 1) for k in taps.shape]), flip(taps)
    columns = range(kept[-1].start, kept[-1].stop + taps.shape[-1] - 1)

    def of_row(row: Shape) -> Tensor:
        shifted = (range(span.start + i, span.stop + i) for span, i in zip(kept, row))
        return ops.correlate(ops.window(padded, index=(*shifted, columns)), taps[row])

    result = total(map(of_row, np.ndindex(taps.shape[:-1])))
    assert result is not None
    return result


def convolve(in1: TensorLike, in2: TensorLike, mode: str = "full", method: str = "auto") -> Tensor:
    """The convolution along all axes. `method` is "direct", "fft", or "auto", which chooses by the shapes alone."""
    a, b = tensor(in1), tensor(in2)
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f'`method` must be "auto", "direct" or "fft", not {method!r}')
    kept, dtype = _kept(a, b, mode, range(min(a.ndim, b.ndim))), np.promote_types(a.dtype, b.dtype)
    if not a.size or not b.size:
        raise ValueError("cannot convolve an empty array")
    if not a.ndim:
        return a * b
    signal, taps = (a, b) if a.size >= b.size else (b, a)
    is_large = taps.size > DIRECT_TAPS or math.prod(taps.shape[:-1]) > DIRECT_ROWS
    if dtype.kind not in "fc":
        return cast(_direct(cast(signal, INT64), cast(taps, INT64), kept), dtype)
    if method == "fft" or (method == "auto" and is_large):
        return fftconvolve(a, b, mode)
    return _direct(cast(signal, dtype), cast(taps, dtype), kept)


def correlate(in1: TensorLike, in2: TensorLike, mode: str = "full", method: str = "auto") -> Tensor:
    """`convolve`, with the second array reversed and conjugated."""
    return convolve(in1, conj(flip(in2)), mode, method)
