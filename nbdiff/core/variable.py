"""State that is updated in place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.aliasing import consume
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, from_array, operand, serials, to_array

_flips = 0  # how often `trainable` has been set, on any Variable


class Variable(Tensor):
    """An array of fixed shape and dtype that tapes watch by default. Assignment stops gradients."""

    __slots__ = ("_trainable", "name")
    _is_variable = True
    __hash__ = object.__hash__  # type: ignore[assignment]
    __copy__ = __deepcopy__ = None  # so that `__reduce__` makes another Variable

    def __init__(self, value: Any, trainable: bool = True, name: str | None = None) -> None:
        if isinstance(trainable, str | type | np.dtype):
            raise TypeError(f"a Variable's second argument is `trainable`, a bool, not {trainable!r}")
        tensor = operand(value)
        super().__init__(tensor._data, tensor._spec.dense)
        self._trainable, self.name = bool(trainable), name
        if (tracer := current().tracer) is None:
            current().write(self, tensor)
            return
        if type(tensor._data) is np.ndarray:
            self._store(tensor)
        tracer.create(self, Tensor(self._data, self._spec))

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it unasked, and modules list it for training."""
        return self._trainable

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        global _flips
        self._trainable, _flips = bool(flag), _flips + 1

    def read_value(self) -> Tensor:
        """The value now, as a Tensor that later assignments leave alone."""
        return ops.alias(self)

    def assign(self, value: Any) -> Variable:
        """Replace the value with one of the same shape."""
        value = self._cast(value)
        if value.shape != self.shape:
            raise ValueError(f"cannot assign a value of shape {value.shape} to {self._label()} of shape {self.shape}")
        current().write(self, value)
        return self

    def assign_add(self, delta: Any) -> Variable:
        return self.assign(consume(ops.add, self, self._cast(delta)))

    def assign_sub(self, delta: Any) -> Variable:
        return self.assign(consume(ops.subtract, self, self._cast(delta)))

    def scatter_add(self, indices: Any, values: Any) -> Variable:
        """Add `values` to the rows at `indices`. Repeated rows add up."""
        return self.assign(consume(ops.scatter_add, self, self._cast(values), indices, axis=0))

    def scatter_sub(self, indices: Any, values: Any) -> Variable:
        return self.scatter_add(indices, -self._cast(values))

    def _cast(self, value: Any) -> Tensor:
        tensor = operand(value)
        if tensor.dtype == self.dtype and not tensor._spec.weak:
            return tensor
        signed_to_unsigned = tensor.dtype.kind == "i" and self.dtype.kind == "u"
        if not (signed_to_unsigned or np.can_cast(tensor.dtype, self.dtype, "same_kind")):
            raise TypeError(f"cannot assign {tensor.dtype} values to {self._label()} of dtype {self.dtype}")
        if type(value) in (int, float, bool):
            return from_array(to_array(value, self.dtype))
        return ops.astype(tensor, dtype=self.dtype)

    def _label(self) -> str:
        return f"Variable {self.name!r}" if self.name else "a Variable"

    def _read(self) -> Tensor:
        return current().read(self)

    def _store(self, value: Tensor) -> None:
        data = value._concrete("assigning to a Variable")
        self._data, self._serial = data if value._spec.contiguous else data.copy(), next(serials)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Variable, (self.numpy(), self.trainable, self.name)


def trainable_flags(variables: Sequence[Variable]) -> Callable[[], str]:
    """A function that tells which of the Variables are trainable, in a time that does not grow with their number."""
    seen, flags = -1, ""

    def observe() -> str:
        nonlocal seen, flags
        if seen != (now := _flips):
            flags, seen = sys.intern("".join("ft"[x._trainable] for x in variables)), now
        return flags

    return observe
