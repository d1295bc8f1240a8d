"""What all optimizers share."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, literal, operand
from nbdiff.core.variable import Variable
from nbdiff.kernels.families import cast
from nbdiff.transforms.update import InPlace


def _step(weight: Tensor, count: Tensor, *rest: Tensor, rule: Any, slots: int, **options: Any) -> Sequence[Tensor]:
    state, (gradient, rate, decay, *settings) = rest[:slots], rest[slots:]
    rate, count = ops.weaken(rate), count + 1
    move, *state = rule(cast(gradient, weight.dtype), rate, ops.weaken(count), *state, *settings, **options)
    return weight * (1 - rate * decay) - move, count, *state


_apply = InPlace(_step)


class Optimizer:
    slots = 0

    def __init__(self, learning_rate: float, weight_decay: float) -> None:
        self._rate, self.weight_decay = Variable(float(learning_rate), trainable=False), weight_decay
        self._state: dict[int, list[Variable]] = {}

    @property
    def learning_rate(self) -> Variable:
        return self._rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._rate.assign(value)

    def _settings(self) -> tuple[float, ...]:
        return ()

    def _options(self) -> dict[str, Any]:
        return {}

    def _state_of(self, variable: Variable) -> list[Variable]:
        if id(variable) not in self._state:
            initial = [np.int64(0), *[np.zeros(variable.shape, variable.dtype)] * self.slots]
            self._state[id(variable)] = [Variable(value, trainable=False) for value in initial]
            weakref.finalize(variable, self._state.pop, id(variable), None)
        return self._state[id(variable)]

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        checked = [(operand(g), variable) for g, variable in pairs if g is not None]
        for g, variable in checked:
            if g.shape != variable.shape:
                raise ValueError(f"a gradient of shape {g.shape} does not fit a variable of shape {variable.shape}")
        current().depend_on(lambda: (self.weight_decay, *self._settings()))
        shared = [self._rate._read(), *(literal(float(x)) for x in (self.weight_decay, *self._settings()))]
        for g, variable in checked:
            _apply(
                [variable, *self._state_of(variable)], [g, *shared], rule=self.rule, slots=self.slots, **self._options()
            )  # type: ignore[attr-defined]
