"""The sparse gradient of a table whose rows were looked up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.spec import INT64, DType, Shape, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape, zeros
from nbdiff.ops.arguments import as_shape
from nbdiff.ops.creation import asarray


class IndexedSlices:
    """An array of `dense_shape` that is zero, but for `values[i]` added to row `indices[i]`. Rows may repeat."""

    def __init__(self, values: Any, indices: Any, dense_shape: Sequence[int]) -> None:
        self.values, self.indices, self.dense_shape = asarray(values), asarray(indices), as_shape(dense_shape)
        if self.indices.dtype.kind not in "iu" and self.indices.size:
            raise TypeError(f"the indices of IndexedSlices must be integers, not {self.indices.dtype}")
        self.indices = cast(self.indices, INT64)
        if self.indices.ndim != 1 or not self.shape or self.values.shape != self.indices.shape + self.shape[1:]:
            raise ValueError(
                f"values of shape {self.values.shape} at indices of shape {self.indices.shape} "
                f"are not rows of an array of shape {self.shape}"
            )

    @property
    def shape(self) -> Shape:
        return self.dense_shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def to_dense(self) -> Tensor:
        """The whole array, in which repeated rows add up."""
        return ops.scatter_add(zeros(make_spec(self.shape, self.dtype)), self.values, self.indices, axis=0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.to_dense().__array__(dtype, copy)

    def __repr__(self) -> str:
        return f"IndexedSlices({self.values!r}, {self.indices!r}, {self.shape})"


def gathered(rows: Sequence[tuple[Tensor, Tensor]], dense: Tensor | None, shape: Shape) -> Any:
    """A table's gradient, from the `(cotangent, indices)` of its lookups and the gradient of any other use."""
    values = ops.concatenate(*(reshape(g, (x.size, *shape[1:])) for g, x in rows), axis=0)
    indices = ops.concatenate(*(cast(reshape(x, (x.size,)), INT64) for _, x in rows), axis=0)
    return IndexedSlices(values, indices, shape) if dense is None else ops.scatter_add(dense, values, indices, axis=0)
