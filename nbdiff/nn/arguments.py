"""What the layers share: checking their arguments and inputs, and making their weights."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.spec import FLOAT32, DType, Shape, supported
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.nn import activations, initializers
from nbdiff.ops.creation import asarray
from nbdiff.random import Generator, default_rng

Sizes = int | tuple[int, ...]
Initializer = str | Callable[[Generator, Shape, DType], Any]
Activation = str | Callable[[Tensor], Tensor] | None


def positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if np.iterable(value) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one number, or a sequence of length {rank}, not {value!r}")
    return values


def sizes_of(name: str, value: Any, rank: int) -> Shape:
    return tuple(positive(name, n) for n in per_axis(name, value, rank))


def between(name: str, value: float, low: float, high: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    return float(value)


def generator(rng: Any) -> Generator:
    """A bare seed is refused: layers given the same one would start alike."""
    if not isinstance(rng, Generator | np.random.Generator):
        raise TypeError(f"rng must be a generator, such as nd.random.default_rng(0), not {rng!r}")
    return default_rng(rng)


def _chosen(kind: str, choice: Any, module: ModuleType) -> Any:
    if callable(choice):
        return choice
    if not isinstance(choice, str) or choice not in module.__all__:
        raise ValueError(f"{kind} must be a function or one of {', '.join(module.__all__)}, not {choice!r}")
    return getattr(module, choice)


def activation_function(activation: Activation) -> Callable[[Tensor], Tensor] | None:
    return None if activation is None else _chosen("an activation", activation, activations)


def layer_dtype(dtype: DTypeLike) -> DType:
    if (dtype := supported(dtype)).kind != "f":
        raise TypeError(f"a layer's dtype must be float32 or float64, not {dtype}")
    return dtype


def weight(name: str, initializer: Initializer, rng: Generator, shape: Shape, dtype: DTypeLike) -> Variable:
    dtype = layer_dtype(dtype)
    value = asarray(_chosen("an initializer", initializer, initializers)(rng, shape, dtype), dtype)
    if value.shape != shape:
        raise ValueError(f"the initializer of {name} gave shape {value.shape}, not {shape}")
    return Variable(value, name=name)


def features(layer: object, x: TensorLike, size: int, dtype: DType, ndim: int = 1) -> Tensor:
    """An input of at least `ndim` axes, the last of which has `size` elements, cast to the layer's dtype."""
    x = operand(x, borrow=True)
    if x.ndim < ndim or x.shape[-1] != size:
        form = ", ".join(["...", *["n"] * (ndim - 1), str(size)])
        raise ValueError(f"this {type(layer).__name__} takes inputs of shape ({form}), not {x.shape}")
    return cast(x, dtype)


def flags(name: str, value: TensorLike, shape: Shape, meaning: str) -> Tensor:
    """A mask with an entry for each position of each sequence."""
    mask = operand(value)
    if mask.dtype.kind != "b":
        raise TypeError(f"{name} holds booleans, true {meaning}, and not {mask.dtype}")
    if mask.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {mask.shape}")
    return mask


def float_input(x: TensorLike) -> Tensor:
    """The input of a layer without weights. Floats keep their precision."""
    x = asarray(x)
    return x if x.spec.real_floating else cast(x, FLOAT32)
