"""Jacobians, as batched products with a basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nbdiff.autodiff.recording import Recording
from nbdiff.core.errors import TracingError
from nbdiff.core.op import Gradients, ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import DType, Shape, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, reshape, zeros
from nbdiff.ops.creation import eye
from nbdiff.ops.shapes import stack
from nbdiff.transforms.vmap import vmap


def over_basis(linear: Callable[[Tensor], Gradients], shape: Shape, dtype: DType) -> Gradients:
    """The results of a linear function for every unit array of a shape, stacked along a new first axis."""
    size = math.prod(shape)
    basis = reshape(eye(size, dtype=dtype), (size, *shape))
    try:
        return vmap(linear)(basis)
    except TracingError:
        if current().tracer or not size:
            raise
    return [None if column[0] is None else stack(column) for column in zip(*map(linear, basis))]  # a rule needs values


def of_recording(
    tape: Recording, target: Tensor, sources: Sequence[Tensor], wants_zeros: bool, per_example: bool
) -> Gradients:
    if per_example and not all(x.ndim and x.shape[:1] == target.shape[:1] for x in sources):
        raise ValueError(
            f"batch_jacobian needs a common first axis, not shapes {[x.shape for x in (target, *sources)]}"
        )

    def pull(seed: Tensor) -> Gradients:
        return tape.backward([target], [broadcast(seed, target.shape)], sources)

    tape.begin_answer(sources)
    rows: Sequence[Any] = over_basis(pull, target.shape[per_example:], target.dtype)
    if not tape.persistent:
        tape.saved.clear()
    blocks = []
    for row, source in zip(rows, sources):
        spec = make_spec(target.shape + source.shape[per_example:], source.dtype)
        if row is None:
            blocks.append(zeros(spec) if wants_zeros else None)
        else:
            blocks.append(ops.reshape(move_axis(row, 0, 1) if per_example else row, shape=spec.shape))
    return blocks
