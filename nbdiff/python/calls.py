"""The hooks of followed code: what becomes of each call, operator, subscript and attribute."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nbdiff.core.errors import name_of, user_line
from nbdiff.core.foreign import is_labelled
from nbdiff.core.packages import is_standard_library
from nbdiff.core.tensor import Tensor, operand, refusal, refusals
from nbdiff.njit.op import op_for
from nbdiff.ops import joiners
from nbdiff.python import from_python, numpy_calls, replacements
from nbdiff.python.rewrite import SPREAD, Hooks, Operator, rewritten
from nbdiff.python.shadows import active, each_anew, is_shadowed, promoted, standing_for
from nbdiff.python.values import attribute_of, is_live, kind_of, known, like_numpy, mapped, tensors_in
from nbdiff.transforms.wrappers import Function

_PLACEHOLDER = getattr(functools, "Placeholder", object())  # since Python 3.14
MAX_SEARCH = 300  # objects that are searched for a tensor before we assume that there is one
_ATOMS = frozenset([int, float, complex, bool, str, bytes, type(None), slice, range, np.float64, np.int64, type])
_NEVER_FOLLOWED = (
    "numba",
    "llvmlite",
    "optree",
    "copy",
    "importlib",
    "inspect",
    "logging",
    "warnings",
    "pickle",
    "typing",
)
_PLAIN_CALLABLES = FunctionType, BuiltinFunctionType, MethodType, functools.partial
_codes: WeakKeyDictionary[CodeType, dict[str, CodeType]] = WeakKeyDictionary()


def _package(function: object) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


@functools.cache
def _is_library(package: str) -> bool:
    return is_standard_library(package) or "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))


def _reaches_tensor(*roots: object) -> bool:
    """Whether a library's function could meet a tensor. If it cannot, it runs as it is."""
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < MAX_SEARCH:
        if type(x := waiting.popleft()) in _ATOMS or id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Tensor) or is_shadowed(x):
            return True
        if isinstance(x, dict | list | tuple):
            waiting += (y for y in (x.values() if isinstance(x, dict) else x) if type(y) not in _ATOMS)
        elif isinstance(x, FunctionType):
            waiting += (cell for cell in x.__closure__ or ())
            if not _is_library(_package(x)):
                return True
        elif not isinstance(x, np.ndarray | np.generic | ModuleType | type) and not is_labelled(type(x)):
            waiting += gc.get_referents(x)
    return bool(waiting)


def _followed(function: FunctionType) -> Function:
    code = function.__code__
    by_file = _codes.setdefault(code, {})  # equal code may come from several files
    if code.co_filename not in by_file:
        by_file[code.co_filename] = rewritten(code, _HOOKS)
    copy = FunctionType(
        by_file[code.co_filename], function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _of_ours(f: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """We do not enter `nd.scan` and its kin, but follow the functions that they are given."""
    wrapped = lambda x: from_python(x) if isinstance(x, _PLAIN_CALLABLES) else x
    return f(*map(wrapped, args), **{key: wrapped(x) for key, x in kwargs.items()})


def _of_iterables(f: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The same for `map`, `zip` and their kin."""
    place, keywords = _OF_ITERABLES[id(f)], ("key", "func")
    wrapped = lambda x: x and functools.partial(call, x)
    iterated = each_anew if f in (map, zip, enumerate) else lambda x: x
    given = [wrapped(x) if i == place else iterated(x) for i, x in enumerate(args)]
    return f(*given, **{key: wrapped(x) if key in keywords else x for key, x in kwargs.items()})


def _constructed(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    new: Any = kind.__new__
    made = object.__new__(kind) if new is object.__new__ else call(new, kind, *args, **kwargs)
    if isinstance(made, kind) and isinstance(initialise := type(made).__init__, FunctionType):
        call(initialise, made, *args, **kwargs)
    return made


def _compiled(f: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Code that we cannot enter gets an ndarray for each tensor that has no derivative to lose."""
    owner = getattr(f, "__self__", None)
    package = _package(f) or _package(owner if isinstance(owner, type) else type(owner))
    is_standard = is_standard_library(package)  # which mostly just holds what it is given
    tensors = [] if is_standard or package == "nbdiff" else tensors_in((args, kwargs))
    if any(x.spec.has_derivative and is_live(x) for x in tensors):
        tensors = []
    arrays = {id(x): known(x).copy() for x in tensors}
    plain = mapped(lambda x: arrays[id(x)][()] if id(x) in arrays else x, (args, kwargs)) if arrays else (args, kwargs)
    noted = len(refusals.get() or ())
    try:
        result = f(*plain[0], **plain[1])
    except (TypeError, ValueError) as error:
        is_refusal = not is_standard or len(refusals.get() or ()) > noted
        if package == "nbdiff" or arrays or not (is_refusal and any(map(is_live, tensors_in((args, kwargs))))):
            raise
        name = ".".join(filter(None, [getattr(f, "__module__", None), getattr(f, "__qualname__", None) or name_of(f)]))
        problem = f"from_python cannot enter {name}, which is compiled code, with a differentiated or traced argument"
        raise refusal(TypeError(f"{problem} (at {user_line()}). Give it a rule with nd.custom_gradient.")) from error
    for x in tensors:
        if arrays[id(x)].tobytes() != known(x).tobytes():
            x[...] = arrays[id(x)]
    return result


def _of_python(f: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    package = f.__globals__.get("__name__", "").partition(".")[0]  # `__module__` may be that of what it wraps
    if package == "nbdiff" and f.__qualname__ not in ("Module.__call__", "Sequential.call"):
        return _of_ours(f, args, kwargs)
    if package in _NEVER_FOLLOWED or (_is_library(package) and not _reaches_tensor(f, args, kwargs)):
        return f(*args, **kwargs)
    return _followed(f)(*args, **kwargs)


def call(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and args[-1] is SPREAD:
        args, kwargs = tuple(map(standing_for, args[0])), dict(args[1]) if len(args) == 3 else {}
    if id(f) in _OF_THE_FRAME and not args:
        return _OF_THE_FRAME[id(f)](sys._getframe(1))
    if f is eval and len(args) == 1:
        return eval(args[0], sys._getframe(1).f_globals, sys._getframe(1).f_locals)
    if type(f) is MethodType and not isinstance(f.__self__, Tensor):
        f, args = f.__func__, (f.__self__, *args)
    if id(f) in _OF_ONE_OBJECT and args and not isinstance(args[0], Tensor):
        return f(*args, **kwargs)  # so that a long list is not searched for tensors
    if replacement := replacements.find(f):
        if id(f) in _CONSUMERS and args and isinstance(args[0], Iterator):
            args = list(args[0]), *args[1:]
        args, kwargs = mapped(standing_for, (args, kwargs)) if active() else (args, kwargs)
        if replacement in replacements.ALWAYS or tensors_in((args, kwargs)):
            if (result := replacement(*args, **kwargs)) is not NotImplemented:
                return result
    return standing_for(_called(f, args, kwargs))


def _called(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(f) is FunctionType:
        return _of_python(f, args, kwargs)
    if type(f) is functools.partial:
        rest = iter(args)
        given = [next(rest) if x is _PLACEHOLDER else x for x in f.args]
        return call(f.func, *given, *rest, **f.keywords | kwargs)
    if id(f) in _OF_ITERABLES:
        return _of_iterables(f, args, kwargs)
    if f is getattr and len(args) > 1 and (isinstance(args[0], Tensor) or hasattr(args[0], args[1])):
        return _attribute(args[1], args[0]) if len(args) == 2 or call(hasattr, *args[:2]) else args[2]
    if f is setattr and len(args) == 3:
        return _set_attribute(args[1], (args[2], args[0]))
    is_ours = _package(f if isinstance(f, type) else type(f)) == "nbdiff"
    if isinstance(method := _special(f, "__call__"), FunctionType) and not hasattr(f, "py_func"):
        return call(method, f, *args, **kwargs) if not is_ours or hasattr(f, "call") else f(*args, **kwargs)
    if type(f) is MethodWrapperType and f.__name__ == "__call__" and isinstance(f.__self__, type):
        f = f.__self__  # as a metaclass asks of `type`
    if isinstance(f, type) and not is_ours and FunctionType in (type(f.__new__), type(_special_of(f, "__init__"))):
        return _constructed(f, args, kwargs)
    if active() and not isinstance(getattr(f, "__self__", None), list | dict | set):
        args, kwargs = mapped(standing_for, (args, kwargs))
    if hasattr(f, "py_func") and tensors_in((args, kwargs)):
        return op_for(f).writing_to(promoted, args, kwargs)
    if numpy_calls.is_numpy(f) and (result := numpy_calls.served(f, args, kwargs, call)) is not NotImplemented:
        return result
    if (
        isinstance(inner := getattr(f, "__wrapped__", None), FunctionType)
        and not is_ours
        and _reaches_tensor(args, kwargs)
    ):
        return call(inner, *args, **kwargs)  # as behind `functools.cache`, or NumPy's dispatch
    return _compiled(f, args, kwargs)


def _special_of(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _special(x: object, name: str) -> object:
    return _special_of(type(x), name)


def _own_method(x: object, name: str) -> Function | None:
    """A special method that is written in Python, unless the object is an array, which knows what to do with ours."""
    kind = type(x)
    if kind in _ATOMS or hasattr(kind, "__array_priority__") or kind.__module__ in ("builtins", "typing"):
        return None
    return method if isinstance(method := _special(x, name), FunctionType) else None


def _attribute(name: str, x: Any) -> object:
    if isinstance(x, Tensor):
        return attribute_of(x, name)
    if type(x) is ModuleType:
        return standing_for(getattr(x, name))
    with suppress(AttributeError):  # which leaves it to `__getattr__`
        if type(member := _special(x, name)) is property and type(member.fget) is FunctionType:
            return call(member.fget, x)
        if (get := _own_method(member, "__get__")) and name not in getattr(x, "__dict__", ()):
            return call(get, member, x, type(x))
    return standing_for(getattr(x, name))


def _iterated(x: Any) -> object:
    return call(method, x) if not isinstance(x, Tensor) and (method := _own_method(x, "__iter__")) else each_anew(x)


def _set_attribute(name: str, operands: tuple[Any, Any]) -> None:
    value, x = operands
    member = _special(x, name)
    setter = member.fset if type(member) is property else _own_method(member, "__set__")
    if type(setter) is FunctionType and not isinstance(x, Tensor):
        call(setter, *[member] * (type(member) is not property), x, value)
    else:
        setattr(x, name, value)


def _binary(operator: Operator, operands: tuple[Any, Any]) -> object:
    a, b = map(standing_for, operands) if active() else operands
    if isinstance(b, Tensor) and type(a) is np.ndarray and operator.is_in_place:
        return _assigned(a, operator, b)
    if isinstance(a, Tensor) and operator.is_in_place and kind_of(a) is np.ndarray and not a.ndim:
        a[...] = operator.apply(a, b)
        return a
    if isinstance(a, str) and tensors_in(b):
        return operator.apply(a, mapped(lambda x: x.numpy()[()] if isinstance(x, Tensor) else x, b))
    names = [f"__i{operator.name}__"] * operator.is_in_place + [f"__{operator.name}__"]
    attempts = [*((a, name, b) for name in names), (b, f"__r{operator.name}__", a)]
    if type(b) is not type(a) and isinstance(b, type(a)):  # a subclass goes first
        return operator.apply(a, b)
    for x, name, other in attempts:
        if method := _own_method(x, name):
            if (result := call(method, x, other)) is not NotImplemented:
                return result
        elif hasattr(type(x), name) and type(x) not in _ATOMS:
            break
    if type(a) is np.ndarray and isinstance(b, list | tuple) and tensors_in(b):
        return _binary(operator, (a, operand(b)))
    return operator.apply(a, b)


def _assigned(array: np.ndarray, operator: Operator, other: Tensor) -> object:
    if array.dtype.kind not in "fc":
        return operator.apply(array, other if other.spec.has_derivative and is_live(other) else known(other))
    target = promoted(array)
    target[...] = operator.apply(target, other)
    return target


def _with_known_masks(key: object) -> object:
    return mapped(lambda x: known(x) if isinstance(x, Tensor) and x.dtype == bool else x, key)


def _get_item(operands: tuple[Any, Any]) -> object:
    x, key = operands
    if isinstance(x, Tensor):
        return x[_with_known_masks(key)]
    if type(x) is np.ndarray and tensors_in(key):
        key = _with_known_masks(key)
        return operand(x)[key] if any(map(is_live, tensors_in(key))) else x[mapped(like_numpy, key)]
    if (x is np.r_ or x is np.c_) and tensors_in(key):
        return (joiners.r_ if x is np.r_ else joiners.c_)[key]
    if type(x) is dict and isinstance(key, Tensor):
        key = like_numpy(key)
    return call(method, x, key) if (method := _own_method(x, "__getitem__")) else standing_for(x[key])


def _set_item(operands: tuple[Any, Any, Any]) -> None:
    value, x, key = operands
    array = x.base if isinstance(x, np.flatiter) else x
    if isinstance(array, np.ndarray | Tensor) and array.dtype.kind != "O":
        value = mapped(standing_for, value) if active() else value
        x = promoted(x) if tensors_in(value) or any(map(is_live, tensors_in(key))) else x
        if isinstance(x, Tensor):
            x[key if getattr(value, "ndim", 0) == 0 else _with_known_masks(key)] = value
        else:  # integers have no derivative
            rounded = mapped(lambda y: known(y.astype(array.dtype)) if isinstance(y, Tensor) else y, value)
            x[mapped(like_numpy, key)] = rounded
    elif method := _own_method(x, "__setitem__"):
        call(method, x, key, value)
    else:
        x[key] = value


def _super(frame: FrameType) -> object:
    return super(frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])


_OF_THE_FRAME: dict[int, Callable[[FrameType], object]] = {
    id(super): _super,
    id(locals): lambda frame: dict(frame.f_locals),
    id(vars): lambda frame: dict(frame.f_locals),
    id(globals): lambda frame: frame.f_globals,
}
_OF_ITERABLES: dict[int, int | None] = {  # with the position of the function that each takes
    **dict.fromkeys(map(id, [map, filter, functools.reduce, itertools.starmap]), 0),
    **dict.fromkeys(map(id, [sorted, min, max, zip, enumerate])),
    id(itertools.accumulate): 1,
}
_OF_ONE_OBJECT = set(map(id, [isinstance, type, hasattr, len]))
_CONSUMERS = set(map(id, [min, max, math.fsum, np.fromiter]))  # whose tensors may be in an iterator
_HOOKS = Hooks(call, standing_for, _iterated, _attribute, _binary, _get_item, _set_item, _set_attribute)
