"""The update rules. Their arithmetic and defaults are PyTorch's, except that weight decay is always decoupled.

`**options` are the arguments of `Optimizer`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.optim.base import Optimizer
from nbdiff.optim.groups import LearningRate
from nbdiff.optim.settings import FRACTION, NOT_NEGATIVE, Range

Outputs = Sequence[Tensor]


class _Checked(Optimizer):
    _ranges: ClassVar[Mapping[str, Range]] = {
        **Optimizer._ranges,
        **dict.fromkeys(["beta_1", "beta_2", "rho"], FRACTION),
        **dict.fromkeys(["momentum", "epsilon", "initial_accumulator_value"], NOT_NEGATIVE),
    }


def _average(old: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    return keep * old + (1 - keep) * new


def _average_square(old: Tensor, new: Tensor, keep: Tensor) -> Tensor:
    return keep * old + (1 - keep) * new * new


class SGD(_Checked):
    """Gradient descent, with optional momentum: `velocity = momentum * velocity + gradient`."""

    def __init__(
        self, learning_rate: LearningRate = 1e-3, momentum: float = 0.0, nesterov: bool = False, **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self.momentum, self.nesterov = momentum, bool(nesterov)
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0")

    @property
    def slots(self) -> Sequence[str]:  # type: ignore[override]
        return ["velocity"] if self.momentum else []

    @staticmethod
    def rule(g: Tensor, *state: Tensor, learning_rate: Tensor, momentum: Tensor, nesterov: bool) -> Outputs:
        if not state:
            return [learning_rate * g]
        velocity = momentum * state[0] + g
        return learning_rate * (g + momentum * velocity if nesterov else velocity), velocity


class Adam(_Checked):
    """Adam (Kingma and Ba, 2015). With `amsgrad`, it divides by the largest mean square so far."""

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2, self.epsilon, self.amsgrad = beta_1, beta_2, epsilon, bool(amsgrad)

    @property
    def slots(self) -> Sequence[str]:  # type: ignore[override]
        return ["mean", "mean_square"] + ["max_mean_square"] * bool(self.amsgrad)

    @staticmethod
    def rule(
        g: Tensor, *state: Tensor, learning_rate: Tensor, step: Tensor, beta_1: Tensor, beta_2: Tensor, epsilon: Tensor
    ) -> Outputs:
        mean, square = _average(state[0], g, beta_1), _average_square(state[1], g, beta_2)
        squares = [square, *(ops.maximum(largest, square) for largest in state[2:])]
        # Both bias corrections go into scalars, which leaves one root and one division for each element.
        root = ops.weaken(ops.sqrt(1 - beta_2**step))
        size = learning_rate * root / (1 - beta_1**step)
        return size * mean / (ops.sqrt(squares[-1]) + epsilon * root), mean, *squares


class AdamW(Adam):
    """Adam with weight decay by default (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        weight_decay: float = 1e-2,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay=weight_decay, **options)


class Adamax(_Checked):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square."""

    slots = "mean", "peak"

    def __init__(
        self,
        learning_rate: LearningRate = 2e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    @staticmethod
    def rule(
        g: Tensor, *state: Tensor, learning_rate: Tensor, step: Tensor, beta_1: Tensor, beta_2: Tensor, epsilon: Tensor
    ) -> Outputs:
        mean, peak = _average(state[0], g, beta_1), ops.maximum(beta_2 * state[1], ops.absolute(g) + epsilon)
        return learning_rate / (1 - beta_1**step) * mean / peak, mean, peak


class RMSprop(_Checked):
    """Divides the gradient by its running root mean square or, if `centered`, by its standard deviation."""

    def __init__(
        self,
        learning_rate: LearningRate = 1e-2,
        rho: float = 0.99,
        momentum: float = 0.0,
        epsilon: float = 1e-8,
        centered: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.rho, self.momentum, self.epsilon, self.centered = rho, momentum, epsilon, bool(centered)

    @property
    def slots(self) -> Sequence[str]:  # type: ignore[override]
        return ["mean_square"] + ["mean"] * bool(self.centered) + ["velocity"] * bool(self.momentum)

    @staticmethod
    def rule(
        g: Tensor, *state: Tensor, learning_rate: Tensor, rho: Tensor, momentum: Tensor, epsilon: Tensor, centered: bool
    ) -> Outputs:
        new = [spread := _average_square(state[0], g, rho)]
        if centered:
            new.append(mean := _average(state[1], g, rho))
            spread = ops.maximum(spread - mean * mean, 0)  # rounding can take it below zero
        direction = g / (ops.sqrt(spread) + epsilon)
        if len(state) > len(new):
            new.append(direction := momentum * state[-1] + direction)
        return learning_rate * direction, *new


class Adagrad(_Checked):
    """Divides the gradient by the root of the sum of all its squares so far (Duchi, Hazan and Singer, 2011)."""

    slots = ("sum_of_squares",)

    def __init__(
        self,
        learning_rate: LearningRate = 1e-2,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-10,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.initial_accumulator_value, self.epsilon = initial_accumulator_value, epsilon

    @staticmethod
    def rule(
        g: Tensor, total: Tensor, *, learning_rate: Tensor, initial_accumulator_value: Tensor, epsilon: Tensor
    ) -> Outputs:
        total = total + g * g
        return learning_rate * g / (ops.sqrt(total + initial_accumulator_value) + epsilon), total


class Lion(_Checked):
    """Moves each element by the learning rate, in the direction of its smoothed gradient (Chen et al., 2023)."""

    slots = ("mean",)

    def __init__(
        self, learning_rate: LearningRate = 1e-4, beta_1: float = 0.9, beta_2: float = 0.99, **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2 = beta_1, beta_2

    @staticmethod
    def rule(g: Tensor, mean: Tensor, *, learning_rate: Tensor, beta_1: Tensor, beta_2: Tensor) -> Outputs:
        return learning_rate * ops.sign(_average(mean, g, beta_1)), _average(mean, g, beta_2)
