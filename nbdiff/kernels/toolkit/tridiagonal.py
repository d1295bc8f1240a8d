"""The eigenvectors of a Hermitian matrix, by the steps of LAPACK's `syevd`, rearranged for the pool.

Reflections make the matrix real and tridiagonal. One thread solves that problem while another gathers the reflections
into blocks, and then all reflect a share of the vectors. The signs are those that `syevd` gives.
"""

import numpy as np

from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.lapack import BACKWARD, COLUMNWISE, FORWARD, LEFT, LOWER, NO, OWN_VECTORS, VECTORS, helper
from nbdiff.kernels.toolkit.threads import in_chunks
from nbdiff.tuning import FACTOR_BLOCK, REFLECTIONS

_LEAF = 25  # rows, up to which `stedc` would only call `steqr`, which can rotate the reflections' product itself
_SAFE = 1e15  # entries beyond this, or below its reciprocal, are scaled first, as their squares may not fit float32


@helper
def _block(n: int, k: int, triangle: int) -> tuple[int, int, int, int, int]:
    """For the reflections from k on: their order and count, their first column and row, and the rows that they span."""
    count = min(REFLECTIONS, n - 1 - k)
    return (FORWARD, count, k, k + 1, n - 1 - k) if triangle == LOWER else (BACKWARD, count, k + 1, 0, k + count)


@in_chunks
@helper
def _solve_and_gather(
    chunk: int, chunks: int, problem: tuple[np.ndarray, ...], reflections: tuple[np.ndarray, ...], triangle: int
) -> None:
    """The last of the integers says whether the iteration failed."""
    (values, beside, z, reals, integers), (q, scales, blocks), n = problem, reflections, len(problem[0])
    if chunk == 0:
        integers[-1] = lapack.stedc(OWN_VECTORS, n, values, beside, z, n, reals, len(reals), integers, len(integers))
    for k in range(0, (n - 1) * (chunk == chunks - 1), REFLECTIONS):
        order, count, j, i, height = _block(n, k, triangle)
        lapack.larft(order, COLUMNWISE, height, count, q[j, i:], n, scales[k:], blocks[k], REFLECTIONS)


@in_chunks
@helper
def _reflect(
    chunk: int, span: int, q: np.ndarray, blocks: np.ndarray, triangle: int, rows: np.ndarray, work: np.ndarray
) -> None:
    n, first, last = len(q), chunk * span, (len(q) - 2) // REFLECTIONS * REFLECTIONS
    width, own = min(span, n - first), work[first * REFLECTIONS :]
    for step in range(0, n - 1, REFLECTIONS):
        k = last - step if triangle == LOWER else step
        order, count, j, i, height = _block(n, k, triangle)
        v, t, c = q[j, i:], blocks[k], rows[first, i:]
        lapack.larfb(LEFT, NO, order, COLUMNWISE, height, width, count, v, n, t, REFLECTIONS, c, n, own, width)


@helper
def _load(a: np.ndarray, q: np.ndarray, triangle: int) -> float:
    """Copy the lower triangle to where LAPACK reads it, divided by the scale that is returned."""
    largest = 0.0
    for i in range(len(a)):
        for j in range(i + 1):
            largest = max(largest, abs(a[i, j].real), abs(a[i, j].imag) * (j < i))
    scale = largest if largest > _SAFE or 0 < largest < 1 / _SAFE else 1.0
    for i in range(len(a)):
        for j in range(i + 1):
            entry = a[i, j] if scale == 1 else a[i, j] / scale
            if triangle == LOWER:
                q[j, i] = entry
            else:
                q[i, j] = np.conj(entry)
    return scale


@helper
def _divide_and_conquer(
    q: np.ndarray, scales: np.ndarray, triangle: int, values: np.ndarray, beside: np.ndarray, work: np.ndarray
) -> tuple[np.ndarray, int]:
    n, real, chunks = len(q), values.dtype, 1
    z, reals, integers = np.empty((n, n), real), np.empty(1 + 4 * n + n * n, real), np.empty(4 + 5 * n, np.int32)
    rows, blocks = np.empty_like(q), np.empty((n, REFLECTIONS), q.dtype)
    while 2 * chunks * FACTOR_BLOCK <= n + FACTOR_BLOCK // 2:
        chunks *= 2
    tasks, span = min(chunks, 2), -(-n // chunks)
    _solve_and_gather(tasks, tasks, (values, beside, z, reals, integers), (q, scales, blocks), triangle)
    lapack.copy(z, rows)
    _reflect(-(-n // span), span, q, blocks, triangle, rows, work)
    return rows, integers[-1]


@helper
def diagonalise(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, triangle: int) -> bool:
    """Of a finite lower triangle, which LAPACK is to see as this `triangle`. Returns whether it converged."""
    n, q = len(a), np.empty_like(a)
    scale, beside = _load(a, q, triangle), np.empty(3 * n, values.dtype)  # the off-diagonal, and room for rotations
    scales, work = np.empty(n, a.dtype), np.empty(max(lapack.WORK_PER_COLUMN, REFLECTIONS) * n, a.dtype)
    lapack.sytrd(triangle, n, q, n, values, beside, scales, work, len(work))
    if n > _LEAF:
        q, info = _divide_and_conquer(q, scales, triangle, values, beside, work)
    else:
        lapack.orgtr(triangle, n, q, n, scales, work, len(work))
        info = lapack.steqr(VECTORS, n, values, beside, q, n, beside[n:])
    lapack.copy_transposed(q, vectors)
    for i in range(n):
        values[i] *= scale
    return info == 0
