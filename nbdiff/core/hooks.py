"""What lower layers need from those above them. The package root fills these in."""

from collections.abc import Callable
from typing import Any

compile_plan: Callable[..., Any]  # the eager kernel of one op
compile_rule: Callable[..., Any]  # the kernel of a traced derivative rule
as_one_op: Callable[..., Any]  # a traced rule, as open recorders see it
numba_forward: Callable[..., Any]  # `Op.forward`, where the compiler writes the kernel
numba_backward: Callable[..., Any]  # `Op.backward`
from_numba: Callable[..., Any]  # the op for an `@njit` function
stack: Callable[..., Any]  # a list that holds tensors, as one tensor
