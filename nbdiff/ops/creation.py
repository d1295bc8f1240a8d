"""Making tensors."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.errors import warn
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import supported
from nbdiff.core.tensor import Tensor, TensorLike, from_array, holds_tensor, operand, to_array
from nbdiff.ops.arguments import as_shape, check_device, numpy_function, tensor


@numpy_function()
def asarray(obj: Any, dtype: DTypeLike | None = None, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A Tensor of anything array-like, keeping the gradients of any tensors inside.

    Unlike NumPy's, it copies unless `copy=False`. With that, the caller must leave the array unchanged.
    """
    check_device(device)
    dtype = None if dtype is None else supported(dtype)
    if isinstance(obj, list | tuple) and holds_tensor(obj):
        obj = operand(obj)
    if not isinstance(obj, Tensor):
        if isinstance(obj, np.ndarray) and (tracer := current().tracer):
            tracer.copied(obj)
        array = to_array(obj, dtype, copy is not False)
        return from_array(array.view() if copy is False else array)  # a view is never written in place
    if dtype is None or dtype == obj.dtype:
        return obj if copy is False and not obj.spec.weak else ops.alias(obj)
    if copy is False:
        raise ValueError(f"converting {obj.dtype} to {dtype} needs a copy")
    if obj.spec.is_complex and dtype.kind not in "cb":
        warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning)
    return ops.astype(obj, dtype=dtype)


@numpy_function()
def array(obj: Any, dtype: DTypeLike | None = None, *, copy: bool | None = True, ndmin: int = 0) -> Tensor:
    """A Tensor of anything array-like, keeping the gradients of any tensors inside."""
    x = asarray(obj, dtype, copy=copy)
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


@numpy_function()
def copy(a: TensorLike) -> Tensor:
    """A tensor that later writes to `a` leave alone. Memory is shared until one of them is written."""
    return asarray(a)


@numpy_function()
def astype(x: TensorLike, dtype: DTypeLike, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Cast to a dtype. A cast to integers has no gradient."""
    x, dtype = tensor(x), supported(dtype)
    return asarray(x, dtype, device=device, copy=None if copy or dtype != x.dtype else False)


@numpy_function()
def full(shape: Any, fill_value: TensorLike, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """An array filled with a value, which may be a tensor."""
    check_device(device)
    if current().tracer or isinstance(fill_value, Tensor | list | tuple):
        return ops.broadcast_to(asarray(fill_value, dtype), shape=as_shape(shape))
    return from_array(np.full(as_shape(shape), fill_value, dtype))


@numpy_function("empty")
def zeros(shape: Any, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """An array of zeros. `empty` is the same."""
    return full(shape, 0, np.dtype(dtype), device=device)


@numpy_function()
def ones(shape: Any, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """An array of ones."""
    return full(shape, 1, np.dtype(dtype), device=device)


@numpy_function()
def full_like(
    a: TensorLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    shape: Any = None,
    device: str | None = None,
) -> Tensor:
    """`full`, with the shape and dtype of another array."""
    a = tensor(a)
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, device=device)


@numpy_function("empty_like")
def zeros_like(
    a: TensorLike, dtype: DTypeLike | None = None, *, shape: Any = None, device: str | None = None
) -> Tensor:
    """Zeros, with the shape and dtype of another array."""
    return full_like(a, 0, dtype, shape=shape, device=device)


@numpy_function()
def ones_like(a: TensorLike, dtype: DTypeLike | None = None, *, shape: Any = None, device: str | None = None) -> Tensor:
    """Ones, with the shape and dtype of another array."""
    return full_like(a, 1, dtype, shape=shape, device=device)


@numpy_function()
def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Evenly spaced values. The bounds set the shape, so they must be known while tracing."""
    check_device(device)
    if stop is None and type(start) is type(step) is int and step == 1 and dtype is None:
        return ops.iota(size=max(start, 0))
    bounds: Any = (np.asarray(x)[()] if isinstance(x, Tensor) else x for x in (start, stop, step))
    return from_array(np.arange(*bounds, dtype=dtype))


@numpy_function()
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Any:
    """`num` evenly spaced values, and with `retstep` their spacing. It is differentiable in the end points."""
    check_device(device)
    if not holds_tensor((start, stop)):
        points, step = np.linspace(start, stop, num, endpoint, retstep=True, dtype=dtype)
        return (from_array(points), asarray(step)) if retstep else from_array(points)
    span = ops.subtract(operand(stop) * 1.0, start)
    fraction, spacing = np.linspace(0, 1, num, endpoint, retstep=True, dtype=span.dtype)
    fraction = fraction.reshape(num, *(1,) * span.ndim)
    exact = ops.where(fraction == 1, stop, ops.add(start, fraction * span))
    rounded = asarray(ops.floor(exact) if np.dtype(dtype).kind in "iu" else exact, dtype)
    return (rounded, span * float(spacing)) if retstep else rounded


@numpy_function()
def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """Ones on a diagonal."""
    rows = ops.reshape(arange(N), shape=(N, 1))
    columns = arange(N if M is None else M)
    k = min(max(k, -N), len(columns))  # so that it cannot overflow
    return asarray(rows + k == columns, np.dtype(dtype), device=device)


@numpy_function()
def identity(n: int, dtype: DTypeLike | None = None) -> Tensor:
    """The identity matrix."""
    return eye(n, dtype=dtype)


@numpy_function()
def logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Tensor:
    """`base` to `num` evenly spaced powers."""
    return base ** linspace(start, stop, num, endpoint)


@numpy_function()
def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A Tensor of another library's array. Like `asarray`, it copies unless `copy=False`."""
    check_device(device)
    return asarray(x if isinstance(x, Tensor) else np.from_dlpack(x, device="cpu" if device else None), copy=copy)
