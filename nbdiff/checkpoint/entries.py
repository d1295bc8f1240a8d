"""Naming the Variables of a tree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from nbdiff.core.errors import TracingError
from nbdiff.core.recorder import current
from nbdiff.core.variable import Variable, label_of
from nbdiff.nn.module import Module, members, named_variables
from nbdiff.optim.base import Optimizer
from nbdiff.optim.wrapper import innermost
from nbdiff.random import Generator
from nbdiff.transforms.structures import dotted_paths, flatten

T = TypeVar("T")
Stepped = Mapping[str, list[str]]  # for each optimizer, the names of the variables that it has updated


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def state_name(optimizer: str, variable: str, slot: str) -> str:
    return joined(optimizer, "state", variable, slot)


def _once(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Each object under the first of its names in sorted order, which no dict's order can change."""
    found: dict[str, T] = {}
    seen: set[int] = set()
    for name, thing in sorted(named, key=lambda pair: pair[0]):
        if id(thing) not in seen:
            if name in found:
                raise ValueError(f"two parts of the tree would both be the entry {name!r}")
            seen.add(id(thing))
            found[name] = thing
    return found


class Tree:
    """The parts of a tree, by the names of their entries. For `directly`, see `members`."""

    def __init__(self, tree: Any, directly: bool = False) -> None:
        if current().tracer:
            raise TracingError("save and restore use files, so they must be called outside of jit")
        leaves, structure = flatten(tree)
        variables: list[tuple[str, Variable]] = []
        self.leaves = list(zip(dotted_paths(structure), map(innermost, leaves)))
        self.members: list[tuple[str, object]] = []  # all that its modules hold
        for path, leaf in self.leaves:
            if isinstance(leaf, Variable):
                variables.append((path or "value", leaf))
            elif isinstance(leaf, Module | Generator):
                variables += [(joined(path, name), x) for name, x in named_variables(leaf, directly).items()]
            elif not isinstance(leaf, Optimizer):
                raise TypeError(
                    f"a checkpoint holds Variables, modules, optimizers and generators, but {path or 'the tree'!r} "
                    f"is of type {type(leaf).__name__}. Keep numbers and arrays in Variables."
                )
            if isinstance(leaf, Module):
                self.members += [(joined(path, *keys), innermost(x)) for keys, x in members(leaf, directly)]
        self.optimizers = self.all_of(Optimizer)
        for path, optimizer in self.optimizers.items():
            variables += [(joined(path, name), x) for name, x in optimizer._own_variables().items()]
        self.variables = _once(variables)
        self.left_out: list[Variable] = []  # those that an optimizer without state has updated
        self.stepped = {} if directly else {path: self._stepped(path) for path in self.optimizers}

    def all_of(self, kind: type[T]) -> dict[str, T]:
        return _once((path, x) for path, x in (*self.leaves, *self.members) if isinstance(x, kind))

    def _stepped(self, path: str) -> list[str]:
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

    def entries(self, stepped: Stepped) -> dict[str, Variable]:
        """The variables and this much of the optimizers' state, which is made where it is missing."""
        entries = list(self.variables.items())
        for path, names in stepped.items():
            optimizer = self.optimizers[path]
            for name in names:
                state = optimizer._prepare(self.variables[name]).state
                entries += [(state_name(path, name, slot), state[slot]) for slot in optimizer._state_names()]
        return _once(entries)
