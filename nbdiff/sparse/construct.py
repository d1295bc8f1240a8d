"""Matrices with a regular pattern. Each is in compressed rows, whatever `format` asks for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, common_dtype
from nbdiff.ops.creation import asarray
from nbdiff.sparse.arrays import Shape, assembled, csr_array, pattern_of


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: int | Sequence[int] = 0,
    shape: Shape | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> csr_array:
    """A matrix with these diagonals. One that is a single number is repeated."""
    is_single = np.ndim(offsets) == 0
    parts = [asarray(x).reshape(-1) for x in ([diagonals] if is_single else diagonals)]
    places = [operator.index(k) for k in np.atleast_1d(offsets)]
    if len(parts) != len(places) or len(set(places)) != len(places) or not parts:
        raise ValueError(f"got {len(parts)} diagonals, each of which needs an offset of its own, and offsets={offsets}")
    m, n = shape or (len(parts[0]) + abs(places[0]),) * 2
    common = common_dtype(*(x.spec for x in parts))
    dtype, data, rows = np.dtype(dtype or (common if common.kind in "fc" else float)), [], []
    for x, k in zip(parts, places):
        if (length := min(m + k, n - k, m, n)) < 0 or 1 != len(x) < length:
            raise ValueError(f"a diagonal of length {len(x)} does not fit at offset {k} in a matrix of shape {(m, n)}")
        data.append(broadcast(cast(x[:length], dtype), (length,)))
        rows.append(np.arange(length) + max(-k, 0))
    columns = np.concatenate([some + k for some, k in zip(rows, places)])
    return assembled(ops.concatenate(*data, axis=0), np.concatenate(rows), columns, (m, n))


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float, format: str | None = None
) -> csr_array:
    """Ones on diagonal `k`."""
    return diags_array(np.ones(1, dtype), offsets=k, shape=(m, m if n is None else n), dtype=dtype)


def kron(A: Any, B: Any, format: str | None = None) -> csr_array:
    """The Kronecker product."""
    a, b = csr_array(A), csr_array(B)
    rows = np.add.outer(pattern_of(a).rows * b.shape[0], pattern_of(b).rows)
    columns = np.add.outer(a.indices.astype(np.intp) * b.shape[1], b.indices)
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return assembled((a.data[:, None] * b.data).reshape(-1), rows.ravel(), columns.ravel(), shape)
