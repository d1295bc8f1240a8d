"""SciPy's SuperLU as two calls that a program can make.

A program holds only arrays, so factorising gives a ticket. Solving takes the matrix too, in case its factors have
been dropped to bound the memory.
"""

from __future__ import annotations

import itertools
import threading
from functools import partial

import numpy as np
from scipy.sparse import csc_array
from scipy.sparse.linalg import SuperLU, splu

from nbdiff.core.forks import hold_across_fork
from nbdiff.core.spec import INT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.on_demand.callback import call_python
from nbdiff.tuning import KEPT_FACTOR_BYTES, KEPT_FACTORISATIONS

_tickets, _lock = itertools.count(), threading.Lock()
_kept: dict[int, tuple[SuperLU, int]] = {}  # with their bytes, oldest first
hold_across_fork(_lock)


def _factors(ticket: int, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> SuperLU:
    """Those of the transpose, which is what compressed rows are to SuperLU."""
    if found := _kept.get(ticket):
        return found[0]
    if not np.isfinite(data).all():
        raise np.linalg.LinAlgError("a sparse matrix to factorise holds infinity or NaN")
    matrix = csc_array((data, indices, indptr), shape=(len(indptr) - 1,) * 2)
    # Where the diagonal dominates, no pivot leaves it. An ordering that counts on that fills in half as much.
    dominates = (2.000001 * abs(matrix.diagonal()) >= abs(matrix).sum(0)).all()
    try:
        factors = splu(matrix, "MMD_AT_PLUS_A", options={"SymmetricMode": True}) if dominates else splu(matrix)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"Singular matrix: {error}") from None
    with _lock:
        _kept[ticket] = factors, factors.nnz * (data.itemsize + 4)
        while len(_kept) > KEPT_FACTORISATIONS or (
            len(_kept) > 1 and sum(n for _, n in _kept.values()) > KEPT_FACTOR_BYTES
        ):
            del _kept[next(iter(_kept))]
    return factors


def _factorise(*matrix: np.ndarray) -> list[np.ndarray]:
    _factors(ticket := next(_tickets), *matrix)
    return [np.array(ticket)]


def _solve(trans: str, b: np.ndarray, ticket: np.ndarray, *matrix: np.ndarray) -> list[np.ndarray]:
    return [_factors(int(ticket), *matrix).solve(b, trans)]


_SOLVERS = {False: partial(_solve, "T"), True: partial(_solve, "N")}


class Factorisation:
    """Of a square matrix in compressed rows. It has no derivative."""

    def __init__(self, indptr: Tensor, indices: Tensor, data: Tensor) -> None:
        self._matrix = indptr, indices, data
        (self._ticket,) = call_python("sparse LU", _factorise, [make_spec((), INT64)], *self._matrix)

    def __call__(self, b: Tensor, transposed: bool = False) -> Tensor:
        """The solution for a vector, or for columns, of the matrix's dtype."""
        return call_python("sparse LU solve", _SOLVERS[transposed], [b.spec.dense], b, self._ticket, *self._matrix)[0]
