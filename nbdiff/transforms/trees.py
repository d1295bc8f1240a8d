"""Nested structures of tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbdiff.core.errors import GradientError
from nbdiff.core.op import ops
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, operand, snapshot
from nbdiff.kernels.toolkit.rule_helpers import cast, projected
from nbdiff.ops.creation import asarray
from nbdiff.transforms.structures import LEAF, flatten, tree_map


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float | complex) or (
        hasattr(leaf, "__array__") and not isinstance(leaf, type)
    )


def own_handle(leaf: Any) -> Tensor:
    """A result as a Tensor that nobody else holds."""
    return snapshot(leaf) if type(leaf) is Tensor and not leaf.spec.weak else asarray(leaf)


def tensors_of(tree: Any, role: str) -> tuple[list[Tensor], Any]:
    if isinstance(tree, Tensor):
        return [tree], LEAF
    leaves, structure = flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            advice = " Pass its trainable_variables." if hasattr(leaf, "trainable_variables") else ""
            advice = " Make one with nd.asarray, and compute from that." if is_array(leaf) else advice
            raise TypeError(f"{role} must be a Tensor or a Variable, not {type(leaf).__name__}.{advice}")
    return leaves, structure


def vectors_for(structure: Any, tree: Any, specs: Sequence[Spec], role: str) -> list[Tensor | None]:
    """Tangents or cotangents, one for each leaf of `structure`, checked against the specs and cast to them."""
    try:
        leaves = structure.flatten_up_to(tree)
    except ValueError as error:
        raise GradientError(f"the {role}s do not have the structure of their tensors: {error}") from None
    vectors = [None if leaf is None else operand(leaf) for leaf in leaves]
    for vector, spec in zip(vectors, specs):
        if vector is not None and spec.has_derivative and vector.shape != spec.shape:
            raise GradientError(f"got a {role} of shape {vector.shape} for a tensor of shape {spec.shape}")
    return [None if v is None or not spec.has_derivative else cast(v, spec.dtype) for v, spec in zip(vectors, specs)]


def unconnected(choice: str) -> bool:
    """Whether zeros stand in for None."""
    if choice not in ("none", "zero"):
        raise ValueError(f'unconnected_gradients must be "none" or "zero", not {choice!r}')
    return choice == "zero"


def stop_gradient(tree: Any) -> Any:
    """The same values, through which no derivative passes."""
    return tree_map(ops.stop_gradient, tree)


def ravel_tree(tree: Any) -> tuple[Tensor, Any]:
    """All the leaves as one vector, and the function that turns such a vector back into the tree."""
    leaves, structure = flatten(tree)
    parts = [asarray(leaf) for leaf in leaves]
    specs, ends = [part.spec for part in parts], np.cumsum([0, *(part.size for part in parts)]).tolist()
    dtype = np.result_type(*(spec.dtype for spec in specs)) if specs else np.dtype(float)

    def unravel(vector: Any) -> Any:
        vector = asarray(vector)
        if vector.shape != (ends[-1],):
            raise ValueError(f"expected a vector of {ends[-1]} elements, not an array of shape {vector.shape}")
        pieces = zip(specs, ends, ends[1:])
        return structure.unflatten(
            [asarray(projected(vector[a:b].reshape(spec.shape), spec.dtype)) for spec, a, b in pieces]
        )

    flat = [cast(part, dtype).flatten() for part in parts]
    return ops.concatenate(*flat, axis=0) if flat else asarray([]), unravel
