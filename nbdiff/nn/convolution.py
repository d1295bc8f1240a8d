"""Convolution and pooling, over channels-last inputs with any leading axes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import Shape, make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand.convolution import convolve
from nbdiff.kernels.on_demand.sliding import Slides, sliding_max
from nbdiff.kernels.patches import Slide, patches
from nbdiff.kernels.toolkit.rule_helpers import filled, reshape
from nbdiff.nn.arguments import features, float_input, positive
from nbdiff.nn.layers import KernelLayer
from nbdiff.nn.module import Module
from nbdiff.ops import reductions
from nbdiff.random import Generator
from nbdiff.tuning import MAX_POOLED_TAPS

Sizes = int | tuple[int, ...]
Padding = str | int | tuple[Any, ...]
_WINDOW = -3, -2  # the axes of one window among the patches
_ONE_ROW = Slide(1, 1, 1, 1, 1, 0)


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if np.iterable(value) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one number, or a sequence of length {rank}, not {value!r}")
    return values


def _sizes(name: str, value: Any, rank: int) -> Shape:
    return tuple(positive(name, n) for n in _per_axis(name, value, rank))


def _padding(padding: Padding, rank: int) -> Any:
    """One of the names, or the amounts before and after for each axis."""
    if isinstance(padding, str):
        names = ("valid", "same", "causal") if rank == 1 else ("valid", "same")
        if padding not in names:
            raise ValueError(f"padding must be a number or one of {', '.join(names)}, not {padding!r}")
        return padding
    pairs = tuple(tuple(map(operator.index, _per_axis("padding", n, 2))) for n in _per_axis("padding", padding, rank))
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
    strides, dilations = _sizes("strides", strides, rank), _sizes("dilation_rate", dilations, rank)
    return list(map(_slide, shape[-rank - 1 : -1], sizes, strides, dilations, paddings))


def _as_images(f: Callable[[Tensor, Slides], Tensor], x: Tensor, slides: list[Slide]) -> Tensor:
    """Apply a function of (n, height, width, channels), whatever the leading axes are. A sequence is one row."""
    leading, (down, across) = x.shape[: -len(slides) - 1], [_ONE_ROW, *slides][-2:]
    y = f(reshape(x, (math.prod(leading), down.extent, across.extent, x.shape[-1])), (down, across))
    return reshape(y, (*leading, *y.shape[3 - len(slides) :]))


def _windows(x: Tensor, slides: list[Slide]) -> Tensor:
    """The patches, of shape (..., *positions, window height, window width, channels)."""
    return _as_images(lambda images, both: patches(images, slides=both), x, slides)


class _Convolution(KernelLayer):
    rank: int  # the number of spatial axes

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
        self.strides = _sizes("strides", strides, self.rank)
        self.padding = _padding(padding, self.rank)
        self.dilation_rate = _sizes("dilation_rate", dilation_rate, self.rank)
        self.groups = positive("groups", groups)
        channels, filters = positive("input_size", input_size), positive("filters", filters)
        if channels % self.groups or filters % self.groups:
            raise ValueError(f"{groups} groups must divide both {channels} input channels and {filters} filters")
        window = _sizes("kernel_size", kernel_size, self.rank)
        super().__init__((*window, channels // self.groups, filters), rng, **options)

    def call(self, x: TensorLike) -> Tensor:
        (*window, channels, _), groups = self.kernel.shape, self.groups
        x = features(self, x, channels * groups, self.kernel.dtype, self.rank + 1)
        slides = _slides(x.shape, tuple(window), self.strides, self.dilation_rate, self.padding)
        kernel = reshape(self.kernel, (*[1] * (2 - self.rank), *self.kernel.shape))
        return self._finish(_as_images(lambda images, both: convolve(images, kernel, both, groups), x, slides))


class Conv1D(_Convolution):
    """Cross-correlation over (..., length, channels). As `Conv2D`, and `padding` may also be "causal"."""

    rank = 1


class Conv2D(_Convolution):
    """Cross-correlation over (..., height, width, channels). The kernel is (*kernel_size, channels / groups, filters).

    `padding` is "valid", "same", a number, or for each axis a number or a pair. The other options are those of `Dense`.
    """

    rank = 2


class _Pooling(Module):
    rank: int  # the number of spatial axes

    def __init__(self, pool_size: Sizes = 2, strides: Sizes | None = None, padding: Padding = "valid") -> None:
        self.pool_size, self.padding = _sizes("pool_size", pool_size, self.rank), _padding(padding, self.rank)
        self.strides = self.pool_size if strides is None else _sizes("strides", strides, self.rank)
        if type(self.padding) is not str and any(max(pair) >= n for pair, n in zip(self.padding, self.pool_size)):
            raise ValueError(f"padding {padding} would leave a window of size {pool_size} with nothing to pool")

    def call(self, x: TensorLike) -> Tensor:
        x = float_input(x)
        slides = _slides(x.shape, _sizes("pool_size", self.pool_size, self.rank), self.strides, 1, self.padding)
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
