"""The frequencies of a transform's results, and their order."""

from numpy.typing import DTypeLike

from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.fft.arguments import Integers, checked_length, fft_function, lengths_and_axes
from nbdiff.ops.arguments import tensor
from nbdiff.ops.assembly import roll
from nbdiff.ops.creation import arange, asarray


@fft_function
def fftfreq(n: int, d: TensorLike = 1.0, device: str | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequencies of `fft`, for samples that are `d` apart."""
    counts = (arange(checked_length(n), device=device) + n // 2) % n - n // 2
    return asarray(counts * (1.0 / (n * tensor(d))), dtype)


@fft_function
def rfftfreq(n: int, d: TensorLike = 1.0, device: str | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequencies of `rfft`, for samples that are `d` apart."""
    return asarray(arange(checked_length(n) // 2 + 1, device=device) * (1.0 / (n * tensor(d))), dtype)


def _shifted(x: TensorLike, axes: Integers, sign: int) -> Tensor:
    x = asarray(x)
    for _, axis in lengths_and_axes(x, None, axes):
        x = roll(x, sign * (x.shape[axis] // 2), axis)
    return x


@fft_function
def fftshift(x: TensorLike, axes: Integers = None) -> Tensor:
    """Move frequency 0 to the middle."""
    return _shifted(x, axes, 1)


@fft_function
def ifftshift(x: TensorLike, axes: Integers = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
