"""What lower layers need from those above them. The package root fills these in."""

from collections.abc import Callable
from typing import Any

compile_plan: Callable[..., Any]  # the eager kernel of one op
numba_forward: Callable[..., Any]  # `Op.forward`, where the compiler writes the kernel
numba_backward: Callable[..., Any]  # `Op.backward`
from_numba: Callable[..., Any]  # the op for an `@njit` function
stack: Callable[..., Any]  # a list that holds tensors, as one tensor
