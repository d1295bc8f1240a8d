"""Elementwise functions. An op that follows the NumPy ufunc of its name is public as it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import ops, registry
from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.powers import small_power
from nbdiff.kernels.toolkit.rule_helpers import by_parts, cast, common_dtype
from nbdiff.ops.arguments import doubled, functions, inexact, numpy_function, tensor, ufunc_float
from nbdiff.ops.complex_parts import conjugate, imag, real  # noqa: F401 (released pickles look for them here)
from nbdiff.ops.creation import asarray
from nbdiff.ops.searching import nonzero

functions.update({name: op for name, op in registry.items() if getattr(op, "ufunc", None) is getattr(np, name, op)})
_OTHER_NAMES = "abs true_divide mod acos acosh asin asinh atan atan2 atanh bitwise_invert bitwise_not"
for _name in *_OTHER_NAMES.split(), "bitwise_left_shift", "bitwise_right_shift":
    functions[_name] = functions[getattr(np, _name).__name__]


@numpy_function("pow")
def power(x: TensorLike, y: Any, /) -> Tensor:
    """`x` to the power `y`.

    A Python exponent that is a multiple of 0.5 between -16 and 16 becomes a few multiplications.
    Those are within `abs(y) + 4` ulp wherever the result is a normal number.
    """
    if type(y) in (int, float) and isinstance(x, Tensor) and x.spec.has_derivative:
        if (result := small_power(x, y)) is not None:
            return result
    return ops.power(x, y)


@numpy_function()
def where(condition: TensorLike, x: TensorLike | None = None, y: TensorLike | None = None, /) -> Any:
    """`x` where the condition holds and `y` elsewhere. A NaN in the other branch does not reach the gradient.

    With the condition alone, it is `nonzero`.
    """
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise ValueError("either both or neither of x and y should be given")
    return ops.where(condition, x, y)


@numpy_function()
def clip(
    a: TensorLike,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
    *,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
) -> Tensor:
    """Limit values to a range. At a limit, the value and the limit share the gradient equally."""
    if (min is not None and a_min is not None) or (max is not None and a_max is not None):
        raise ValueError("`min` and `max` are other names for `a_min` and `a_max`: give each limit once")
    low, high = a_min if min is None else min, a_max if max is None else max
    if type(low) is int or type(high) is int:
        a = operand(a, borrow=True)
        if a.dtype.kind in "iu":  # as in NumPy, a Python integer may lie beyond the dtype's range
            span = np.iinfo(a.dtype)
            low = span.min if type(low) is int and low < span.min else low
            high = span.max if type(high) is int and high > span.max else high
    a = asarray(a) if low is None else ops.maximum(a, low)
    return a if high is None else ops.minimum(a, high)


@numpy_function()
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """The choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs one or more conditions, and as many choices")
    result = cast(operand(default), common_dtype(*(operand(x).spec for x in (*choicelist, default))))
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        result = ops.where(condition, choice, result)
    return result


@numpy_function("around")
def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Round to some decimals, with halves going to the even neighbour."""
    a, scale = tensor(a), 10.0 ** abs(decimals)
    if a.spec.is_complex:
        return by_parts(lambda part: round(part, decimals), a)
    if decimals < 0:
        return cast(ops.rint(a / scale) * scale, a.dtype)
    if not a.spec.real_floating:
        return asarray(a)
    return ops.rint(a * scale) / scale if decimals else ops.rint(a)


@numpy_function()
def divmod(x: TensorLike, y: TensorLike, /) -> tuple[Tensor, Tensor]:
    """`floor_divide` and `remainder`."""
    return ops.floor_divide(x, y), ops.remainder(x, y)


@numpy_function()
def float_power(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`power`, in double precision."""
    return power(cast(tensor(x), doubled(x)), y)


@numpy_function()
def fabs(x: TensorLike, /) -> Tensor:
    """The absolute value, as a float. Its slope at 0 is 0."""
    return ops.absolute(ufunc_float(x))


@numpy_function()
def fmax(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`maximum`, except that a NaN gives way to the other value."""
    return ops.where(ops.isnan(y), x, ops.where(ops.isnan(x), y, ops.maximum(x, y)))


@numpy_function()
def fmin(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`minimum`, except that a NaN gives way to the other value."""
    return ops.where(ops.isnan(y), x, ops.where(ops.isnan(x), y, ops.minimum(x, y)))


@numpy_function()
def heaviside(x: TensorLike, at_zero: Any, /) -> Tensor:
    """0 below zero, 1 above it, and `at_zero` there."""
    return ufunc_float(ops.where(ops.equal(x, 0), at_zero, ops.maximum(ops.sign(x), 0)))


@numpy_function("radians")
def deg2rad(x: TensorLike, /) -> Tensor:
    """Degrees to radians."""
    return ufunc_float(x) * (math.pi / 180)


@numpy_function("degrees")
def rad2deg(x: TensorLike, /) -> Tensor:
    """Radians to degrees."""
    return ufunc_float(x) * (180 / math.pi)


@numpy_function()
def sinc(x: TensorLike) -> Tensor:
    """`sin(pi x) / (pi x)`. Near 0 it is a series, so that its derivatives are accurate there too."""
    angle = inexact(x) * math.pi
    near = ops.absolute(angle) < 0.5
    squared, series = ops.square(ops.where(near, angle, 0)), 1.0
    for n in range(16, 0, -2):
        series = 1 - series * squared * (1 / (n * (n + 1)))
    far = ops.where(near, 1, angle)
    return ops.where(near, series, ops.sin(far) / far)


@numpy_function()
def nan_to_num(x: TensorLike, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Replace NaN and the infinities by finite numbers. What is replaced gets no gradient."""
    x = tensor(x)
    result = asarray(x)
    if x.spec.is_complex:
        result = by_parts(lambda part: nan_to_num(part, True, nan, posinf, neginf), x)
    elif x.spec.real_floating:
        largest = float(np.finfo(x.dtype).max)
        replacements = (x != x, nan, 0.0), (isposinf(x), posinf, largest), (isneginf(x), neginf, -largest)
        for found, value, default in replacements:
            result = ops.where(found, asarray(default if value is None else value, x.dtype), result)
    if copy:
        return result
    x[...] = result
    return x


@numpy_function()
def isposinf(x: TensorLike) -> Tensor:
    """Which elements are positive infinity."""
    return ops.equal(x, math.inf)


@numpy_function()
def isneginf(x: TensorLike) -> Tensor:
    """Which elements are negative infinity."""
    return ops.equal(x, -math.inf)


@numpy_function()
def isclose(a: TensorLike, b: TensorLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Which elements of `a` are within `atol + rtol * abs(b)` of `b`."""
    a, b = operand(a), operand(b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & ops.isfinite(b)) | ops.equal(a, b)
    return close | (ops.isnan(a) & ops.isnan(b)) if equal_nan else close


@numpy_function()
def allclose(a: TensorLike, b: TensorLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere. Unlike NumPy's, the answer is a 0-d tensor, so that it can be traced."""
    return isclose(a, b, rtol, atol, equal_nan).all()


@numpy_function()
def array_equal(a1: TensorLike, a2: TensorLike, equal_nan: bool = False) -> Tensor:
    """Whether shapes and elements are the same. Unlike NumPy's, the answer is a 0-d tensor."""
    a1, a2 = tensor(a1), tensor(a2)
    if a1.shape != a2.shape:
        return asarray(False)
    return ((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all()


@numpy_function()
def logaddexp2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log2(2**x1 + 2**x2)` without overflow."""
    x1, x2 = operand(x1), operand(x2)
    is_first = x1 > x2
    larger, smaller = ops.where(is_first, x1, x2), ops.where(is_first, x2, x1)
    gap = ufunc_float(ops.where(ops.isinf(larger) & (x1 == x2), 0, smaller - ufunc_float(larger)))
    return larger + ops.log1p(ops.exp2(gap)) / math.log(2)
