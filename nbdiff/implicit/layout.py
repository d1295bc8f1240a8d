"""A structure of unknowns as one real vector, which is all that the solvers' ops know."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, DType, Spec, make_spec, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.ops.creation import asarray
from nbdiff.transforms.structures import flatten


def _is_written_out(node: object) -> bool:
    if type(node) not in (list, tuple) or not isinstance(node, list | tuple) or not node:
        return False
    is_scalar = lambda x: isinstance(x, int | float | complex) or getattr(x, "ndim", None) == 0
    return all(map(is_scalar, node)) or all(map(_is_written_out, node))


def with_arrays(tree: Any) -> Any:
    """The tree in which, as for SciPy, a list of numbers is one array."""
    leaves, structure = flatten(tree, is_leaf=_is_written_out)
    return structure.unflatten(list(map(asarray, leaves)))


class Layout:
    """Where the leaves of a tree lie in the vector. A complex leaf has its real part and then its imaginary one."""

    def __init__(self, tree: Any, dtype: DType | None = None) -> None:
        leaves, self.structure = flatten(tree)
        specs = [asarray(leaf).spec for leaf in leaves]
        self.specs = [x.dense if x.has_derivative else make_spec(x.shape, FLOAT64) for x in specs]
        self.ends = list(itertools.accumulate((x.size * (1 + x.is_complex) for x in self.specs), initial=0))
        if not self.ends[-1]:
            raise ValueError("there are no unknowns to solve for")
        dtypes = [real_dtype(x.dtype) for x in self.specs]
        self.size, self.dtype = self.ends[-1], dtype or np.result_type(*dtypes)
        self.eps = max(float(np.finfo(x).eps) for x in dtypes)

    def flat(self, tree: Any, role: str, broadcasts: bool = False) -> Tensor:
        """A tree like the first one as a vector. `role` is how an error speaks of it."""
        if type(tree) in (list, tuple) and self.structure.type in (list, tuple):
            tree = self.structure.type(tree)
        try:
            leaves = list(map(asarray, self.structure.flatten_up_to(tree)))
        except ValueError as error:
            raise TypeError(f"{role} must have the structure of the unknowns: {error}") from None
        parts = []
        for x, spec in zip(leaves, self.specs):
            if x.shape != spec.shape and not (x.size == 1 and (broadcasts or spec.size == 1)):
                raise ValueError(f"{role} has shape {x.shape} where the unknowns have {spec.shape}")
            if x.spec.is_complex and not spec.is_complex:
                raise TypeError(f"{role} is complex where the unknowns are real. Start from complex values.")
            x = ops.broadcast_to(reshape(x, ()), shape=(spec.size,)) if x.size == 1 else reshape(x, (spec.size,))
            parts += [x.real, x.imag] if spec.is_complex else [x]
        parts = [cast(x, self.dtype) for x in parts]
        return parts[0] if len(parts) == 1 else ops.concatenate(*parts, axis=0)

    def tree(self, vector: Tensor) -> Any:
        """The inverse of `flat`. Any further axes of the vector become the leaves' last ones."""
        return self.structure.unflatten(
            [self._leaf(vector[a:b], x) for x, (a, b) in zip(self.specs, itertools.pairwise(self.ends))]
        )

    @staticmethod
    def _leaf(part: Tensor, spec: Spec) -> Tensor:
        x = ops.pair(part[: spec.size], part[spec.size :]) if spec.is_complex else part
        return ops.alias(cast(reshape(x, spec.shape + x.shape[1:]), spec.dtype))

    def conjugate(self, vector: Tensor) -> Tensor:
        if not any(x.is_complex for x in self.specs):
            return vector
        return self.flat(self.structure.unflatten([x.conj() for x in flatten(self.tree(vector))[0]]), "")

    def on_vectors(self, f: Callable[[Any], Any], role: str) -> Callable[[Tensor], Sequence[Tensor]]:
        """A function from trees to trees, in the form that `closure` takes."""
        return lambda vector: [self.flat(f(self.tree(vector)), role)]

    def on_trees(self, f: Callable[[Tensor], Sequence[Tensor]]) -> Callable[[Any], Any]:
        """The inverse of `on_vectors`."""
        return lambda tree: self.tree(f(self.flat(tree, "the argument that a solver passes"))[0])
