"""Elementwise functions. An op that follows the NumPy ufunc of its name is public as it is."""

from typing import Any

import numpy as np

from nbdiff.core.op import ops, registry
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import small_power
from nbdiff.ops.arguments import functions, numpy_function
from nbdiff.ops.creation import asarray

functions.update({name: op for name, op in registry.items() if getattr(op, "ufunc", None) is getattr(np, name, op)})
functions.update(abs=ops.absolute, true_divide=ops.divide, mod=ops.remainder)


@numpy_function()
def power(x: Any, y: Any, /) -> Tensor:
    """`x` to the power `y`. Small Python exponents become multiplications."""
    if type(y) in (int, float) and isinstance(x, Tensor) and x._spec.floating:
        if (result := small_power(x, y)) is not None:
            return result
    return ops.power(x, y)


@numpy_function()
def where(condition: Any, x: Any, y: Any, /) -> Tensor:
    """`x` where the condition holds and `y` elsewhere. A NaN in the other branch does not reach the gradient."""
    return ops.where(condition, x, y)


@numpy_function()
def clip(a: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit values to a range. At a limit, the value and the limit share the gradient equally."""
    a = asarray(a) if min is None else ops.maximum(a, min)
    return a if max is None else ops.minimum(a, max)
