"""Finding the entry of a file that belongs to each Variable of a tree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from nbdiff.checkpoint.entries import Stepped, Tree, joined, state_name
from nbdiff.core.spec import Shape
from nbdiff.nn.module import Module
from nbdiff.random import Generator

Rename = Mapping[str, str] | Callable[[str], str | None]
_STREAM = "key", "counter"  # the entries of a generator


def _is_below(name: str, path: str) -> bool:
    return not path or f"{name}.".startswith(f"{path}.")


def _replaced(name: str, replacements: Mapping[str, str]) -> str:
    """Whole parts of the name are replaced, the longest run first, and none twice."""
    runs, parts = sorted(filter(None, replacements), key=len, reverse=True), []
    while name:
        old = next((run for run in runs if _is_below(name, run)), name.partition(".")[0])
        parts.append(replacements.get(old, old))
        name = name[len(old) + 1 :]
    return joined(*parts)


def renamed(keys: Iterable[str], prefix: str, rename: Rename | None) -> dict[str, str]:
    """The chosen keys of a file, by their names in the tree."""
    prefix, found = prefix.removesuffix("."), dict[str, str]()
    for key in filter(lambda key: _is_below(key, prefix), keys):
        name: str | None = (key[len(prefix) + 1 :] or "value") if prefix else key
        if name and rename is not None:
            name = rename(name) if callable(rename) else _replaced(name, rename)
        if name is not None and found.setdefault(name, key) != key:
            raise ValueError(f"`rename` gives the entries {found[name]!r} and {key!r} the same name, {name!r}")
    return found


def _positions(names: Iterable[str], path: str) -> list[str]:
    parts = {name[len(path) + 1 :].partition(".")[0] for name in names if _is_below(name, path)}
    return sorted(filter(str.isdecimal, parts), key=int)


def _realigned(offered: dict[str, str], wanted: Collection[str], lists: Iterable[str]) -> dict[str, str]:
    """A layer without weights, such as a Dropout, shifts the others of its list. They keep their order."""
    for path in lists:
        old, new = _positions(offered, path), _positions(wanted, path)
        if old != new and len(old) == len(new):
            moves = [(joined(path, i), joined(path, j)) for i, j in zip(old, new)]
            moved = (next((j + x[len(i) :] for i, j in moves if _is_below(x, i)), x) for x in offered)
            offered = dict(zip(moved, offered.values()))
    return offered


def _stream_names(paths: Iterable[str]) -> list[str]:
    return [joined(path, part) for path in paths for part in _STREAM]


def _in_order(paths: Iterable[str]) -> list[str]:
    return sorted(paths, key=lambda path: [part.zfill(20) for part in path.split(".")])


class Match:
    """`keys` has the file's entry, if any, for each of the `specs`. Optimizer state follows its variable's name."""

    def __init__(self, tree: Tree, offered: dict[str, str], shapes: Mapping[str, Shape], stepped: Stepped) -> None:
        self.tree, self.specs = tree, {name: x.spec for name, x in tree.variables.items()}
        self.optional: set[str] = set()  # the entries of generators in modules, which come and go with Dropouts
        self.keys = self._variables(offered, shapes)
        self.state: dict[str, dict[str, list[str]]] = {}  # the entries, by optimizer and variable
        for path in tree.optimizers:
            if (counter := self.keys.get(joined(path, "iterations"))) is not None:
                source = counter.rpartition(".")[0]
                self._add_state(path, source, set(stepped.get(source, ())), shapes)
        used = set(self.keys.values())
        self.missing = [name for name in self.specs if name not in self.keys]
        self.unexpected = [key for key in offered.values() if key not in used]

    def _variables(self, offered: dict[str, str], shapes: Mapping[str, Shape]) -> dict[str, str]:
        tree, scalars = self.tree, {name for name, key in offered.items() if not shapes[key]}
        ours, modules = tree.all_of(Generator), tree.all_of(Module)
        theirs = {path for x in scalars if scalars.issuperset(_stream_names([path := x.rpartition(".")[0]]))}
        theirs -= {name.rpartition(".")[0] for name in self.specs} - ours.keys()
        weights, streams = self.specs.keys() - _stream_names(ours), set(_stream_names(theirs))
        lists = [path for path, x in tree.members if isinstance(x, list | tuple)]
        keys = _realigned({name: key for name, key in offered.items() if name not in streams}, weights, lists)
        keys |= {name: offered[name] for name in streams}

        # A generator that several layers share is named after the first of them.
        new, gone = _in_order(ours.keys() - theirs), _in_order(theirs - ours.keys())
        held = {path for path in (*new, *gone) if any(_is_below(path, module) for module in modules)}
        if len(new) == len(gone):
            for pair in filter(held.intersection, zip(new, gone)):
                keys |= {joined(pair[0], part): offered[joined(pair[1], part)] for part in _STREAM}
        alone = {id(leaf) for _, leaf in tree.leaves}
        self.optional.update(_stream_names(path for path in new if id(ours[path]) not in alone))
        self.optional.update(offered[name] for name in _stream_names(held.intersection(gone)))
        return {name: keys[name] for name in self.specs if name in keys}

    def _add_state(self, path: str, source: str, stepped: Collection[str], shapes: Mapping[str, Shape]) -> None:
        self.state[path] = {}
        for name, variable in self.tree.variables.items():
            if self.keys.get(name) in stepped:
                specs = self.tree.optimizers[path]._state_specs(variable)
                self.state[path][name] = [state_name(path, name, slot) for slot in specs]
                for entry, slot in zip(self.state[path][name], specs):
                    self.specs[entry] = specs[slot]
                    if (key := state_name(source, self.keys[name], slot)) in shapes:
                        self.keys[entry] = key

    @property
    def is_exact(self) -> bool:
        return not (self.missing or self.unexpected)
