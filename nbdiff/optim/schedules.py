"""Learning rates as functions of the number of steps taken. Any function of a tensor will do as well."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.ops.creation import asarray
from nbdiff.optim.settings import POSITIVE, number

__all__ = ["Constant", "CosineDecay", "ExponentialDecay", "PiecewiseConstantDecay"]
__dir__ = __all__.copy


@dataclass(frozen=True)
class Constant:
    """The same rate at every step."""

    value: float

    def __post_init__(self) -> None:
        number("value", self.value)

    def __call__(self, step: Any) -> Tensor:
        return ops.broadcast_to(asarray(self.value, float), shape=asarray(step).shape)


@dataclass(frozen=True)
class ExponentialDecay:
    """Falls by the factor `decay_rate` over each `decay_steps` steps: smoothly, or all at once if `staircase`."""

    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def __post_init__(self) -> None:
        number("initial_learning_rate", self.initial_learning_rate)
        number("decay_steps", self.decay_steps, POSITIVE)
        number("decay_rate", self.decay_rate)

    def __call__(self, step: Any) -> Tensor:
        periods = asarray(step, float) / self.decay_steps
        if self.staircase:
            periods = ops.floor(periods)
        return ops.power(self.decay_rate, periods) * self.initial_learning_rate


@dataclass(frozen=True)
class PiecewiseConstantDecay:
    """`values[i]` up to and including step `boundaries[i]`, and the last value after the last boundary."""

    boundaries: Sequence[float]
    values: Sequence[float]

    def __post_init__(self) -> None:
        for name in "boundaries", "values":
            object.__setattr__(self, name, tuple(number(name, x) for x in getattr(self, name)))
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(f"{len(self.boundaries)} boundaries need one more value than that, not {len(self.values)}")
        if any(earlier >= later for earlier, later in itertools.pairwise(self.boundaries)):
            raise ValueError(f"boundaries must increase, unlike {self.boundaries}")

    def __call__(self, step: Any) -> Tensor:
        step, rate = asarray(step, float), Constant(self.values[0])(step)
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = ops.where(step > boundary, value, rate)
        return rate


@dataclass(frozen=True)
class CosineDecay:
    """Rises linearly for `warmup_steps`, then falls along half a cosine for `decay_steps`, to `alpha` times its peak.

    It rises from `initial_learning_rate` to `warmup_target` or, without a target, from 0 to `initial_learning_rate`.
    """

    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    warmup_target: float | None = None
    warmup_steps: float = 0

    def __post_init__(self) -> None:
        number("decay_steps", self.decay_steps, POSITIVE)
        for name in "initial_learning_rate", "alpha", "warmup_target", "warmup_steps":
            number(name, getattr(self, name) or 0)

    def __call__(self, step: Any) -> Tensor:
        step, start, peak = asarray(step, float), self.initial_learning_rate, self.warmup_target
        if peak is None:
            start, peak = 0.0, start
        progress = ops.minimum((step - self.warmup_steps) / self.decay_steps, 1)
        falling = ((ops.cos(progress * math.pi) + 1) * ((1 - self.alpha) / 2) + self.alpha) * peak
        if not self.warmup_steps:
            return falling
        return ops.where(step < self.warmup_steps, step * ((peak - start) / self.warmup_steps) + start, falling)
