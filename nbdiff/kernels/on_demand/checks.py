"""Conditions on values, which raise in compiled code too."""

from functools import cache

from nbdiff.core.protocols import Check
from nbdiff.core.spec import BOOL
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.logic import where
from nbdiff.kernels.toolkit.families import Elementwise, copy


@cache
def _checker(message: str) -> Elementwise:
    check = Check(copy, "b", ValueError, message)
    return Elementwise(copy, lambda holds: ([BOOL], BOOL), None, name="required", check=check, register=False)


def required(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """`x`, which cannot be had unless the condition holds everywhere."""
    return where(_checker(message)(holds), x, 0)
