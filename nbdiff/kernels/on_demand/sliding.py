"""Sliding windows as slices of a padded image, one for each element of the window, and the maximum over them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from nbdiff.core.op import Gradients, Mask, Op, ops
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.patches import Slide
from nbdiff.kernels.toolkit.rule_helpers import cast, filled, reshape, total, zeros

Slides = tuple[Slide, Slide]


def reach(slide: Slide) -> int:
    """From the first element of the first window to the last of the last."""
    return (slide.count - 1) * slide.stride + (slide.size - 1) * slide.dilation + 1


def padded(image: Tensor, slides: Slides, fill: float = 0) -> Tensor:
    """Pad images so that the first window starts at element 0. Negative padding crops."""
    if all(not s.padding and reach(s) <= s.extent for s in slides):
        return image
    kept = [range(max(0, -s.padding), min(s.extent, reach(s) - s.padding)) for s in slides]
    frame = filled(make_spec((len(image), *map(reach, slides), image.shape[3]), image.dtype), fill)
    if not all(kept):
        return frame
    places = [range(part.start + s.padding, part.stop + s.padding) for part, s in zip(kept, slides)]
    every, own = range(len(image)), range(image.shape[3])
    if list(map(len, kept)) != [s.extent for s in slides]:
        image = ops.window(image, index=(every, *kept, own))
    return ops.window_set(frame, image, index=(every, *places, own))


def taps(slides: Slides) -> Iterator[tuple[range, ...]]:
    """For each element of the window, the rows and columns of the padded image that it visits."""
    firsts = (range(0, s.size * s.dilation, s.dilation) for s in slides)
    visits = ([range(i, i + (s.count - 1) * s.stride + 1, s.stride) for i in some] for some, s in zip(firsts, slides))
    return itertools.product(*visits)


def phase_of(slide: Slide, first: int) -> tuple[range, Slide] | None:
    """The taps that reach every `stride`-th element of the image from `first` on, and their slide over the result."""
    reaching = [i for i in range(slide.size) if (first + slide.padding - i * slide.dilation) % slide.stride == 0]
    if not reaching or first >= slide.extent:
        return None
    common = math.gcd(slide.stride, slide.dilation)
    padding = (reaching[-1] * slide.dilation - first - slide.padding) // slide.stride
    count = len(range(first, slide.extent, slide.stride))
    mirrored = Slide(slide.count, count, len(reaching), 1, slide.dilation // common, padding)
    return range(reaching[-1], reaching[0] - 1, -slide.stride // common), mirrored


def phases(slides: Slides) -> Iterator[tuple[tuple[range, range], tuple[range, range], Slides]]:
    """For each phase of the image that a window reaches: its rows and columns, its taps, and their slides."""
    for firsts in itertools.product(*(range(s.stride) for s in slides)):
        down, across = map(phase_of, slides, firsts)
        if down and across:
            rows, columns = (range(first, s.extent, s.stride) for first, s in zip(firsts, slides))
            yield (rows, columns), (down[0], across[0]), (down[1], across[1])


def turned(kernel: Tensor, groups: int) -> Tensor:
    """The kernel that maps filters back to channels."""
    *window, each, filters = kernel.shape
    by_group = reshape(kernel, (*window, each, groups, filters // groups))
    return reshape(ops.transpose(by_group, axes=(0, 1, 4, 3, 2)), (*window, filters // groups, groups * each))


def _tapped(frame: Tensor, slides: Slides) -> list[Tensor]:
    return [ops.window(frame, index=(range(len(frame)), *tap, range(frame.shape[3]))) for tap in taps(slides)]


def _shares(x: Tensor, out: Tensor, slides: Slides) -> tuple[list[Tensor], Tensor]:
    """For each tap, 1 where it holds the maximum. And how many do."""
    frame = ops.barrier(padded(x, slides, -math.inf), token=None)  # or the forward pass would save its taps
    hits = [cast(tap == out, x.dtype) for tap in _tapped(frame, slides)]
    return hits, functools.reduce(ops.add, hits)


class SlidingMax(Op):
    """Of (n, height, width, channels). Ties share the gradient equally."""

    cannot_fail = True

    def infer(self, x: Spec, *, slides: Slides) -> Spec:
        return make_spec((x.shape[0], *(s.count for s in slides), x.shape[3]), x.dtype)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, slides: Slides) -> Gradients:
        """Each phase of the image collects from the windows that reach it, so each pixel is written once."""
        share, found = g / _shares(x, out, slides)[1], zeros(x.spec)
        for spans, _, back in phases(slides):
            own = ops.window(x, index=(pixels := (range(len(x)), *spans, range(x.shape[3]))))
            shares, tops = (_tapped(padded(y, back), back) for y in (share, out))
            parts = total(chain(part, cast(own == top, x.dtype)) for part, top in zip(shares, tops))
            found = ops.window_set(found, parts, index=pixels)
        return [found]

    def jvp(self, tangents: Gradients, out: Tensor, x: Tensor, *, slides: Slides) -> Tensor | None:
        (tangent,), (hits, count) = tangents, _shares(x, out, slides)
        assert tangent is not None
        return total(chain(part / count, hit) for part, hit in zip(_tapped(padded(tangent, slides), slides), hits))

    def batch(self, size: int, batched: Mask, x: Tensor, *, slides: Slides) -> Tensor:
        out = self(reshape(x, (size * x.shape[1], *x.shape[2:])), slides=slides)
        return reshape(out, (*x.shape[:2], *out.shape[1:]))

    def simplify(self, specialised: bool, x: Tensor, *, slides: Slides) -> Tensor:
        return functools.reduce(ops.maximum, _tapped(padded(x, slides, -math.inf), slides))


sliding_max = SlidingMax("sliding_max", register=False)
sliding_max.is_unique = True
