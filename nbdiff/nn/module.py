"""The base of layers and models."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np

from nbdiff.core.errors import warn
from nbdiff.core.graph import Scope
from nbdiff.core.paths import holders
from nbdiff.core.recorder import EAGER, STALE, current, under
from nbdiff.core.tensor import TensorLike, serials
from nbdiff.core.tracer import Tracer
from nbdiff.core.variable import Variable, is_weight, trainable_flags
from nbdiff.random import Generator
from nbdiff.transforms.wrappers import Wrapper

Path = tuple[str, ...]
_PLAIN = {bool, int, float, str, NoneType}
_lookup = object.__getattribute__


class _Reader(NamedTuple):
    """An open trace that has read from a module."""

    scope: Scope
    training: bool  # the mode that selects the trace
    names: set[str]  # the attributes that it has read


class _Watch:
    """Tells `jit` whether a module still is as a trace saw it, with one cheap test for all of its attributes."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.attributes = attributes
        self.version = object()  # replaced whenever an attribute is rebound
        self.created_at = next(serials)
        self.readers: list[_Reader] = []
        self.writer: Scope | None = None  # the latest trace that set attributes
        self.written: set[str] = set()  # those that it set

    def read_by(self, tracer: Tracer, name: str) -> None:
        readers = [reader for reader in self.readers if reader.scope.is_open]
        for reader in readers:
            if reader.scope is tracer.scope:
                return reader.names.add(name)
        # Traced code may itself switch the mode. What selects its trace is the mode that it started in.
        enclosing = [recorder.scope for recorder in tracer.stack() if isinstance(recorder, Tracer)]
        mode = next((reader.training for reader in readers if reader.scope in enclosing), self._mode())
        self.readers = [*readers, _Reader(tracer.scope, mode, {name})]
        attributes = self.attributes
        return current().depend_on(lambda: self.version if attributes.get("training", True) is mode else STALE)

    def _mode(self) -> Any:
        return self.attributes.get("training", True)

    def set_by(self, tracer: Tracer, name: str) -> None:
        """A trace that changes a flag, as `if not self.built:` does, or a tensor that it read, serves one call."""
        if self.writer is not tracer.scope:
            self.writer, self.written = tracer.scope, set()
        if name in self.attributes and name not in self.written and self.created_at < tracer.start:
            before = self.attributes[name]
            if isinstance(before, bool | None) or tracer.has_captured(before):
                current().depend_on(lambda: None if self.attributes.get(name) is before else STALE)
        self.written.add(name)

    def is_carried(self, tracer: Tracer, name: str) -> bool:
        """Whether a trace that sets an attribute has read the value that an earlier call left there."""
        is_read = any(reader.scope is tracer.scope and name in reader.names for reader in self.readers)
        is_set = self.writer is tracer.scope and name in self.written
        return is_read and not is_set and self.created_at < tracer.start


class Module:
    """An object that finds the Variables in its attributes, and is in train mode or in eval mode.

    A subclass sets attributes in `__init__` and defines `call`. Rebinding an attribute, or changing the mode,
    selects a new trace of any `jit` function that has read from the module.
    Setting `trainable` freezes or thaws all the weights that it holds at that time.
    """

    __slots__ = ("__dict__", "__weakref__", "_watch")
    training = trainable = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        object.__setattr__(module, "_watch", _Watch(_lookup(module, "__dict__")))
        holders[id(module)] = module
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The forward pass."""
        raise NotImplementedError(f"{type(self).__name__} defines no `call` method")

    @property
    def variables(self) -> list[Variable]:
        """Every Variable in this module and in those it holds, once each, in the order of assignment."""
        return list(named_variables(self).values())

    @property
    def trainable_variables(self) -> list[Variable]:
        """The `variables` that an optimizer should update."""
        variables = self.variables
        current().depend_on(trainable_flags(variables))
        return [variable for variable in variables if variable.trainable]

    def named_variables(self, trainable_only: bool = False) -> dict[str, Variable]:
        """The `variables` by their paths, such as "layers.0.kernel". These are their names in a checkpoint."""
        named = named_variables(self)
        if trainable_only:
            current().depend_on(trainable_flags(list(named.values())))
        return {path: x for path, x in named.items() if x.trainable or not trainable_only}

    def clone(self) -> Self:
        """A deep copy that draws random numbers of its own. Its weights start equal to these."""
        generators = (x for _, x in members(self) if isinstance(x, Generator | np.random.Generator))
        return copy.deepcopy(self, {id(x): x.spawn(1)[0] for x in generators})

    def train(self, mode: bool = True) -> Self:
        """Put this module, and those it holds, in train mode."""
        for _, member in members(self):
            if isinstance(member, Module):
                member.training = mode
        return self

    def eval(self) -> Self:
        """Put this module, and those it holds, in eval mode: no dropout, and frozen running statistics."""
        return self.train(False)

    def _set_trainable(self, flag: bool) -> None:
        for _, member in members(self):
            if isinstance(member, Variable) and is_weight(member):
                member.trainable = flag
            elif isinstance(member, Module) and _is_flag(member.trainable) and member.trainable != flag:
                vars(member)["trainable"], member._watch.version = flag, object()

    def _paths(self) -> dict[Variable, str]:
        return {x: ".".join(path) for path, x in members(self) if isinstance(x, Variable)}

    def __repr__(self) -> str:
        with under(EAGER):
            return "\n".join(_outline(self))

    def __getattribute__(self, name: str) -> Any:
        if tracer := current().tracer:
            _lookup(self, "_watch").read_by(tracer, name)
        return _lookup(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        watch = self._watch
        if name == "training":
            value = bool(value)
        elif name not in watch.attributes or watch.attributes[name] is not value:
            if tracer := current().tracer:
                before = watch.attributes.get(name, getattr(type(self), name, None))
                if type(before) in (int, float) and watch.is_carried(tracer, name):
                    warn(
                        f"{type(self).__name__} changes its own attribute {name!r}, which a traced function does only "
                        "while it is traced. Keep that state in a Variable."
                    )
                watch.set_by(tracer, name)
            watch.version = object()
        object.__setattr__(self, name, value)
        if name == "trainable" and _is_flag(value):
            self._set_trainable(bool(value))

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._watch.version = object()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return super().__reduce_ex__(2)  # older protocols would skip `__new__`


def _is_flag(value: object) -> bool:
    """A subclass may keep something else under the name `trainable`, such as a list."""
    return isinstance(value, int | np.bool_)


def _attributes(holder: object) -> dict[str, Any]:
    """Those in slots too."""
    state: Any = object.__getstate__(holder)
    ordinary, slots = state if isinstance(state, tuple) else (state, {})
    return {**(ordinary or {}), **slots}


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    is_record = is_dataclass(type(value)) and not isinstance(value, Mapping | list | tuple)
    if isinstance(value, Module | SimpleNamespace) or is_record:
        return _attributes(value).items()
    if isinstance(value, Generator):
        return value._named_variables().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, partial):
        return [*enumerate(value.args), *value.keywords.items()]
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


def _behind(value: Any) -> Any:
    """What a function stands for, if anything: the module in `jit(module)`, or in `module.method`."""
    if isinstance(value, MethodType):
        return value.__self__
    if isinstance(value, partial):
        return value.func
    return getattr(value, "__wrapped__", None) if isinstance(value, Wrapper | FunctionType) else None


def _holds(owner: Any, member: Any) -> bool:
    """Whether a callback leads back up, to a module that the search started inside."""
    return any(found is member for _, found in members(owner, directly=True))


def members(root: Any, directly: bool = False) -> list[tuple[Path, Any]]:
    """Everything that `root` holds, depth first, each under the first path that reaches it.

    With `directly`, only what is held through modules, mappings, lists and tuples.
    """
    found: dict[int, tuple[Path, Any]] = {}
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, value = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = path, value
        is_container = isinstance(value, Module | Generator | Mapping | list | tuple)
        if is_container or not (directly or isinstance(value, Variable)):
            held = [((*path, str(key)), child) for key, child in _children(value) if type(child) not in _PLAIN]
            pending += reversed(held)
            if (behind := _behind(value)) is not None and not _holds(behind, root):
                pending.append((path, behind))  # so that wrapping a layer renames nothing in a checkpoint
    return list(found.values())


def named_variables(root: object, directly: bool = False) -> dict[str, Variable]:
    named: dict[str, Variable] = {}
    for path, member in members(root, directly):
        if isinstance(member, Variable) and named.setdefault(name := ".".join(path), member) is not member:
            raise ValueError(f"two Variables of {type(root).__name__} have the path {name!r}: rename a key")
    return named


def _outline(root: Module) -> Iterator[str]:
    """A line for each module and Variable, below the module that holds it."""
    found = members(root)
    weights = [(path, x) for path, x in found if isinstance(x, Variable) and is_weight(x)]
    streams = {path for path, x in found if isinstance(x, Generator)}
    above: list[Path] = []
    for path, member in found:
        if isinstance(member, Module):
            own = [x for inner, x in weights if inner[: len(path)] == path]
            count, trainable = sum(x.size for x in own), sum(x.size for x in own if x.trainable)
            text = type(member).__name__ + f", {count:,} weights" * bool(own)
            text += f", {trainable:,} trainable" * (trainable < count)
        elif isinstance(member, Variable) and path[:-1] not in streams:
            note = "" if member.trainable else ", frozen" if is_weight(member) else ", state"
            text = f"{member.dtype} {member.shape}{note}"
        elif isinstance(member, FunctionType) and path[-1].isdigit():  # a step of a Sequential
            text = member.__name__
        else:
            continue
        above = [outer for outer in above if path[: len(outer)] == outer]
        yield f"{'  ' * len(above)}{'.'.join(path[len(above[-1]) :])}: {text}" if above else text
        above += [path] * isinstance(member, Module)


class Sequential(Module):
    """Modules and plain functions, applied in turn. Give them as one list, or as separate arguments."""

    def __init__(self, *layers: Any) -> None:
        is_one_list = len(layers) == 1 and not callable(layers[0])
        self.layers: tuple[Callable[[Any], Any], ...] = tuple(layers[0]) if is_one_list else layers
        for position, layer in enumerate(self.layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layer {position} of a Sequential must be a module or a function, not {layer!r}")

    def call(self, x: TensorLike) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
