"""Two-dimensional convolution of channels-last images, and its two transposes. No patch is ever copied out.

`sum(result * convolve(image, kernel))` is linear in each of its three arrays. Its gradient by any one of them is an op
of the other two, so the three ops are each other's derivatives at every order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbdiff.core.op import Gradients, Mask, Op, Plan, ops
from nbdiff.core.protocols import Nest, NestedProductOp
from nbdiff.core.spec import Spec, dense_strides, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.on_demand import narrow, winograd
from nbdiff.kernels.on_demand.sliding import Slides, padded, phase_of, phases, taps, turned
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, reshape, swapped, total, with_batch, zeros
from nbdiff.tuning import FEW_FILTERS, KERNEL_PARTS, MAX_UNROLLED_TAPS

# Their shapes are (n, height, width, channels), (*window, channels / groups, filters) and (n, *positions, filters).
IMAGE, KERNEL, RESULT = range(3)
Levels = Sequence[tuple[int, int]]  # of a nest, as extents and strides


class NestedProduct(NestedProductOp):
    cannot_fail = True

    def infer(self, x: Spec, right: Spec, *, rows: Nest, **_: object) -> Spec:
        return make_spec((*right.shape[:-2], math.prod(extent for extent, _ in rows), right.shape[-1]), x.dtype)


nested_product = NestedProduct("convolve", register=False)


def _merged(*levels: tuple[int, int]) -> Nest:
    """The same nest with as few levels as can be, so that its innermost runs are long."""
    nest: list[tuple[int, int]] = []
    for extent, stride in (level for level in levels if level[0] != 1):
        nest.append((extent * nest.pop()[0] if nest and nest[-1][1] == extent * stride else extent, stride))
    return tuple(nest) or ((1, 0),)


class _Windows:
    """Where the windows of a padded image are, in its elements' order."""

    def __init__(self, image: Tensor, slides: Slides) -> None:
        self.image = padded(image, slides)
        next_image, *steps, _ = dense_strides(self.image.shape)
        self.positions = [(len(image), next_image), *((s.count, s.stride * step) for s, step in zip(slides, steps))]
        self.taps = [(s.size, s.dilation * step) for s, step in zip(slides, steps)]


def _has_few_filters(channels: int, filters: int, slides: Slides, groups: int) -> bool:
    """Then a product with a column for each filter would leave most of its vectors empty."""
    is_plain = groups == 1 and all(s.stride == 1 for s in slides)
    return is_plain and 2 * filters <= min(channels, 2 * FEW_FILTERS)


def _result(image: Tensor, kernel: Tensor, slides: Slides, groups: int) -> Tensor:
    channels, filters = image.shape[-1], kernel.shape[-1]
    shape, area = (len(image), *(s.count for s in slides), filters), math.prod(kernel.shape[:2])
    if _has_few_filters(channels, filters, slides, groups) and area <= MAX_UNROLLED_TAPS:
        return _sum_of_shifts(image, kernel, slides)
    if winograd.pays(image, filters, slides, groups):
        return winograd.result(image, kernel, slides)
    windows, each = _Windows(image, slides), channels // groups
    right, depth = reshape(kernel, (area * each, filters)), [*windows.taps, (each, 1)]
    if groups == 1:
        return reshape(_product(windows.image, right, windows.positions, depth, ()), shape)
    right = move_axis(reshape(right, (area * each, groups, filters // groups)), 1, 0)
    return reshape(move_axis(_product(windows.image, right, windows.positions, depth, (each,)), 0, 1), shape)


def _product(x: Tensor, right: Tensor, rows: Levels, depth: Levels, strides: tuple[int, ...]) -> Tensor:
    return nested_product(x, right, rows=_merged(*rows), depth=_merged(*depth), strides=strides)


def _sum_of_shifts(image: Tensor, kernel: Tensor, slides: Slides) -> Tensor:
    """Mix the channels first, once for each tap and filter, and then move each tap's share to its place."""
    *pixels, channels = image.shape
    area, filters = math.prod(kernel.shape[:2]), kernel.shape[-1]
    mixed = reshape(swapped(kernel), (area * filters, channels)) @ swapped(
        reshape(image, (math.prod(pixels), channels))
    )
    planes = padded(reshape(mixed, (area * filters * len(image), *pixels[1:], 1)), slides)
    planes = reshape(planes, (area, filters, len(image), *planes.shape[1:3]))
    batch = range(filters), range(len(image))
    shares = total(ops.window(planes, index=(i, *batch, *tap)) for i, tap in enumerate(taps(slides)))
    assert shares is not None
    return move_axis(ops.barrier(shares, token=None), 0, -1)  # added in this order, in which its rows are long


def _image(kernel: Tensor, result: Tensor, slides: Slides, groups: int) -> Tensor:
    """A stride splits the image into interleaved phases, each of which is a convolution with some of the taps."""
    shape = len(result), *(s.extent for s in slides), kernel.shape[2] * groups
    image = zeros(make_spec(shape, result.dtype))
    for pixels, reaching, back in phases(slides):
        some = ops.window(kernel, index=(*reaching, *map(range, kernel.shape[2:])))
        phase = _result(result, turned(some, groups), back, groups)
        if phase.shape == shape:
            return phase
        image = ops.window_set(image, phase, index=(range(shape[0]), *pixels, range(shape[3])))
    return image


def _kernel(image: Tensor, result: Tensor, slides: Slides, groups: int) -> Tensor:
    channels, filters = image.shape[-1], result.shape[-1]
    each = channels // groups
    shape = *(s.size for s in slides), each, filters
    if _has_few_filters(channels, filters, slides, groups):
        down, across = (phase[1] for s in slides if (phase := phase_of(s, 0)))
        return swapped(_kernel(result, image, (down, across), 1)[::-1, ::-1])
    if winograd.pays(image, filters, slides, groups):
        return winograd.kernel(image, result, slides)
    windows = _Windows(image, slides)
    positions = windows.positions

    # A small kernel has too few rows to share among threads, so it is a sum over parts of the positions.
    level = int(len(image) == 1)
    extent, stride = positions[level]
    parts = max(
        n for n in range(1, KERNEL_PARTS + 1) if n == 1 or (not extent % n and n * math.prod(shape) <= result.size)
    )
    positions[level] = extent // parts, stride
    strides, depth = (extent // parts * stride,), math.prod(result.shape[:3]) // parts
    right = move_axis(reshape(result, (parts, depth, groups, filters // groups)), 2, 1)
    found = move_axis(_product(windows.image, right, [*windows.taps, (each, 1)], positions, (*strides, each)), 1, 2)
    return reshape(found[0] if parts == 1 else ops.sum(found, axes=(0,), keepdims=False), shape)


class Convolution(Op):
    """Gives the array that plays one `role` from the other two, in the order of their roles."""

    cannot_fail = True

    def __init__(self, name: str, role: int) -> None:
        super().__init__(name, register=False)
        self.is_unique = True
        self.role, self.operand_roles = role, [other for other in (IMAGE, KERNEL, RESULT) if other != role]

    def infer(self, a: Spec, b: Spec, *, slides: Slides, groups: int) -> Spec:
        if self.role == IMAGE:
            return make_spec((b.shape[0], *(s.extent for s in slides), a.shape[2] * groups), a.dtype)
        if self.role == KERNEL:
            return make_spec((*(s.size for s in slides), a.shape[3] // groups, b.shape[3]), a.dtype)
        return make_spec((a.shape[0], *(s.count for s in slides), b.shape[3]), a.dtype)

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return not all(varies)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor, **params: object) -> Gradients:
        arrays = {self.role: g, **dict(zip(self.operand_roles, operands))}
        rules = (CONVOLUTIONS[role] for role in self.operand_roles)
        return [
            op(*map(arrays.get, op.operand_roles), **params) if wanted else None for op, wanted in zip(rules, needed)
        ]

    def jvp(self, tangents: Gradients, out: Tensor, a: Tensor, b: Tensor, **params: object) -> Tensor | None:
        pairs = (tangents[0], b), (a, tangents[1])
        return total(self(x, y, **params) for x, y in pairs if x is not None and y is not None)

    def batch(self, size: int, batched: Mask, *operands: Tensor, slides: Slides, groups: int) -> Tensor:
        """Examples that share a kernel are more images. Otherwise they are more groups."""
        if self.role != KERNEL and not batched[self.operand_roles.index(KERNEL)]:
            joined = (
                reshape(x, (size * x.shape[1], *x.shape[2:])) if varies else x for x, varies in zip(operands, batched)
            )
            out = self(*joined, slides=slides, groups=groups)
            return reshape(out, (size, operands[batched.index(True)].shape[1], *out.shape[1:]))
        shape = self.infer(
            *(make_spec(x.shape[b:], x.dtype) for x, b in zip(operands, batched)), slides=slides, groups=groups
        ).shape
        if not size:
            return zeros(make_spec((0, *shape), operands[0].dtype))
        apart = (move_axis(with_batch(x, varies, size), 0, 3) for x, varies in zip(operands, batched))
        out = self(*(reshape(x, (*x.shape[:3], size * x.shape[4])) for x in apart), slides=slides, groups=size * groups)
        return move_axis(reshape(out, (*shape[:3], size, shape[3])), 3, 0)

    def simplify(self, specialised: bool, a: Tensor, b: Tensor, *, slides: Slides, groups: int) -> Tensor:
        out = self.infer(a.spec, b.spec, slides=slides, groups=groups)
        if not (a.size and b.size and out.size):
            return zeros(out)
        arrays = {self.role: out, **dict(zip(self.operand_roles, (a.spec, b.spec)))}
        if narrow.fits(arrays[IMAGE].shape[3], arrays[RESULT].shape[3], slides, groups, out.dtype):
            return (narrow.image, narrow.kernel, narrow.result)[self.role](a, b, slides, groups)
        return (_image, _kernel, _result)[self.role](a, b, slides, groups)


CONVOLUTIONS = [Convolution(name, role) for role, name in enumerate(["convolve_back", "convolve_kernel", "convolve"])]


def convolve(image: Tensor, kernel: Tensor, slides: Slides, groups: int) -> Tensor:
    *pixels, channels = image.shape
    if 1 < channels == groups < (filters := kernel.shape[-1]):  # repeated channels make it one filter for each
        image = broadcast(reshape(image, (*image.shape, 1)), (*image.shape, filters // channels))
        image, groups = reshape(image, (*pixels, filters)), filters
    return CONVOLUTIONS[RESULT](image, kernel, slides=slides, groups=groups)
