"""The shapes of an `@njit` function's results, without ever running it on inputs that nobody gave."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np

from nbdiff.core.errors import TracingError
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import first_value
from nbdiff.njit.kernels import Kernels
from nbdiff.runtime import abi


def result_shapes(kernels: Kernels, operands: Sequence[Tensor]) -> list[Shape]:
    """From the statements that the shapes depend on. Most read nothing but the operands' own shapes."""
    if not any(kernels.ranks):
        return [()] * len(kernels.ranks)
    # Only the operands whose values decide a shape are filled in. The pages of the others are never touched.
    arrays = [np.empty(x.shape, x.dtype) for x in operands]
    for i in kernels.needed_for_shapes:
        if (value := first_value(operands[i])) is None:
            raise TracingError(f"the shape of the result of {kernels.name} depends on a value that is not known here")
        arrays[i][...] = value
    extents = np.zeros(sum(kernels.ranks), np.int64)
    abi.call_from_python(kernels.address("shapes", ()), [*arrays, extents])
    remaining = iter(extents.tolist())
    return [tuple(islice(remaining, rank)) for rank in kernels.ranks]
