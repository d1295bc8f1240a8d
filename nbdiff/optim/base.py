"""What all optimizers share."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from nbdiff.core.errors import signature_of, warn
from nbdiff.core.interrupts import whole
from nbdiff.core.op import ops
from nbdiff.core.paths import full_paths
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.statistics import take_statistics
from nbdiff.core.tensor import Tensor, from_array, literal, operand
from nbdiff.core.tracer import Tracer
from nbdiff.core.variable import Variable, label_of
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.optim import functional
from nbdiff.optim.functional import State, Tree
from nbdiff.optim.gradients import (
    SparseGradient,
    as_loss_function,
    as_variables,
    checked,
    elements,
    norm,
    squares,
    warn_of_frozen,
)
from nbdiff.optim.groups import Group, HasRate, LearningRate
from nbdiff.optim.settings import NOT_NEGATIVE, POSITIVE, Range, number
from nbdiff.optim.step import STEP, Recipe, Shared, advance, are_finite, prepare_rows, update
from nbdiff.transforms.tape import GradientTape
from nbdiff.transforms.update import Update
from nbdiff.tuning import LARGE_WINDOW

_CLIPS = "clipvalue", "clipnorm", "global_clipnorm"


@dataclass(slots=True)
class _Record:
    """What an optimizer knows of one variable, which it does not keep alive."""

    variable: weakref.ref[Variable]
    state: dict[str, Variable] = field(default_factory=dict)
    excluded: bool = False  # from weight decay, by being listed
    group: int | None = None
    paths: Sequence[str] | None = None  # in modules, once a pattern has needed them
    # The state in the rule's order, as of `settings`.
    settings: object = None
    ordered: Sequence[Variable] = ()
    is_decayed: bool = True


@functools.cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    if inspect.ismethod(rule):  # what it read from `self` would be frozen in its kernel
        raise TypeError("an optimizer's `rule` must be a static method. It gets attributes as keyword-only parameters.")
    return [x.name for x in signature_of(rule).parameters.values() if x.kind is x.KEYWORD_ONLY]


def _blank(spec: Spec, is_sparse: bool) -> Tensor:
    """A fresh page that is read before it is written faults twice. So the threads write a large array at once."""
    if is_sparse or spec.size < LARGE_WINDOW:
        return from_array(np.zeros(spec.shape, spec.dtype))
    with under(EAGER):
        return ops.astype(zeros(spec), dtype=spec.dtype)


class Optimizer(HasRate):
    """The base of all optimizers, with the arguments that they all take.

    A subclass names its state in `slots`, and defines the static method `rule(gradient, *slots, **settings)`, which
    returns the amount to subtract and the new slots. Its keyword-only parameters are `learning_rate`, optionally
    `step` (this variable's updates so far, with this one), and any attributes of the optimizer.
    """

    slots: Sequence[str] = ()
    rule: Callable[..., Sequence[Tensor]]
    _ranges: ClassVar[Mapping[str, Range]] = {"weight_decay": NOT_NEGATIVE, **dict.fromkeys(_CLIPS, POSITIVE)}
    _groups: Sequence[Group] = ()
    _untried: Sequence[re.Pattern[str]] = ()  # the patterns that no step has met yet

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
        self._norm = Variable(0.0, trainable=False, name="gradient_norm")
        self._exclusions = 0  # how often they, or the groups, have changed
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
    def gradient_norm(self) -> Variable:
        """The joint norm of the latest step's gradients, over all groups and before clipping."""
        if not self._measures_all():
            raise AttributeError("a step measures its gradient_norm only with global_clipnorm, which may be math.inf")
        return self._norm

    def add_group(
        self,
        variables: Iterable[Variable],
        *,
        learning_rate: LearningRate | None = None,
        weight_decay: float | None = None,
    ) -> Group:
        """Give these variables a rate or a decay of their own. Clipping and skipping still span the whole step."""
        group, variables = Group(self._iterations, learning_rate, weight_decay), as_variables(variables)
        if not variables:
            raise ValueError("a group needs at least one Variable")
        if taken := [x for x in variables if self._record(x).group is not None]:
            raise ValueError(f"{label_of(taken[0])} of shape {taken[0].shape} is in a group already")
        for variable in variables:
            self._record(variable).group = len(self._groups)
        self._groups = *self._groups, group
        self._exclusions += 1
        return group

    def exclude_from_weight_decay(self, var_list: Iterable[Variable] = (), var_names: Iterable[str] = ()) -> None:
        """Never decay these variables, nor those in whose name or path one of these regular expressions is found.

        The next step warns of an expression that matches nothing.
        """
        patterns = [re.compile(name) for name in ([var_names] if isinstance(var_names, str) else var_names)]
        for variable in as_variables(var_list):
            self._record(variable).excluded = True
        self._excluded_names += patterns
        self._untried = *self._untried, *patterns
        self._exclusions += 1

    def init(self, params: Tree) -> State:
        """The first state for `update`, for any structure of arrays. Variables among them keep their groups."""
        return functional.init(self, params)

    def update(self, gradients: Tree, state: State, params: Tree) -> tuple[Tree, State]:
        """The parameters and the state after one step. It assigns nothing, and is differentiable at any order."""
        return functional.step(self, gradients, state, params)

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Iterable[Variable]) -> Tensor:
        """Take one step down the gradient of `loss_fn()`, and return the loss before the step."""
        loss_fn, variables = as_loss_function(loss_fn), as_variables(variables)
        warn_of_frozen(variables)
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
        present, recipe = checked(pairs), self._recipe(may_skip=current().tracer is not None)
        gradients, variables = zip(*present)
        sums = squares(map(elements, gradients) if self._measures_all() else ())
        (is_finite,) = are_finite((), sums) if self.skip_nonfinite else (literal(True),)

        self._find_paths(variables)
        settings, records, none = self._settings, self._records, literal(0.0)
        shared, decays, sparse = {}, {}, []
        dense: dict[int | None, list[Update]] = {}
        for key in None, *range(len(self._groups)):
            shared[key] = self._shared(recipe, operand(self._owner(key).learning_rate), is_finite)
            decays[key], dense[key] = self._decay(key), []
        for (gradient, variable), measure in zip(present, self._measures(gradients, sums)):
            record = records.get(id(variable))
            if record is None or record.settings is not settings:
                record = self._prepare(variable, isinstance(gradient, SparseGradient))
            decay = decays[record.group] if record.is_decayed else none
            if isinstance(gradient, SparseGradient):
                sparse.append((gradient, (variable, *record.ordered), (decay, *measure, *shared[record.group])))
            else:
                dense[record.group].append(((variable, *record.ordered), (gradient, decay, *measure)))
        self._warn_of_unmatched([])

        writes: list[Callable[[], object]] = [advance.prepare([((self._iterations, self._skipped), ())], (is_finite,))]
        if self._measures_all():
            writes.append(norm.prepare([((self._norm,), ())], sums))
        is_skipped = self.skip_nonfinite and not recipe.skips and not is_finite
        if not is_skipped:
            for key, updates in dense.items():
                writes.append(update.prepare(updates, shared[key], recipe=recipe))
            for parts in sparse:
                writes += prepare_rows(*parts, recipe)
        for statistic, before in take_statistics(variables).items():
            if is_skipped or recipe.skips:
                writes.append(functools.partial(statistic.assign, ops.where(is_finite, statistic, before)))
        whole(lambda: [write() for write in writes])

    # The inputs of an update

    def _measures_all(self) -> bool:
        return bool(self.global_clipnorm or self.skip_nonfinite)

    def _measures(
        self, gradients: Collection[Tensor | SparseGradient], total: Sequence[Tensor]
    ) -> list[Sequence[Tensor]]:
        """For each gradient, the squares of the norm that it is clipped by, if any."""
        if self.clipnorm:
            return [squares([elements(gradient)]) for gradient in gradients]
        return [total if self.global_clipnorm else ()] * len(gradients)

    def _recipe(self, may_skip: bool) -> Recipe:
        numbers: list[str] = []
        flags: list[tuple[str, Hashable]] = []
        for name in _keywords(self.rule):
            if name in ("learning_rate", STEP):
                continue
            if isinstance(value := getattr(self, name), float):
                numbers.append(name)
            else:
                flags.append((name, value))
        clips = "value" if self.clipvalue else "norm" if self.clipnorm or self.global_clipnorm else ""
        skips = bool(self.skip_nonfinite) and may_skip
        return Recipe(self.rule, self._state_names(), tuple(numbers), tuple(flags), clips, skips)

    def _shared(self, recipe: Recipe, rate: Tensor, is_finite: Tensor) -> Sequence[Tensor]:
        limit = literal(self.clipvalue or self.clipnorm or self.global_clipnorm or 0.0)
        return *Shared(limit, is_finite, rate), *[literal(float(getattr(self, name))) for name in recipe.numbers]

    def _owner(self, key: int | None) -> HasRate:
        """Whose learning rate a group takes."""
        for owner in (self,) if key is None else (self, self._groups[key]):
            current().depend_on(functools.partial(getattr, owner, "_settings"))
        return self if owner._rate is None else owner

    def _decay(self, key: int | None) -> Tensor:
        own = None if key is None else self._groups[key].weight_decay
        return literal(self.weight_decay if own is None else own)

    # Exclusions from weight decay

    def _find_paths(self, variables: Iterable[Variable]) -> None:
        if self._excluded_names and (new := [x for x in variables if self._record(x).paths is None]):
            paths = full_paths()
            for variable in new:
                record = self._record(variable)
                record.paths = paths.get(variable, [])
                record.is_decayed = not self._is_excluded(variable)

    def _is_named(self, names: Iterable[str | None]) -> bool:
        return any(pattern.search(name) for name in names if name for pattern in self._excluded_names)

    def _is_excluded(self, variable: Variable) -> bool:
        record = self._record(variable)
        return record.excluded or self._is_named([variable.name, *(record.paths or ())])

    def _warn_of_unmatched(self, paths: Iterable[str]) -> None:
        if self._untried:
            names = [*paths, *(name for x, record in self._known() for name in (x.name, *(record.paths or ())) if name)]
            unmatched = [x.pattern for x in self._untried if not any(map(x.search, names))]
            vars(self)["_untried"] = ()
            if unmatched:
                warn(f"exclude_from_weight_decay: {unmatched} match no variable that is updated. Some are {names[:6]}.")

    # State

    def _state_names(self) -> tuple[str, ...]:
        return (*self.slots, STEP) if STEP in _keywords(self.rule) else tuple(self.slots)

    def _state_specs(self, variable: Tensor) -> dict[str, Spec]:
        return {name: make_spec((), INT64) if name == STEP else variable.spec.dense for name in self._state_names()}

    def _record(self, variable: Variable) -> _Record:
        if (key := id(variable)) not in self._records:
            owner = weakref.ref(self)  # a cycle would keep the state after the optimizer has gone

            def forget(_: object) -> None:
                if optimizer := owner():
                    optimizer._records.pop(key, None)

            self._records[key] = _Record(weakref.ref(variable, forget))
        return self._records[key]

    def _prepare(self, variable: Variable, is_sparse: bool = False) -> _Record:
        """Bring a variable's record up to date with the settings, making any state that it lacks."""
        record, specs = self._record(variable), self._state_specs(variable)
        # State made outside a trace spares it a second tracing, but must be local where its owners may be.
        tracers = [recorder for recorder in current().stack() if isinstance(recorder, Tracer)]
        is_new = any(id(x) in tracer.created for tracer in tracers for x in (variable, self._iterations))
        with under(current() if is_new else EAGER):
            for name, spec in specs.items():
                if name not in record.state:
                    record.state[name] = Variable(_blank(spec, is_sparse), trainable=False)
        record.ordered, record.settings = [record.state[name] for name in specs], self._settings
        record.is_decayed = not self._is_excluded(variable)
        return record

    def _known(self) -> list[tuple[Variable, _Record]]:
        return [(x, record) for record in list(self._records.values()) if (x := record.variable()) is not None]

    def _own_variables(self) -> dict[str, Variable]:
        owners = {"": self, **{f"groups.{i}.": group for i, group in enumerate(self._groups)}}
        rates = {f"{path}learning_rate": x._rate for path, x in owners.items() if isinstance(x._rate, Variable)}
        return {"iterations": self._iterations, "skipped_steps": self._skipped, **rates}

    def __getstate__(self) -> tuple[Any, ...]:
        """Records go by `id`, so a copy must carry their variables along."""
        known = [(x, record.state, record.excluded, record.group, record.paths) for x, record in self._known()]
        return {**vars(self), "_records": {}, "_source": None}, known

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        attributes, known = pickled
        vars(self).update({"_norm": Variable(0.0, trainable=False), **attributes}, _records={})
        for variable, *fields in known:
            self._records[id(variable)] = _Record(self._record(variable).variable, *fields)
