"""The windows that convolution and pooling slide over channels-last images."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbdiff.core.op import Gradients, Params
from nbdiff.core.spec import Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.opaque import Opaque
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.runtime.abi import Dispatcher


class Slide(NamedTuple):
    """How a window moves along one axis."""

    extent: int  # of the image
    count: int  # type: ignore[assignment]  # of positions
    size: int
    stride: int
    dilation: int
    padding: int  # before the first element


# The offsets below are unsigned, because Numba's test for negative indices would keep the loops from vectorising.


@kernel
def _copy_out(image: np.ndarray, pixel: int, windows: np.ndarray, slot: int, length: int) -> None:
    for i in range(length):
        windows[np.uint64(slot + i)] = image[np.uint64(pixel + i)]


@kernel
def _add_back(image: np.ndarray, pixel: int, windows: np.ndarray, slot: int, length: int) -> None:
    for i in range(length):
        image[np.uint64(pixel + i)] += windows[np.uint64(slot + i)]


@kernel
def _clear(windows: np.ndarray, slot: int, length: int) -> None:
    for i in range(length):
        windows[np.uint64(slot + i)] = 0


@kernel
def _ignore(windows: np.ndarray, slot: int, length: int) -> None:
    pass


def _sweep(inside: Dispatcher, outside: Dispatcher) -> Dispatcher:
    """A kernel that visits each contiguous run of each window, which is either in the image or in the padding."""

    @kernel
    def sweep(image: np.ndarray, windows: np.ndarray, down: Shape, across: Shape) -> None:
        height, width, channels = image.shape
        rows, columns, tall, wide, _ = windows.shape
        pixels, slots, slot = image.ravel(), windows.ravel(), 0
        for row in range(rows):
            for column in range(columns):
                left = column * across[0] - across[2]
                is_one_run = across[1] == 1 and left >= 0 and left + wide <= width
                runs, length = (1, wide * channels) if is_one_run else (wide, channels)
                for i in range(tall):
                    y = row * down[0] + i * down[1] - down[2]
                    for j in range(runs):
                        x = left + j * across[1]
                        if 0 <= y < height and 0 <= x < width:
                            inside(pixels, (y * width + x) * channels, slots, slot, length)
                        else:
                            outside(slots, slot, length)
                        slot += length

    return sweep


_extract, _fold = _sweep(_copy_out, _clear), _sweep(_add_back, _ignore)


@kernel
def _patches(image: np.ndarray, windows: np.ndarray, sy: int, dy: int, py: int, sx: int, dx: int, px: int) -> None:
    _extract(image, windows, (sy, dy, py), (sx, dx, px))


@kernel
def _fold_patches(windows: np.ndarray, image: np.ndarray, sy: int, dy: int, py: int, sx: int, dx: int, px: int) -> None:
    _clear(image.ravel(), 0, image.size)
    _fold(image, windows, (sy, dy, py), (sx, dx, px))


class Sliding(Opaque):
    """A linear map between one image and its windows."""

    cannot_fail = True

    def integers(self, params: Params) -> list[int]:
        return [n for slide in params["slides"] for n in (slide.stride, slide.dilation, slide.padding)]

    def jvp(self, tangents: Gradients, out: Tensor, *inputs: Tensor, **params: object) -> Tensor:
        return self(*tangents, **params)


def _windows(image: Spec, *, slides: tuple[Slide, Slide]) -> Spec:
    down, across = slides
    return make_spec((down.count, across.count, down.size, across.size, image.shape[-1]), image.dtype)


def _image(windows: Spec, *, slides: tuple[Slide, Slide]) -> Spec:
    return make_spec((slides[0].extent, slides[1].extent, windows.shape[-1]), windows.dtype)


# `patches` copies out every window, with zeros for the padding. `fold_patches` is its transpose.
patches: Sliding = Sliding(
    _patches,
    _windows,
    lambda g, out, x, slides: fold_patches(g, slides=slides),
    name="patches",
    cores=lambda channels, *, slides: [(*(slide.extent for slide in slides), channels)],
)
fold_patches: Sliding = Sliding(
    _fold_patches,
    _image,
    lambda g, out, x, slides: patches(g, slides=slides),
    name="fold_patches",
    cores=lambda channels, *, slides: [
        (*(slide.count for slide in slides), *(slide.size for slide in slides), channels)
    ],
)
