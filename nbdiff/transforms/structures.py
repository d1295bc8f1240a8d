"""What counts as a nested structure: optree's own kinds, dataclasses, and types registered in any of its namespaces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import optree
from optree import PyTreeSpec

from nbdiff.core.tensor import Tensor
from nbdiff.runtime import abi

SORTED, ORDERED = "nbdiff", "nbdiff.jit"  # our namespaces. In the second, the order of a dict's keys counts.
LEAF = optree.treespec_leaf()
adopted_dataclasses: set[type] = set()
_adopted: set[type] = set()
_USUAL_LEAVES = {Tensor, np.ndarray, float, int}
_forever = ExitStack()
_forever.enter_context(optree.dict_insertion_ordered(True, namespace=ORDERED))


def _fields(record: Any) -> tuple[list[object], tuple[str, ...], tuple[str, ...]]:
    """Also the attributes that `__post_init__` has added."""
    declared = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    names = tuple(dict.fromkeys([*declared, *getattr(record, "__dict__", ())]))
    return [getattr(record, name) for name in names], names, names


def _with_fields(kind: type, names: Iterable[str], values: Iterable[object]) -> object:
    """It skips `__init__`, whose checks are for values and not for their gradients."""
    record: object = object.__new__(kind)
    for name, value in zip(names, values):
        object.__setattr__(record, name, value)
    return record


@cache
def _register(kind: type[Any], registered: int) -> None:
    """Make a type a structure if it should be one. `registered` counts optree's, so that a new one is noticed."""
    if kind in _adopted or hasattr(kind, "trainable_variables") or hasattr(kind, "__array__"):
        return
    entries = [x for x in abi.OPTREE_REGISTRY.values() if x.type is kind and x.namespace]
    if any(x.namespace == ORDERED for x in entries) or not (entries or dataclasses.is_dataclass(kind)):
        return
    functions = (
        (entries[0].flatten_func, entries[0].unflatten_func) if entries else (_fields, partial(_with_fields, kind))
    )
    adopted_dataclasses.update([] if entries else [kind])
    for namespace in SORTED, ORDERED:
        optree.register_pytree_node(kind, *functions, namespace=namespace)
    _adopted.add(kind)


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None, none_is_leaf: bool = False, namespace: str = SORTED
) -> tuple[list[Any], PyTreeSpec]:
    leaves, structure = optree.tree_flatten(tree, is_leaf, none_is_leaf=none_is_leaf, namespace=namespace)
    known = len(_adopted)
    for kind in set(map(type, leaves)) - _USUAL_LEAVES:
        _register(kind, len(abi.OPTREE_REGISTRY))
    return (leaves, structure) if len(_adopted) == known else flatten(tree, is_leaf, none_is_leaf, namespace)


def dotted_paths(structure: PyTreeSpec) -> list[str]:
    """For each leaf, the keys, positions and fields that lead to it."""
    keys = ([getattr(entry, "field", entry.entry) for entry in accessor] for accessor in structure.accessors())
    return [".".join(str(key) for key in path if key != "") for path in keys]


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(list(map(function, leaves)))
