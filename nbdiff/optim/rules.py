"""The update rules."""

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.optim.base import Optimizer


class SGD(Optimizer):
    def __init__(
        self, learning_rate: float = 1e-3, momentum: float = 0.0, nesterov: bool = False, weight_decay: float = 0.0
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.momentum, self.nesterov, self.slots = momentum, nesterov, int(bool(momentum))

    def _settings(self) -> tuple[float, ...]:
        return (self.momentum,) * self.slots

    def _options(self) -> dict[str, Any]:
        return {"nesterov": self.nesterov}

    @staticmethod
    def rule(g: Tensor, rate: Tensor, count: Tensor, *rest: Tensor, nesterov: bool) -> tuple[Tensor, ...]:
        if not rest:
            return (rate * g,)
        velocity = rest[1] * rest[0] + g
        return rate * (g + rest[1] * velocity if nesterov else velocity), velocity


class Adam(Optimizer):
    slots = 2

    def __init__(
        self,
        learning_rate: float = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def _settings(self) -> tuple[float, ...]:
        return self.beta_1, self.beta_2, self.epsilon

    @staticmethod
    def rule(
        g: Tensor, rate: Tensor, count: Tensor, m: Tensor, v: Tensor, beta_1: Tensor, beta_2: Tensor, epsilon: Tensor
    ) -> tuple[Tensor, ...]:
        m, v = m + (1 - beta_1) * (g - m), beta_2 * v + (1 - beta_2) * g * g
        return rate / (1 - beta_1**count) * m / (ops.sqrt(v) * (1 - beta_2**count) ** -0.5 + epsilon), m, v


class AdamW(Adam):
    def __init__(self, learning_rate: float = 1e-3, weight_decay: float = 1e-2, **options: Any) -> None:
        super().__init__(learning_rate, weight_decay=weight_decay, **options)
