"""Learning rates, and the groups of variables that have their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, is_concrete, operand, snapshot
from nbdiff.core.variable import Variable
from nbdiff.ops.creation import asarray
from nbdiff.optim.settings import number

Schedule = Callable[[Tensor], Any]
LearningRate = float | Tensor | Schedule


class HasRate:
    _iterations: Variable
    _settings: tuple[object, ...]  # replaced when any setting changes, so that a trace has one thing to watch
    _rate: Variable | Schedule | None = None
    _source: Tensor | None = None  # the tensor that the rate was set to, if a derivative by it may be wanted

    @property
    def learning_rate(self) -> Any:
        """The Variable that holds the rate, or the schedule's value now. Set a number, a Variable or a schedule."""
        return self._rate_at(self._iterations)

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        if callable(value) or isinstance(value, Variable):
            self._rate, vars(self)["_source"] = value if callable(value) else _scalar(value), None
            return
        is_array = isinstance(value, Tensor | np.ndarray)
        rate = _scalar(asarray(value, float)) if is_array else number("learning_rate", value)
        if isinstance(self._rate, Variable):
            self._rate.assign(rate)
        else:
            self._rate = Variable(rate, trainable=False, name="learning_rate")
        vars(self)["_source"] = snapshot(rate) if isinstance(rate, Tensor) and _is_followed(rate) else None

    def _rate_at(self, iterations: Tensor) -> Tensor:
        current().depend_on(partial(getattr, self, "_settings"))
        if isinstance(self._rate, Variable):
            return self._rate
        assert self._rate is not None
        return _scalar(asarray(self._rate(asarray(iterations, copy=True)), float))

    def _differentiable_rate(self, iterations: Tensor) -> Tensor:
        """The assignment to the rate's Variable would stop a gradient."""
        source = self._source
        return source if source is not None and _is_followed(source) else operand(self._rate_at(iterations))


class Group(HasRate):
    """Variables with a learning rate or a weight decay of their own. Both can be changed between steps."""

    weight_decay: float | None = None

    def __init__(self, iterations: Variable, learning_rate: LearningRate | None, weight_decay: float | None) -> None:
        self._iterations, self.weight_decay = iterations, weight_decay
        if learning_rate is not None:
            self.learning_rate = learning_rate

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("learning_rate", "weight_decay") and not name.startswith("_"):
            raise AttributeError(f"a group has only learning_rate and weight_decay. Set {name} on the optimizer.")
        super().__setattr__(name, number(name, value) if name == "weight_decay" and value is not None else value)
        if name != "learning_rate":
            vars(self)["_settings"] = self._rate, self.weight_decay

    def _rate_at(self, iterations: Tensor) -> Tensor:
        if self._rate is None:
            raise AttributeError("this group has no learning_rate of its own, and follows the optimizer's")
        return super()._rate_at(iterations)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_source": None}


def _is_followed(rate: Tensor) -> bool:
    return current().tracks(rate) if is_concrete(rate) else rate.payload.scope.is_open


def _scalar(rate: Tensor) -> Any:
    if rate.ndim or not rate.spec.real_floating:
        raise ValueError(f"a learning rate must be a floating-point scalar, not {rate.spec}")
    return rate
