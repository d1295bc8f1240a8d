"""What a trace assumes about the world outside its function."""

from __future__ import annotations

import dis
import functools
import inspect
import pickle
from collections.abc import Iterator, Sequence
from operator import attrgetter
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from nbdiff.core.errors import name_of, warn
from nbdiff.core.graph import Var
from nbdiff.core.recorder import STALE, Observer
from nbdiff.core.tensor import Tensor

_UNBOUND = object()


def _functions(f: Any) -> Iterator[FunctionType]:
    """The user's function, under any wrappers."""
    while f is not None:
        f = getattr(f, "__func__", f)
        if isinstance(f, FunctionType) and not f.__globals__.get("__name__", "").startswith("nbdiff."):
            yield f
        elif isinstance(method := inspect.getattr_static(type(f), "__call__", None), FunctionType):
            yield from _functions(method)
        f = f.func if isinstance(f, functools.partial) else getattr(f, "__wrapped__", None)


@functools.lru_cache(256)
def _global_names(code: CodeType) -> frozenset[str]:
    own = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _observers(f: object) -> Iterator[Observer]:
    """One for each global and closure name that `f` itself reads."""
    for function in _functions(f):
        for name in _global_names(function.__code__):
            yield functools.partial(function.__globals__.get, name, _UNBOUND)
        for cell in function.__closure__ or ():
            read = _content if _content(cell) is _UNBOUND else attrgetter("cell_contents")  # the second is faster
            yield functools.partial(read, cell)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) in (int, float, str) and repr(a) == repr(b)


def _is_traced(value: object) -> bool:
    return type(value) is Tensor and type(value.payload) is Var


def _is_known_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | float) and not _is_traced(value)


class Guards:
    """Made before `f` is traced, and settled afterwards."""

    def __init__(self, f: object, arguments: Sequence[object]) -> None:
        self._function = name_of(f)
        self._names = [(observe, observe()) for observe in _observers(f)]
        reachable = [*arguments, *(value for _, value in self._names)]
        self._generators = [x for x in reachable if isinstance(x, np.random.Generator | np.random.RandomState)]
        self._random_states = pickle.dumps(self._generators)
        self._expected: list[tuple[Observer, object]] = []

    def settle(self, dependencies: Sequence[Observer], is_kept: bool) -> None:
        """Expect what is so now. A name that the function itself rebinds is left out if it is, say, a counter.

        A trace that changes a flag, or replaces an array with a traced one, serves only this call.
        """
        for observe, before in self._names:
            if (now := observe()) is before:
                self._expected.append((observe, now))
            elif isinstance(before, bool | None) or (_is_traced(now) and _is_known_array(before)):
                self._expected.append((lambda: STALE, None))
        for observe in dependencies:
            self._expected.append((observe, None if (now := observe()) is STALE else now))
        if is_kept and pickle.dumps(self._generators) != self._random_states:
            warn(
                f"{self._function} draws from a NumPy generator, so under jit every call gets the same numbers. "
                "Use nd.random.default_rng, or pass the numbers in."
            )
        del self._names, self._generators

    def hold(self) -> bool:
        try:
            for observe, value in self._expected:
                if observe() is not value and not _same(observe(), value):
                    return False
        except ValueError:  # a closure's name was deleted
            return False
        return True
