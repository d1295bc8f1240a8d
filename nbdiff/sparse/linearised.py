"""The sparse Jacobians that solvers factorise."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, from_array
from nbdiff.core.tracer import fixed_value
from nbdiff.implicit.krylov import Operator
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.sparse.colouring import column_colours, seeds
from nbdiff.sparse.dependence import TooDense, Value, jacobian_rows
from nbdiff.sparse.pattern import Pattern, index_tensor
from nbdiff.sparse.superlu import Factorisation
from nbdiff.transforms.closures import Closure
from nbdiff.transforms.vmap import map_vectors
from nbdiff.tuning import SPARSE_DENSITY, SPARSE_UNKNOWNS


def found_pattern(f: Closure, position: int) -> csr_array:
    """Of the Jacobian of the one result by an argument."""
    count, shape = (
        len(f.graph.inputs) - len(f.parameters),
        (f.graph.output_specs[0].size, f.graph.input_specs[position].size),
    )
    values: list[Value] = [*[lambda: None] * count, *(partial(fixed_value, x) for x in f.parameters)]
    (rows,) = jacobian_rows(f.graph, [i == position for i in range(len(values))], values)
    return csr_array(shape, dtype=bool) if rows is None else rows


def with_diagonal(pattern: csr_array) -> Pattern:
    return Pattern.of_matrix(pattern + eye_array(pattern.shape[0], dtype=bool))


def worthwhile_pattern(f: Closure, position: int) -> Pattern | None:
    """The pattern of a square Jacobian, if that is large, and takes few products in either mode."""
    size = f.graph.input_specs[position].size
    if size <= SPARSE_UNKNOWNS:
        return None
    try:
        pattern = with_diagonal(found_pattern(f, position))
    except TooDense:
        return None
    longest = max(np.diff(pattern.indptr).max(), np.bincount(pattern.indices).max())
    return pattern if longest <= SPARSE_DENSITY * size else None


class SparseJacobian(NamedTuple):
    """The tables that give the entries of a square matrix from a few products with it. They include the diagonal."""

    seeds: Tensor
    places: Tensor  # of the entries among the products
    on_diagonal: Tensor
    indptr: Tensor
    indices: Tensor

    @staticmethod
    def of(pattern: Pattern) -> SparseJacobian:
        colours = column_colours(pattern)
        places = index_tensor(colours[pattern.indices] * pattern.shape[0] + pattern.rows)
        return SparseJacobian(
            from_array(seeds(colours)), places, from_array(pattern.rows == pattern.indices), *pattern.tensors
        )

    def entries(self, product: Operator, like: Tensor) -> Tensor:
        return map_vectors(product)(cast(self.seeds, like.dtype)).reshape(-1)[self.places]

    def factorised(self, product: Operator, like: Tensor) -> Callable[..., Tensor]:
        return Factorisation(self.indptr, self.indices, self.entries(product, like))

    def shifted(self, shift: Tensor, entries: Tensor) -> Callable[..., Tensor]:
        """The factorisation of `shift * I - matrix`."""
        return Factorisation(self.indptr, self.indices, ops.where(self.on_diagonal, shift, 0) - entries)
