"""Arguments of `jit` such as pandas columns, whose own methods and operators differ from a tensor's.

One that only meets tensors acts as a plain array, in eager code too, so it can be live. So it is first traced as a
`StandIn`. If the function asks more of it, the trace is given up, and the function gets the object itself.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from nbdiff.core.foreign import overrides_numpy
from nbdiff.core.tensor import Tensor, value_of

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_WITH_A_TENSOR = [f"__{x}__" for x in (*_OPERATORS, *(f"r{x}" for x in _OPERATORS), "lt", "le", "gt", "ge", "eq", "ne")]
_OF_ITS_OWN = "getitem setitem iter contains neg pos abs invert round divmod rdivmod array array_ufunc array_function"
_SHARED = {"shape", "ndim", "size", "dtype", "spec", "serial", "payload"}


class NeedsOriginal(BaseException):
    """It is no `Exception`, so that the traced function does not catch it."""


def means_more(value: object) -> bool:
    return isinstance(value, np.matrix) or overrides_numpy(type(value))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        return id(value) if isinstance(value, type) else None  # a class need not have a name to be found by


def digest_of(value: object) -> bytes:
    _Pickler(content := io.BytesIO()).dump(value)
    return hashlib.blake2b(content.getbuffer()).digest()


def _give_up(*_: object, **__: object) -> NoReturn:
    raise NeedsOriginal


class StandIn(Tensor):
    __slots__ = ()

    def _read(self) -> Tensor:
        return Tensor(self.payload, self.spec, self.serial)

    def __getattribute__(self, name: str) -> object:
        return super().__getattribute__(name) if name in _SHARED or name.startswith("_") else _give_up()


def _operator(name: str) -> Callable[[StandIn, object], object]:
    def method(self: StandIn, other: object) -> object:
        is_tensor = isinstance(other, Tensor) and not isinstance(other, StandIn)
        return getattr(value_of(self), name)(other) if is_tensor else _give_up()

    return method


for _name in _WITH_A_TENSOR:
    setattr(StandIn, _name, _operator(_name))
for _name in *_OF_ITS_OWN.split(), *(f"i{x}" for x in _OPERATORS):
    setattr(StandIn, f"__{_name}__", _give_up)
