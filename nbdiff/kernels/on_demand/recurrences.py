"""Banded systems, and the recursion of a linear filter."""

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import ops
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.lapack import helper
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import reshape, zeros
from nbdiff.kernels.unrolled import SINGULAR


def _by_right_side(g: Tensor, x: Tensor, band: Tensor, b: Tensor, above: int, transposed: bool) -> Tensor:
    return banded_solve(band, g, above=above, transposed=not transposed)


def _by_band(g: Tensor, x: Tensor, band: Tensor, b: Tensor, above: int, transposed: bool) -> Tensor:
    (width, n), of_b = band.shape[-2:], _by_right_side(g, x, band, b, above, transposed)
    by_row, by_column = (x, of_b) if transposed else (of_b, x)
    rows = reshape(ops.iota(size=width) - above, (width, 1)) + ops.iota(size=n)  # of the matrix, for each element
    is_inside = (rows >= 0) & (rows < n)
    products = by_row.take(ops.where(is_inside, rows, 0), -2) * by_column[..., None, :, :]
    return ops.where(is_inside, -products.sum(-1), 0)


@helper
def _solve(band: np.ndarray, b: np.ndarray, x: np.ndarray, above: int, transposed: int) -> int:
    (width, n), count = band.shape, b.shape[1]
    below = above if transposed else width - 1 - above
    stored, columns = np.zeros((n, below + width), band.dtype), np.empty((count, n), band.dtype)
    for k in range(width):
        for j in range(max(0, above - k), min(n, n + above - k)):
            if transposed:
                stored[j + k - above, below + width - 1 - k] = band[k, j]
            else:
                stored[j, below + k] = band[k, j]
    lapack.copy_transposed(b, columns)
    info = lapack.gbsv(n, below, width - 1 - below, count, stored, below + width, np.empty(n, np.int32), columns, n)
    lapack.copy_transposed(columns, x)
    return info


@opaque(lambda band, b, **_: b, _by_band, _by_right_side, cores=lambda w, n, k: [(w, n), (n, k)], holomorphic=True)
def banded_solve(band: np.ndarray, b: np.ndarray, x: np.ndarray, above: int, transposed: int) -> None:
    """Element `[i, j]` of the matrix is `band[above + i - j, j]`."""
    if not 0 <= above < len(band):
        raise ValueError("the band does not hold the diagonal")
    if b.size and _solve(band, b, x, above, transposed):
        raise LinAlgError(SINGULAR)


def _by_signal(g: Tensor, y: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    return feedback(weights, g[..., ::-1])[..., ::-1]


def _by_weights(g: Tensor, y: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    before = zeros(make_spec((*y.shape[:-1], weights.shape[-1]), y.dtype))
    earlier = ops.concatenate(before, y[..., :-1], axis=y.ndim - 1)
    return -ops.correlate(earlier, _by_signal(g, y, weights, x))[..., ::-1]


@opaque(lambda weights, x: x, _by_weights, _by_signal, cores=lambda k, n: [(k,), (n,)], holomorphic=True)
def feedback(weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """`y[i] = x[i] - weights[0] * y[i - 1] - weights[1] * y[i - 2] - ...`."""
    for i in range(len(x)):
        total = x[i]
        for k in range(min(i, len(weights)) - 1, -1, -1):  # the newest comes last, so that the others need not wait
            total -= weights[k] * y[i - 1 - k]
        y[i] = total
