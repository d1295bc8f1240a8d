"""The toolkit for scalar kernels that keep their precision and widen to vectors.

Numba turns float32 into float64 on meeting a Python literal, and int32 into int64 on any arithmetic. Short kernels
avoid that with `like` and `select`. Long formulas are easier to read, and quicker to compile, as a `formula`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.runtime.abi import BaseContext, Signature, TypingContext
from nbdiff.tuning import SINGLE_CHAIN_TERMS

kernel = numba.njit(error_model="numpy", forceinline=True)
Number = TypeVar("Number", int, float)  # in a kernel that serves integers and floats

# An intrinsic's signature and code generator, or None to reject the argument types.
Definition = tuple[Signature, Callable[..., ir.Value]] | None

_Operand = TypeVar("_Operand")
_WRITTEN: dict[object, Callable[..., Real]] = {}  # the function behind each formula


@intrinsic
def like(typing_context: TypingContext, x: types.Type, constant: types.Type) -> Definition:
    """`constant`, cast to the type of `x`."""
    x = types.unliteral(x)
    return x(x, x), lambda context, builder, signature, args: args[1]


@intrinsic
def widened(typing_context: TypingContext, x: types.Type) -> Definition:
    """A float or a complex number in double precision. An integer stays as it is."""
    wide = types.complex128 if isinstance(x, types.Complex) else types.float64 if isinstance(x, types.Float) else x
    return wide(wide), lambda context, builder, signature, args: args[0]


@intrinsic
def select(typing_context: TypingContext, condition: types.Type, a: types.Type, b: types.Type) -> Definition:
    """`a if condition else b`, without a branch. `a` and `b` have one type."""
    a, b = types.unliteral(a), types.unliteral(b)
    if a != b:
        return None
    return a(types.boolean, a, b), lambda context, builder, signature, args: builder.select(*args)


def formula(function: Callable[..., Real]) -> Callable[..., float]:
    """Turn a function of `Real`s into an intrinsic, which kernels can call on floats. All take the type of the first.

    The function runs as ordinary Python while its caller compiles, so its loops and helpers cost nothing.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return function(*(Real(builder, arg, signature.return_type.bitwidth) for arg in args)).value

    def define(typing_context: TypingContext, x: types.Type, *others: types.Type) -> Definition:
        return (x(x, *(x for _ in others)), generate) if isinstance(x, types.Float) else None

    # Numba would pack `*others` into a tuple.
    names = "typing_context", *inspect.signature(function).parameters
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    define.__name__, define.__dict__["__signature__"] = function.__name__, inspect.Signature(parameters)
    _WRITTEN[made := intrinsic(define)] = function
    return cast("Callable[..., float]", made)


def on_reals(made: Callable[..., float]) -> Callable[..., Real]:
    """A formula as another formula calls it. A kernel in between would take Numba a tenth of a second."""
    return _WRITTEN[made]


def _binary(instruction: str, *, reflected: bool = False) -> Callable[[_Operand, object], _Operand]:
    def method(self: Any, other: object) -> Any:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return type(self)(self.builder, getattr(self.builder, instruction)(a.value, b.value), self.width)

    return method


def _comparison(operator: str) -> Callable[[Real, Real | float], Condition]:
    return lambda self, other: Condition(self.builder.fcmp_ordered(operator, self.value, self.like(other).value), self)


@dataclass(frozen=True)
class Real:
    """A float inside a `formula`. Its operators emit instructions, and a Python number takes on its precision."""

    builder: ir.IRBuilder
    value: ir.Value
    width: int

    __add__, __sub__, __mul__, __truediv__ = _binary("fadd"), _binary("fsub"), _binary("fmul"), _binary("fdiv")
    __rsub__ = _binary("fsub", reflected=True)
    __lt__, __le__, __gt__, equals = _comparison("<"), _comparison("<="), _comparison(">"), _comparison("==")

    def __neg__(self) -> Real:
        return Real(self.builder, self.builder.fneg(self.value), self.width)

    def __abs__(self) -> Real:
        return self._apply("llvm.fabs")

    @property
    def info(self) -> np.finfo[Any]:
        return np.finfo(f"float{self.width}")

    @property
    def bias(self) -> int:
        return self.info.maxexp - 1

    @property
    def rounder(self) -> float:
        """Adding this drops the fraction of a small number, and leaves the nearest integer in the lowest bits."""
        return 1.5 * 2.0**self.info.nmant

    @property
    def bits(self) -> Bits:
        return Bits(self.builder, self.builder.bitcast(self.value, ir.IntType(self.width)), self.width)

    def like(self, other: Real | float) -> Real:
        return other if isinstance(other, Real) else Real(self.builder, self.value.type(float(other)), self.width)

    def muladd(self, factor: Real | float, term: Real | float) -> Real:
        return self._apply("llvm.fmuladd", factor, term)

    def sqrt(self) -> Real:
        return self._apply("llvm.sqrt")

    def trunc(self) -> Real:
        return self._apply("llvm.trunc")

    def in_width(self, width: int) -> Real:
        convert = self.builder.fpext if width > self.width else self.builder.fptrunc
        return Real(self.builder, convert(self.value, ir.FloatType() if width == 32 else ir.DoubleType()), width)

    def with_sign_of(self, other: Real) -> Real:
        return self._apply("llvm.copysign", other)

    def leading(self, count: int) -> Real:
        """The value, cut off after its first `count` significant bits."""
        return (self.bits & -(1 << (self.info.nmant + 1 - count))).as_real()

    def minus_multiple(self, n: Real, parts: Sequence[Real | float]) -> Real:
        """`self - n * sum(parts)`, one part at a time, so that cancellation exposes the digits of the later ones."""
        rest = self
        for part in parts:
            rest = n.muladd(-part, rest)
        return rest

    def clamp(self, low: float, high: float) -> Real:
        """Limit the value to [low, high]. NaN passes through."""
        raised = (self < low).select(low, self)
        return (raised > high).select(high, raised)

    def _apply(self, name: str, *others: Real | float) -> Real:
        operands = (self.like(x).value for x in (self, *others))
        return Real(self.builder, _call(self.builder, name, *operands), self.width)


@dataclass(frozen=True)
class Bits:
    """The bit pattern of a `Real`: an unsigned integer of the same width."""

    builder: ir.IRBuilder
    value: ir.Value
    width: int

    __add__, __sub__, __lshift__, __rshift__ = _binary("add"), _binary("sub"), _binary("shl"), _binary("lshr")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")

    @property
    def is_signed(self) -> Condition:
        return Condition(self.builder.icmp_signed("<", self.value, self.like(0).value), self.as_real())

    @property
    def is_odd(self) -> Condition:
        return (self << (self.width - 1)).is_signed

    def like(self, other: Bits | int) -> Bits:
        return other if isinstance(other, Bits) else Bits(self.builder, self.value.type(int(other)), self.width)

    def as_real(self) -> Real:
        float_type = ir.FloatType() if self.width == 32 else ir.DoubleType()
        return Real(self.builder, self.builder.bitcast(self.value, float_type), self.width)


@dataclass(frozen=True)
class Condition:
    """The outcome of a test on `subject`. A comparison with NaN is false."""

    value: ir.Value
    subject: Real

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a value. Use `condition.select(a, b)`.")

    def select(self, a: Real | float, b: Real | float) -> Real:
        x = self.subject
        return Real(x.builder, x.builder.select(self.value, x.like(a).value, x.like(b).value), x.width)


def horner(x: Real, coefficients: Sequence[Real | float]) -> Real:
    """The polynomial with these coefficients, constant term first."""
    if len(coefficients) > SINGLE_CHAIN_TERMS:
        # Even and odd halves run side by side. The first two terms stay out, as they set the rounding error.
        coefficients = [*coefficients[:2], horner(x * x, coefficients[2::2]), horner(x * x, coefficients[3::2])]
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.muladd(x, coefficient)
    return total


def _call(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    float_type = args[0].type
    signature = ir.FunctionType(float_type, [float_type] * len(args))
    return builder.call(builder.module.declare_intrinsic(name, [float_type], signature), args)
