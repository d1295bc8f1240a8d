"""Factorizations."""

from typing import Any

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import adjoint
from nbdiff.linalg.arguments import linalg_function, matrices, squares
from nbdiff.runtime.abi import EighResult, EigResult, QRResult, SVDResult


@linalg_function
def cholesky(a: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower factor `L` of `a = L @ L.mT.conj()`, or its adjoint.

    It reads only the lower triangle of `a`, or only the upper one, and the gradient is 0 in the other.
    """
    a = squares(a)
    return ops.cholesky(a.mT).mT if upper else ops.cholesky(a)


@linalg_function
def eigh(a: TensorLike, UPLO: str = "L") -> EighResult:
    """The ascending eigenvalues and the eigenvectors of symmetric or Hermitian matrices.

    It reads only the triangle that `UPLO` names, and the gradient is 0 in the other. Where eigenvalues repeat, the
    gradient of a symmetric function of them is right. A derivative through their vectors raises GradientError.
    """
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = squares(a)
    return EighResult(*(ops.eigh(a) if UPLO.upper() == "L" else ops.eigh_of_transpose(adjoint(a))))


@linalg_function
def eigvalsh(a: TensorLike, UPLO: str = "L") -> Any:
    """The eigenvalues of `eigh`."""
    return eigh(a, UPLO).eigenvalues


@linalg_function
def eig(a: TensorLike) -> EigResult:
    """The eigenvalues and the eigenvectors. Both are always complex, as the array API has it.

    A derivative raises GradientError at a defective eigenvalue, and through the vectors of a repeated one.
    """
    from nbdiff.kernels.on_demand.eigenvalues import eig

    return EigResult(*eig(squares(a)))


@linalg_function
def eigvals(a: TensorLike) -> Any:
    """The eigenvalues of `eig`."""
    return eig(a).eigenvalues


@linalg_function
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition `a = (U * S) @ Vh`, with `S` descending.

    The vectors that `full_matrices` adds are arbitrary, and their derivatives are NaN. Those of the other vectors raise
    where their singular values repeat or vanish. Input that is not finite gives NaN, where NumPy raises.
    """
    return SVDResult(*ops.svd(matrices(a), full=bool(full_matrices))) if compute_uv else svdvals(a)


@linalg_function
def svdvals(x: TensorLike, /) -> Tensor:
    """The singular values, descending."""
    return ops.svd(matrices(x), full=False)[1]


@linalg_function
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """The factorization `a = Q @ R`, in mode "reduced", "complete" or "r".

    Derivatives raise from the first dependent column of `a` on. Those of the columns that "complete" adds are NaN.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"the mode of qr must be 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = ops.qr(matrices(a), full=mode == "complete")
    return r if mode == "r" else QRResult(q, r)
