"""`save`, `restore` and `load`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nbdiff.checkpoint import files
from nbdiff.checkpoint.entries import Stepped, Tree
from nbdiff.checkpoint.matching import Match, Rename, renamed
from nbdiff.core.errors import warn
from nbdiff.core.interrupts import whole
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import from_array
from nbdiff.core.variable import label_of

VERSION = 1
VERSION_KEY, STEPPED_KEY = "nbdiff.version", "nbdiff.stepped"
_TRANSPOSED = "If the file's matrices are transposed, so are the square ones: pass `convert`."


class Skipped(NamedTuple):
    """What `restore` left out. It is false if that is nothing."""

    missing: list[str]  # names in the tree
    unexpected: list[str]  # names in the file
    mismatched: list[str]  # names in the tree, whose entries have another shape or dtype

    def __bool__(self) -> bool:
        return any(self)


def save(path: str | os.PathLike[str], tree: Any, *, dtype: DTypeLike | None = None) -> None:
    """Write any nesting of Variables, modules, optimizers and generators to one safetensors file.

    A `dtype` of "float16", "bfloat16" or "float32" rounds real floats to it, except those of optimizers.
    If this fails or is interrupted, an earlier file of that name stays whole.
    """
    named = Tree(tree)
    arrays = {name: variable.numpy() for name, variable in named.entries(named.stepped).items()}
    if not arrays:
        raise ValueError("the tree holds no Variables")
    if "__metadata__" in arrays:
        raise ValueError("safetensors reserves the name '__metadata__'")
    if dtype is not None:
        narrow, exact = (
            files.float_type(dtype),
            {x for o in named.optimizers.values() for x in o._own_variables().values()},
        )
        arrays |= {
            name: files.rounded(name, arrays[name], narrow) for name, x in named.variables.items() if x not in exact
        }
    if named.left_out:
        example = f"{label_of(named.left_out[0])} of shape {named.left_out[0].shape}"
        warn(f"the checkpoint leaves out {example}, which an optimizer in the tree updates. Add it to the tree.")
    files.write(Path(path), arrays, {VERSION_KEY: str(VERSION), STEPPED_KEY: json.dumps(named.stepped)})


def load(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of any safetensors file, by name. bfloat16, which NumPy lacks, becomes float32."""
    with files.reading(path := Path(path)) as file:
        _stepped_in(path, file.metadata)
        return {name: np.require(file.read(name), requirements="W") for name in file.shapes}


def restore(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    strict: bool = True,
    prefix: str = "",
    rename: Rename | None = None,
    convert: Callable[[str, np.ndarray], ArrayLike] | None = None,
) -> Skipped:
    """Assign the entries of a safetensors file to a tree like the one saved. Optimizers need have no state yet.

    If the file does not match the tree, this raises ValueError and changes nothing. With `strict=False` it assigns what
    matches, and returns the names that were `missing` from the file, `unexpected` in it, or `mismatched`.

    Only the entries below `prefix` count, and they lose it. `rename` then gives their names in the tree: a function,
    which may return None to drop an entry, or a mapping that replaces whole parts, such as `{"weight": "kernel"}`.
    `convert(name, array)` gets each array with its new name, to transpose or cast it.
    """
    with files.reading(path := Path(path)) as file:
        match = _matched(path, file, tree, renamed(file.shapes, prefix, rename))
        arrays = {name: file.read(key) for name, key in match.keys.items()}
    if convert is not None:
        arrays = {name: np.asarray(convert(name, array)) for name, array in arrays.items()}
    misfits = {name: why for name, array in arrays.items() if (why := _misfit(array, match.specs[name]))}
    hints = [_TRANSPOSED] * any(arrays[x].shape[::-1] == match.specs[x].shape != arrays[x].shape for x in misfits)
    if strict and (problems := list(_problems(match, misfits))):
        shown = problems[:20] + [f"and {len(problems) - 20} more"] * (len(problems) > 20)
        raise ValueError("\n  ".join([f"{path} does not match the tree:", *shown, *hints]))

    arrays = {name: array for name, array in arrays.items() if name not in misfits}
    if hints:
        warn(f"{path} has entries that would fit only transposed, and are skipped. {_TRANSPOSED}")
    elif not arrays:
        warn(
            f"nothing is restored. The file has names such as {[*file.shapes][:3]}, and the tree {[*match.specs][:3]}."
        )
    _assign(match, arrays)
    return Skipped(match.missing, match.unexpected, list(misfits))


def _matched(path: Path, file: files.Reader, tree: Any, offered: dict[str, str]) -> Match:
    """A file of ours may have just what the tree's modules hold directly."""
    stepped = _stepped_in(path, file.metadata)
    match = Match(Tree(tree), offered, file.shapes, stepped)
    if match.is_exact or VERSION_KEY not in file.metadata:
        return match
    if not (direct := Match(Tree(tree, directly=True), offered, file.shapes, stepped)).is_exact:
        return match
    covered = set(direct.tree.variables.values())
    if left_out := [name for name, variable in match.tree.variables.items() if variable not in covered]:
        warn(f"{path} has no entries for {', '.join(left_out)}, which keep their values")
        direct.missing, direct.optional = left_out, set(left_out)
    return direct


def _stepped_in(path: Path, metadata: Mapping[str, str]) -> Stepped:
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


def _misfit(array: np.ndarray, spec: Spec) -> str | None:
    """No value may change on its way into the Variable."""
    if array.shape != spec.shape:
        return f"has shape {array.shape}, but its Variable has shape {spec.shape}"
    if (array.dtype.kind in "fc") != spec.has_derivative or not np.can_cast(array.dtype, spec.dtype, "safe"):
        return f"has dtype {array.dtype}, which does not fit a {spec.dtype} Variable"
    return None


def _problems(match: Match, misfits: Mapping[str, str]) -> Iterator[str]:
    for names, why in (
        (match.missing, "is missing from the file"),
        (match.unexpected, "is extra: the tree has no place for it"),
    ):
        yield from (f"entry {name!r} {why}" for name in names if name not in match.optional)
    yield from (f"entry {name!r} {why}" for name, why in misfits.items())


def _assign(match: Match, arrays: dict[str, np.ndarray]) -> None:
    """An optimizer that the file has gets all of its state for a variable, or starts that state again."""
    stepped = {
        path: [name for name, slots in state.items() if all(x in arrays for x in (name, *slots))]
        for path, state in match.state.items()
    }
    values = {x: arrays[name] for name, x in match.tree.entries(stepped).items() if name in arrays}
    for path in stepped:
        for _, record in match.tree.optimizers[path]._known():
            values |= {x: np.zeros(x.shape, x.dtype) for x in record.state.values() if x not in values}
    tensors = {x: from_array(np.require(array, x.dtype, ["C", "OWNDATA", "WRITEABLE"])) for x, array in values.items()}
    whole(lambda: [variable.assign(tensor) for variable, tensor in tensors.items()])
