"""Winograd's F(2, 3) for a 3 x 3 kernel, which takes 16 multiplications for four results in place of 36.

A tile of 2 x 2 results is `A.T @ ((G @ kernel @ G.T) * (B.T @ tile @ B)) @ A` (Lavin and Gray, 2016). Summed over the
channels, each of the 16 products is a matrix product. Larger tiles would save more, but round ten times as coarsely.
"""

from __future__ import annotations

import math

from nbdiff.core.protocols import Matrix, SandwichOp
from nbdiff.core.spec import FLOAT32, Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.on_demand.sliding import Slides, padded
from nbdiff.kernels.patches import Slide
from nbdiff.kernels.toolkit.rule_helpers import reshape, swapped
from nbdiff.runtime.native import target
from nbdiff.tuning import WINOGRAD_CHANNELS, WINOGRAD_TILES

_A = (1, 0), (1, 1), (1, -1), (0, -1)
_B_T = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
_G = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
_A_T, _G_T = tuple(zip(*_A)), tuple(zip(*_G))


class Sandwich(SandwichOp):
    cannot_fail = True

    def infer(self, x: Spec, *, matrix: Matrix, from_image: bool = False, to_image: bool = False, **_: object) -> Spec:
        rest = self.tiles(x.shape, len(matrix[0])) if from_image else x.shape[2:]
        if to_image:
            return make_spec((rest[0], self.step * rest[1], self.step * rest[2], rest[3]), x.dtype)
        return make_spec((len(matrix), len(matrix), *rest), x.dtype)


sandwich = Sandwich("winograd", register=False)
sandwich.is_unique = True


def pays(image: Tensor, filters: int, slides: Slides, groups: int) -> bool:
    """Only in float32, whose users expect the rounding of a neural network."""
    if image.dtype != FLOAT32 or groups > 1 or any((s.size, s.stride, s.dilation) != (3, 1, 1) for s in slides):
        return False
    channels, tiles = image.shape[3], len(image) * math.prod(s.count // 2 for s in _whole_tiles(slides))
    is_deep = 2 * channels * filters >= WINOGRAD_CHANNELS * max(1, target().vector_bytes // 32) * (channels + filters)
    return is_deep and 16 * (tiles + WINOGRAD_TILES) <= 9 * len(image) * math.prod(s.count for s in slides)


def _whole_tiles(slides: Slides) -> Slides:
    down, across = (s._replace(count=s.count + s.count % 2) for s in slides)
    return down, across


def _of_tiles(image: Tensor, slides: Slides, matrix: Matrix, purpose: str) -> Tensor:
    """For each of the 16 products, a row for each tile. That is too large to keep, so each purpose computes its own."""
    mixed = sandwich(padded(image, _whole_tiles(slides)), matrix=matrix, from_image=True, purpose=purpose)
    return reshape(mixed, (4, 4, math.prod(mixed.shape[2:5]), image.shape[3]))


def result(image: Tensor, kernel: Tensor, slides: Slides) -> Tensor:
    products = _of_tiles(image, slides, _B_T, "result") @ sandwich(kernel, matrix=_G)
    tiles = reshape(products, (4, 4, len(image), *(s.count // 2 for s in _whole_tiles(slides)), kernel.shape[3]))
    return sandwich(tiles, matrix=_A_T, to_image=True)[:, : slides[0].count, : slides[1].count]


def kernel(image: Tensor, result: Tensor, slides: Slides) -> Tensor:
    down, across = (Slide(s.count, s.count, size=1, stride=1, dilation=1, padding=0) for s in slides)
    products = swapped(_of_tiles(image, slides, _B_T, "kernel")) @ _of_tiles(result, (down, across), _A, "kernel")
    return sandwich(products, matrix=_G_T)
