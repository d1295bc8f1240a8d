"""Norms. Each has slope 0 at the origin."""

import math

from numpy.lib.array_utils import normalize_axis_tuple

from nbdiff.core.op import ops
from nbdiff.core.spec import real_dtype
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.linalg.arguments import linalg_function, matrices
from nbdiff.linalg.decompositions import svdvals
from nbdiff.ops.arguments import Axes, all_axes, inexact
from nbdiff.ops.scaling import sum_of_squares
from nbdiff.ops.shapes import moveaxis


@linalg_function
def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float | str = 2) -> Tensor:
    """The `ord`-norm over some axes. Its slope at the origin is 0."""
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors")
    x = inexact(x)
    if ord == 2:
        squares = sum_of_squares(x, all_axes(axis, x.ndim), keepdims)
        return squares.unscaled(ops.sqrt(squares.total))
    if ord == -math.inf or (ord == math.inf and x.size):
        return (abs(x).max if ord > 0 else abs(x).min)(axis, keepdims=keepdims)
    if ord in (0, 1, math.inf):
        return (abs(x) if ord else cast(x != 0, real_dtype(x.dtype))).sum(axis, keepdims=keepdims)
    if not x.size:
        return (abs(x) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))
    leading = ops.stop_gradient(vector_norm(x, axis=axis, keepdims=True, ord=math.copysign(math.inf, ord)))
    scale = ops.where((leading > 0) & ops.isfinite(leading), leading, 1)
    result = ((abs(x) / scale) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))
    return result * reshape(scale, result.shape)


@linalg_function
def matrix_norm(x: TensorLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm over the last two axes: "fro", "nuc", or plus or minus 1, 2 or inf. Its slope at the origin is 0."""
    x = matrices(x)
    if ord in ("fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = vector_norm(svdvals(x), axis=-1, ord=1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        candidates = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        result = vector_norm(candidates, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ValueError(f"Invalid norm order {ord!r} for matrices")
    return reshape(result, (*result.shape, 1, 1)) if keepdims else result


@linalg_function
def norm(x: TensorLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """A vector norm over one axis or a matrix norm over two. Its slope at the origin is 0."""
    x = inexact(x)
    axes = all_axes(None, x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError(f"a norm is taken over 1 or 2 axes, not {len(axes)}")
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return reshape(result, tuple(1 if i in axes else n for i, n in enumerate(x.shape))) if keepdims else result
