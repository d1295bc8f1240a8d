"""Attributes that are computed, or imported, on first use."""

import importlib
import sys
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(Generic[T]):
    """As in `functools`, less the lock that Python 3.11 shares among all instances and a forked child inherits."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self.compute.__name__, self.compute(instance))


def on_first_use(package: str, public: Container[str], *modules: str) -> Callable[[str], Any]:
    """The `__getattr__` of a package, some of whose `public` names are in modules that it has not loaded."""

    def find(name: str) -> Any:
        for module in modules if name in public else ():
            if found := getattr(importlib.import_module(f"{package}.{module}"), name, None):
                setattr(sys.modules[package], name, found)
                return found
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
