"""Products of tensors with constant `scipy.sparse` matrices."""

import sys
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.spec import supported
from nbdiff.core.tensor import Tensor, operand
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape, swapped


def is_sparse(x: object) -> bool:
    module = sys.modules.get("scipy.sparse")  # nobody holds a sparse matrix before that is imported
    return module is not None and type(x) is not Tensor and module.issparse(x)


def multiplies_itself(x: object) -> bool:
    """Whether it is a matrix that only its own `@` can serve, as are those of `nbdiff.sparse`."""
    return getattr(x, "__array_ufunc__", True) is None and hasattr(x, "__rmatmul__")


def _apply(matrix: Any, x: Tensor, transposed: bool) -> Tensor:
    """A 2-d sparse matrix, or its transpose, times dense matrices."""
    by_columns = matrix.format == "csc"  # which is how the transpose is stored by rows
    stored = matrix if by_columns else matrix.tocsr()
    dtype = np.promote_types(supported(stored.dtype), x.dtype)
    starts, indices, values = (operand(part, borrow=True) for part in (stored.indptr, stored.indices, stored.data))
    rows, columns = stored.shape[::-1] if by_columns else stored.shape
    if starts.shape != (rows + 1,) or indices.ndim != 1 or values.ndim != 1:
        raise ValueError("the index arrays of the sparse matrix do not match its shape")
    return ops.sparse_product(
        starts, indices, cast(values, dtype), cast(x, dtype), columns=columns, transposed=transposed != by_columns
    )


def product(a: Any, b: Any) -> Tensor:
    """`a @ b`, where one of the two is sparse."""
    on_the_right = is_sparse(b)
    matrix, x = (b, a) if on_the_right else (a, b)
    if is_sparse(x) or matrix.ndim > 2:
        raise TypeError("nbdiff multiplies one sparse vector or matrix by one dense array")
    x = operand(x, borrow=True)
    left, right = (x.shape, matrix.shape) if on_the_right else (matrix.shape, x.shape)
    if not x.ndim or left[-1] != right[-min(2, len(right))]:
        raise ValueError(f"matmul: the inner dimensions of shapes {left} and {right} differ")
    if matrix.ndim == 1:
        matrix = matrix.reshape((-1, 1) if on_the_right else (1, -1))
    if x.ndim == 1:
        result = _apply(matrix, reshape(x, (*x.shape, 1)), transposed=on_the_right)
    elif on_the_right:
        result = swapped(_apply(matrix, swapped(x), transposed=True))
    else:
        result = _apply(matrix, x, transposed=False)
    return reshape(result, (*x.shape[:-2], *left[-2:-1], *right[1:][-1:]))


def _is_sparse_matmul(frame: FrameType | None) -> bool:
    """Whether a frame is that of SciPy's sparse `@`, or of a helper that it calls."""
    if (sparse := sys.modules.get("scipy.sparse")) is None:
        return False
    matmul, folder = sparse.csr_array.__matmul__.__code__, sparse.__path__[0]
    while frame and frame.f_code is not matmul and frame.f_code.co_filename.startswith(folder):
        frame = frame.f_back
    return frame is not None and frame.f_code is matmul


_as_ndarray = Tensor.__array__


def as_ndarray(self: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
    """`Tensor.__array__`, which makes `sparse @ tensor` fall through to `Tensor.__rmatmul__`.

    SciPy's `@` heeds neither `__array_priority__` nor `__array_ufunc__`. It defers only to an operand that converts to
    a 0-d object array, so for that caller alone, a tensor does. For any other, a tracked tensor raises.
    """
    return np.array(None) if _is_sparse_matmul(sys._getframe().f_back) else _as_ndarray(self, dtype, copy)
