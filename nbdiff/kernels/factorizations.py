"""Cholesky, QR, and the symmetric eigenvalue and singular value decompositions.

A kernel that raises does not free its arrays, so those that need a workspace do their work in a helper.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import Gradients, ops
from nbdiff.core.spec import Spec, has_stand_ins, make_spec, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.kernels import unrolled
from nbdiff.kernels.arithmetic import chain, chain_divide
from nbdiff.kernels.degeneracy import is_negligible, unless_undefined
from nbdiff.kernels.solvers import MATRIX, SQUARE, height, triangular_solve
from nbdiff.kernels.spectra import (
    as_row,
    at_fixed_phase,
    is_mixed,
    is_row,
    largest,
    over_gaps,
    phase_slopes,
    through_spare,
    ties,
    unless_it_matters,
)
from nbdiff.kernels.toolkit import elimination, lapack, tridiagonal
from nbdiff.kernels.toolkit.lapack import ASK, helper
from nbdiff.kernels.toolkit.opaque import Opaque, opaque
from nbdiff.kernels.toolkit.rule_helpers import adjoint, conj, swapped, total, zeros
from nbdiff.kernels.unrolled import INDEFINITE
from nbdiff.tuning import FACTOR_BLOCK, TRIANGLE_STRIPS

_TOO_LARGE = "the matrix is too large for LAPACK, which counts its workspace in 32 bits"


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return ops.where(height(x) < 0, x, ops.where(height(x) == 0, 0.5 * x, 0))


def _onto_lower(g: Tensor) -> Tensor:
    """The gradient by the triangle that is read, from that by the Hermitian matrix that it stands for."""
    return _lower_half(g + adjoint(g))


def _lower_of_product(a: Tensor, b: Tensor, a_is_lower: bool) -> Tensor:
    """The lower triangle of `adjoint(a) @ b`. Strips skip a third of the work, and another if `a_is_lower`."""
    n, strips = a.shape[-1], []
    if n <= 2 * FACTOR_BLOCK or has_stand_ins.get():
        return adjoint(a) @ b
    for start, stop in itertools.pairwise(n * i // TRIANGLE_STRIPS for i in range(TRIANGLE_STRIPS + 1)):
        first = start * a_is_lower
        part = adjoint(a[..., first:, start:stop]) @ b[..., first:, :stop]
        rest = zeros(make_spec((*part.shape[:-1], n - stop), part.dtype))
        strips.append(ops.concatenate(part, rest, axis=part.ndim - 1))
    return ops.concatenate(*strips, axis=a.ndim - 2)


def _cholesky_rule(g: Tensor, factor: Tensor, a: Tensor) -> Tensor:
    x = _lower_half(_lower_of_product(factor, ops.where(height(g) <= 0, g, 0), a_is_lower=True))
    for _ in range(2):
        x = conj(triangular_solve(factor, swapped(x), lower=True, transposed=True, unit=False))
    return _onto_lower(x)


@opaque(lambda a: a, _cholesky_rule, cores=SQUARE, unrolled=unrolled.cholesky, takes_complex=True)
def cholesky(a: np.ndarray, factor: np.ndarray) -> None:
    n = len(a)
    finite = lapack.is_finite(a, True)
    for i in range(n):
        for j in range(n):
            factor[i, j] = 0 if j > i else a[i, j] if finite else math.nan
    if finite and not elimination.cholesky(factor):
        raise LinAlgError(INDEFINITE)


def _eigh_rule(anchor: int, g: Gradients, out: Sequence[Tensor], a: Tensor) -> Tensor:
    (of_values, of_vectors), (values, vectors) = g, out
    scaled = None if of_values is None else vectors * as_row(of_values)
    if of_vectors is None:  # then the product is Hermitian
        assert scaled is not None
        return 2 * _lower_half(_lower_of_product(adjoint(scaled), adjoint(vectors), a_is_lower=False))
    if a.spec.is_complex and a.size:
        is_anchor = is_row(a, anchor % a.shape[-1])
        of_vectors = at_fixed_phase(of_vectors, vectors, phase_slopes(of_vectors, vectors), is_anchor)
    inside = unless_undefined(adjoint(vectors) @ of_vectors, ties(values), is_mixed(of_values, values))
    return _onto_lower(total([scaled, vectors @ over_gaps(inside, values)]) @ adjoint(vectors))


@helper
def _checked_eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, triangle: int) -> None:
    if 1 + 4 * len(a) + a.size > lapack.MAX_WORKSPACE:
        raise ValueError(_TOO_LARGE)
    if not lapack.is_finite(a, True):
        values.fill(math.nan)
        vectors.fill(math.nan)
    elif a.size and not tridiagonal.diagonalise(a, values, vectors, triangle):
        raise LinAlgError("Eigenvalues did not converge")


def _hermitian(anchor: int) -> Callable[[Callable[..., None]], Opaque]:
    shapes = lambda a: (make_spec(a.shape[:1], real_dtype(a.dtype)), a)
    return opaque(shapes, partial(_eigh_rule, anchor), cores=SQUARE, multiple=True, takes_complex=True)


@_hermitian(anchor=0)
def eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    _checked_eigh(a, values, vectors, lapack.LOWER)


@_hermitian(anchor=-1)
def eigh_of_transpose(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    """It too reads the lower triangle, but LAPACK sees that as an upper one, and so picks other signs."""
    _checked_eigh(a, values, vectors, lapack.UPPER)


def _svd_shapes(a: Spec, *, full: bool) -> tuple[Spec, ...]:
    (m, n), k = a.shape, min(a.shape)
    u, vh = (make_spec(shape, a.dtype) for shape in ((m, m if full else k), (n if full else k, n)))
    return u, make_spec((k,), real_dtype(a.dtype)), vh


def _one_side_rule(g: Tensor | None, of_s: Tensor | None, u: Tensor, s: Tensor, vh: Tensor, a: Tensor) -> Tensor | None:
    """The gradient through the left singular vectors."""
    if g is None:
        return None
    k = s.shape[-1]
    spare, g = g[..., k:], g[..., :k]
    inside = adjoint(u) @ g
    checked = unless_undefined(inside, ties(s), is_mixed(of_s, s))
    turned = over_gaps(checked - adjoint(checked), s)
    scaled = u @ chain(turned, chain_divide(as_row(s), as_row(s) + swapped(as_row(s))))
    outside = None
    if u.shape[-2] > k:
        vanishes = is_negligible(as_row(s), largest(s))
        outside = unless_undefined(g - u @ inside, vanishes) / ops.where(vanishes, 1, as_row(s))
    return total([total([scaled, outside]) @ vh, through_spare(spare, a)])


def _with_phases(of_u: Tensor, of_v: Tensor, u: Tensor, s: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cotangents for complex vectors, and an imaginary one for the values. Each pair of vectors shares an anchor."""
    k = s.shape[-1]
    turning = phase_slopes(of_u[..., :k], u) + phase_slopes(of_v[..., :k], v)
    if u.shape[-2] < v.shape[-2]:
        of_u = at_fixed_phase(of_u, u, turning, is_row(u, 0))
    else:
        of_v = at_fixed_phase(of_v, v, turning, is_row(v, 0))
    vanishes = is_negligible(as_row(s), largest(s))
    slope = unless_it_matters(phase_slopes(of_u[..., :k], u), vanishes, of_u)
    return of_u, ops.pair(0, slope / ops.where(vanishes, 1, as_row(s))), of_v


def _svd_rule(g: Gradients, out: Sequence[Tensor], a: Tensor, *, full: bool) -> Tensor | None:
    (of_u, of_s, of_vh), (u, s, vh) = g, out
    u, vh = u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]
    of_v, of_phases = None if of_vh is None else adjoint(of_vh), None
    if a.spec.is_complex and a.size and (of_u is not None or of_v is not None):
        of_u, of_v = (zeros(x.spec) if part is None else part for part, x in ((of_u, u), (of_v, swapped(vh))))
        of_u, of_phases, of_v = _with_phases(of_u, of_v, u, s, adjoint(vh))
    right = _one_side_rule(of_v, of_s, adjoint(vh), s, adjoint(u), swapped(a))
    weights = total([None if of_s is None else as_row(of_s), of_phases])
    middle = None if weights is None else (u * weights) @ vh
    return total([_one_side_rule(of_u, of_s, u, s, vh, a), middle, None if right is None else adjoint(right)])


@helper
def _svd(a: np.ndarray, u: np.ndarray, s: np.ndarray, vh: np.ndarray, job: int) -> int:
    m, n = a.shape
    columns, integers = np.empty((n, m), a.dtype), np.empty(8 * len(s), np.int32)
    left, right = np.empty((u.shape[1], m), a.dtype), np.empty((n, len(vh)), a.dtype)
    lapack.copy_transposed(a, columns)
    size, info, reals = ASK, 0, np.empty(len(s) * (5 * len(s) + 2 * max(m, n) + 7) * np.iscomplexobj(a), s.dtype)
    for _ in range(2):
        work = np.empty(max(size, 1), a.dtype)
        info = lapack.gesdd(job, m, n, columns, m, s, left, m, right, len(vh), work, size, reals, integers)
        size = lapack.size_asked(work)
    lapack.copy_transposed(left, u)
    lapack.copy_transposed(right, vh)
    return info


@helper
def _set_identity(x: np.ndarray) -> None:
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            x[i, j] = i == j


@opaque(_svd_shapes, _svd_rule, cores=MATRIX, multiple=True, takes_complex=True)
def svd(a: np.ndarray, u: np.ndarray, s: np.ndarray, vh: np.ndarray, full: int) -> None:
    if 4 * len(s) ** 2 + 7 * len(s) + max(a.shape) + 3 * a.size * np.iscomplexobj(a) > lapack.MAX_WORKSPACE:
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
        of_q = of_q + a[..., k:] @ adjoint(of_r[..., k:])
    is_lost = _dependent(r)
    of_q, of_square = (
        unless_undefined(of_q, is_lost),
        unless_undefined(of_r[..., :k], swapped(is_lost) & (height(r) >= 0)),
    )
    r = ops.where(is_lost & (height(r) == 0), 1, r)  # no cotangent meets those pivots, but the solver would
    half = _lower_half(r @ adjoint(of_square) - adjoint(of_q) @ q)
    times_r = adjoint(of_q + q @ (half + adjoint(half)))
    of_a = adjoint(triangular_solve(r, times_r, lower=False, transposed=False, unit=False))
    if is_wide:
        return ops.concatenate(of_a, q @ of_r[..., k:], axis=a.ndim - 1)
    return total([of_a, through_spare(spare, a)])


@opaque(_qr_shapes, _qr_rule, cores=MATRIX, multiple=True, takes_complex=True)
def qr(a: np.ndarray, q: np.ndarray, r: np.ndarray) -> None:
    if not a.size:
        _set_identity(q)
        return
    (m, n), inner = a.shape, len(r)
    columns, scales = np.zeros((max(n, inner), m), a.dtype), np.empty(min(m, n), a.dtype)
    work = np.empty(lapack.WORK_PER_COLUMN * len(columns), a.dtype)
    lapack.copy_transposed(a, columns)
    lapack.geqrf(m, n, columns, m, scales, work, len(work))
    for i in range(inner):
        for j in range(n):
            r[i, j] = columns[j, i] if j >= i else 0
    lapack.orgqr(m, inner, len(scales), columns, m, scales, work, len(work))
    lapack.copy_transposed(columns, q)


def _any(flags: Tensor) -> Tensor:
    return ops.max(flags, axes=tuple(range(flags.ndim)), keepdims=False)


eigh.is_degenerate = eigh_of_transpose.is_degenerate = lambda values, _: _any(ties(values))
svd.is_degenerate = lambda u, s, vh: _any(ties(s) | is_negligible(as_row(s), largest(s)))
qr.is_degenerate = lambda q, r: _any(_dependent(r[..., : min(r.shape[-2:]), : min(r.shape[-2:])]))
