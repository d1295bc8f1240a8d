"""The eigenvalues and eigenvectors of general matrices."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError

from nbdiff.core.op import Gradients, ops
from nbdiff.core.spec import Spec, complex_dtype, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.degeneracy import unless_undefined
from nbdiff.kernels.solvers import SQUARE, height, identity_for
from nbdiff.kernels.spectra import as_row, at_fixed_phase, is_mixed, over_gaps, phase_slopes, ties
from nbdiff.kernels.toolkit import lapack
from nbdiff.kernels.toolkit.lapack import NO, VECTORS, helper
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import adjoint, conj, total

_WORK = 66  # for each row, which is enough for LAPACK's blocks


def _shapes(a: Spec) -> tuple[Spec, Spec]:
    return make_spec(a.shape[:1], complex_dtype(a.dtype)), make_spec(a.shape, complex_dtype(a.dtype))


def _inverse(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse, and a column that marks the eigenvalues whose vectors are dependent, to rounding."""
    inverse = ops.lu_solve(vectors, *ops.lu_factor(vectors), identity_for(vectors), transposed=False)
    conditions = ops.max(abs(inverse), axes=(vectors.ndim - 1,), keepdims=True)
    return inverse, conditions > float(np.finfo(vectors.dtype).eps) ** -0.4


def _normalised(g: Tensor, vectors: Tensor) -> Tensor:
    """The cotangent, given that each vector keeps length 1 and that its largest element stays real."""
    rows = (g.ndim - 2,)
    sizes = ops.where(ops.imag(vectors) == 0, abs(vectors), 0)
    ranks = ops.where(sizes == ops.max(sizes, axes=rows, keepdims=True), height(vectors), -vectors.shape[-1])
    turned = at_fixed_phase(g, vectors, phase_slopes(g, vectors), ranks == ops.max(ranks, axes=rows, keepdims=True))
    return turned - vectors * ops.sum(ops.real(conj(vectors) * g), axes=rows, keepdims=True)


def _rule(g: Gradients, out: Sequence[Tensor], a: Tensor) -> Tensor | None:
    (of_values, of_vectors), (values, vectors) = g, out
    diagonal = None if of_values is None else ops.where(height(a) == 0, as_row(of_values), 0)
    others = None
    if of_vectors is not None:
        inside = adjoint(vectors) @ _normalised(of_vectors, vectors)
        others = over_gaps(unless_undefined(inside, ties(values), is_mixed(of_values, values)), conj(values))
    if (middle := total([diagonal, others])) is None or not a.size:
        return None
    inverse, is_defective = _inverse(vectors)
    return adjoint(inverse) @ unless_undefined(middle, is_defective) @ adjoint(vectors)


@helper
def _of_real(columns: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> int:
    """LAPACK gives a pair of conjugate vectors as their real part and then their imaginary one."""
    n, dtype = len(columns), columns.dtype
    re, im, parts, work = np.empty(n, dtype), np.empty(n, dtype), np.empty((n, n), dtype), np.empty(_WORK * n, dtype)
    info = lapack.geev(NO, VECTORS, n, columns, n, re, im, parts, 1, parts, n, work, len(work))
    for j in range(n):
        values[j], other = complex(re[j], im[j]), min(j + 1, n - 1) if im[j] > 0 else max(j - 1, 0)
        for i in range(n):
            own, its = parts[j, i], parts[other, i]
            vectors[i, j] = complex(own, its) if im[j] > 0 else complex(its, -own) if im[j] < 0 else complex(own, 0)
    return info


@helper
def _of_complex(columns: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> int:
    n = len(columns)
    rows, work, reals = np.empty_like(columns), np.empty(_WORK * n, columns.dtype), np.empty(2 * n, values.real.dtype)
    info = lapack.geev(NO, VECTORS, n, columns, n, values, rows, 1, rows, n, work, len(work), reals)
    lapack.copy_transposed(rows, vectors)
    return info


@helper
def _solved(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> int:
    columns = np.empty_like(a)
    lapack.copy_transposed(a, columns)
    if isinstance(a[0, 0], (np.complex64, complex)):
        return _of_complex(columns, values, vectors)
    return _of_real(columns, values, vectors)


@opaque(_shapes, _rule, cores=SQUARE, multiple=True, takes_complex=True)
def eig(a: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> None:
    if not lapack.is_finite(a, False):
        values.fill(math.nan)
        vectors.fill(math.nan)
    elif a.size and _solved(a, values, vectors):
        raise LinAlgError("Eigenvalues did not converge")


def _is_degenerate(values: Tensor, vectors: Tensor) -> Tensor:
    return ops.max(ties(values) | _inverse(vectors)[1], axes=tuple(range(vectors.ndim)), keepdims=False)


eig.is_degenerate = _is_degenerate
