"""Sparse matrices with a fixed pattern and differentiable entries, and their solvers, under SciPy's names."""

from nbdiff.sparse.arrays import coo_array, csr_array
from nbdiff.sparse.construct import diags_array, eye_array, kron
from nbdiff.sparse.direct import factorized, spsolve
from nbdiff.sparse.iterative import cg, gmres

__all__ = ["cg", "coo_array", "csr_array", "diags_array", "eye_array", "factorized", "gmres", "kron", "spsolve"]
__dir__ = __all__.copy
