"""What the functions share: their list, and the reading of arrays, axes and shapes."""

import importlib
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbdiff.core.errors import TracingError
from nbdiff.core.op import ops
from nbdiff.core.spec import COMPLEX128, FLOAT64, DType, Shape, real_dtype
from nbdiff.core.tensor import Tensor, TensorLike, concrete, is_concrete, is_followed, operand, value_of
from nbdiff.kernels.toolkit.families import floating
from nbdiff.kernels.toolkit.rule_helpers import cast

Function = TypeVar("Function", bound=Callable[..., Any])
Axes = int | tuple[int, ...] | None

functions: dict[str, Callable[..., Any]] = {}  # by NumPy's name, such as "sum" or "linalg.solve"

_ON_FIRST_USE = {"fft": "nbdiff.fft", "special": "nbdiff.special.further"}


def counterpart(name: str) -> Callable[..., Any] | None:
    """Our function for such a name, from a module that may not have been loaded yet."""
    if name not in functions and (module := _ON_FIRST_USE.get(name.rpartition(".")[0])):
        importlib.import_module(module)
    return functions.get(name)


def numpy_function(*other_names: str, namespace: str = "") -> Callable[[Function], Function]:
    """Publish a function as `nd.<name>`, and have `np.<name>` reach it."""

    def publish(function: Function) -> Function:
        for name in function.__name__, *other_names:
            functions[f"{namespace}.{name}".lstrip(".")] = function
        return function

    return publish


def tensor(value: Any) -> Tensor:
    """An argument as a Tensor. A handle stays itself, so that a view of it is tied to it."""
    if isinstance(value, Tensor):  # a traced Python scalar becomes an array, as any other does
        return ops.alias(value) if value.spec.weak else value
    converted = operand(value)
    return Tensor(converted.payload, converted.spec.dense) if converted.spec.weak else converted


def inexact(value: Any) -> Tensor:
    """An argument as a Tensor of floats or complex numbers. Integers become float64, as in NumPy's statistics."""
    x = tensor(value)
    return x if x.spec.has_derivative else cast(x, FLOAT64)


def ufunc_float(value: Any) -> Tensor:
    """An argument in the dtype that a ufunc of real numbers gives it, which for narrow integers is float32."""
    x = operand(value)
    return cast(x, real_dtype(floating(x.spec)[1]))


def doubled(*values: TensorLike) -> DType:
    """float64, or complex128 if any argument is complex."""
    return COMPLEX128 if any(operand(x, borrow=True).spec.is_complex for x in values) else FLOAT64


def unknown_shape(what: str) -> TracingError:
    return TracingError(
        f"the shape of this result depends on the values of {what}, which are unknown while tracing. "
        "Use nd.where(mask, x, 0), which keeps the shape."
    )


def shaping(value: Any, what: str) -> np.ndarray:
    """The elements of an argument that decides the shape of a result."""
    x = value_of(tensor(value))
    if not is_concrete(x) and (x.spec.has_derivative or not is_followed()):
        raise unknown_shape(what)
    return concrete(x, what)


def check_device(device: Any) -> None:
    if device not in (None, "cpu"):
        raise ValueError(f'nbdiff runs on the device "cpu", not {device!r}')


def one_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def all_axes(axis: Axes, ndim: int) -> Shape:
    """Sorted, and counted from the front. As NumPy's reductions do, it lets a scalar have axis 0 or -1."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return () if not ndim and axis in (0, -1) else (normalize_axis_index(axis, ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def as_shape(shape: Any) -> Shape:
    if getattr(shape, "ndim", 1) and hasattr(shape, "__len__"):
        return tuple(map(operator.index, shape))
    return (operator.index(shape),)
