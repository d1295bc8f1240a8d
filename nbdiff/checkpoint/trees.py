"""Naming the Variables of a tree, and matching them with the entries of a file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbdiff.checkpoint import files
from nbdiff.core.errors import TracingError, warn
from nbdiff.core.interrupts import whole
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import from_array
from nbdiff.core.variable import Variable, label_of
from nbdiff.nn.module import Module, members
from nbdiff.optim.base import Optimizer
from nbdiff.optim.wrapper import innermost
from nbdiff.random import Generator
from nbdiff.transforms.structures import flatten

VERSION = 1
VERSION_KEY, STEPPED_KEY = "nbdiff.version", "nbdiff.stepped"


def _joined(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _once(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Each object under the first of its names in sorted order, which no dict's order can change."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for name, thing in sorted(named, key=lambda pair: pair[0]):
        if id(thing) not in seen:
            if name in found:
                raise ValueError(f"two parts of the tree would both be the entry {name!r}")
            seen.add(id(thing))
            found[name] = thing
    return found


class _Tree:
    """The Variables and the optimizers of a tree, by the names of their entries."""

    def __init__(self, tree: Any, directly: bool = False) -> None:
        if current().tracer:
            raise TracingError("save and restore use files, so they must be called outside of jit")
        variables: list[tuple[str, Variable]] = []
        optimizers: list[tuple[str, Optimizer]] = []
        leaves, structure = flatten(tree)
        for accessor, leaf in zip(structure.accessors(), map(innermost, leaves)):
            path = _joined(*(getattr(entry, "field", entry.entry) for entry in accessor))
            if isinstance(leaf, Variable):
                variables.append((path or "value", leaf))
            elif isinstance(leaf, Optimizer):
                optimizers.append((path, leaf))
            elif isinstance(leaf, Generator):
                variables += [(_joined(path, name), x) for name, x in leaf._named_variables().items()]
            elif isinstance(leaf, Module):
                variables += [(_joined(path, name), x) for name, x in leaf._named_variables(directly).items()]
                held = [(_joined(path, *keys), innermost(x)) for keys, x in members(leaf, directly)]
                optimizers += [(name, x) for name, x in held if isinstance(x, Optimizer)]
            else:
                raise TypeError(
                    f"a checkpoint holds Variables, modules, optimizers and generators, but {path or 'the tree'!r} "
                    f"is of type {type(leaf).__name__}. Keep numbers and arrays in Variables."
                )
        self.optimizers: dict[str, Optimizer] = _once(optimizers)
        for path, optimizer in self.optimizers.items():
            variables += [(_joined(path, name), x) for name, x in optimizer._own_variables().items()]
        self.variables: dict[str, Variable] = _once(variables)
        self.left_out: list[Variable] = []  # those that an optimizer without state has updated
        self.stepped = {} if directly else {path: self._stepped(path) for path in self.optimizers}

    def _stepped(self, path: str) -> list[str]:
        """The names of the variables that an optimizer has updated."""
        names, found = {id(x): name for name, x in self.variables.items()}, []
        for variable, record in self.optimizers[path]._known():
            if id(variable) in names:
                if record.state or record.settings:  # and not just excluded from weight decay
                    found.append(names[id(variable)])
            elif record.state:
                raise ValueError(
                    f"the optimizer {path!r} has state for {label_of(variable)} of shape {variable.shape}, "
                    "which is not in the tree. Put an optimizer in one tree with all the variables that it updates."
                )
            elif record.settings:
                self.left_out.append(variable)
        return sorted(found)

    def state(self) -> list[Variable]:
        """All the state that the optimizers have now."""
        records = [record for optimizer in self.optimizers.values() for _, record in optimizer._known()]
        return [x for record in records for x in record.state.values()]

    def specs(self, stepped: Mapping[str, list[str]]) -> dict[str, Spec]:
        """The entries of a file, given which variables have optimizer state. This makes no state."""
        specs = {name: x.spec for name, x in self.variables.items()}
        for path, optimizer in self.optimizers.items():
            for name in filter(self.variables.__contains__, stepped.get(path, ())):
                for slot, spec in optimizer._state_specs(self.variables[name]).items():
                    specs[_joined(path, "state", name, slot)] = spec
        return specs

    def entries(self, stepped: Mapping[str, list[str]]) -> dict[str, Variable]:
        """The Variables behind `specs`, with any missing optimizer state made."""
        entries = list(self.variables.items())
        for path, optimizer in self.optimizers.items():
            for name in filter(self.variables.__contains__, stepped.get(path, ())):
                state = optimizer._prepare(self.variables[name]).state
                entries += [(_joined(path, "state", name, slot), state[slot]) for slot in optimizer._state_names()]
        return _once(entries)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write any nesting of Variables, modules, optimizers and generators to one safetensors file.

    If this fails or is interrupted, an earlier file of that name stays whole.
    """
    named = _Tree(tree)
    arrays = {name: variable.numpy() for name, variable in named.entries(named.stepped).items()}
    if not arrays:
        raise ValueError("the tree holds no Variables")
    if "__metadata__" in arrays:
        raise ValueError("safetensors reserves the name '__metadata__'")
    if named.left_out:
        example = f"{label_of(named.left_out[0])} of shape {named.left_out[0].shape}"
        warn(f"the checkpoint leaves out {example}, which an optimizer in the tree updates. Add it to the tree.")
    files.write(Path(path), arrays, {VERSION_KEY: str(VERSION), STEPPED_KEY: json.dumps(named.stepped)})


def restore(path: str | os.PathLike[str], tree: Any) -> None:
    """Assign the entries of a safetensors file to a tree like the one saved. Optimizers need have no state yet.

    If the file does not match the tree, this raises ValueError and changes nothing.
    """
    named, path = _Tree(tree), Path(path)
    with files.reading(path) as file:
        stepped = _stepped_in(path, file.metadata)
        if VERSION_KEY in file.metadata and named.specs(stepped).keys() != file.shapes.keys():
            named = _as_held_directly(path, tree, named, stepped, file.shapes)
        specs = named.specs(stepped)
        _check_entries(path, file.shapes, specs)
        arrays = {name: _converted(path, name, file.read(name), spec) for name, spec in specs.items()}
    entries = named.entries(stepped)
    restored = set(map(id, entries.values()))
    values = [(variable, from_array(arrays[name])) for name, variable in entries.items()]
    # State that is newer than the file starts again.
    values += [(x, from_array(np.zeros(x.shape, x.dtype))) for x in named.state() if id(x) not in restored]
    whole(lambda: [variable.assign(value) for variable, value in values])


def _as_held_directly(
    path: Path, tree: Any, named: _Tree, stepped: Mapping[str, list[str]], entries: Iterable[str]
) -> _Tree:
    """The naming for a file that has just what the tree's modules hold directly."""
    direct = _Tree(tree, directly=True)
    if direct.specs(stepped).keys() != set(entries):
        return named
    covered = set(direct.variables.values())
    if left_out := [name for name, variable in named.variables.items() if variable not in covered]:
        warn(f"{path} has no entries for {', '.join(left_out)}, which keep their values")
    return direct


def _stepped_in(path: Path, metadata: Mapping[str, str]) -> dict[str, list[str]]:
    version = metadata.get(VERSION_KEY, "1")
    if version != str(VERSION):
        raise ValueError(
            f"{path} has format version {version} (entry {VERSION_KEY!r}), "
            f"but this nbdiff reads only version {VERSION}. Upgrade nbdiff."
        )
    try:
        return {key: list(map(str, names)) for key, names in json.loads(metadata.get(STEPPED_KEY, "{}")).items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{path} has a damaged metadata entry {STEPPED_KEY!r}") from None


def _check_entries(path: Path, shapes: Mapping[str, tuple[int, ...]], specs: Mapping[str, Spec]) -> None:
    problems = [f"entry {name!r} is missing from the file" for name in specs if name not in shapes]
    problems += [f"entry {name!r} is extra: the tree has no place for it" for name in shapes if name not in specs]
    problems += [
        f"entry {name!r} has shape {shapes[name]}, but its Variable has shape {spec.shape}"
        for name, spec in specs.items()
        if shapes.get(name, spec.shape) != spec.shape
    ]
    if problems:
        shown = problems[:20] + [f"and {len(problems) - 20} more"] * (len(problems) > 20)
        raise ValueError("\n  ".join([f"{path} does not match the tree:", *shown]))


def _converted(path: Path, name: str, array: np.ndarray, spec: Spec) -> np.ndarray:
    """An array of its own in the Variable's dtype, if no value changes on the way."""
    if (array.dtype.kind in "fc") != spec.has_derivative or not np.can_cast(array.dtype, spec.dtype, "safe"):
        raise ValueError(
            f"entry {name!r} of {path} has dtype {array.dtype}, which does not fit a {spec.dtype} Variable"
        )
    return np.require(array, spec.dtype, ["C", "OWNDATA", "WRITEABLE"])
