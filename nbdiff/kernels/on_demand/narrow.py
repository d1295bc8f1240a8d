"""A convolution whose groups fit in a vector, such as a depthwise one, and its two transposes. All three are one op."""

from __future__ import annotations

import math
from collections.abc import Iterable

from nbdiff.core.op import ops
from nbdiff.core.protocols import NarrowOp, Sweep
from nbdiff.core.spec import DType, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.on_demand.sliding import Slides, reach, turned
from nbdiff.kernels.patches import Slide
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.runtime.native import target
from nbdiff.tuning import CHUNK_BYTES, REUSE


class Narrow(NarrowOp):
    cannot_fail = True

    def infer(self, images: Spec, kernel: Spec, *, sweeps: tuple[Sweep, Sweep], group: int, apart: bool) -> Spec:
        extents = *(x.parts for x in sweeps), *(x.positions for x in sweeps), group if apart else 1
        return make_spec((images.shape[0], *extents, images.shape[3]), images.dtype)


narrow = Narrow("narrow", register=False)


def _lanes(dtype: DType) -> int:
    return target().vector_bytes // dtype.itemsize


def fits(channels: int, filters: int, slides: Slides, groups: int, dtype: DType) -> bool:
    has_room = channels * math.prod(reach(s) + s.extent + abs(s.padding) for s in slides) < 2**56  # for offsets
    return groups > 1 and channels == filters and not _lanes(dtype) % (channels // groups) and has_room


def _widened(x: Tensor) -> Tensor:
    """With zeros added, if its channels do not fill one vector."""
    if x.shape[3] >= (lanes := _lanes(x.dtype)):
        return x
    return ops.window_set(zeros(make_spec((*x.shape[:3], lanes), x.dtype)), x, index=tuple(map(range, x.shape)))


def _sweep(s: Slide) -> Sweep:
    """A step that is never taken may be too large for native code."""
    stride, dilation = s.stride if s.count > 1 else 1, s.dilation if s.size > 1 else 1
    return Sweep(s.extent, s.count, s.size, stride, dilation, s.padding, 1, s.size)


def _summed(images: Tensor, kernel: Tensor, sweeps: Iterable[Sweep]) -> Tensor:
    found = narrow(_widened(images), _widened(kernel), sweeps=tuple(sweeps), group=kernel.shape[2], apart=False)
    return found[:, 0, 0, :, :, 0, : images.shape[3]]


def result(image: Tensor, kernel: Tensor, slides: Slides, groups: int) -> Tensor:
    return _summed(image, turned(kernel, groups), map(_sweep, slides))


def image(kernel: Tensor, result: Tensor, slides: Slides, groups: int) -> Tensor:
    """Each pixel collects from the positions whose windows reach it."""
    sweeps = map(_sweep, slides)
    back = (Sweep(s.positions, s.extent, s.size, 1, -s.dilation, -s.padding, s.stride, s.size) for s in sweeps)
    return _summed(result, kernel, back)


def kernel(image: Tensor, result: Tensor, slides: Slides, groups: int) -> Tensor:
    """Positions and taps change places. The sum goes in parts, which threads share and the second cache holds."""
    (down, across), channels = map(_sweep, slides), image.shape[3]
    area = max(CHUNK_BYTES // (2 * channels * image.dtype.itemsize), REUSE * down.size * across.size)
    parts = min(max(1, area // across.positions), down.positions), min(area, across.positions)
    sweeps = tuple(
        Sweep(s.extent, s.size, s.positions, s.dilation, s.stride, s.padding, 1, part)
        for s, part in zip((down, across), parts)
    )
    found = narrow(_widened(image), _widened(result), sweeps=sweeps, group=channels // groups, apart=True)
    return turned(ops.sum(found, axes=(0, 1, 2), keepdims=False)[..., :channels], groups)
