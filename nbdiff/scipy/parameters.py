"""The user's parameters, seen as the one float64 vector that SciPy works on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.errors import GradientError
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, holds_tensor, to_array, value_of
from nbdiff.core.variable import Variable, label_of
from nbdiff.ops.creation import asarray
from nbdiff.transforms.custom.op import Substitution
from nbdiff.transforms.structures import flatten


class _Unassignable(Substitution):
    """Makes code that uses Variables a function of other tensors, which an assignment would undo."""

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        if id(variable) in self.values:
            raise GradientError(f"the function assigns to {label_of(variable)} that SciPy is optimizing")
        return self.parent.write(variable, value)


def _literal_shape(node: Any) -> Shape | None:
    """The shape of an array that is written out as lists of numbers, or None for anything else."""
    if isinstance(node, Number) or (type(node) is np.ndarray and not node.ndim):
        return ()
    shapes = set(map(_literal_shape, node)) if type(node) in (list, tuple) else set()
    return (len(node), *shape) if len(shapes) == 1 and (shape := shapes.pop()) is not None else None


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    return flatten(tree, is_leaf=lambda node: _literal_shape(node) is not None)


def _has_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (isinstance(leaf, list | tuple) and holds_tensor(leaf))


def _contents(leaf: Any) -> Sequence[Any]:
    """What there is to optimize in a leaf."""
    if isinstance(leaf, Variable):
        return [leaf] if leaf.trainable else []
    if hasattr(leaf, "trainable_variables"):
        return leaf.trainable_variables
    return [asarray(leaf) if current().tracer else to_array(ops.stop_gradient(leaf) if _has_tensor(leaf) else leaf)]


class _Segment(NamedTuple):
    """Where one array or Variable lies in the vector."""

    leaf: int
    place: slice
    shape: Shape
    variable: Variable | None


class Parameters:
    """A nested structure of arrays, Variables and modules."""

    def __init__(self, x0: Any) -> None:
        is_array = isinstance(x0, Number | np.ndarray) or type(x0) is Tensor
        if is_array and not np.ndim(x0):
            x0 = x0[None] if type(x0) is Tensor else np.atleast_1d(x0)
        self.leaves, self.structure = _flatten(x0)
        found = {id(x): (i, x) for i, leaf in enumerate(self.leaves) for x in _contents(leaf)}  # tied ones count once
        self.segments, size = [], 0
        for i, x in found.values():
            is_variable = isinstance(x, Variable)
            if x.dtype.kind not in ("f" if is_variable else "fiub"):
                raise TypeError(f"cannot optimize {label_of(x) if is_variable else 'parameters'} of dtype {x.dtype}")
            self.segments.append(_Segment(i, slice(size, size + x.size), x.shape, x if is_variable else None))
            size += x.size
        if not size:
            raise ValueError("x0 holds nothing to optimize")
        self.size, self._first_values = size, [x for _, x in found.values()]

    @cached_property
    def initial(self) -> np.ndarray:
        return np.concatenate([np.asarray(x, float).ravel() for x in self._first_values])

    def initial_tensor(self) -> Tensor:
        return ops.concatenate(*(asarray(x, float).reshape(-1) for x in self._first_values), axis=0)

    def holding(self, vector: Tensor) -> Any:
        """Like `at`, with tensors."""
        leaves = list(self.leaves)
        for leaf, place, shape, variable in self.segments:
            if variable is None:
                leaves[leaf] = ops.alias(vector[place].reshape(shape))
            else:
                variable.assign(vector[place].reshape(shape))
        return self.structure.unflatten(leaves)

    def at(self, vector: np.ndarray) -> Any:
        """The structure with plain arrays from `vector`. Its Variables are assigned."""
        leaves = list(self.leaves)
        for leaf, place, shape, variable in self.segments:
            value = np.array(vector[place]).reshape(shape)
            if variable is None:
                leaves[leaf] = value if shape else value[()]
            else:
                variable.assign(value)
        return self.structure.unflatten(leaves)

    def flat(self, f: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`f` as a differentiable function of the vector. It leaves the Variables as they are."""

        def of_vector(vector: Any) -> Any:
            vector, leaves, values = asarray(vector), list(self.leaves), []
            for leaf, place, shape, variable in self.segments:
                value = ops.alias(vector if shape == vector.shape else vector[place].reshape(shape))
                if variable is None:
                    leaves[leaf] = value
                else:
                    values.append((variable, asarray(value, variable.dtype)))
            with _Unassignable(values):
                results, structure = flatten(f(self.structure.unflatten(leaves)))
                return structure.unflatten([value_of(x) if isinstance(x, Variable) else x for x in results])

        return of_vector

    def entries(self, tree: Any, role: str) -> list[Any]:
        """One entry of `tree` for each leaf."""
        try:
            return self.structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{role} must have the structure of x0: {error}") from None

    def spread(self, entries: Sequence[Any]) -> np.ndarray:
        """The vector in which each leaf's entry is broadcast over that leaf."""
        parts = [np.broadcast_to(entries[segment.leaf], segment.shape).ravel() for segment in self.segments]
        return np.concatenate(parts)

    def per_element(self, given: Any, role: str) -> Any:
        """A setting for each element, which may be given as SciPy takes it or in the structure of `x0`."""
        shape = _literal_shape(given) if type(given) in (list, tuple) else getattr(given, "shape", None)
        is_flat = shape is not None and len(shape) <= 1 and math.prod(shape) in (1, self.size)
        if given is None or np.isscalar(given) or is_flat:
            return given
        return self.spread(self.entries(given, role))
