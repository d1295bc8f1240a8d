"""State that is updated in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import Mask, ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, TensorLike, concrete, from_array, operand, serials, snapshot, to_array
from nbdiff.core.updating import updating, wait_for

if TYPE_CHECKING:
    from nbdiff.core.statistics import Statistics

_trainable_changes = 0  # how often `trainable` has been set, on any Variable


class Variable(Tensor):
    """An array of fixed shape and dtype that tapes watch by default. Assignment stops gradients."""

    __slots__ = ("_is_weight", "_statistics", "_trainable", "name")
    _is_variable = True
    __hash__ = object.__hash__  # type: ignore[assignment]
    __copy__ = __deepcopy__ = None  # type: ignore[assignment]  # so that `__reduce__` makes another Variable

    def __init__(self, value: TensorLike, trainable: bool = True, name: str | None = None) -> None:
        if isinstance(trainable, str | type | np.dtype):
            raise TypeError(f"a Variable's second argument is `trainable`, a bool, not {trainable!r}")
        tensor = operand(value)
        super().__init__(tensor.payload, tensor.spec.dense)
        self._trainable, self.name = bool(trainable), name
        self._is_weight = self._trainable  # even once it is frozen, which tells it from a running statistic
        self._statistics: Statistics | None = None  # those that changed on the way to its latest gradient
        if (tracer := current().tracer) is None:
            current().write(self, tensor)
            return
        if type(tensor.payload) is np.ndarray:
            self._eager_write(tensor)
        tracer.create(self, Tensor(self.payload, self.spec))

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it unasked, and modules list it for training."""
        return self._trainable

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        global _trainable_changes
        self._trainable, _trainable_changes = bool(flag), _trainable_changes + 1
        self._is_weight |= self._trainable

    def read_value(self) -> Tensor:
        """The value now, as a Tensor that later assignments leave alone."""
        return ops.alias(self)

    def assign(self, value: TensorLike) -> Variable:
        """Replace the value with one of the same shape."""
        value = assignable(self, value)
        if value.shape != self.shape:
            raise ValueError(f"cannot assign a value of shape {value.shape} to {label_of(self)} of shape {self.shape}")
        current().write(self, value)
        return self

    def assign_add(self, delta: TensorLike) -> Variable:
        """Add to the value, in place if nothing else holds it."""
        return self.assign(consume(ops.add, self, assignable(self, delta)))

    def assign_sub(self, delta: TensorLike) -> Variable:
        """Subtract from the value, in place if nothing else holds it."""
        return self.assign(consume(ops.subtract, self, assignable(self, delta)))

    def scatter_add(self, indices: TensorLike, values: TensorLike) -> Variable:
        """Add `values` to the rows at `indices`. Repeated rows add up."""
        return self.assign(consume(ops.scatter_add, self, assignable(self, values), indices, axis=0))

    def scatter_sub(self, indices: TensorLike, values: TensorLike) -> Variable:
        """Subtract `values` from the rows at `indices`."""
        return self.scatter_add(indices, -assignable(self, values))

    def _read(self) -> Tensor:
        return current().read(self)

    def _eager_read(self) -> Tensor:
        value = Tensor(self.payload, self.spec, self.serial)
        if updating:
            wait_for(self)
        return value

    def _eager_write(self, value: Tensor) -> None:
        data = concrete(value, "assigning to a Variable")
        self.payload, self.serial = data if value.spec.contiguous else data.copy(), next(serials)

    def __reduce__(self) -> tuple[object, ...]:
        return Variable, (self.numpy(), self.trainable, self.name), (None, {"_is_weight": self._is_weight})


def assignable(variable: Variable, value: TensorLike) -> Tensor:
    """The value in the Variable's dtype, if it is of that kind."""
    tensor = operand(value)
    if tensor.dtype == variable.dtype and not tensor.spec.weak:
        return tensor
    signed_to_unsigned = tensor.dtype.kind == "i" and variable.dtype.kind == "u"
    if not (signed_to_unsigned or np.can_cast(tensor.dtype, variable.dtype, "same_kind")):
        raise TypeError(f"cannot assign {tensor.dtype} values to {label_of(variable)} of dtype {variable.dtype}")
    if type(value) in (int, float, bool, complex):
        return from_array(to_array(value, variable.dtype))
    return ops.astype(tensor, dtype=variable.dtype)


def is_weight(variable: Variable) -> bool:
    """Whether it is trainable, or once was."""
    return variable._is_weight


def peek(variable: Variable) -> Tensor:
    """The value, with no tape told."""
    tracer = current().tracer
    return tracer.peek(variable) if tracer else snapshot(variable)


def is_statistic(variable: Variable) -> bool:
    """Whether it is state that a forward pass may update, such as a running mean."""
    return not variable._is_weight and variable.spec.has_derivative


def label_of(variable: Variable) -> str:
    """How a message speaks of a Variable."""
    return f"Variable {variable.name!r}" if variable.name else "a Variable"


def trainable_flags(variables: Sequence[Variable]) -> Callable[[], Mask]:
    """A function that tells which of the Variables are trainable, in a time that does not grow with their number.

    It looks at them only after `trainable` has been set somewhere. Equal answers are one object, so `is` compares them.
    """
    answers: dict[Mask, Mask] = {}
    answer: Mask = ()
    answered_at = -1

    def observe() -> Mask:
        nonlocal answer, answered_at
        if answered_at != (now := _trainable_changes):
            flags = tuple(variable._trainable for variable in variables)
            answer, answered_at = answers.setdefault(flags, flags), now
        return answer

    return observe
