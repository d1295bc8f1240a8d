"""What the functions share: their list, and the reading of axes and shapes."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, operand

Function = TypeVar("Function", bound=Callable[..., Any])
Axes = int | tuple[int, ...] | None

functions: dict[str, Callable[..., Any]] = {}  # by NumPy's name, such as "sum" or "linalg.solve"


def numpy_function(*other_names: str, namespace: str = "") -> Callable[[Function], Function]:
    """Publish a function as `nd.<name>`, and have `np.<name>` reach it."""

    def publish(function: Function) -> Function:
        for name in function.__name__, *other_names:
            functions[f"{namespace}.{name}".lstrip(".")] = function
        return function

    return publish


def tensor(value: Any) -> Tensor:
    """An argument as a Tensor. A handle stays itself, so that a view of it is tied to it."""
    if isinstance(value, Tensor):
        return value
    converted = operand(value)
    return Tensor(converted._data, converted._spec.dense) if converted._spec.weak else converted


def one_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def all_axes(axis: Axes, ndim: int) -> Shape:
    """Sorted, and counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def as_shape(shape: Any) -> Shape:
    if getattr(shape, "ndim", 1) and hasattr(shape, "__len__"):
        return tuple(map(operator.index, shape))
    return (operator.index(shape),)
