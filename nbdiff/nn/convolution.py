"""Convolution and pooling, over channels-last inputs with any leading axes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape, make_spec
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.on_demand.convolution import CONVOLUTIONS, IMAGE, convolve
from nbdiff.kernels.on_demand.sliding import Slides, sliding_max
from nbdiff.kernels.patches import Slide, patches
from nbdiff.kernels.toolkit.rule_helpers import cast, common_dtype, filled, reshape
from nbdiff.nn.arguments import Sizes, features, float_input, per_axis, positive, sizes_of
from nbdiff.nn.layers import KernelLayer
from nbdiff.nn.module import Module
from nbdiff.ops import reductions
from nbdiff.random import Generator
from nbdiff.tuning import MAX_POOLED_TAPS

Padding = str | int | tuple[Any, ...]
_WINDOW = -3, -2  # the axes of one window among the patches
_ONE_ROW = Slide(1, 1, 1, 1, 1, 0)


def _padding(padding: Padding, rank: int) -> Any:
    """One of the names, or the amounts before and after for each axis."""
    if isinstance(padding, str):
        names = ("valid", "same", "causal") if rank == 1 else ("valid", "same")
        if padding not in names:
            raise ValueError(f"padding must be a number or one of {', '.join(names)}, not {padding!r}")
        return padding
    pairs = tuple(tuple(map(operator.index, per_axis("padding", n, 2))) for n in per_axis("padding", padding, rank))
    if min(map(min, pairs)) < 0:
        raise ValueError(f"padding cannot be negative: {padding!r}")
    return pairs


def _slide(extent: int, size: int, stride: int, dilation: int, padding: Any) -> Slide:
    span = dilation * (size - 1) + 1
    missing = max(0, span - 1 - (extent - 1) % stride)
    named = {"valid": (0, 0), "same": (missing // 2, missing - missing // 2), "causal": (span - 1, 0)}
    before, after = named.get(padding, padding)
    if (padded := before + extent + after) < span:
        raise ValueError(f"a window that spans {span} elements does not fit in an axis of {padded}, padding included")
    return Slide(extent, (padded - span) // stride + 1, size, stride, dilation, before)


def _slides(shape: Shape, sizes: Shape, strides: Any, dilations: Any, padding: Any) -> list[Slide]:
    rank = len(sizes)
    if len(shape) <= rank:
        raise ValueError(f"the input needs {rank} spatial axes and then its channels, but has shape {shape}")
    padding = _padding(padding, rank)
    paddings = [padding] * rank if isinstance(padding, str) else padding
    strides, dilations = sizes_of("strides", strides, rank), sizes_of("dilation_rate", dilations, rank)
    return list(map(_slide, shape[-rank - 1 : -1], sizes, strides, dilations, paddings))


def _as_images(f: Callable[[Tensor, Slides], Tensor], x: Tensor, slides: list[Slide]) -> Tensor:
    """Apply a function of (n, height, width, channels), whatever the leading axes are. A sequence is one row."""
    leading, (down, across) = x.shape[: -len(slides) - 1], [_ONE_ROW, *slides][-2:]
    y = f(reshape(x, (math.prod(leading), down.extent, across.extent, x.shape[-1])), (down, across))
    return reshape(y, (*leading, *y.shape[3 - len(slides) :]))


def _windows(x: Tensor, slides: list[Slide]) -> Tensor:
    """The patches, of shape (..., *positions, window height, window width, channels)."""
    return _as_images(lambda images, both: patches(images, slides=both), x, slides)


def _operands(x: TensorLike, kernel: TensorLike, rank: int) -> tuple[Tensor, Tensor]:
    x, kernel = operand(x), operand(kernel)
    if kernel.ndim != rank + 2 or x.ndim <= rank or 0 in kernel.shape[:rank]:
        raise ValueError(
            f"a convolution over {rank} axes takes an input with its channels after those, and a kernel of "
            f"{rank + 2} axes, not shapes {x.shape} and {kernel.shape}"
        )
    if (dtype := common_dtype(x.spec, kernel.spec)).kind == "c":
        raise TypeError("a convolution layer takes real numbers. nd.signal convolves complex ones.")
    dtype = np.promote_types(dtype, np.float32)
    return cast(x, dtype), cast(kernel, dtype)


def _check_channels(x: Tensor, kernel: Tensor, channels: int, groups: int) -> None:
    if x.shape[-1] != channels or kernel.shape[-1] % groups:
        raise ValueError(
            f"a kernel of shape {kernel.shape} in {groups} groups does not fit an input of shape {x.shape}"
        )


def _convolved(
    x: TensorLike, kernel: TensorLike, rank: int, strides: Sizes, padding: Padding, dilations: Sizes, groups: int
) -> Tensor:
    (x, kernel), groups = _operands(x, kernel, rank), positive("groups", groups)
    _check_channels(x, kernel, kernel.shape[-2] * groups, groups)
    slides = _slides(x.shape, kernel.shape[:rank], strides, dilations, padding)
    flat = reshape(kernel, (*[1] * (2 - rank), *kernel.shape))
    return _as_images(lambda images, both: convolve(images, flat, both, groups), x, slides)


def conv1d(
    x: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """What `Conv1D` does with its kernel, of shape (size, channels / groups, filters)."""
    return _convolved(x, kernel, 1, strides, padding, dilation_rate, groups)


def conv2d(
    x: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """What `Conv2D` does with its kernel, of shape (height, width, channels / groups, filters)."""
    return _convolved(x, kernel, 2, strides, padding, dilation_rate, groups)


def _slide_back(count: int, size: int, stride: int, dilation: int, padding: Any, extra: int | None) -> Slide:
    """The slide that takes so many steps. Several extents would do, and `extra` says which."""
    span = dilation * (size - 1) + 1
    if extra is None:
        extra = max(0, stride - span) if isinstance(padding, str) else 0
    elif padding == "same" or not 0 <= extra < stride:
        raise ValueError(f'output_padding must be from 0 to below the stride, {stride}, and cannot go with "same"')
    missing = max(0, span - stride)
    before, after = {"valid": (0, 0), "same": (missing // 2, missing - missing // 2)}.get(padding, padding)
    if (extent := (count - 1) * stride + span + extra - before - after) < 1 or not count:
        raise ValueError(f"a transposed convolution with padding {padding} leaves nothing of an axis of {count}")
    return Slide(extent, count, size, stride, dilation, before)


def conv2d_transpose(
    x: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: Padding = "valid",
    dilation_rate: Sizes = 1,
    groups: int = 1,
    output_padding: Sizes | None = None,
) -> Tensor:
    """The transpose of `conv2d` with these arguments. The kernel is (height, width, filters / groups, channels)."""
    (x, kernel), groups, padding = _operands(x, kernel, 2), positive("groups", groups), _padding(padding, 2)
    _check_channels(x, kernel, kernel.shape[-1], groups)
    steps = sizes_of("strides", strides, 2), sizes_of("dilation_rate", dilation_rate, 2)
    extras = [n if n is None else operator.index(n) for n in per_axis("output_padding", output_padding, 2)]
    paddings = [padding] * 2 if isinstance(padding, str) else padding
    slides = tuple(map(_slide_back, x.shape[-3:-1], kernel.shape, *steps, paddings, extras))
    y = CONVOLUTIONS[IMAGE](kernel, reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:])), slides=slides, groups=groups)
    return reshape(y, (*x.shape[:-3], *y.shape[1:]))


class _Convolution(KernelLayer):
    rank: int  # the number of spatial axes
    _is_transposed = False

    def __init__(
        self,
        input_size: int,
        filters: int,
        kernel_size: Sizes,
        rng: Generator,
        *,
        strides: Sizes = 1,
        padding: Padding = "valid",
        dilation_rate: Sizes = 1,
        groups: int = 1,
        **options: Any,
    ) -> None:
        self.strides = sizes_of("strides", strides, self.rank)
        self.padding = _padding(padding, self.rank)
        self.dilation_rate = sizes_of("dilation_rate", dilation_rate, self.rank)
        self.groups = positive("groups", groups)
        channels, filters = positive("input_size", input_size), positive("filters", filters)
        if channels % self.groups or filters % self.groups:
            raise ValueError(f"{groups} groups must divide both {channels} input channels and {filters} filters")
        window = sizes_of("kernel_size", kernel_size, self.rank)
        first, second = (channels, filters)[:: -1 if self._is_transposed else 1]
        super().__init__((*window, first // self.groups, second), filters, rng, **options)

    def call(self, x: TensorLike) -> Tensor:
        kernel, groups = self.kernel, self.groups
        x = features(self, x, kernel.shape[-2] * groups, kernel.dtype, self.rank + 1)
        return self._finish(_convolved(x, kernel, self.rank, self.strides, self.padding, self.dilation_rate, groups))


class Conv1D(_Convolution):
    """Cross-correlation over (..., length, channels). As `Conv2D`, and `padding` may also be "causal"."""

    rank = 1


class Conv2D(_Convolution):
    """Cross-correlation over (..., height, width, channels). The kernel is (*kernel_size, channels / groups, filters).

    `padding` is "valid", "same", a number, or for each axis a number or a pair. The other options are those of `Dense`.
    """

    rank = 2


class Conv2DTranspose(_Convolution):
    """The transpose of `Conv2D`, which enlarges an image. The kernel is (*kernel_size, filters / groups, channels).

    With "same" padding, each side grows by exactly its stride. A number crops so much from each end, and
    `output_padding` adds to the far one. The other options are those of `Conv2D`.
    """

    rank, _is_transposed = 2, True

    def __init__(
        self,
        input_size: int,
        filters: int,
        kernel_size: Sizes,
        rng: Generator,
        *,
        output_padding: Sizes | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_size, filters, kernel_size, rng, **options)
        self.output_padding = output_padding

    def call(self, x: TensorLike) -> Tensor:
        x = features(self, x, self.kernel.shape[-1], self.kernel.dtype, 3)
        settings = self.strides, self.padding, self.dilation_rate, self.groups, self.output_padding
        return self._finish(conv2d_transpose(x, self.kernel, *settings))


class _Pooling(Module):
    rank: int  # the number of spatial axes

    def __init__(self, pool_size: Sizes = 2, strides: Sizes | None = None, padding: Padding = "valid") -> None:
        self.pool_size, self.padding = sizes_of("pool_size", pool_size, self.rank), _padding(padding, self.rank)
        self.strides = self.pool_size if strides is None else sizes_of("strides", strides, self.rank)
        if type(self.padding) is not str and any(max(pair) >= n for pair, n in zip(self.padding, self.pool_size)):
            raise ValueError(f"padding {padding} would leave a window of size {pool_size} with nothing to pool")

    def call(self, x: TensorLike) -> Tensor:
        x = float_input(x)
        slides = _slides(x.shape, sizes_of("pool_size", self.pool_size, self.rank), self.strides, 1, self.padding)
        leading, channels = x.shape[: -self.rank - 1], x.shape[-1]
        if all(s.size == s.stride and s.count * s.size == s.extent and not s.padding for s in slides):
            # The windows tile the input, so nothing is copied.
            tiles = reshape(x, (*leading, *(n for s in slides for n in (s.count, s.size)), channels))
            return self._reduce(tiles, (-4, -2)[-self.rank :], None)
        return self._slide(x, slides)

    def _slide(self, x: Tensor, slides: list[Slide]) -> Tensor:
        if all(not s.padding and (s.count - 1) * s.stride + s.size <= s.extent for s in slides):
            return self._reduce(_windows(x, slides), _WINDOW, None)
        present = _windows(filled(make_spec((*(s.extent for s in slides), 1), x.dtype), 1), slides)
        return self._reduce(_windows(x, slides), _WINDOW, present)

    def _reduce(self, windows: Tensor, axes: Shape, present: Tensor | None) -> Tensor:
        """Pool along `axes`. If there is padding, `present` is 0 there and 1 elsewhere."""
        raise NotImplementedError


class _MaxPooling(_Pooling):
    def _slide(self, x: Tensor, slides: list[Slide]) -> Tensor:
        if math.prod(s.size for s in slides) > MAX_POOLED_TAPS:
            return super()._slide(x, slides)
        return _as_images(lambda images, both: sliding_max(images, slides=both), x, slides)

    def _reduce(self, windows: Tensor, axes: Shape, present: Tensor | None) -> Tensor:
        return reductions.max(windows if present is None else ops.where(present, windows, -math.inf), axes)


class _AveragePooling(_Pooling):
    def _reduce(self, windows: Tensor, axes: Shape, present: Tensor | None) -> Tensor:
        if present is None:
            return reductions.mean(windows, axes)
        return reductions.sum(windows, axes) / reductions.sum(present, axes)


class MaxPool1D(_MaxPooling):
    """The maximum of each window of (..., length, channels). Ties share the gradient equally."""

    rank = 1


class MaxPool2D(_MaxPooling):
    """The maximum of each window of (..., height, width, channels). Ties share the gradient equally."""

    rank = 2


class AvgPool1D(_AveragePooling):
    """The mean of each window of (..., length, channels). Padding does not count."""

    rank = 1


class AvgPool2D(_AveragePooling):
    """The mean of each window of (..., height, width, channels). Padding does not count."""

    rank = 2
