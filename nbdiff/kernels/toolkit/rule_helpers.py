"""Small functions on tensors, in which rules and composites are written. Each skips an op that would do nothing."""

import functools
import operator
from collections.abc import Callable, Iterable

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.spec import DType, Shape, Spec, complex_dtype, make_spec
from nbdiff.core.tensor import Tensor, is_concrete


def filled(spec: Spec, value: complex) -> Tensor:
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
    if x.spec.is_complex and dtype.kind not in "cb":
        raise TypeError(f"expected {dtype} numbers, not complex ones. Take the real part if that is what you mean.")
    check_fits(x, dtype)
    return ops.astype(x, dtype=dtype)


def projected(x: Tensor, dtype: DType) -> Tensor:
    """`cast`, except that it may drop an imaginary part."""
    return cast(x if dtype.kind in "cb" else real_part(x), dtype)


def strong(x: Tensor) -> Tensor:
    """A Python scalar as an ordinary 0-d array."""
    return cast(x, x.dtype)


def dense(x: Tensor) -> Tensor:
    """A new handle on the elements in C order, as a tape expects of a result that it saves."""
    return ops.alias(x) if x.spec.contiguous else ops.positive(x)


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


def conj(x: Tensor) -> Tensor:
    return ops.conjugate(x) if x.spec.is_complex else x


def real_part(x: Tensor) -> Tensor:
    return ops.real(x) if x.spec.is_complex else x


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return conj(swapped(x))


def squared_size(x: Tensor) -> Tensor:
    return ops.square(ops.real(x)) + ops.square(ops.imag(x)) if x.spec.is_complex else ops.square(x)


def transposing(rule: Callable[[Tensor], Tensor | None], g: Tensor) -> Tensor | None:
    """Apply a holomorphic function's rule to a cotangent, which meets the conjugate of the derivative."""
    result = rule(conjugated := conj(g))
    return None if result is None else g if result is conjugated else conj(result)


def by_parts(f: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """`f` of the real parts and of the imaginary ones, as if those were separate arrays."""
    if not any(x.spec.is_complex for x in operands):
        return f(*operands)
    return ops.pair(*(f(*(part(cast(x, complex_dtype(x.dtype))) for x in operands)) for part in (ops.real, ops.imag)))


def conform(x: Tensor, spec: Spec) -> Tensor:
    return broadcast(cast(x, spec.dtype), spec.shape)


def unbroadcast(g: Tensor, spec: Spec) -> Tensor:
    """The gradient of an operand, from that of its broadcast and promoted form."""
    g, lead = g if spec.is_complex else real_part(g), g.ndim - spec.ndim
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
