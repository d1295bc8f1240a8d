"""Conditions on values, which raise in compiled code too."""

from functools import cache

from nbdiff.core.protocols import Check
from nbdiff.core.spec import BOOL
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.logic import where
from nbdiff.kernels.toolkit.families import Elementwise, copy


@cache
def _checker(message: str, exception: type[Exception]) -> Elementwise:
    check = Check(copy, "b", exception, message)
    return Elementwise(copy, lambda holds: ([BOOL], BOOL), None, name="required", check=check, register=False)


def required(x: Tensor, holds: Tensor, message: str, exception: type[Exception] = ValueError) -> Tensor:
    """`x`, which cannot be had unless the condition holds everywhere."""
    return where(_checker(message, exception)(holds), x, 0)  # type: ignore[arg-type]
