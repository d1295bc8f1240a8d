"""Functions of many ops that run as one program when they are eager and large."""

from __future__ import annotations

import functools
from collections.abc import Callable

from nbdiff.core.op import Op
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.tuning import FUSED_SIZE

Composite = Callable[..., Tensor]


class _OnePass(Op):
    """No recorder ever sees it, so it needs no rules."""

    def __init__(self, function: Composite) -> None:
        super().__init__(function.__name__, register=False)
        self.function = function

    def infer(self, *specs: Spec) -> Spec:
        return trace(lambda *operands: [self.function(*operands)], specs).output_specs[0]

    def simplify(self, specialised: bool, *operands: Tensor) -> Tensor:
        return self.function(*operands)


def in_one_pass(function: Composite) -> Composite:
    """For a function of tensors whose cost follows the size of the first."""
    op = _OnePass(function)

    @functools.wraps(function)
    def run(*operands: Tensor) -> Tensor:
        return (op if operands[0].size >= FUSED_SIZE and current() is EAGER else function)(*operands)

    return run
