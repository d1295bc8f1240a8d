"""Products of vectors and matrices."""

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.ops.arguments import numpy_function


@numpy_function()
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """The matrix product, over broadcast batches. Transposed operands are read where they are."""
    return ops.matmul(x1, x2)
