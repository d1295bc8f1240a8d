"""Discrete Fourier transforms. Single precision stays single, as in NumPy 2."""

from nbdiff.core.spec import complex_dtype
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.fft.arguments import Integers, Norm, along_axis, checked_length, fft_function, halves, lengths_and_axes
from nbdiff.kernels.on_demand import fourier
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.ops.arguments import inexact, one_axis


def _complex(a: TensorLike) -> Tensor:
    x = inexact(a)
    return cast(x, complex_dtype(x.dtype))


def _full(a: TensorLike, s: Integers, axes: Integers, norm: Norm, inverse: bool) -> Tensor:
    x = _complex(a)
    for n, axis in reversed(lengths_and_axes(x, s, axes)):
        x = along_axis(fourier.fft, x, n, axis, forward=not inverse, norm=halves(norm, inverse))
    return x


def _from_real(a: TensorLike, n: int | None, axis: int, norm: Norm, inverse: bool) -> Tensor:
    if (x := inexact(a)).spec.is_complex:
        raise TypeError("this transform takes real numbers, not complex ones")
    return along_axis(fourier.rfft, x, n, one_axis(axis, x.ndim), forward=not inverse, norm=halves(norm, inverse))


def _to_real(a: TensorLike, n: int | None, axis: int, norm: Norm, inverse: bool) -> Tensor:
    x = _complex(a)
    axis = one_axis(axis, x.ndim)
    n = checked_length(2 * (x.shape[axis] - 1) if n is None else n)
    return along_axis(fourier.irfft, x, n // 2 + 1, axis, length=n, forward=not inverse, norm=halves(norm, inverse))


@fft_function
def fft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The discrete Fourier transform along one axis."""
    x = _complex(a)
    return along_axis(fourier.fft, x, n, one_axis(axis, x.ndim), forward=True, norm=halves(norm, False))


@fft_function
def ifft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `fft`."""
    x = _complex(a)
    return along_axis(fourier.fft, x, n, one_axis(axis, x.ndim), forward=False, norm=halves(norm, True))


@fft_function
def rfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The frequencies from 0 upwards, of real numbers."""
    return _from_real(a, n, axis, norm, inverse=False)


@fft_function
def irfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `rfft`, with `n` results."""
    return _to_real(a, n, axis, norm, inverse=True)


@fft_function
def hfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The real spectrum of a Hermitian signal, from its first half."""
    return _to_real(a, n, axis, norm, inverse=False)


@fft_function
def ihfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
    """The inverse of `hfft`."""
    return _from_real(a, n, axis, norm, inverse=True)


@fft_function
def fftn(a: TensorLike, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`fft` along several axes, or all."""
    return _full(a, s, axes, norm, inverse=False)


@fft_function
def ifftn(a: TensorLike, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """The inverse of `fftn`."""
    return _full(a, s, axes, norm, inverse=True)


@fft_function
def rfftn(a: TensorLike, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """`rfft` along the last of several axes, and `fft` along the others."""
    x = inexact(a)
    *others, last = lengths_and_axes(x, s, axes)
    x = rfft(x, *last, norm)
    for n, axis in reversed(others):
        x = fft(x, n, axis, norm)
    return x


@fft_function
def irfftn(a: TensorLike, s: Integers = None, axes: Integers = None, norm: Norm = None) -> Tensor:
    """The inverse of `rfftn`."""
    x = _complex(a)
    *others, last = lengths_and_axes(x, s, axes)
    for n, axis in others:
        x = ifft(x, n, axis, norm)
    return irfft(x, *last, norm)


@fft_function
def fft2(a: TensorLike, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`fftn` along two axes."""
    return fftn(a, s, axes, norm)


@fft_function
def ifft2(a: TensorLike, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`ifftn` along two axes."""
    return ifftn(a, s, axes, norm)


@fft_function
def rfft2(a: TensorLike, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`rfftn` along two axes."""
    return rfftn(a, s, axes, norm)


@fft_function
def irfft2(a: TensorLike, s: Integers = None, axes: Integers = (-2, -1), norm: Norm = None) -> Tensor:
    """`irfftn` along two axes."""
    return irfftn(a, s, axes, norm)
