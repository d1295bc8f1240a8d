"""Banded systems, Sylvester's equation and block matrices, with SciPy's arguments."""

import operator

import numpy as np

from nbdiff.core.spec import broadcast_shapes, complex_dtype
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand import recurrences, schur
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast
from nbdiff.linalg.arguments import matrices, squares, system
from nbdiff.ops.assembly import atleast_2d, pad
from nbdiff.ops.shapes import concatenate


def schur_form(a: Tensor) -> schur.Schur:
    return schur.Schur(*schur.schur(cast(a, complex_dtype(a.dtype))))


def solve_banded(
    l_and_u: tuple[int, int],
    ab: TensorLike,
    b: TensorLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The solution of `a @ x = b`, where `a[i, j]` is `ab[u + i - j, j]`. The last three arguments have no effect."""
    (below, above), ab = map(operator.index, l_and_u), matrices(ab)
    if min(below, above) < 0 or below + above + 1 != ab.shape[-2]:
        raise ValueError(f"{below} diagonals below and {above} above do not fit a band of shape {ab.shape}")
    columns, b, is_vector = system(ab.mT, b)
    x = recurrences.banded_solve(columns.mT, b, above=above, transposed=False)
    return x[..., 0] if is_vector else x


def solve_sylvester(a: TensorLike, b: TensorLike, q: TensorLike) -> Tensor:
    """The solution of `a @ x + x @ b = q`. It raises LinAlgError if that is not unique."""
    a, b, q = squares(a), squares(b), matrices(q)
    if q.shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ValueError(f"a right side of shape {q.shape} does not fit matrices of shapes {a.shape} and {b.shape}")
    dtype = np.result_type(a.dtype, b.dtype, q.dtype)
    a, b, q = (cast(x, dtype) for x in (a, b, q))
    return schur.solve(a, b, q, schur_form(a), schur_form(b))


def block_diag(*arrs: TensorLike) -> Tensor:
    """The matrix with these along its diagonal. A vector counts as a row."""
    blocks: list[Tensor] = [atleast_2d(x) for x in arrs or ([],)]
    batch, ends = broadcast_shapes(*(x.shape[:-2] for x in blocks)), np.cumsum([x.shape[-1] for x in blocks]).tolist()
    rows = [pad(x, {-1: (end - x.shape[-1], ends[-1] - end)}) for x, end in zip(blocks, ends)]
    return concatenate([broadcast(x, batch + x.shape[-2:]) for x in rows], -2)
