"""What is known of an array without its elements."""

import math
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.forks import hold_across_fork

Shape = tuple[int, ...]
DType = np.dtype[Any]

BOOL, INT64, FLOAT32, FLOAT64, COMPLEX128 = map(np.dtype, ("?", "i8", "f4", "f8", "c16"))
_SUPPORTED = {dtype: dtype for dtype in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split())}
MAX_RANK = 64  # NumPy's own limit
has_stand_ins = ContextVar("has_stand_ins", default=False)  # whether huge extents stand for unknown ones just now


class Spec:
    """A shape, a dtype and a layout. Specs are interned, so one identity check compares all three."""

    __slots__ = (
        "__weakref__",
        "contiguous",
        "dtype",
        "has_derivative",
        "is_complex",
        "nbytes",
        "ndim",
        "real_floating",
        "shape",
        "size",
        "strides",
        "weak",
    )

    def __init__(self, shape: Shape, dtype: DType, strides: Shape, weak: bool) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self.strides = strides  # in elements
        self.weak = weak  # a Python scalar, which never widens the other operand
        self.contiguous = strides == dense_strides(shape)
        self.has_derivative = dtype.kind in "fc"  # what the engines of differentiation ask
        self.real_floating = dtype.kind == "f"  # what a formula asks that holds for real numbers only
        self.is_complex = dtype.kind == "c"
        self.nbytes = self.size * dtype.itemsize

    @property
    def dense(self) -> "Spec":
        """The spec of a fresh array of this shape and dtype."""
        return make_spec(self.shape, self.dtype)

    @property
    def traced(self) -> "Spec":
        """The spec as a graph's input: dense, but a Python scalar stays weak."""
        return self if self.weak else self.dense

    def matches(self, other: "Spec") -> bool:
        return self.shape == other.shape and self.dtype == other.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_interned: WeakValueDictionary[tuple[Shape, DType, Shape, bool], Spec] = WeakValueDictionary()
_interning = threading.Lock()
hold_across_fork(_interning)


@lru_cache(4096)
def make_spec(shape: Shape, dtype: DType, strides: Shape | None = None, weak: bool = False) -> Spec:
    dtype = supported(dtype)
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, not {len(shape)}")
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**62 and not has_stand_ins.get():
        raise MemoryError(f"an array of shape {shape} and dtype {dtype} is too big to allocate")
    if strides is None or 0 in shape:
        strides = dense_strides(shape)
    key = shape, dtype, tuple(stride if extent != 1 else 0 for extent, stride in zip(shape, strides)), weak
    with _interning:
        return _interned.setdefault(key, Spec(*key))


@lru_cache(4096)
def array_spec(shape: Shape, dtype: DType, byte_strides: Shape) -> Spec | None:
    """The spec of an ndarray, or None if kernels cannot read it as it is."""
    if dtype not in _SUPPORTED or any(stride % dtype.itemsize for stride in byte_strides):
        return None
    return make_spec(shape, dtype, tuple(stride // dtype.itemsize for stride in byte_strides))


def supported(dtype: DTypeLike | None) -> DType:
    """The native form of a dtype that nbdiff computes with."""
    dtype = np.dtype(dtype)
    if (native := _SUPPORTED.get(dtype if dtype.isnative else dtype.newbyteorder("="))) is None:
        raise TypeError(
            f"nbdiff computes with float32, float64, their complex forms, integers and bool, not {dtype.name}"
        )
    return native


def real_dtype(dtype: DType) -> DType:
    """That of each part of a complex number. Any other stays as it is."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_dtype(dtype: DType) -> DType:
    return np.promote_types(dtype, np.complex64)


def dense_strides(shape: Sequence[int]) -> Shape:
    """C order. An axis of extent 1 has stride 0, so that equal layouts have equal strides."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent != 1 else 0)
        step *= extent
    return tuple(reversed(strides))


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that present the same memory in a new shape, or None if that takes a copy."""
    if 0 in shape:
        return dense_strides(new_shape)
    remaining = [(extent, stride) for extent, stride in zip(shape, strides) if extent != 1]
    result, run, step = [], 1, 0  # `run` evenly spaced elements, `step` apart, are not yet handed out
    for extent in reversed(new_shape):
        while run % extent:
            old_extent, old_stride = remaining.pop()
            if run == 1:
                step = old_stride
            elif old_stride != run * step:
                return None
            run *= old_extent
        result.append(step if extent != 1 else 0)
        run, step = run // extent, step * extent
    return tuple(reversed(result))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValueError(f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}")
    return tuple(result)
