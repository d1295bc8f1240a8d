"""Small functions on tensors, in which rules and composites are written. Each skips an op that would do nothing."""

import functools
import operator
from collections.abc import Iterable

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import DType, Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor, is_concrete


def filled(spec: Spec, value: float) -> Tensor:
    """A constant array that takes no memory."""
    scalar = Tensor(np.array(value, spec.dtype), make_spec((), spec.dtype))
    return ops.broadcast_to(scalar, shape=spec.shape) if spec.shape else scalar


def unit(spec: Spec) -> Tensor:
    """The cotangent that a backward pass starts from."""
    return filled(spec, 1) if spec.shape or spec.weak else Tensor(_one(spec.dtype), spec)


@functools.cache
def _one(dtype: DType) -> np.ndarray:
    return np.ones((), dtype)


def zeros(spec: Spec) -> Tensor:
    return filled(spec, 0)


def check_fits(x: Tensor, dtype: DType) -> None:
    """Raise NumPy's OverflowError if `x` is a Python integer that would wrap in the dtype."""
    if x.spec.weak and x.dtype.kind in "iu" and is_concrete(x):
        np.array(x.payload.item(), dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype and not x.spec.weak:
        return x
    check_fits(x, dtype)
    return ops.astype(x, dtype=dtype)


def strong(x: Tensor) -> Tensor:
    """A Python scalar as an ordinary 0-d array."""
    return cast(x, x.dtype)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else ops.broadcast_to(x, shape=shape)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else ops.reshape(x, shape=shape)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return x if axes == sorted(axes) else ops.transpose(x, axes=tuple(axes))


def swapped(x: Tensor) -> Tensor:
    """The transpose of each matrix."""
    return move_axis(x, -1, -2)


def conform(x: Tensor, spec: Spec) -> Tensor:
    return broadcast(cast(x, spec.dtype), spec.shape)


def unbroadcast(g: Tensor, spec: Spec) -> Tensor:
    """The gradient of an operand, from that of its broadcast and promoted form."""
    lead = g.ndim - spec.ndim
    axes = tuple(axis for axis, extent in enumerate(g.shape) if axis < lead or extent != spec.shape[axis - lead])
    if axes:
        g = reshape(ops.sum(g, axes=axes, keepdims=not lead), spec.shape)
    return cast(g, spec.dtype)


def total(terms: Iterable[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def with_batch(x: Tensor, is_batched: bool, size: int) -> Tensor:
    return x if is_batched else ops.broadcast_to(x, shape=(size, *x.shape))


def aligned(x: Tensor, is_batched: bool, ndim: int) -> Tensor:
    """An operand that broadcasts against `ndim` axes plus a leading batch axis."""
    return reshape(x, (x.shape[0], *(1,) * (ndim + 1 - x.ndim), *x.shape[1:])) if is_batched else x


def common_dtype(*specs: Spec) -> DType:
    return np.result_type(*(spec.dtype.type(0).item() if spec.weak else spec.dtype for spec in specs))
