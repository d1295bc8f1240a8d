"""Arithmetic, and the products that derivative rules are made of."""

import math
from collections.abc import Callable

import numpy as np

from nbdiff.core.graph import Var
from nbdiff.core.op import ops
from nbdiff.core.protocols import Check
from nbdiff.core.spec import DType, Spec, real_dtype
from nbdiff.core.tensor import Tensor, literal
from nbdiff.core.tracer import constant_of, producer
from nbdiff.kernels.matmul import matmul
from nbdiff.kernels.toolkit import complex_math
from nbdiff.kernels.toolkit.families import Elementwise, copy, elementwise, flat, floating
from nbdiff.kernels.toolkit.rule_helpers import cast, conj
from nbdiff.kernels.toolkit.scalar import Number, formula, kernel, like, select
from nbdiff.tuning import LIBM, SMALL_ARRAY_BYTES


def _divisor_check(is_nonzero: Callable[..., bool]) -> Check:
    return Check(kernel(is_nonzero), "iu", ZeroDivisionError, "integer division by zero")


NONZERO_DIVISOR = _divisor_check(lambda x, y: y != 0)


def _same(g: Tensor, *_: Tensor, **__: object) -> Tensor:
    return g


def _opposite(g: Tensor, *_: Tensor) -> Tensor:
    return -g


def _to_dtype(x: Spec, *, dtype: DType) -> tuple[list[DType], DType]:
    return [dtype], dtype


def _rewrite_cast(x: Tensor, *, dtype: DType) -> Tensor | complex | None:
    if x.spec.is_complex and dtype.kind != "c":
        return x != 0 if dtype.kind == "b" else cast(ops.real(x), dtype)
    if (value := constant_of(x)) is not None:
        with np.errstate(all="ignore"):
            return np.array(value, x.dtype).astype(dtype).item()
    if x.dtype == dtype:
        return None if x.spec.weak else x
    if dtype.kind != "c":
        return None
    re, im = (ops.real(x), ops.imag(x)) if x.spec.is_complex else (x, literal(0.0))
    return ops.pair(cast(re, real_dtype(dtype)), cast(im, real_dtype(dtype)))


astype = Elementwise(copy, _to_dtype, _same, name="astype", rewrite=_rewrite_cast)
astype.only_casts = astype.takes_complex = True


def _is_symbolic_zero(x: Tensor) -> bool:
    """A literal `+ 0.0` does not count: people write it to clear the sign of a zero."""
    source = producer(x, ops.broadcast_to)
    return not x.spec.weak and constant_of(source.operands[0] if source else x) == 0


def _added_onto(total: Tensor, x: Tensor, depth: int = 16) -> Tensor | None:
    """`total + x`, if x is a few sparse additions to zeros: they can go straight onto the total."""
    for op in ops.window_add, ops.scatter_add:
        if depth and (source := producer(x, op)):
            (base, *others), params = source
            start = total if _is_symbolic_zero(base) else _added_onto(total, base, depth - 1)
            return None if start is None else op(start, *others, **params)
    node = x.payload.node if type(x.payload) is Var and x.spec.nbytes > SMALL_ARRAY_BYTES else None
    return node.op.added_onto(total, node, node.outputs.index(x.payload)) if node else None


def _rewrite_add(x: Tensor, y: Tensor) -> Tensor | None:
    for a, b in (x, y), (y, x):
        if _is_symbolic_zero(b):
            return a
        if a.spec.matches(b.spec) and (sparse := _added_onto(a, b)) is not None:
            return sparse
        if source := producer(b, negative):
            return subtract(a, source.operands[0]) if b.spec.real_floating and not a.spec.is_complex else None
    return matmul.gram_sum(x, y)


@elementwise(np.add, _same, _same, commutes=True, rewrite=_rewrite_add, on_pairs=complex_math.add)
def add(x: Number, y: Number) -> Number:
    return x + y


@elementwise(np.subtract, _same, _opposite, on_pairs=complex_math.partwise("subtract"))
def subtract(x: Number, y: Number) -> Number:
    return x - y


def _rewrite_negative(x: Tensor) -> Tensor | None:
    return source.operands[0] if (source := producer(x, negative)) else None


@elementwise(np.negative, _opposite, rewrite=_rewrite_negative, on_pairs=complex_math.partwise("negative"))
def negative(x: Number) -> Number:
    return -x


@elementwise(np.positive, _same, rewrite=lambda x: x, on_pairs=complex_math.partwise("positive"))
def positive(x: Number) -> Number:
    return x


def _rewrite_multiply(x: Tensor, y: Tensor) -> Tensor | None:
    if x.spec.is_complex or y.spec.is_complex:  # even a factor of 1 can change the sign of a zero
        return None
    return y if constant_of(x) == 1 else x if constant_of(y) == 1 else None


_PRODUCT_RULES = (lambda g, out, x, y: chain(g, y)), (lambda g, out, x, y: chain(g, x))
_QUOTIENT_RULES = (lambda g, out, x, y: chain_divide(g, y)), (lambda g, out, x, y: -chain(chain_divide(g, y), out))


@elementwise(np.multiply, *_PRODUCT_RULES, commutes=True, rewrite=_rewrite_multiply, on_pairs=complex_math.multiply)
def multiply(x: Number, y: Number) -> Number:
    return x * y


def _is_ordinary(x: Tensor) -> bool:
    """Whether x is a constant that is far from zero and from infinity, even in float32."""
    return (value := constant_of(x)) is not None and 1e-30 < abs(value) < 1e30


def _rewrite_divide(x: Tensor, y: Tensor) -> Tensor | None:
    """The inverse of a power of two is exact."""
    if not (x.spec.real_floating and y.spec.weak and not y.spec.is_complex and _is_ordinary(y)):
        return None
    divisor = constant_of(y) or math.nan
    return x * (1 / divisor) if abs(math.frexp(divisor)[0]) == 0.5 else None


@elementwise(np.divide, *_QUOTIENT_RULES, cost=3, rewrite=_rewrite_divide, on_pairs=complex_math.divide)
def divide(x: float, y: float) -> float:
    return x / y


def _rewrite_chain(x: Tensor, y: Tensor) -> Tensor | float | None:
    if constant_of(x) == 0 or constant_of(y) == 0:
        return 0
    return x * y if _is_ordinary(x) or _is_ordinary(y) else None


@elementwise(floating, *_PRODUCT_RULES, commutes=True, rewrite=_rewrite_chain, cost=2, on_pairs=complex_math.chain)
def chain(x: float, y: float) -> float:
    """The product in the chain rule, in which a zero beats an infinite or NaN factor."""
    return select((x == like(x, 0)) | (y == like(y, 0)), like(x, 0), x * y)


_product_plus_zero = formula(lambda x, y: x.muladd(y, 0))  # a zero comes out positive
chain.short_cut = kernel(lambda x, y: _product_plus_zero(x, y))


def _rewrite_chain_divide(x: Tensor, y: Tensor) -> Tensor | float | None:
    return 0 if constant_of(x) == 0 else x / y if _is_ordinary(x) or _is_ordinary(y) else None


@elementwise(floating, *_QUOTIENT_RULES, rewrite=_rewrite_chain_divide, cost=4, on_pairs=complex_math.chain_divide)
def chain_divide(x: float, y: float) -> float:
    """`chain(x, 1 / y)`, with one rounding and no overflow on the way."""
    return select((x == like(x, 0)) | (abs(y) == like(y, math.inf)), like(x, 0), x / y)


@elementwise(np.square, lambda g, out, x: chain(g, x + x), on_pairs=lambda z: complex_math.multiply(z, z))
def square(x: Number) -> Number:
    return x * x


@elementwise(
    np.reciprocal,
    lambda g, out, x: -chain(g, out * out),
    cost=3,
    check=_divisor_check(lambda x: x != 0),
    on_pairs=complex_math.reciprocal,
)
def reciprocal(x: Number) -> Number:
    return like(x, 1) / x


@elementwise(np.sqrt, lambda g, out, x: chain_divide(g, out + out), cost=4, on_pairs=complex_math.sqrt)
def sqrt(x: float) -> float:
    return math.sqrt(x)


@kernel
def _wide_divmod(x: int, y: int) -> tuple[int, int]:
    """No processor divides vectors of integers. Two estimates in floats, each a little low, leave at most 1 to add."""
    one, differ = np.uint64(1), (x < 0) != (y < 0)
    rest, size = np.uint64(select(x < 0, like(x, -x), x)), np.uint64(select(y < 0, like(y, -y), y))
    inverse = (1 - 2.0**-50) / np.float64(select(size == 0, one, size))
    quotient = np.uint64(np.float64(rest) * inverse)
    rest -= quotient * size
    part = np.uint64(np.float64(rest) * inverse)
    quotient, rest = quotient + part, rest - part * size
    quotient += np.uint64(rest >= size)
    floor = like(x, select(differ, ~quotient + np.uint64((rest == 0) | (rest == size)), quotient))
    return floor, like(x, x - floor * y)


@kernel
def _divmod(x: Number, y: Number) -> tuple[Number, Number]:
    if isinstance(x, (np.float32, float)):
        rest = np.fmod(x, y)
        wraps = (rest != 0) & ((rest < 0) != (y < 0))
        quotient = np.rint((x - rest) / y) - like(x, wraps)
        exact = (y != 0) & (quotient != 0)
        rest = select(wraps, rest + y, np.copysign(rest, y))
        return select(exact, quotient, select(y == 0, x / y, np.copysign(quotient, x / y))), rest
    if isinstance(x, (np.int64, np.uint64)):
        return _wide_divmod(x, y)
    quotient = np.int64(np.floor(np.float64(x) / np.float64(select(y == 0, like(y, 1), y))))  # exact for 32 bits
    return like(x, quotient), like(x, x - quotient * y)


@elementwise(np.floor_divide, flat, flat, cost=LIBM, check=NONZERO_DIVISOR)
def floor_divide(x: Number, y: Number) -> Number:
    return _divmod(x, y)[0]


@elementwise(np.remainder, _same, lambda g, out, x, y: -chain(g, floor_divide(x, y)), cost=LIBM, check=NONZERO_DIVISOR)
def remainder(x: Number, y: Number) -> Number:
    return _divmod(x, y)[1]


@elementwise(np.absolute, lambda g, out, x: chain(g, sign(x)), on_pairs=lambda z: ops.hypot(*z), holomorphic=False)
def absolute(x: Number) -> Number:
    """The absolute value. Its slope at 0 is 0."""
    return abs(x)


def _sign_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """A complex sign turns with the part of a change that is across it. At 0 its slope is 0."""
    if not x.spec.is_complex:
        return flat(g)
    return chain(ops.imag(conj(out) * g), chain_divide(out * 1j, absolute(x)))


@elementwise(np.sign, _sign_rule, on_pairs=complex_math.sign, holomorphic=False)
def sign(x: Number) -> Number:
    zero = like(x, 0)
    return select(x > zero, like(x, 1), select(x < zero, like(x, -1), select(x == zero, zero, x)))


@elementwise(np.floor, flat)
def floor(x: Number) -> Number:
    return x if not isinstance(x, (np.float32, float)) else np.floor(x)


@elementwise(np.ceil, flat)
def ceil(x: Number) -> Number:
    return x if not isinstance(x, (np.float32, float)) else np.ceil(x)


@elementwise(np.trunc, flat)
def trunc(x: Number) -> Number:
    return x if not isinstance(x, (np.float32, float)) else np.trunc(x)


@elementwise(np.rint, flat, on_pairs=complex_math.partwise("rint"))
def rint(x: float) -> float:
    return np.rint(x)
