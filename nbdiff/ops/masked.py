"""`y[mask] *= 2` with a traced mask. The part has no known shape, but the statement as a whole is a `where`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, operand, snapshot
from nbdiff.ops.arguments import unknown_shape


def _refuse(_: object) -> NoReturn:
    raise unknown_shape("a mask")


class MaskedPart(Tensor):
    """`whole[mask]`, where the mask covers the leading axes. Any use raises, but for an update and an assignment."""

    __slots__ = ("mask", "whole")
    payload = spec = serial = _links = property(_refuse)

    def __init__(self, whole: Tensor, mask: Tensor) -> None:
        self.whole, self.mask = snapshot(operand(whole)), snapshot(mask)

    def condition(self) -> Tensor:
        return ops.reshape(self.mask, shape=self.mask.shape + (1,) * (self.whole.ndim - self.mask.ndim))

    def fits(self, x: Tensor, mask: object) -> bool:
        return type(mask) is Tensor and mask.payload is self.mask.payload and x.shape == self.whole.shape


def _update(name: str) -> Callable[[MaskedPart, object], MaskedPart]:
    def method(self: MaskedPart, other: object) -> MaskedPart:
        if isinstance(other, MaskedPart) and other.fits(self.whole, self.mask):
            other = ops.where(self.condition(), other.whole, True)  # so that what is left out divides safely
        elif operand(other).ndim > self.whole.ndim - self.mask.ndim:
            _refuse(self)
        return MaskedPart(getattr(ops.alias(self.whole), name)(other), self.mask)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(MaskedPart, f"__i{_name}__", _update(f"__i{_name}__"))
