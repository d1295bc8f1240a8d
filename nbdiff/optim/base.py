"""What all optimizers share."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from nbdiff.core.errors import signature_of
from nbdiff.core.interrupts import whole
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.tensor import Tensor, from_array, literal, operand
from nbdiff.core.tracer import Tracer
from nbdiff.core.variable import Variable
from nbdiff.ops.creation import asarray
from nbdiff.optim.gradients import Pair, SparseGradient, as_loss_function, as_variables, checked, elements, squares
from nbdiff.optim.settings import NOT_NEGATIVE, POSITIVE, Range, number
from nbdiff.optim.step import STEP, Recipe, Shared, advance, are_finite, prepare_rows, update
from nbdiff.transforms.tape import GradientTape

LearningRate = float | Tensor | Callable[[Tensor], Any]
_CLIPS = "clipvalue", "clipnorm", "global_clipnorm"


@dataclass(slots=True)
class _Record:
    """What an optimizer knows of one variable, which it does not keep alive."""

    variable: weakref.ref[Variable]
    state: dict[str, Variable] = field(default_factory=dict)
    excluded: bool = False
    # The state in the rule's order and the weight decay, as of `settings`.
    settings: object = None
    ordered: Sequence[Variable] = ()
    decay: Any = None


@functools.cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    if inspect.ismethod(rule):  # what it read from `self` would be frozen in its kernel
        raise TypeError("an optimizer's `rule` must be a static method. It gets attributes as keyword-only parameters.")
    return [x.name for x in signature_of(rule).parameters.values() if x.kind is x.KEYWORD_ONLY]


class Optimizer:
    """The base of all optimizers, with the arguments that they all take.

    A subclass names its state in `slots`, and defines the static method `rule(gradient, *slots, **settings)`, which
    returns the amount to subtract and the new slots. Its keyword-only parameters are `learning_rate`, optionally
    `step` (this variable's updates so far, with this one), and any attributes of the optimizer.
    """

    slots: Sequence[str] = ()
    rule: Callable[..., Sequence[Tensor]]
    _ranges: ClassVar[Mapping[str, Range]] = {"weight_decay": NOT_NEGATIVE, **dict.fromkeys(_CLIPS, POSITIVE)}
    _settings: tuple[Any, ...]

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        weight_decay: float = 0.0,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        self._records: dict[int, _Record] = {}
        self._excluded_names: list[re.Pattern[str]] = []
        self._iterations = Variable(0, trainable=False, name="iterations")
        self._skipped = Variable(0, trainable=False, name="skipped_steps")
        self._rate: Any = None  # a Variable or a schedule
        self._exclusions = 0  # how often they have changed
        self.learning_rate, self.weight_decay, self.skip_nonfinite = learning_rate, weight_decay, skip_nonfinite
        self.clipvalue, self.clipnorm, self.global_clipnorm = clipvalue, clipnorm, global_clipnorm

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._ranges and not (name in _CLIPS and value is None):
            value = number(name, value, self._ranges[name])
            if name in _CLIPS and any(vars(self).get(other) for other in _CLIPS if other != name):
                raise ValueError("only one of clipvalue, clipnorm and global_clipnorm can be set")
        super().__setattr__(name, value)
        # One object that is replaced when anything changes is cheap for a trace, or a record, to watch.
        if name != "learning_rate":
            settings = (x for key, x in vars(self).items() if key[0] != "_" or key in ("_rate", "_exclusions"))
            vars(self)["_settings"] = tuple(settings)

    @property
    def iterations(self) -> Variable:
        """How many steps were taken. Schedules are functions of this."""
        return self._iterations

    @property
    def skipped_steps(self) -> Variable:
        """How many steps `skip_nonfinite` left out."""
        return self._skipped

    @property
    def learning_rate(self) -> Any:
        """The Variable that holds the rate, or the schedule's value now. Set a number, a Variable or a schedule."""
        current().depend_on(functools.partial(getattr, self, "_settings"))
        if isinstance(self._rate, Variable):
            return self._rate
        return _scalar(asarray(self._rate(self._iterations.read_value()), float))

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        if callable(value) or isinstance(value, Variable):
            self._rate = value if callable(value) else _scalar(value)
            return
        is_array = isinstance(value, Tensor | np.ndarray)
        rate = _scalar(asarray(value, float)) if is_array else number("learning_rate", value)
        if isinstance(self._rate, Variable):
            self._rate.assign(rate)
        else:
            self._rate = Variable(rate, trainable=False, name="learning_rate")

    def exclude_from_weight_decay(self, var_list: Iterable[Variable] = (), var_names: Iterable[str] = ()) -> None:
        """Never decay these variables, nor those in whose name one of these regular expressions is found."""
        patterns = [re.compile(name) for name in ([var_names] if isinstance(var_names, str) else var_names)]
        for variable in as_variables(var_list):
            self._record(variable).excluded = True
        self._excluded_names += patterns
        self._exclusions += 1

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Iterable[Variable]) -> Tensor:
        """Take one step down the gradient of `loss_fn()`, and return the loss before the step."""
        loss_fn, variables = as_loss_function(loss_fn), as_variables(variables)
        loss, gradients = self._value_and_gradients(loss_fn, variables)
        self.apply_gradients(zip(gradients, variables))
        return loss

    def _value_and_gradients(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> tuple[Tensor, Any]:
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            loss = loss_fn()
            if not isinstance(loss, Tensor):  # the tape would add up a structure such as (loss, accuracy)
                raise TypeError(f"the loss function must return one Tensor, not a {type(loss).__name__}")
            loss = loss.read_value() if isinstance(loss, Variable) else loss
        return loss, tape.gradient(loss, variables)

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Take one step, given `(gradient, variable)` pairs. A gradient may be IndexedSlices, or None to skip it."""
        present, recipe, rate = checked(pairs), self._recipe(), operand(self.learning_rate)
        needs_total = self.global_clipnorm or self.skip_nonfinite
        sums = squares([elements(gradient) for gradient, _ in present] if needs_total else ())

        settings, records = self._settings, self._records
        dense, sparse = [], []
        for (gradient, variable), measure in zip(present, self._measures(present, sums)):
            record = records.get(id(variable))
            if record is None or record.settings is not settings:
                record = self._prepare(variable)
            if isinstance(gradient, SparseGradient):
                sparse.append((gradient, (variable, *record.ordered), (record.decay, *measure)))
            else:
                dense.append(((variable, *record.ordered), (gradient, record.decay, *measure)))

        (is_finite,) = are_finite((), sums) if self.skip_nonfinite else (literal(True),)
        writes: list[Callable[[], object]] = [advance.prepare([((self._iterations, self._skipped), ())], (is_finite,))]
        if recipe.skips or not self.skip_nonfinite or is_finite:
            limit = literal(self.clipvalue or self.clipnorm or self.global_clipnorm or 0.0)
            numbers = (literal(float(getattr(self, name))) for name in recipe.numbers)
            shared = *Shared(limit=limit, is_finite=is_finite, learning_rate=rate), *numbers
            writes.append(update.prepare(dense, shared, recipe=recipe))
            for rows, variables, inputs in sparse:
                writes += prepare_rows(rows, variables, (*inputs, *shared), recipe)
        whole(lambda: [write() for write in writes])

    def _measures(self, pairs: Sequence[Pair], total: Iterable[Tensor]) -> list[Iterable[Tensor]]:
        """For each gradient, the squares of the norm that it is clipped by, if any."""
        if self.clipnorm:
            return [squares([elements(gradient)]) for gradient, _ in pairs]
        return [total if self.global_clipnorm else ()] * len(pairs)

    def _recipe(self) -> Recipe:
        given = {name: getattr(self, name) for name in _keywords(self.rule) if name not in ("learning_rate", STEP)}
        numbers = tuple(name for name, value in given.items() if isinstance(value, float))
        flags = tuple((name, value) for name, value in given.items() if name not in numbers)
        clips = "value" if self.clipvalue else "norm" if self.clipnorm or self.global_clipnorm else ""
        skips = bool(self.skip_nonfinite) and current().tracer is not None
        return Recipe(self.rule, self._state_names(), numbers, flags, clips, skips)

    # State

    def _state_names(self) -> tuple[str, ...]:
        return (*self.slots, STEP) if STEP in _keywords(self.rule) else tuple(self.slots)

    def _state_specs(self, variable: Variable) -> dict[str, Spec]:
        return {name: make_spec((), INT64) if name == STEP else variable.spec for name in self._state_names()}

    def _record(self, variable: Variable) -> _Record:
        if (key := id(variable)) not in self._records:
            owner = weakref.ref(self)  # a cycle would keep the state after the optimizer has gone

            def forget(_: object) -> None:
                if optimizer := owner():
                    optimizer._records.pop(key, None)

            self._records[key] = _Record(weakref.ref(variable, forget))
        return self._records[key]

    def _prepare(self, variable: Variable) -> _Record:
        """Bring a variable's record up to date with the settings, making any state that it lacks."""
        record, specs = self._record(variable), self._state_specs(variable)
        # State made outside a trace spares it a second tracing, but must be local where its owners may be.
        tracers = [recorder for recorder in current().stack() if isinstance(recorder, Tracer)]
        is_new = any(id(x) in tracer.created for tracer in tracers for x in (variable, self._iterations))
        with under(current() if is_new else EAGER):
            for name, spec in specs.items():
                if name not in record.state:
                    record.state[name] = Variable(from_array(np.zeros(spec.shape, spec.dtype)), trainable=False)
        excluded = record.excluded or any(x.search(variable.name) for x in self._excluded_names if variable.name)
        record.ordered, record.settings = [record.state[name] for name in specs], self._settings
        record.decay = literal(0.0 if excluded else self.weight_decay)
        return record

    def _known(self) -> list[tuple[Variable, _Record]]:
        return [(x, record) for record in list(self._records.values()) if (x := record.variable()) is not None]

    def _own_variables(self) -> dict[str, Variable]:
        rate = {"learning_rate": self._rate} if isinstance(self._rate, Variable) else {}
        return {"iterations": self._iterations, "skipped_steps": self._skipped, **rate}

    def __getstate__(self) -> tuple[Any, ...]:
        """Records go by `id`, so a copy must carry their variables along."""
        return {**vars(self), "_records": {}}, [(x, record.state, record.excluded) for x, record in self._known()]

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        attributes, known = pickled
        vars(self).update(attributes, _records={})
        for variable, state, excluded in known:
            record = self._record(variable)
            record.state, record.excluded = state, excluded


def _scalar(rate: Tensor) -> Tensor:
    if rate.ndim or not rate.spec.real_floating:
        raise ValueError(f"a learning rate must be a floating-point scalar, not {rate.spec}")
    return rate
