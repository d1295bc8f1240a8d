"""Cholesky, QR, and the symmetric eigenvalue and singular value decompositions.

A kernel that raises does not free its arrays, so those that need a workspace do their work in a helper.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import Gradients, ops
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain, chain_divide
from nbdiff.kernels.degeneracy import is_negligible, unless_undefined
from nbdiff.kernels.solvers import MATRIX, SQUARE, height, triangular_solve
from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.families import opaque
from nbdiff.kernels.toolkit.lapack import ASK, helper
from nbdiff.kernels.toolkit.rule_helpers import reshape, swapped, total, zeros

_TOO_LARGE = "the matrix is too large for LAPACK, which counts its workspace in 32 bits"


def _row(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return ops.where(height(x) < 0, x, ops.where(height(x) == 0, 0.5 * x, 0))


def _onto_lower(g: Tensor) -> Tensor:
    """The gradient by the triangle that is read, from that by the symmetric matrix that it stands for."""
    return _lower_half(g + swapped(g))


def _largest(values: Tensor) -> Tensor:
    return _row(ops.max(abs(values), axes=(values.ndim - 1,), keepdims=True))


def _ties(values: Tensor) -> Tensor:
    """Which pairs of values are equal, to rounding."""
    gaps = _row(values) - swapped(_row(values))
    return is_negligible(gaps, _largest(values)) & (height(gaps) != 0)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal. At ties, x must be 0."""
    gaps = ops.where(_ties(values), 1, _row(values) - swapped(_row(values)))
    return chain_divide(x, ops.where(height(x) == 0, math.inf, gaps))


def _is_mixed(of_values: Tensor | None, values: Tensor) -> Tensor | None:
    """Pairs for which a function may weigh vectors by a value that is 0 just here, as `log` is at the identity.

    Those vectors then look unused. That takes an exact tie, or else shows in the values' unequal cotangents.
    """
    if of_values is None:
        return None
    row, is_exact = _row(of_values), _row(values) == swapped(_row(values))
    return (abs(row - swapped(row)) > 1e-3 * abs(row)) | (is_exact & (abs(row) > 0))


def _undefined(g: Tensor | None, a: Tensor) -> Tensor | None:
    """The gradient through vectors that merely complete a basis: NaN, unless they are unused."""
    if g is None or not g.size:
        return None
    used = ops.sum(chain(g, math.nan), axes=(g.ndim - 2, g.ndim - 1), keepdims=True)
    return chain(ops.broadcast_to(used, shape=a.shape), math.nan)


def _cholesky_rule(g: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    x = _lower_half(swapped(factor) @ ops.where(height(g) <= 0, g, 0))
    for _ in range(2):
        x = triangular_solve(factor, swapped(x), lower=True, transposed=True, unit=False)
    return _onto_lower(x)


@opaque(lambda a: a, _cholesky_rule, cores=SQUARE)
def cholesky(a: np.ndarray, factor: np.ndarray) -> None:
    n = len(a)
    finite = lapack.is_finite(a, True)
    for i in range(n):
        for j in range(n):
            factor[i, j] = 0 if j > i else a[i, j] if finite else math.nan
    if n and finite and lapack.potrf(lapack.UPPER, n, factor, n):
        raise LinAlgError("Matrix is not positive definite")


def _eigh_rule(g: Gradients, out: Sequence[Tensor], a: Tensor) -> Tensor:
    (of_values, of_vectors), (values, vectors) = g, out
    scaled = None if of_values is None else vectors * _row(of_values)
    turned = None
    if of_vectors is not None:
        inside = unless_undefined(swapped(vectors) @ of_vectors, _ties(values), _is_mixed(of_values, values))
        turned = vectors @ _over_gaps(inside, values)
    return _onto_lower(total([scaled, turned]) @ swapped(vectors))  # type: ignore[operator]


@helper
def _eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, triangle: int) -> int:
    n = len(a)
    columns, integers = np.empty_like(a), np.empty(3 + 5 * n, np.int32)
    if triangle == lapack.LOWER:
        lapack.copy_transposed(a, columns)
    else:
        lapack.copy(a, columns)
    size, info = ASK, 0
    for _ in range(2):
        work = np.empty(max(size, 1), a.dtype)
        info = lapack.syevd(lapack.VECTORS, triangle, n, columns, n, values, work, size, integers, len(integers))
        size = lapack.size_asked(work)
    lapack.copy_transposed(columns, vectors)
    return info


@helper
def _checked_eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, triangle: int) -> None:
    if 1 + 6 * len(a) + 2 * a.size > lapack.MAX_WORKSPACE:
        raise ValueError(_TOO_LARGE)
    if not lapack.is_finite(a, True):
        values.fill(math.nan)
        vectors.fill(math.nan)
    elif a.size and _eigh(a, values, vectors, triangle):
        raise LinAlgError("Eigenvalues did not converge")


_symmetric = opaque(lambda a: (make_spec(a.shape[:1], a.dtype), a), _eigh_rule, cores=SQUARE, multiple=True)


@_symmetric
def eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    _checked_eigh(a, values, vectors, lapack.LOWER)


@_symmetric
def eigh_of_transpose(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    """It too reads the lower triangle, but LAPACK sees that as an upper one, and so picks other signs."""
    _checked_eigh(a, values, vectors, lapack.UPPER)


def _svd_shapes(a: Spec, *, full: bool) -> tuple[Spec, ...]:
    (m, n), k = a.shape, min(a.shape)
    return tuple(make_spec(shape, a.dtype) for shape in ((m, m if full else k), (k,), (n if full else k, n)))


def _one_side_rule(g: Tensor | None, of_s: Tensor | None, u: Tensor, s: Tensor, vh: Tensor, a: Tensor) -> Tensor | None:
    """The gradient through the left singular vectors."""
    if g is None:
        return None
    k = s.shape[-1]
    spare, g = g[..., k:], g[..., :k]
    inside = swapped(u) @ g
    checked = unless_undefined(inside, _ties(s), _is_mixed(of_s, s))
    turned = _over_gaps(checked - swapped(checked), s)
    scaled = u @ chain(turned, chain_divide(_row(s), _row(s) + swapped(_row(s))))
    outside = None
    if u.shape[-2] > k:
        vanishes = is_negligible(_row(s), _largest(s))
        outside = unless_undefined(g - u @ inside, vanishes) / ops.where(vanishes, 1, _row(s))
    return total([total([scaled, outside]) @ vh, _undefined(spare, a)])  # type: ignore[operator]


def _svd_rule(g: Gradients, out: Sequence[Tensor], a: Tensor, *, full: bool) -> Tensor | None:
    (of_u, of_s, of_vh), (u, s, vh) = g, out
    u, vh = u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]
    right = None if of_vh is None else _one_side_rule(swapped(of_vh), of_s, swapped(vh), s, swapped(u), swapped(a))
    middle = None if of_s is None else (u * _row(of_s)) @ vh
    return total([_one_side_rule(of_u, of_s, u, s, vh, a), middle, None if right is None else swapped(right)])


@helper
def _svd(a: np.ndarray, u: np.ndarray, s: np.ndarray, vh: np.ndarray, job: int) -> int:
    m, n = a.shape
    columns, integers = np.empty((n, m), a.dtype), np.empty(8 * len(s), np.int32)
    left, right = np.empty((u.shape[1], m), a.dtype), np.empty((n, len(vh)), a.dtype)
    lapack.copy_transposed(a, columns)
    size, info = ASK, 0
    for _ in range(2):
        work = np.empty(max(size, 1), a.dtype)
        info = lapack.gesdd(job, m, n, columns, m, s, left, m, right, len(vh), work, size, integers)
        size = lapack.size_asked(work)
    lapack.copy_transposed(left, u)
    lapack.copy_transposed(right, vh)
    return info


@helper
def _set_identity(x: np.ndarray) -> None:
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            x[i, j] = i == j


@opaque(_svd_shapes, _svd_rule, cores=MATRIX, multiple=True)
def svd(a: np.ndarray, u: np.ndarray, s: np.ndarray, vh: np.ndarray, full: int) -> None:
    if 4 * len(s) ** 2 + 7 * len(s) + max(a.shape) > lapack.MAX_WORKSPACE:
        raise ValueError(_TOO_LARGE)
    if not a.size:
        _set_identity(u)
        _set_identity(vh)
    elif not lapack.is_finite(a, False):
        u.fill(math.nan)
        s.fill(math.nan)
        vh.fill(math.nan)
    elif _svd(a, u, s, vh, lapack.ALL if full else lapack.SOME):
        raise LinAlgError("SVD did not converge")


def _qr_shapes(a: Spec, *, full: bool) -> tuple[Spec, Spec]:
    m, n = a.shape
    inner = m if full else min(m, n)
    return make_spec((m, inner), a.dtype), make_spec((inner, n), a.dtype)


def _dependent(r: Tensor) -> Tensor:
    """A row that marks the first column that the earlier ones span, and all after it."""
    rows = (r.ndim - 2,)
    pivots = ops.sum(ops.where(height(r) == 0, r, 0), axes=rows, keepdims=True)
    is_spanned = is_negligible(pivots, ops.sum(abs(r), axes=rows, keepdims=True))
    return ops.max(swapped(is_spanned) & (height(r) >= 0), axes=rows, keepdims=True)


def _qr_rule(g: Gradients, out: Sequence[Tensor], a: Tensor, *, full: bool) -> Tensor | None:
    of_q, of_r = (zeros(y.spec) if part is None else part for part, y in zip(g, out))
    k = min(a.shape[-2:])
    q, r, spare = out[0][..., :k], out[1][..., :k, :k], of_q[..., k:]
    of_q, of_r = of_q[..., :k], ops.where(height(of_r) >= 0, of_r, 0)[..., :k, :]
    is_wide = a.shape[-1] > k  # then the columns past k are just `q.T @ a[:, k:]`
    if is_wide:
        of_q = of_q + a[..., k:] @ swapped(of_r[..., k:])
    is_lost = _dependent(r)
    of_q, of_square = (
        unless_undefined(of_q, is_lost),
        unless_undefined(of_r[..., :k], swapped(is_lost) & (height(r) >= 0)),
    )
    r = ops.where(is_lost & (height(r) == 0), 1, r)  # no cotangent meets those pivots, but the solver would
    half = _lower_half(r @ swapped(of_square) - swapped(of_q) @ q)
    times_r = swapped(of_q + q @ (half + swapped(half)))
    of_a = swapped(triangular_solve(r, times_r, lower=False, transposed=False, unit=False))
    if is_wide:
        return ops.concatenate(of_a, q @ of_r[..., k:], axis=a.ndim - 1)
    return total([of_a, _undefined(spare, a)])


@opaque(_qr_shapes, _qr_rule, cores=MATRIX, multiple=True)
def qr(a: np.ndarray, q: np.ndarray, r: np.ndarray) -> None:
    if not a.size:
        _set_identity(q)
        return
    (m, n), inner = a.shape, len(r)
    columns, scales = np.zeros((max(n, inner), m), a.dtype), np.empty(min(m, n), a.dtype)
    work = np.empty(64 * len(columns), a.dtype)  # enough for LAPACK's blocks of 32 columns
    lapack.copy_transposed(a, columns)
    lapack.geqrf(m, n, columns, m, scales, work, len(work))
    for i in range(inner):
        for j in range(n):
            r[i, j] = columns[j, i] if j >= i else 0
    lapack.orgqr(m, inner, len(scales), columns, m, scales, work, len(work))
    lapack.copy_transposed(columns, q)


def _any(flags: Tensor) -> Tensor:
    return ops.max(flags, axes=tuple(range(flags.ndim)), keepdims=False)


eigh.is_degenerate = eigh_of_transpose.is_degenerate = lambda values, _: _any(_ties(values))
svd.is_degenerate = lambda u, s, vh: _any(_ties(s) | is_negligible(_row(s), _largest(s)))
qr.is_degenerate = lambda q, r: _any(_dependent(r[..., : min(r.shape[-2:]), : min(r.shape[-2:])]))
