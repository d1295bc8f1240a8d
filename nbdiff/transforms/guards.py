"""What a trace assumes about the names that its function reads."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

Observer = Callable[[], object]
_UNBOUND = object()


def _functions(f: Any) -> Iterator[FunctionType]:
    """The user's function, under any wrappers."""
    while f is not None:
        f = getattr(f, "__func__", f)
        if isinstance(f, FunctionType) and not f.__globals__.get("__name__", "").startswith("nbdiff."):
            yield f
        f = f.func if isinstance(f, functools.partial) else getattr(f, "__wrapped__", None)


@functools.lru_cache(256)
def _global_names(code: CodeType) -> frozenset[str]:
    own = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def observers(f: Any) -> list[Observer]:
    """One for each global and closure name that `f` itself reads."""
    found: list[Observer] = []
    for function in _functions(f):
        found += [
            functools.partial(function.__globals__.get, name, _UNBOUND) for name in _global_names(function.__code__)
        ]
        for cell in function.__closure__ or ():
            bound = _content(cell) is not _UNBOUND
            found.append(
                functools.partial(getattr, cell, "cell_contents") if bound else functools.partial(_content, cell)
            )
    return found


def _same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))  # type: ignore[arg-type,call-overload]
    return type(a) in (int, float, str) and repr(a) == repr(b)


class Guards:
    def __init__(self, names: Sequence[Observer], before: Sequence[object], others: Sequence[Observer]) -> None:
        """`before` is what the `names` gave before tracing. One that the function itself rebinds is left out."""
        steady = [observe for observe, value in zip(names, before) if observe() is value]
        self.expected = [(observe, observe()) for observe in (*steady, *others)]

    def hold(self) -> bool:
        try:
            for observe, value in self.expected:
                if observe() is not value and not _same(observe(), value):
                    return False
        except ValueError:  # a closure's name was deleted
            return False
        return True
