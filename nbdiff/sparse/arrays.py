"""`csr_array` and `coo_array`: a pattern, and a tensor of entries."""

from __future__ import annotations

import operator
from typing import Any, Self

import numpy as np
import optree
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike
from scipy import sparse

from nbdiff.core.errors import TracingError
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, TensorLike, is_concrete, operand, untracked
from nbdiff.core.tracer import fixed_value
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, swapped, zeros
from nbdiff.ops.creation import asarray
from nbdiff.ops.sparse import is_sparse
from nbdiff.sparse.pattern import Pattern, index_tensor
from nbdiff.transforms import structures

Shape = tuple[int, int]


def _indices(given: Any, kinds: str = "iu") -> np.ndarray:
    if (array := fixed_value(operand(given))) is None:
        raise TracingError("the indices of a sparse matrix must be known while tracing. Make it outside the loop.")
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"the indices of a sparse matrix must be integers, not {array.dtype}")
    return array if array.dtype == bool else array.astype(np.intp)


def _summed(values: Tensor, places: np.ndarray, count: int) -> Tensor:
    """So many sums along the last axis, where `places` says to which each value belongs."""
    start = zeros(make_spec((*values.shape[:-1], count), values.dtype))
    return ops.scatter_add(start, values, index_tensor(places), axis=values.ndim - 1)


def _shape(given: Any) -> Shape:
    if len(shape := tuple(map(operator.index, given))) != 2 or min(shape) < 0:
        raise ValueError(f"a sparse matrix has two axes, not the shape {shape}")
    return shape[0], shape[1]


def _assembled(data: Tensor, rows: np.ndarray, columns: np.ndarray, shape: Shape | None) -> tuple[Pattern, Tensor]:
    if not (data.ndim == 1 and data.shape == rows.shape == columns.shape):
        raise ValueError(
            f"data, rows and columns must be of one length, not {data.shape}, {rows.shape}, {columns.shape}"
        )
    shape = shape or (int(rows.max(initial=-1)) + 1, int(columns.max(initial=-1)) + 1)
    pattern, places = Pattern.of_coordinates(rows, columns, shape)
    return pattern, data if np.array_equal(places, np.arange(len(data))) else _summed(data, places, len(pattern))


def assembled(data: Tensor, rows: np.ndarray, columns: np.ndarray, shape: Shape) -> csr_array:
    return on_pattern(*_assembled(data, rows, columns, shape))


def on_pattern(pattern: Pattern, data: Tensor) -> csr_array:
    return csr_array._of(pattern, data)


def pattern_of(matrix: csr_array) -> Pattern:
    return matrix._pattern


def _parts(given: Any, shape: Shape | None) -> tuple[Pattern, Tensor]:
    """From any first argument of SciPy's constructors."""
    if isinstance(given, csr_array):
        return given._pattern, asarray(given.data)
    if is_sparse(given):
        if given.format in ("csr", "csc", "bsr"):  # SciPy's conversions trust the indices
            given.copy().check_format()
        if (tracer := current().tracer) and isinstance(getattr(given, "data", None), np.ndarray):
            tracer.copied(given.data)
        entries = given.tocoo()
        return _assembled(asarray(entries.data), entries.row, entries.col, _shape(given.shape))
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(n, int | np.integer) for n in given):
        return _assembled(asarray([]), np.zeros(0, int), np.zeros(0, int), _shape(given))
    if isinstance(given, tuple) and len(given) == 2:
        rows, columns = map(_indices, given[1])
        return _assembled(asarray(given[0]), rows, columns, shape)
    if isinstance(given, tuple) and len(given) == 3:
        columns, starts = _indices(given[1]), _indices(given[2])
        if (
            starts.ndim != 1
            or not starts.size
            or starts[0]
            or starts[-1] != columns.size
            or (np.diff(starts) < 0).any()
        ):
            raise ValueError("indptr must ascend from 0 to the number of entries")
        if shape and shape[0] != len(starts) - 1:
            raise ValueError(f"indptr must have {shape[0] + 1} elements, not {len(starts)}")
        rows, shape = np.arange(len(starts) - 1), shape or (len(starts) - 1, int(columns.max(initial=-1)) + 1)
        return _assembled(asarray(given[0]), np.repeat(rows, np.diff(starts)), columns, shape)
    dense = operand(given)
    shape = _shape(dense.shape)
    # A zero that has a derivative, or may be another number in the next call, is an entry.
    values = fixed_value(dense) if is_concrete(dense) and not current().tracks(dense) else None
    rows, columns = np.nonzero(np.ones(shape, bool) if values is None else values)
    return _assembled(dense[rows, columns], rows, columns, shape)


def is_matrix(x: object) -> bool:
    """Whether it is a sparse one, ours or SciPy's."""
    return isinstance(x, csr_array) or is_sparse(x)


class csr_array:
    """A sparse matrix whose `data` is a Tensor. It takes the arguments of its namesake in `scipy.sparse`.

    Duplicates add up at once. Transforms see the matrix as a structure whose one leaf is `data`.
    """

    format, ndim = "csr", 2
    __array_ufunc__ = None  # so that an array's operators leave the work to ours
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, arg1: Any, shape: Shape | None = None, dtype: DTypeLike | None = None, copy: bool = False
    ) -> None:
        self._pattern, data = _parts(arg1, None if shape is None else _shape(shape))
        if shape is not None and self.shape != tuple(shape):
            raise ValueError(f"shape={shape} does not fit a matrix of shape {self.shape}")
        self.data = asarray(data, dtype)

    @classmethod
    def _of(cls, pattern: Pattern, data: Tensor) -> Self:
        matrix = object.__new__(cls)
        matrix._pattern, matrix.data = pattern, data
        return matrix

    shape = property(lambda self: self._pattern.shape)
    dtype = property(lambda self: self.data.dtype)
    nnz = property(lambda self: len(self._pattern))
    indptr = property(lambda self: self._pattern.indptr)
    indices = property(lambda self: self._pattern.indices)

    def __repr__(self) -> str:
        return f"<nbdiff {self.format}_array of shape {self.shape} with {self.nnz} entries>"

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), ((self.data, self.indices, self.indptr), self.shape)

    def to_scipy(self) -> sparse.csr_array:
        """A copy in SciPy's class. It raises if that would lose a gradient."""
        return self._pattern.with_entries(untracked(self.data, "to_scipy()"))

    def toarray(self) -> Tensor:
        """As a dense Tensor. What `vmap` has returned gives a stack of matrices."""
        flat = _summed(self.data, self._pattern.rows * self.shape[1] + self.indices, self.shape[0] * self.shape[1])
        return flat.reshape(*self.data.shape[:-1], *self.shape)

    todense = toarray

    def tocsr(self) -> csr_array:
        """The same matrix as a `csr_array`."""
        return csr_array(self)

    def tocoo(self) -> coo_array:
        """The same matrix as a `coo_array`."""
        return coo_array(self)

    def astype(self, dtype: DTypeLike) -> Self:
        """With entries of another dtype."""
        return self._of(self._pattern, self.data.astype(dtype))

    def conj(self) -> Self:
        """With conjugated entries."""
        return self._of(self._pattern, self.data.conj())

    def transpose(self) -> Self:
        """With rows and columns swapped."""
        pattern, order = self._pattern.transposed
        return self._of(pattern, self.data[..., order])

    T = property(transpose)

    def sum(self, axis: int | None = None) -> Tensor:
        """The sum of all entries, or a dense vector of sums along an axis."""
        if axis is None:
            return self.data.sum(-1)
        kept = 1 - normalize_axis_index(axis, 2)
        return _summed(self.data, (self._pattern.rows, self.indices)[kept], self.shape[kept])

    def diagonal(self, k: int = 0) -> Tensor:
        """The k-th diagonal, as a dense vector."""
        rows, (m, n) = self._pattern.rows, self.shape
        (chosen,) = np.nonzero(self.indices - rows == k)
        return _summed(self.data[..., chosen], rows[chosen] + min(k, 0), max(0, min(m + min(k, 0), n - max(k, 0))))

    def __getitem__(self, key: Any) -> Any:
        """As in SciPy: a sparse matrix for a part with two axes, and otherwise a Tensor."""
        known = lambda part: _indices(part, "iub")[()] if isinstance(part, Tensor) else part
        found = self._pattern.numbered()[tuple(map(known, key)) if isinstance(key, tuple) else known(key)]
        if is_sparse(found) and found.ndim == 2:
            pattern, order = Pattern.rearranged(found)
            return csr_array._of(pattern, self.data[order])
        padded = ops.concatenate(zeros(make_spec((1,), self.dtype)), self.data, axis=0)
        return padded[np.array(found.toarray() if is_sparse(found) else found)]

    # Arithmetic

    def __neg__(self) -> Self:
        return self._of(self._pattern, -self.data)

    def _beside(self, other: Any) -> tuple[Pattern, Tensor, Tensor]:
        """The union of two patterns, and each matrix's entries on it."""
        if (other := csr_array(other)).shape != self.shape:
            raise ValueError(f"sparse matrices of shapes {self.shape} and {other.shape} do not fit together")
        if other._pattern == self._pattern:
            return self._pattern, self.data, other.data
        rows, columns = np.r_[self._pattern.rows, other._pattern.rows], np.r_[self.indices, other.indices]
        union, places = Pattern.of_coordinates(rows, columns, self.shape)
        return (
            union,
            _summed(self.data, places[: self.nnz], len(union)),
            _summed(other.data, places[self.nnz :], len(union)),
        )

    def __add__(self, other: Any) -> Any:
        if is_matrix(other):
            pattern, ours, theirs = self._beside(other)
            return csr_array._of(pattern, ours + theirs)
        return self if type(other) is int and not other else self.toarray() + other  # `sum` starts from 0

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -(other if is_matrix(other) else operand(other))

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _at_entries(self, dense: TensorLike) -> Tensor:
        dense = operand(dense)
        return broadcast(dense, self.shape)[self._pattern.rows, self.indices] if dense.ndim else dense

    def __mul__(self, other: Any) -> csr_array:
        """Element by element, with broadcasting."""
        if is_matrix(other):
            pattern, ours, theirs = self._beside(other)
            return csr_array._of(pattern, ours * theirs)
        return self._of(self._pattern, self.data * self._at_entries(other))

    __rmul__ = multiply = __mul__

    def __truediv__(self, other: TensorLike) -> Self:
        return self._of(self._pattern, self.data / self._at_entries(other))

    def _times(self, x: Tensor, transposed: bool) -> Tensor:
        """The matrix, or its transpose, times a vector or matrices."""
        if self.data.shape != (self.nnz,):
            raise ValueError(
                f"a sparse matrix with {self.nnz} entries holds data of shape {self.data.shape}. Use vmap."
            )
        if not x.ndim or x.shape[-min(2, x.ndim)] != self.shape[not transposed]:
            raise ValueError(f"matmul: an array of shape {x.shape} does not fit a sparse matrix of shape {self.shape}")
        dtype, columns = np.promote_types(self.dtype, x.dtype), x[:, None] if x.ndim == 1 else x
        operands = *self._pattern.tensors, cast(self.data, dtype), cast(columns, dtype)
        result = ops.sparse_product(*operands, columns=self.shape[1], transposed=transposed)
        return result[:, 0] if x.ndim == 1 else result

    def __matmul__(self, other: Any) -> Any:
        if not is_matrix(other):
            return self._times(operand(other, borrow=True), False)
        if (other := csr_array(other)).shape[0] != self.shape[1]:
            raise ValueError(f"matmul: the inner dimensions of shapes {self.shape} and {other.shape} differ")
        # Each of our entries meets all those in one row of the other matrix.
        counts = np.diff(other.indptr)[self.indices]
        ours = np.repeat(np.arange(self.nnz), counts)
        theirs = np.arange(len(ours)) + np.repeat(other.indptr[self.indices] - (np.cumsum(counts) - counts), counts)
        terms, shape = self.data[ours] * other.data[theirs], (self.shape[0], other.shape[1])
        return assembled(terms, self._pattern.rows[ours], other.indices[theirs], shape)

    def dot(self, other: Any) -> Any:
        """`self @ other`."""
        return self @ other

    def __rmatmul__(self, other: Any) -> Any:
        if is_matrix(other):
            return csr_array(other) @ self
        x = operand(other, borrow=True)
        return self._times(x, True) if x.ndim < 2 else swapped(self._times(swapped(x), True))


class coo_array(csr_array):
    """The same kind of matrix, which also has `row` and `col`. Make it from `(data, (rows, columns))`."""

    format = "coo"
    row = property(lambda self: self._pattern.rows.copy())
    col = csr_array.indices


for _kind in csr_array, coo_array:
    _kind.__module__ = "nbdiff.sparse"  # which is where pickles will look
    for _namespace in structures.SORTED, structures.ORDERED:
        optree.register_pytree_node(
            _kind,
            lambda matrix: ((matrix.data,), matrix._pattern),
            lambda pattern, leaves, kind=_kind: kind._of(pattern, *leaves),
            namespace=_namespace,
        )
