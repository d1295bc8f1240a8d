"""The Python state that a function can reach: its names, and the attributes and items of what they hold.

Python does not say what a running function reads, so we go by its code. An attribute or a key counts as *named* if some
reachable function spells it. The rest are listed too, in case the trace turns out to use a tensor behind one of them.
"""

from __future__ import annotations

import dis
import functools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice, product
from operator import attrgetter, eq, getitem
from string import digits
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np

from nbdiff.core.packages import is_standard_library
from nbdiff.core.recorder import Observer
from nbdiff.core.tensor import Tensor

MAX_LINKS = 20_000
WATCHED_ITEMS = 32  # of a longer list or dict, only so many items are watched one by one
COMPARED_ITEMS = 4096  # one that holds just numbers and strings is compared whole, up to this length
UNBOUND = object()
_ATOMS = Tensor | np.ndarray | np.generic | int | float | complex | str | bytes | None
_PLAIN = int | float | complex | str | None | np.number
_COMPUTES_NAMES = frozenset("getattr vars __dict__ attrgetter asdict astuple".split())
_READS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"
_CODE = FunctionType | property | staticmethod | classmethod | functools.cached_property


class Link(NamedTuple):
    """How one object holds another. If that cannot change, there is nothing to observe."""

    value: object
    observe: Observer | None = None
    is_named: bool = True
    holder: object = None


class _Spelt(NamedTuple):
    globals: frozenset[str]
    names: frozenset[str]  # attributes and constant strings, and the globals that look up attributes
    imports: frozenset[str]  # the modules that it imports as it runs, by their full or relative names


@functools.lru_cache(1024)
def _spelt(code: CodeType) -> _Spelt:
    inner = [_spelt(x) for x in code.co_consts if isinstance(x, CodeType)]
    constants = [y for x in code.co_consts for y in (x if isinstance(x, tuple | frozenset) else [x])]
    instructions = list(dis.get_instructions(code))
    own = frozenset(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")
    names = frozenset(x.argval for x in instructions if x.opname in _READS_ATTRIBUTE)
    names |= {x for x in constants if type(x) is str} | (own & _COMPUTES_NAMES)
    imports = frozenset(x.argval for x in instructions if x.opname == "IMPORT_NAME")
    return _Spelt(*(frozenset().union(*parts) for parts in zip((own, names, imports), *inner)))


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _watched(observe: Observer, is_named: bool = True) -> Link:
    return Link(observe(), observe, is_named)


def _entry(table: Mapping[str, object], name: str, is_named: bool = True) -> Link:
    return _watched(partial(table.get, name, UNBOUND), is_named)


class _Search:
    def __init__(self) -> None:
        self.names: set[str] = {"call"}  # which a module's `__call__` spells
        self._home = ""  # the package of the first function, which is the user's even if it is installed

    def run(self, roots: Sequence[object]) -> list[Link]:
        """Named paths are followed first, so each object is met by one if there is any."""
        found: list[Link] = []
        named, unnamed, met = deque(map(Link, roots)), deque[Link](), set()
        while (named or unnamed) and len(found) < MAX_LINKS:
            found.append(link := (named or unnamed).popleft())
            if not isinstance(link.value, _ATOMS) and id(link.value) not in met:
                met.add(id(link.value))
                for child in islice(self._held_by(link.value), MAX_LINKS - len(named) - len(unnamed)):
                    child = child._replace(is_named=child.is_named and link.is_named, holder=link.value)
                    (named if child.is_named else unnamed).append(child)
        return found

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "nbdiff" or is_standard_library(package):
            return False
        return package == self._home or "-packages" not in str(getattr(sys.modules.get(package), "__file__", ""))

    def _held_by(self, value: object) -> Iterable[Link]:
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, MethodType):
            return Link(value.__func__), Link(value.__self__)
        if isinstance(value, partial):
            return map(Link, (value.func, *value.args, *value.keywords.values()))
        if isinstance(value, _CODE):
            return [Link(getattr(value, part, None)) for part in ("fget", "__func__", "func")]
        if isinstance(value, ModuleType):
            names = self.names.intersection(vars(value)) if self._is_users(value.__name__) else ()
            return [_entry(vars(value), name) for name in names]
        if isinstance(value, type):
            return self._of_class(value)
        return (*self._of_container(value), *self._of_instance(value))

    def _of_function(self, function: FunctionType) -> Iterator[Link]:
        module = function.__globals__.get("__name__", "")
        if not self._home and not module.startswith("nbdiff."):
            self._home = module.partition(".")[0]
        yield Link(getattr(function, "__wrapped__", None))
        if self._is_users(module):
            spelt = _spelt(function.__code__)
            self.names |= spelt.names
            yield from (_entry(function.__globals__, name) for name in spelt.globals)
            parents = accumulate(module.split("."), "{}.{}".format)
            for parent, name in product(["", *parents], spelt.imports):
                if self._is_users(full := f"{parent}.{name}".strip(".")):
                    yield _watched(partial(sys.modules.get, full))  # a trace that is the first to import it serves once
            yield from map(Link, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
            for cell in function.__closure__ or ():
                read = _content if _content(cell) is UNBOUND else attrgetter("cell_contents")  # the second is faster
                yield _watched(partial(read, cell))

    def _members(self, kind: type) -> Iterator[tuple[type, str, object]]:
        """What the user's classes define that a call may reach. Operators are not spelt, so they all count."""
        for base in kind.__mro__:
            for name, member in vars(base).items() if self._is_users(base.__module__) else ():
                is_operator = name.startswith("__") and name != "__init__" and isinstance(member, FunctionType)
                if is_operator or (name in self.names and not name.startswith("__")):
                    yield base, name, member

    def _of_class(self, kind: type) -> Iterator[Link]:
        for base, name, member in self._members(kind):
            yield Link(member) if hasattr(type(member), "__get__") else _entry(vars(base), name)

    def _of_container(self, value: object) -> Iterator[Link]:
        if isinstance(value, dict):
            keys, get = list(islice(value, MAX_LINKS)), partial(dict.get, value)
            named = {key for key in keys if key in self.names or str(key).rstrip(digits) in self.names}  # f"w{i}"
        elif isinstance(value, list | tuple | deque):
            keys, get, named = list(range(min(len(value), MAX_LINKS))), partial(getitem, value), set()
        else:
            if isinstance(value, set):
                yield _watched(partial(eq, value, value.copy()) if len(value) <= COMPARED_ITEMS else value.__len__)
            return
        named = named or {*keys[:: 1 + len(keys) // WATCHED_ITEMS], *keys[-1:]}
        if not isinstance(value, tuple):
            yield _watched(value.__len__)
            if WATCHED_ITEMS <= len(keys) <= COMPARED_ITEMS and all(isinstance(get(key), _PLAIN) for key in keys):
                yield _watched(partial(eq, value, value.copy()))
        for key in keys:
            if key in named or not isinstance(get(key), int | float | str | None):
                link = _watched(partial(get, key), key in named)
                yield link._replace(observe=None) if isinstance(value, tuple) else link

    def _of_instance(self, value: object) -> Iterator[Link]:
        kind = type(value)
        state = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        is_users, watches_itself = self._is_users(kind.__module__), hasattr(kind, "_watch")  # as a module does
        if "py_func" in state:  # Numba has frozen what that function reads
            return
        yield Link(state.get("__wrapped__"))
        if kind.__module__.startswith("nbdiff.") and not watches_itself:
            return
        may_be_any = (is_users or kind in (SimpleNamespace, Namespace)) and not self.names.isdisjoint(_COMPUTES_NAMES)
        for name, held in list(state.items()):
            if watches_itself:
                yield Link(held, None, name in self.names or not is_users)
            elif name in self.names or is_users or may_be_any:
                yield _entry(state, name, name in self.names or may_be_any)
        yield Link(kind)
        for _, name, member in self._members(kind):
            if isinstance(member, MemberDescriptorType):
                yield _watched(partial(getattr, value, name, UNBOUND))
            elif name not in state and not (watches_itself or hasattr(type(member), "__get__")):
                yield _entry(state, name)  # which would hide the class's


def links_from(roots: Sequence[object]) -> list[Link]:
    """Each link comes after the one that first led to its holder."""
    search = _Search()
    for _ in range(MAX_LINKS):  # each pass but the last finds code that spells more names
        known = len(search.names)
        links = search.run(roots)
        if len(search.names) == known:
            break
    return links
