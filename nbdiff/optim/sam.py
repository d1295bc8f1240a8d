"""Sharpness-aware minimization."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from nbdiff.core.op import ops
from nbdiff.core.recorder import Recorder, current
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor, literal, value_of
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import by_parts, cast
from nbdiff.optim.base import Optimizer
from nbdiff.optim.gradients import (
    Pair,
    SparseGradient,
    as_loss_function,
    as_variables,
    checked,
    elements,
    over_norm,
    scaled,
    squares,
    warn_of_frozen,
)
from nbdiff.optim.groups import LearningRate
from nbdiff.optim.settings import number
from nbdiff.optim.wrapper import OptimizerWrapper, innermost
from nbdiff.transforms.update import InPlace


class _Statistics(Recorder):
    """Notes the non-trainable floating-point Variables that are assigned, with their values before that."""

    def __init__(self, expected: Iterable[Variable] = ()) -> None:
        # Holding a value from the start also keeps `scatter_add` from overwriting it.
        self.before = {id(variable): (variable, value_of(variable)) for variable in expected}

    def run(self, loss_fn: Callable[[], Tensor]) -> Tensor:
        with self:  # not around the backward pass too, which is fused only with no recorder open
            return loss_fn()

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        if not variable.trainable and variable.spec.has_derivative and id(variable) not in self.before:
            self.before[id(variable)] = variable, self.parent.read(variable)
        return self.parent.write(variable, value)


class _Place(NamedTuple):
    """What a gradient moves: a whole variable, or the rows that a sparse one names."""

    variable: Variable
    rows: SparseGradient | None

    def read(self) -> Tensor:
        return self.rows.read(self.variable) if self.rows else value_of(self.variable)

    def write(self, value: Tensor) -> None:
        if self.rows:
            self.rows.write(self.variable, value)
        else:
            self.variable.assign(value)


@InPlace
def _step_size(rho: Tensor, ordinary: Tensor, huge: Tensor) -> Sequence[Tensor]:
    return [ops.where(ordinary + huge == 0, 0, over_norm(rho, ordinary, huge))]


@InPlace
def _weighted(weight: Tensor, gradient: Tensor) -> Sequence[Tensor]:
    return [by_parts(lambda w, g: cast(w, FLOAT64) * g, weight, gradient)]


@InPlace
def _moved(weight: Tensor, gradient: Tensor, size: Tensor, *, adaptive: bool) -> Sequence[Tensor]:
    if adaptive:
        return [by_parts(lambda w, g: w + cast(cast(w, FLOAT64) * g * size, w.dtype) * w, weight, gradient)]
    return [weight + cast(scaled(gradient, size), weight.dtype)]


class SAM(OptimizerWrapper):
    """Steps with the gradient taken a distance `rho` uphill (Foret et al., 2021), which favours flat minima.

    With `adaptive`, distance is measured relative to the size of each weight (Kwon et al., 2021).
    """

    def __init__(self, base: Any, rho: float = 0.05, adaptive: bool = False) -> None:
        if isinstance(base, SAM) or not isinstance(innermost(base), Optimizer):
            raise TypeError(f"SAM wraps an optimizer, such as SGD(0.1), not {base!r}")
        self.base, self.rho, self.adaptive = base, rho, bool(adaptive)

    def __setattr__(self, name: str, value: Any) -> None:
        settings_of_base = vars(innermost(self)) if hasattr(self, "base") else {}
        if name in settings_of_base and name not in ("base", "rho", "adaptive"):
            raise AttributeError(f"SAM would ignore {name}: set it on the optimizer's `base`")
        super().__setattr__(name, number(name, value) if name == "rho" else value)

    @property
    def iterations(self) -> Variable:
        """The base optimizer's count of steps."""
        return self.base.iterations

    @property
    def skipped_steps(self) -> Variable:
        """The base optimizer's count of steps left out."""
        return self.base.skipped_steps

    @property
    def learning_rate(self) -> Any:
        """The base optimizer's learning rate, which can be set here too."""
        return self.base.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        self.base.learning_rate = value

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Iterable[Variable]) -> Tensor:
        """Take one step, which calls `loss_fn()` twice, and return the loss before the step."""
        loss_fn, variables = as_loss_function(loss_fn), as_variables(variables)
        warn_of_frozen(variables)
        current().depend_on(lambda: (self.base, self.rho, self.adaptive))
        first = _Statistics()
        loss, gradients = self.base._value_and_gradients(partial(first.run, loss_fn), variables)
        second = _Statistics(variable for variable, _ in first.before.values())
        pairs = checked(zip(gradients, variables))
        del gradients
        gradients = self._uphill(pairs, second, partial(second.run, loss_fn), variables)
        innermost(self).apply_gradients(zip(gradients, variables))
        return loss

    def apply_gradients(self, pairs: Any) -> NoReturn:
        """Refuses, since one gradient would make SAM its base optimizer."""
        raise TypeError("SAM computes the loss twice, so it needs minimize(loss_fn, variables), not apply_gradients")

    def _uphill(
        self, pairs: list[Pair], statistics: _Statistics, loss_fn: Callable[[], Tensor], variables: Sequence[Variable]
    ) -> Any:
        """The gradients uphill. Afterwards the variables, and any running statistics, are exactly as before."""
        places = [_Place(variable, g if isinstance(g, SparseGradient) else None) for g, variable in pairs]
        weights = [place.read() for place in places]

        def put_back() -> None:
            for variable, value in statistics.before.values():
                variable.assign(value)
            for place, value in zip(places, weights):
                place.write(value)

        try:
            for place, value in zip(places, self._destinations(pairs, weights)):
                place.write(value)
            pairs.clear()  # the second pass has no use for the first gradients
            _, gradients = self.base._value_and_gradients(loss_fn, variables)
            put_back()
        except BaseException:  # unlike `finally`, this also covers an interrupt that comes while they are put back
            put_back()
            raise
        return gradients

    def _destinations(self, pairs: Sequence[Pair], weights: Sequence[Tensor]) -> list[Tensor]:
        measured: Iterable[Tensor] = (elements(g) for g, _ in pairs)
        if self.adaptive:
            measured = (_weighted((), pair)[0] for pair in zip(weights, measured))
        size = _step_size((), (literal(self.rho), *squares(measured)))
        moves = [
            ((), (weight, g.values() if isinstance(g, SparseGradient) else g)) for weight, (g, _) in zip(weights, pairs)
        ]
        return [value for (value,) in _moved.each(moves, size, adaptive=bool(self.adaptive))]
