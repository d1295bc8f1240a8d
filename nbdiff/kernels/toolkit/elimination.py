"""LU and Cholesky factors and triangular systems, in place, for kernels.

A small matrix takes plain loops, as a call to LAPACK would cost more than its arithmetic. A large one is cut into
blocks, which the pool's threads hand to LAPACK. The blocks depend on the shape alone.
"""

import math

import numpy as np

from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.lapack import ADJOINT, LEFT, LOWER, NO, RIGHT, TRANSPOSE, UNIT, UPPER, helper
from nbdiff.kernels.toolkit.threads import in_chunks
from nbdiff.tuning import FACTOR_BLOCK, SHARED_SOLVE, SMALL_FACTOR, SOLVED_BLOCK, SOLVED_COLUMNS


@in_chunks
@helper
def _substitute_columns(
    chunk: int, a: np.ndarray, x: np.ndarray, span: int, triangle: int, how: int, unit: int
) -> None:
    """Solve for the first half, take its share from the second, and solve for that: the recursion, as a loop.

    This leaves nearly all the work to products, which BLAS does several times as fast as a triangle.
    """
    (n, count), j = x.shape, chunk * span
    width, is_forward = min(span, count - j), (triangle == UPPER) == (how == NO)
    for step in range(1, (n - 1) // SOLVED_BLOCK + 2):
        done, half = min(step * SOLVED_BLOCK, n), (step & -step) * SOLVED_BLOCK
        size, rest = done - (step - 1) * SOLVED_BLOCK, min(half, n - done)
        i = done - size if is_forward else n - done
        lapack.trsm(RIGHT, triangle, how, unit, width, size, 1.0, a[i, i:], n, x[i, j:], count)
        if rest:
            old, new = (done - half, done) if is_forward else (n - done, n - done - rest)
            block = a[new, old:] if how == NO else a[old, new:]
            lapack.gemm(NO, how, width, rest, half, -1.0, x[old, j:], count, block, n, 1.0, x[new, j:], count)


@helper
def substitute(a: np.ndarray, x: np.ndarray, lower: bool, transposed: bool, unit: bool) -> None:
    """Overwrite x with the solution of `a @ solution = x`, or of `a.T @ solution = x`, for one triangle of `a`.

    Unless it is a `unit` one, the diagonal must have no zero.
    """
    n, count = x.shape
    triangle, diagonal = UPPER if lower else LOWER, UNIT if unit else NO
    if n <= SMALL_FACTOR and count <= SMALL_FACTOR:
        for step in range(n):
            i = step if lower != transposed else n - 1 - step
            first = 0 if lower != transposed else i + 1
            for j in range(count):
                rest = x[i, j]
                for k in range(first, first + step):
                    rest -= (a[k, i] if transposed else a[i, k]) * x[k, j]
                x[i, j] = rest if unit else rest / a[i, i]
    elif count == 1:
        lapack.trsv(triangle, NO if transposed else TRANSPOSE, diagonal, n, a, n, x, 1)
    elif n and count:
        chunks = 1
        while 2 * chunks <= min(count // SOLVED_COLUMNS, n * n * count // SHARED_SOLVE):
            chunks *= 2
        span = -(-count // chunks)
        _substitute_columns(-(-count // span), a, x, span, triangle, TRANSPOSE if transposed else NO, diagonal)


@helper
def _factor_panel(columns: np.ndarray, pivots: np.ndarray, k: int, width: int) -> None:
    n = len(columns)
    lapack.getrf(n - k, width, columns[k, k:], n, pivots[k:])
    for i in range(k, k + width):
        pivots[i] = min(max(pivots[i] + k, i + 1), n)  # NaN can confuse the search for a pivot


@in_chunks
@helper
def _eliminate_panel(chunk: int, columns: np.ndarray, pivots: np.ndarray, k: int) -> None:
    """Bring one block of columns up to date with panel k. The first chunk has the next panel, and factors it too."""
    n, size = len(columns), FACTOR_BLOCK
    end, j = min(k + size, n), (k // size + 1 + chunk) % -(-n // size) * size
    width = min(size, n - j)
    for column in range(j, j + width):
        for i in range(k, end):
            other = pivots[i] - 1
            columns[column, i], columns[column, other] = columns[column, other], columns[column, i]
    if j > k:
        top = columns[j, k:]
        lapack.trsm(LEFT, LOWER, NO, UNIT, size, width, 1.0, columns[k, k:], n, top, n)
        lapack.gemm(NO, NO, n - end, width, size, -1.0, columns[k, end:], n, top, n, 1.0, columns[j, end:], n)
    if j == end:
        _factor_panel(columns, pivots, j, width)


@helper
def lu(columns: np.ndarray, pivots: np.ndarray) -> None:
    """LAPACK's `getrf` of the square matrix whose columns are these rows."""
    n = len(columns)
    if n > SMALL_FACTOR:
        is_blocked = n > 2 * FACTOR_BLOCK
        _factor_panel(columns, pivots, np.int64(0), FACTOR_BLOCK if is_blocked else n)
        for k in range(0, n * is_blocked, FACTOR_BLOCK):
            _eliminate_panel((n - 1) // FACTOR_BLOCK, columns, pivots, k)
        return
    for k in range(n):
        best, largest = k, -1.0
        for i in range(k, n):
            size = abs(columns[k, i].real) + abs(columns[k, i].imag)
            best, largest = (i, size) if size > largest or size != size else (best, largest)
        pivots[k] = best + 1
        for j in range(n):
            columns[j, k], columns[j, best] = columns[j, best], columns[j, k]
        for i in range(k + 1, n if largest else 0):
            columns[k, i] /= columns[k, k]
            for j in range(k + 1, n):
                columns[j, i] -= columns[k, i] * columns[j, k]


@in_chunks
@helper
def _extend_rows(chunk: int, a: np.ndarray, k: int) -> None:
    """Find the factor's block in column k for one block of rows, and take its share from their diagonal block."""
    n, size = len(a), FACTOR_BLOCK
    i = k + (chunk + 1) * size
    height, block = min(size, n - i), a[i, k:]
    lapack.gemm(ADJOINT, NO, size, height, k, -1.0, a[k], n, a[i], n, 1.0, block, n)
    lapack.trsm(LEFT, UPPER, ADJOINT, NO, size, height, 1.0, a[k, k:], n, block, n)
    lapack.syrk(UPPER, ADJOINT, height, size, -1.0, block, n, 1.0, a[i, i:], n)


@helper
def cholesky(a: np.ndarray) -> bool:
    """Overwrite the lower triangle, which must be finite, with the factor. Returns whether there is one."""
    n = len(a)
    if n > SMALL_FACTOR:
        size = FACTOR_BLOCK if n > 2 * FACTOR_BLOCK else n
        for k in range(0, n, size):
            if lapack.potrf(UPPER, min(size, n - k), a[k, k:], n):
                return False
            _extend_rows((n - k - 1) // size, a, k)
        return True
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= a[i, k] * np.conj(a[j, k])
            if i == j and not rest.real > 0:
                return False
            a[i, j] = math.sqrt(rest.real) if i == j else rest / a[j, j].real
    return True
