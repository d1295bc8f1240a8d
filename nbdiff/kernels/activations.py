"""Activations that do better as one op than as a composite."""

from nbdiff.core.op import ops
from nbdiff.kernels.toolkit.families import elementwise, floating
from nbdiff.kernels.toolkit.scalar import like, select


# The rule reads the result, which the next layer keeps anyway, so the input need not be stored.
@elementwise(floating, lambda g, out, x: ops.where(out <= 0, 0, g))
def relu(x: float) -> float:
    return select(x <= like(x, 0), like(x, 0), x)
