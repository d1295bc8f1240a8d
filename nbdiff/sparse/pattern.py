"""Where a sparse matrix has entries. This is all plain NumPy, and under `jit` it happens while tracing."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from scipy import sparse

from nbdiff.core.lazy import cached_property
from nbdiff.core.tensor import Tensor, from_array


def index_tensor(indices: np.ndarray) -> Tensor:
    return from_array(indices.astype(np.int32 if indices.max(initial=0) < 2**31 else np.int64))


class Pattern:
    """Compressed sparse rows, in which the columns of each row ascend and none repeats."""

    def __init__(self, indptr: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> None:
        dtype = np.int32 if max(len(indices), *shape) < 2**31 else np.int64
        self.indptr: np.ndarray = indptr.astype(dtype)
        self.indices: np.ndarray = indices.astype(dtype)
        self.shape = shape
        self.indptr.flags.writeable = self.indices.flags.writeable = False
        self.tensors = from_array(self.indptr), from_array(self.indices)

    @staticmethod
    def of_coordinates(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> tuple[Pattern, np.ndarray]:
        """The pattern, and the entry at which each of the coordinates lies."""
        for name, indices, extent in zip(("row", "column"), (rows, columns), shape):
            if len(indices) and not 0 <= indices.min() <= indices.max() < extent:
                raise ValueError(f"a {name} index is out of range for a matrix of shape {shape}")
        flat = np.ravel_multi_index((rows.astype(np.intp), columns.astype(np.intp)), np.maximum(shape, 1))
        distinct, places = np.unique(flat, return_inverse=True)
        rows, columns = np.divmod(distinct, max(shape[1], 1))
        return Pattern(np.searchsorted(rows, np.arange(shape[0] + 1)), columns, shape), places

    @staticmethod
    def of_matrix(matrix: Any) -> Pattern:
        """Of what a matrix of SciPy's stores, or of the nonzeros of a dense one."""
        rows = sparse.csr_array(matrix, copy=True)
        rows.check_format()
        rows.sum_duplicates()
        return Pattern(rows.indptr, rows.indices, rows.shape)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def rows(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))

    @cached_property
    def transposed(self) -> tuple[Pattern, Tensor]:
        """The pattern of the transpose, and which of our entries each of its own is."""
        return self.rearranged(self.numbered().T)

    def with_entries(self, data: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((data, self.indices, self.indptr), self.shape, copy=True)

    def numbered(self) -> sparse.csr_array:
        """A matrix whose entries count from 1, so that SciPy's rearrangements can be followed."""
        return self.with_entries(np.arange(1, len(self) + 1))

    @staticmethod
    def rearranged(numbered: Any) -> tuple[Pattern, Tensor]:
        rows = sparse.csr_array(numbered)
        rows.sort_indices()
        return Pattern(rows.indptr, rows.indices, rows.shape), index_tensor(rows.data - 1)

    @cached_property
    def _key(self) -> tuple[tuple[int, int], bytes]:
        return self.shape, hashlib.sha256(self.indptr.tobytes() + self.indices.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, Pattern) and other._key == self._key)

    def __hash__(self) -> int:
        return hash(self._key)
