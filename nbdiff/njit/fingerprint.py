"""All that an `@njit` function's code depends on, as a key for the disk cache that needs no compiler to work out."""

from __future__ import annotations

import dis
import enum
import hashlib
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType

import numpy as np
from numba import types

from nbdiff.core.packages import is_standard_library
from nbdiff.runtime import abi
from nbdiff.runtime.cache import digest, source_digest

_SOURCES = source_digest("**/*.py")  # read now, as the files may change while this process runs
_VERSIONED = {"numba", "numpy", "llvmlite", "nbdiff"}
_PLAIN = type(None), type(...), bool, int, float, complex, str, bytes, np.generic, np.dtype, slice, range, types.Type


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _globals_read(code: CodeType) -> list[str]:
    return sorted({x.argval for part in _codes(code) for x in dis.get_instructions(part) if x.opname == "LOAD_GLOBAL"})


class Frozen:
    """Copies of functions with their globals as they were when we first met them. Numba freezes globals too."""

    def __init__(self) -> None:
        self._copies: dict[FunctionType, FunctionType] = {}

    def __call__(self, function: FunctionType) -> FunctionType:
        if function not in self._copies:
            code, given = function.__code__, function.__globals__
            names = "__name__", "__builtins__", *_globals_read(code)
            closure = tuple(CellType(cell.cell_contents) for cell in function.__closure__ or ())
            copy = FunctionType(code, {x: given[x] for x in names if x in given}, None, function.__defaults__, closure)
            copy.__qualname__, copy.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
            self._copies[function] = copy
        return self._copies[function]


def _is_versioned(module: str) -> bool:
    """Whether the versions in the cache's key say all there is to know of its code."""
    package = module.partition(".")[0]
    return package in _VERSIONED or (package != "__main__" and is_standard_library(package))


class Fingerprint:
    """Walks callees, globals, closures, options and overloads. `key` is None if it meets what it cannot judge."""

    def __init__(self, frozen: Frozen, *roots: object) -> None:
        self._frozen, self._seen, self._is_complete = frozen, dict[int, tuple[int, object]](), True
        self.named_tuples: dict[tuple[str, ...], type] = {}
        parts = self._of(roots, ())
        self.key = digest(_SOURCES, parts) if self._is_complete else None

    def _of(self, x: object, names: tuple[str, ...]) -> object:
        """`names` are the attributes that the code at hand may ask of a module or a class."""
        if isinstance(x, enum.Enum):
            return repr(x)
        if isinstance(x, _PLAIN):
            return type(x).__name__, x.tobytes() if isinstance(x, np.generic) else repr(x)
        if isinstance(x, tuple | list | frozenset | set):
            items = [self._of(item, names) for item in x]
            return self._of(type(x), ()), sorted(items, key=repr) if isinstance(x, frozenset | set) else items
        if isinstance(x, dict):
            return self._of(list(x.items()), names)
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return repr(x.dtype), x.shape, x.strides, hashlib.blake2b(x.tobytes()).digest()
        if isinstance(x, CodeType):
            arguments = x.co_argcount, x.co_kwonlyargcount, x.co_flags, x.co_varnames
            return x.co_code, x.co_names, arguments, x.co_exceptiontable, self._of(x.co_consts, names)
        if (visit := hash((id(x), names if isinstance(x, ModuleType | type) else ()))) in self._seen:
            return self._seen[visit][0]
        self._seen[visit] = len(self._seen), x
        return self._of_object(x, names)

    def _of_object(self, x: object, names: tuple[str, ...]) -> object:
        module = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None) or ""
        is_versioned, overloads = _is_versioned(module), self._of(abi.users_overloads(x), ())
        if isinstance(x, abi.Dispatcher):
            signatures = list(map(str, abi.declared_signatures(x)))
            return self._of((x.py_func, dict(x.targetoptions), dict(x.locals), signatures), ())
        if isinstance(x, abi.DUFunc):
            return self._of((x._dispatcher.py_func, x.types if x._frozen else None), ())
        if isinstance(x, ModuleType):
            return module, [(name, self._of(vars(x)[name], names)) for name in names if name in vars(x)]
        if isinstance(x, type) and issubclass(x, tuple) and hasattr(x, "_fields"):
            self.named_tuples[(x.__name__, *x._fields)] = x
            return x.__name__, x._fields, self._of(x.__new__.__defaults__, ())
        if isinstance(x, type) and issubclass(x, enum.Enum):
            return list(map(repr, x))
        is_named = isinstance(x, BuiltinFunctionType | np.ufunc) or (
            isinstance(x, type) and issubclass(x, BaseException)
        )
        if is_named or (is_versioned and hasattr(x, "__qualname__") and not hasattr(x, "_defn")):
            return module, getattr(x, "__qualname__", None) or repr(x), overloads
        if isinstance(x, FunctionType):
            return self._of_function(self._frozen(x)), overloads
        definition = getattr(x, "_defn", None)  # of an intrinsic
        self._is_complete &= _is_versioned(getattr(definition, "__module__", ""))
        return getattr(definition, "__qualname__", "")

    def _of_function(self, function: FunctionType) -> object:
        code = function.__code__
        names = tuple(sorted({name for part in _codes(code) for name in part.co_names}))
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        used = {name: function.__globals__[name] for name in _globals_read(code) if name in function.__globals__}
        return self._of(
            (code, used, closure, function.__defaults__, function.__kwdefaults__, abi.users_attributes(names)), names
        )
