"""What lower layers need from those above them. The package root fills these in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbdiff.core.op import Mask, Op, Params, Plan, Runner
    from nbdiff.core.tensor import Tensor, TensorLike
    from nbdiff.runtime.abi import Dispatcher

compile_plan: Callable[[Plan], Runner]  # the native code of one eager op
numba_forward: Callable[[Op], Dispatcher]  # `Op.forward`
numba_backward: Callable[[Op, Mask, Params], Dispatcher]  # `Op.backward`
from_numba: Callable[[Dispatcher], Callable[..., object]]  # the op for an `@njit` function
stack: Callable[[Sequence[TensorLike]], Tensor]  # a list that holds tensors, as one tensor
fused_call: Callable[[str], Op]  # the op of this name that runs a graph as one generic program
