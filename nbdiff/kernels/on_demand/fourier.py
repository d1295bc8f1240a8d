"""Fourier, cosine and sine transforms along the middle of three axes. DUCC computes them, through rocket-fft.

Each takes `norm`, which divides the result by the transform's length to the power `norm / 2`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import rocket_fft

from nbdiff.core.op import Gradients, Mask, Params, ops
from nbdiff.core.spec import Spec, complex_dtype, make_spec, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.families import Rule
from nbdiff.kernels.toolkit.opaque import Opaque
from nbdiff.kernels.toolkit.rule_helpers import by_parts, cast, reshape
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.tuning import FOURIER_LINES, MAX_CHUNKS, PARALLEL_WORK

_ONLY, _MIDDLE = np.array([0]), np.array([1])  # as lists of axes


class Transform(Opaque):
    """A linear map of each line. The pool's threads take a share of the lines each."""

    def __init__(self, function: Callable[..., None], shape: Callable[..., Spec], rule: Rule) -> None:
        function.__qualname__ += rocket_fft.__version__  # whose calling convention is in the cached code
        super().__init__(kernel(function), shape, rule, takes_complex=True)

    def shares(self, specs: Sequence[Spec], params: Params) -> int:
        (before, length, after), size = specs[0].shape, specs[0].nbytes // 16
        most = min(max(before, after), before * after // FOURIER_LINES, size * length.bit_length() // PARALLEL_WORK)
        return 1 << min(max(most, 1), MAX_CHUNKS).bit_length() - 1

    def jvp(self, tangents: Gradients, out: Tensor, *inputs: Tensor, **params: object) -> Tensor:
        return self(*tangents, **params)

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: object) -> Any:
        _, before, length, after = inputs[0].shape
        result = self(reshape(inputs[0], (size * before, length, after)), **params)
        return reshape(result, (size, before, *result.shape[1:]))


def _transform(shape: Callable[..., Spec], rule: Rule) -> Callable[[Callable[..., None]], Transform]:
    return lambda function: Transform(function, shape, rule)


@kernel
def _share(x: np.ndarray, share: np.ndarray) -> np.ndarray:
    (before, _, after), number, count = x.shape, share[0], share[1]
    if before >= min(count * FOURIER_LINES, after):
        return x[before * number // count : before * (number + 1) // count, :, 0:after]
    return x[0:before, :, after * number // count : after * (number + 1) // count]


@kernel
def _scale(length: int, norm: int) -> float:
    return 1.0 if norm == 0 else 1 / math.sqrt(length) if norm == 1 else 1 / length


def _weighted(x: Tensor, first: float, last: float, others: float = 1) -> Tensor:
    place = reshape(ops.iota(size=x.shape[1]), (x.shape[1], 1))
    weights = ops.where(place == 0, first, ops.where(place == x.shape[1] - 1, last, float(others)))
    return by_parts(lambda part: part * cast(weights, part.dtype), x)


@_transform(lambda x, **_: x, lambda g, out, x, forward, norm: ops.fft(g, forward=not forward, norm=norm))
def fft(share: np.ndarray, x: np.ndarray, out: np.ndarray, forward: int, norm: int) -> None:
    scale = _scale(x.shape[1], norm)
    if x.size == x.shape[1]:  # DUCC uses vector instructions within a line only if the array has one axis
        rocket_fft.c2c(x[0, :, 0], out[0, :, 0], _ONLY, forward != 0, scale, 1)
    else:
        rocket_fft.c2c(_share(x, share), _share(out, share), _MIDDLE, forward != 0, scale, 1)


def _rfft_rule(g: Tensor, out: Tensor, x: Tensor, forward: bool, norm: int) -> Tensor:
    """The inverse counts most frequencies twice, as it fills in their mirror images."""
    length = x.shape[1]
    return irfft(_weighted(g, 1, 0.5 if length % 2 else 1, 0.5), length=length, forward=not forward, norm=norm)


@_transform(lambda x, **_: make_spec((x.shape[0], x.shape[1] // 2 + 1, x.shape[2]), complex_dtype(x.dtype)), _rfft_rule)
def rfft(share: np.ndarray, x: np.ndarray, out: np.ndarray, forward: int, norm: int) -> None:
    scale = _scale(x.shape[1], norm)
    if x.size == x.shape[1]:
        rocket_fft.r2c(x[0, :, 0], out[0, :, 0], _ONLY, forward != 0, scale, 1)
    else:
        rocket_fft.r2c(_share(x, share), _share(out, share), _MIDDLE, forward != 0, scale, 1)


def _irfft_rule(g: Tensor, out: Tensor, x: Tensor, length: int, forward: bool, norm: int) -> Tensor:
    return _weighted(rfft(g, forward=not forward, norm=norm), 1, 2 if length % 2 else 1, 2)


@_transform(lambda x, length, **_: make_spec((x.shape[0], length, x.shape[2]), real_dtype(x.dtype)), _irfft_rule)
def irfft(share: np.ndarray, x: np.ndarray, out: np.ndarray, length: int, forward: int, norm: int) -> None:
    """It takes `length // 2 + 1` frequencies."""
    scale = _scale(length, norm)
    if x.size == x.shape[1]:
        rocket_fft.c2r(x[0, :, 0], out[0, :, 0], _ONLY, forward != 0, scale, 1)
    else:
        rocket_fft.c2r(_share(x, share), _share(out, share), _MIDDLE, forward != 0, scale, 1)


def _trigonometric_rule(
    g: Tensor, out: Tensor, x: Tensor, sine: bool, kind: int, orthogonal: bool, norm: int
) -> Tensor:
    """Types 2 and 3 are each other's transposes, and the others their own, but for the weights of the ends."""

    def at_ends(y: Tensor, weight: float, kinds: tuple[int, ...]) -> Tensor:
        if orthogonal or kind not in kinds or (sine and kind == 1):
            return y
        return _weighted(y, 1 if sine and y.shape[1] > 1 else weight, weight if sine or kind == 1 else 1)

    other = {2: 3, 3: 2}.get(kind, kind)
    transposed = trigonometric(at_ends(g, 2, (1, 2)), sine=sine, kind=other, orthogonal=orthogonal, norm=norm)
    return at_ends(transposed, 0.5, (1, 3))


@_transform(lambda x, **_: x, _trigonometric_rule)
def trigonometric(
    share: np.ndarray, x: np.ndarray, out: np.ndarray, sine: int, kind: int, orthogonal: int, norm: int
) -> None:
    """The DCT, or the DST, of the type `kind`."""
    scale = _scale(2 * (x.shape[1] + (kind == 1) * (1 if sine else -1)), norm)
    if sine:
        rocket_fft.dst(_share(x, share), _share(out, share), _MIDDLE, kind, scale, orthogonal != 0, 1)
    else:
        rocket_fft.dct(_share(x, share), _share(out, share), _MIDDLE, kind, scale, orthogonal != 0, 1)
