"""Finding the op that first made a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from nbdiff.core.errors import Error, TracingError, user_line
from nbdiff.core.op import Plan, ops
from nbdiff.core.recorder import Recorder, current
from nbdiff.core.tensor import Tensor

MAX_ORIGINS = 400_000  # past this the older half is forgotten, so that a whole training run can be watched


class AnomalyError(Error, FloatingPointError):
    """An op made a NaN or an infinity under `detect_anomaly`."""


class _Cause(NamedTuple):
    """What made a value."""

    op: str
    line: str


_UNKNOWN = _Cause("an op", "a line that ran before detect_anomaly, or long ago")


def _made_anomaly(plan: Plan, inputs: Sequence[np.ndarray], out: np.ndarray) -> str | None:
    """What is wrong with a result and was not wrong with the inputs."""
    if plan.op in (ops.chain, ops.chain_divide):
        x, y = inputs
        undefined = (x == 0) & (y == 0) if plan.op is ops.chain_divide else (x == 0) & np.isinf(y)
        if undefined.any():
            return "a NaN (0 times infinity, which the gradient counts as 0)"
    aligned = plan.op.elementwise  # otherwise any element of an input may reach any of the result
    for name, is_bad, was_bad in ("a NaN", np.isnan, np.isnan), ("an infinity", np.isinf, lambda x: ~np.isfinite(x)):
        new = is_bad(out)
        for x in inputs:
            new = new & ~(was_bad(x) if aligned else was_bad(x).any())
        if new.any():
            return name
    return None


class _Detector(Recorder):
    def __init__(self) -> None:
        self.origins: dict[int, _Cause] = {}  # by serial
        self.differentiating: _Cause | None = None

    def __enter__(self) -> Self:
        if current().tracer:
            raise TracingError("detect_anomaly needs values, so open it outside the traced function")
        super().__enter__()
        self.inspecting = True
        return self

    def note_backward(self, serial: int | None) -> None:
        self.differentiating = None if serial is None else self.origins.get(serial, _UNKNOWN)

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        if plan.op is ops.recompute:  # so that each op inside is seen
            return tuple(map(ops.alias, plan.params["graph"].replay(operands)))
        inputs = [x.payload.copy() if plan.in_place else x.payload for x in operands if x.spec.has_derivative]
        result = self.parent.apply(plan, operands)
        name = plan.params["rule"].name if plan.op is ops.custom else plan.op.name
        origin = self.differentiating or _Cause(name, user_line())
        if len(self.origins) > MAX_ORIGINS:
            self.origins = dict(islice(self.origins.items(), MAX_ORIGINS // 2, None))
        for out in plan.unpack(result):
            self.origins[out.serial] = origin
            if out.spec.has_derivative and (found := _made_anomaly(plan, inputs, out.payload)):
                part, self.differentiating = "the backward pass of " if self.differentiating else "", None
                raise AnomalyError(f"{part}{origin.op} made {found}, at {origin.line}")
        return result


def detect_anomaly() -> Recorder:
    """A context in which the first op that makes a NaN or an infinity raises FloatingPointError, with its line.

    It covers the backward pass too. `jit` functions run op by op inside it.
    """
    return _Detector()
