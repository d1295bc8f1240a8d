"""What the functions that transforms return have in common: they keep their name, bind as methods, and pickle."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

from nbdiff.core import hooks
from nbdiff.core.errors import name_of
from nbdiff.core.lazy import cached_property

Function = Callable[..., Any]
Make = TypeVar("Make", bound=Function)


def as_function(f: Any) -> Any:
    """What a transform works on: `f` itself or, for an `@njit` function, its op."""
    return hooks.from_numba(f) if hasattr(f, "py_func") else f


class Wrapper:
    """Stands for `f`, and is pickled as `remake`, which builds another like it."""

    __qualname__: str

    def __init__(self, f: Function, remake: Callable[[], Any]) -> None:
        if not callable(f):
            raise TypeError(f"expected a function, not {type(f).__name__}")
        functools.update_wrapper(cast(Function, self), f, updated=())  # `jit` follows `__wrapped__` to `f`
        self.__name__, self._remake = name_of(f), remake

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(cast(Function, self), instance)

    @cached_property
    def _from_script(self) -> Callable[[], Any]:
        """A worker may not have the main script. `pickle` sends this function by name, and joblib by value."""
        remake = self._remake
        function = lambda: remake()
        function.__module__, function.__qualname__ = "__main__", f"{self.__qualname__}._from_script"
        return function

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is not self:
            return operator.call, (self._remake,)  # as an argument, a deep copy copies it too
        return (self._from_script, ()) if self.__module__ == "__main__" else self.__qualname__


class _Transformed(Wrapper):
    _run: Function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


def transform(make: Make) -> Make:
    """Turn `make(f, ...)`, which returns a closure, into a transform."""

    @functools.wraps(make)
    def apply(f: Function, *settings: Any, **options: Any) -> Function:
        made = _Transformed(f, functools.partial(apply, f, *settings, **options))
        made._run = make(as_function(f), *settings, **options)
        return made

    return cast(Make, apply)
