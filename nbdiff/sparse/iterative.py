"""`cg` and `gmres` with SciPy's arguments. Their derivatives come from more solves, and never from the iterations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from nbdiff.core.errors import ConvergenceError, GradientError
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.implicit import krylov
from nbdiff.implicit.functions import as_root, linear_map, solve_linear, transposed_map
from nbdiff.implicit.krylov import Operator
from nbdiff.implicit.layout import Layout, with_arrays
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.ops.creation import asarray
from nbdiff.sparse.arrays import csr_array, is_matrix
from nbdiff.transforms.callbacks import pure_callback
from nbdiff.transforms.closures import Closure, closure, closures, detached
from nbdiff.transforms.custom.decorators import custom_gradient
from nbdiff.transforms.structures import tree_map
from nbdiff.transforms.trees import ravel_tree
from nbdiff.transforms.wrappers import Function, as_function

Method = Callable[..., Tensor]  # `krylov.cg`, or another with its arguments


def _as_function(A: Any) -> tuple[Function, list[np.dtype]]:
    """The product with a matrix in any form, and the dtype if it has one."""
    if isinstance(A, LinearOperator):
        rule = lambda g: pure_callback(A.rmatvec, g, g)
        return custom_gradient(lambda x: (pure_callback(A.matvec, x, x), rule)), [A.dtype]
    if callable(A):
        return as_function(A), []
    matrix = csr_array(A) if is_matrix(A) else asarray(A)
    return matrix.__matmul__, [matrix.dtype]


def _solve(
    method: Method, A: Any, b: Any, x0: Any, rtol: TensorLike, atol: TensorLike, maxiter: int | None, M: Any
) -> Any:
    matvec, dtypes = _as_function(A)
    b = tree_map(lambda x: x.astype(np.result_type(x.dtype, *dtypes, 1.0)), with_arrays(b))
    layout = Layout(b)
    right, (_, unravel) = layout.flat(b, "b"), ravel_tree(b)
    product = linear_map(matvec, right, layout)
    inverse = closure(layout.on_vectors((lambda x: x) if M is None else _as_function(M)[0], "the result of M"), right)
    # The methods need complex numbers whole, where our ops have their parts.
    whole, in_parts = lambda x: ravel_tree(layout.tree(x))[0], lambda x: layout.flat(unravel(x), "")

    def run(A: Closure, b: Tensor, M: Closure = inverse, x0: Tensor | None = None, atol: TensorLike = 0.0) -> Tensor:
        first, second = (lambda x, f=f: whole(f(in_parts(x))[0]) for f in (A, M))
        start = whole(zeros(b.spec) if x0 is None else x0)
        return in_parts(
            method(first, whole(b), start, second, rtol, atol, 10 * len(start) if maxiter is None else maxiter)
        )

    def run_transposed(A: Closure, b: Tensor) -> Tensor:
        return run(A, b, inverse if method is krylov.cg or isinstance(M, LinearOperator) else _transposed(inverse))

    if x0 is None and isinstance(atol, int | float) and not atol:
        return layout.tree(solve_linear(product, right, run, run_transposed))
    # A start and an absolute tolerance suit this right side, and not those of the derivatives.
    start = zeros(right.spec) if x0 is None else layout.flat(with_arrays(x0), "x0")
    functions = [lambda x: [product(x)[0] - right], lambda x: [run(product, right, inverse, x, atol)]]
    residual, solver = closures(functions, start)
    (x,) = solver.graph.replay(list(map(detached, [start, *solver.parameters])))
    return layout.tree(as_root(x, residual, run, run_transposed))


def _transposed(M: Closure) -> Closure:
    """A preconditioner affects only the speed, so one that cannot be transposed serves as it is."""
    try:
        return transposed_map(M)
    except GradientError:
        return M


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Any, int]:
    """Solve `A @ x = b` by conjugate gradients, for a Hermitian positive definite `A`. Returns `(x, 0)` or raises.

    `A`, and the preconditioner `M` that approximates its inverse, are matrices or functions. With functions, `b` may
    be any structure.
    """
    return _solve(krylov.cg, A, b, x0, rtol, atol, maxiter, M), 0


def _gmres(restart: int, A: Operator, *arguments: Any) -> Tensor:
    x, excess = krylov.gmres(A, *arguments, restart=restart)  # type: ignore[misc]
    message = "gmres did not converge. Raise restart or maxiter, or give a preconditioner."
    return required(x, ops.less_equal(excess, 1), message, ConvergenceError)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Any, int]:
    """Like `cg`, for any `A`. It starts again after `restart` iterations, by default 20, at most `maxiter` times."""
    if restart is not None and restart < 1:
        raise ValueError(f"restart must be positive, not {restart}")
    return _solve(partial(_gmres, restart or 20), A, b, x0, rtol, atol, maxiter, M), 0
