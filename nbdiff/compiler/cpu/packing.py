"""Decides which right operands are packed ahead of their product. Otherwise each chunk packs what it reads."""

from __future__ import annotations

import math
from dataclasses import replace

from nbdiff.compiler.cpu.gemm import panel_width
from nbdiff.compiler.expr import Buffer
from nbdiff.compiler.steps import Packing, Product, Repeat, Strided
from nbdiff.runtime.native import has_accelerate
from nbdiff.tuning import ACCELERATED_PRODUCT, COMPACT_BYTES, LINE_ELEMENTS, PACKED_BYTES, PACKED_SHARE


def _nbytes(view: Strided) -> int:
    return math.prod(view.shape) * view.dtype.itemsize


def is_compact(right: Strided) -> bool:
    """Whether a right operand serves as it is."""
    is_close = right.strides[0] <= panel_width(right.dtype) or _nbytes(right) <= COMPACT_BYTES
    return right.shape[1] == 1 or (right.strides[1] == 1 and is_close and not right.shape[1] % LINE_ELEMENTS)


def has_room_to_pack(product: Product) -> bool:
    return _nbytes(product.right) <= min(PACKED_BYTES, PACKED_SHARE * _nbytes(product.out))


def _is_accelerated(product: Product) -> bool:
    return has_accelerate() and not product.nests and math.prod(product.extents) >= ACCELERATED_PRODUCT


class Packer:
    """For one block of steps, which may be inside a `loop`."""

    def __init__(self, specialised: bool, loop: Repeat | None = None) -> None:
        self.specialised, self._loop = specialised, loop
        self.ahead_of_loop: list[Packing] = []  # of operands that are the same in every iteration
        self._pending: list[Packing] = []
        self._panels: dict[Strided, Buffer] = {}

    def packed(self, product: Product, shared: bool) -> Product:
        """`shared` says whether many chunks read all of the operand."""
        right, loop = product.right, self._loop
        if len(right.shape) > 2 or product.narrow:
            return product
        is_fixed = loop is not None and right.buffer in loop.inputs and _nbytes(right) <= PACKED_BYTES
        if is_compact(right) or _is_accelerated(product) or not (is_fixed or (shared and has_room_to_pack(product))):
            if self.specialised:
                return product
            right = right._replace(shape=(right.shape[0], 0))  # generic code has the step even so, with nothing to do
        if right not in self._panels:
            (k, n), width = right.shape, panel_width(right.dtype)
            self._panels[right] = Buffer(right.dtype, -(-n // width) * width * k)
            (self.ahead_of_loop if is_fixed else self._pending).append(Packing(right, self._panels[right]))
            if loop is not None and is_fixed:
                loop.inputs.add(self._panels[right])
        return replace(product, panels=self._panels[right])

    def take(self) -> list[Packing]:
        """The steps that must run before the products that were packed since the last call."""
        pending, self._pending = self._pending, []
        return pending
