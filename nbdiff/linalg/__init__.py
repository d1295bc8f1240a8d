"""Linear algebra on LAPACK, over broadcast batches. `np.linalg` reaches the functions that it shares."""

from typing import TYPE_CHECKING

from numpy.linalg import LinAlgError

from nbdiff.core.lazy import on_first_use
from nbdiff.linalg.decompositions import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from nbdiff.linalg.norms import matrix_norm, norm, vector_norm
from nbdiff.linalg.products import cross, diagonal, matmul, matrix_transpose, outer, tensordot, trace, vecdot
from nbdiff.linalg.systems import (
    cho_solve,
    det,
    inv,
    lstsq,
    matrix_power,
    matrix_rank,
    pinv,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "LinAlgError",
    "cho_solve",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
_ON_FIRST_USE = "block_diag expm funm logm polar solve_banded solve_sylvester sqrtm".split()
__all__ += _ON_FIRST_USE
__dir__ = __all__.copy
if TYPE_CHECKING:
    from nbdiff.linalg._names import *  # noqa: F403
else:
    __getattr__ = on_first_use(__name__, __all__, "structured", "functions")
