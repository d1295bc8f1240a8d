"""Expressions that are smooth although a step of them is not, such as `sqrt(s) ** 2` at 0 or `log(1 + exp(x))` at 800.

The chain rule meets zero times infinity there. So while a recorder is open, the first step notes where its result came
from. If the last step then completes a known form, the value stays as written and the derivative comes from a smooth
twin. The note is on the handle, so a write drops it. Indexing, reshaping and transposing hand it on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeVar

from nbdiff.core.aliasing import Origin, origin_of, set_origin
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import Gradients, Mask, Op, Plan, ops
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, is_concrete, snapshot
from nbdiff.kernels import arithmetic, indexing, powers, slicing, transcendental, views
from nbdiff.kernels.toolkit.rule_helpers import cast, conform, squared_size

Form = TypeVar("Form", bound=Origin)
_MAX_FACTORS = 4


class Smoothed(views.Reassigned):
    """Operand 0, with the derivative of operand 1. With `as_written` it has its own, for whoever asks about a step."""

    has_twin = True

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return (True, False) if params.get("as_written") else (False, True)

    def infer(self, value: Spec, twin: Spec, as_written: bool = False) -> Spec:
        return value.dense

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor, **params: object) -> Gradients:
        return [g if wanted else None for wanted in needed]


class SmoothedSoftplus(Smoothed):
    """The twin is `log(1 + exp(x))`, and operand 1 is only `x`. Eager code would compute the twin's value in vain."""

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return False

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor, **params: object) -> Gradients:
        return [g if needed[0] else None, arithmetic.chain(g, ops.sigmoid(operands[1])) if needed[1] else None]

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Tensor) -> Tensor | None:
        return None if tangents[1] is None else arithmetic.chain(tangents[1], ops.sigmoid(operands[1]))


smoothed, smoothed_softplus = Smoothed("smoothed"), SmoothedSoftplus("smoothed_softplus", register=False)
smoothed_softplus.is_unique = True


class _Form(Origin):
    def twin(self) -> Tensor:
        """The square of a root, or the logarithm of any other form."""
        raise NotImplementedError

    @cached_property
    def shared_twin(self) -> Tensor:
        """So that a loop over the elements computes it once."""
        return self.twin()


@dataclass
class _Root(_Form):
    """A square root, multiplied or divided by some factors."""

    square: Callable[[], Tensor]
    factors: Sequence[tuple[Op, Tensor]] = ()

    def twin(self) -> Tensor:
        return _product(self, self)


@dataclass
class _Exponential(_Form):
    """`exp(x)`, or with `plus_one`, `1 + exp(x)`."""

    x: Tensor
    plus_one: bool = False

    def twin(self) -> Tensor:
        return ops.logaddexp(self.x, 0.0) if self.plus_one else self.x


@dataclass
class _Logistic(_Form):
    """`sigmoid(sign * x)`."""

    x: Tensor
    sign: int

    def twin(self) -> Tensor:
        return -ops.logaddexp(-self.x if self.sign > 0 else self.x, 0.0)


@dataclass
class KnownLogarithm(_Form):
    logarithm: Callable[[], Tensor]

    def twin(self) -> Tensor:
        return self.logarithm()


def _form(x: Tensor, kind: type[Form]) -> Form | None:
    return origin if isinstance(origin := origin_of(x), kind) else None


def _is_one(x: Tensor) -> bool:
    return x.spec.weak and is_concrete(x) and x.payload == 1


def _with_twin(value: Tensor, twin: Tensor) -> Tensor:
    return smoothed(value, conform(twin, value.spec))


def _kept(x: Tensor, result: Tensor) -> Tensor:
    return snapshot(x) if x.spec.dtype is result.spec.dtype else cast(x, result.dtype)


# Squares


def _after_sqrt(result: Tensor, x: Tensor) -> Tensor:
    return set_origin(result, _Root(partial(cast, snapshot(x), result.dtype)))


def _after_length(result: Tensor, *sides: Tensor) -> Tensor:
    return set_origin(
        result, _Root(partial(_sum_of_squares, [snapshot(x) if x.spec.is_complex else _kept(x, result) for x in sides]))
    )


def _sum_of_squares(sides: Sequence[Tensor]) -> Tensor:
    return reduce(ops.add, map(squared_size, sides))


def _product(first: _Root, second: _Root) -> Tensor:
    """Of two multiples of one root."""
    product = first.square()
    for op, factor in (*first.factors, *second.factors):
        product = op(product, factor)
    return product


def _scaled(result: Tensor, root: _Root | None, op: Op, factor: Tensor) -> Tensor:
    if root is None or len(root.factors) >= _MAX_FACTORS:
        return result
    return set_origin(result, _Root(root.square, (*root.factors, (op, snapshot(factor)))))


def _after_square(result: Tensor, x: Tensor, exponent: float = 2) -> Tensor:
    if exponent <= 0 or exponent % 2 or not (root := _form(x, _Root)):
        return result
    square = root.twin()
    return _with_twin(result, square if exponent == 2 else ops.constant_power(square, exponent=exponent / 2))


def _after_power(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    is_known = y.spec.weak and is_concrete(y) and not y.spec.is_complex
    return _after_square(result, x, y.payload.item()) if is_known else result


def _after_multiply(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    first, second = _form(x, _Root), _form(y, _Root)
    if first and second and first.square is second.square:
        return _with_twin(result, _product(first, second))
    return _scaled(result, first or second, ops.multiply, y if first else x)


# Logarithms


def _after_add(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    for one, other in (x, y), (y, x):
        if _is_one(one) and (power := _form(other, _Exponential)) and not power.plus_one:
            return set_origin(result, _Exponential(power.x, plus_one=True))
    return result


def _after_subtract(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    logistic = _form(y, _Logistic)
    return set_origin(result, _Logistic(logistic.x, -logistic.sign)) if logistic and _is_one(x) else result


def _after_reciprocal(result: Tensor, x: Tensor) -> Tensor:
    power = _form(x, _Exponential)
    return set_origin(result, _Logistic(power.x, -1)) if power and power.plus_one else result


def _after_divide(result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    above, below = _form(x, _Exponential), _form(y, _Exponential)
    if above and below and above.x is below.x and below.plus_one and not above.plus_one:
        return set_origin(result, _Logistic(above.x, 1))
    if above and not above.plus_one:  # as in a softmax that is written out
        exponent, divisor = above.x, _kept(y, result)
        return set_origin(result, KnownLogarithm(lambda: exponent - ops.log(divisor)))
    return _after_reciprocal(result, y) if _is_one(x) else _scaled(result, _form(x, _Root), ops.divide, y)


def _after_log(result: Tensor, x: Tensor, base: float = math.e) -> Tensor:
    if not isinstance(form := origin_of(x), _Form) or isinstance(form, _Root):
        return result
    if isinstance(form, _Exponential) and form.plus_one and base == math.e:
        return smoothed_softplus(result, form.x)
    return _with_twin(result, form.twin() if base == math.e else form.twin() / math.log(base))


def _after_log1p(result: Tensor, x: Tensor) -> Tensor:
    power = _form(x, _Exponential)
    return smoothed_softplus(result, power.x) if power and not power.plus_one else result


# Parts


def _after_part(op: Op, result: Tensor, x: Tensor, *indices: Tensor, **params: object) -> Tensor:
    if not isinstance(form := origin_of(x), _Form):
        return result
    spec, kept = x.spec, [snapshot(index) for index in indices]
    twin = lambda: op(conform(form.shared_twin, spec), *kept, **params)
    return set_origin(result, _Root(twin) if isinstance(form, _Root) else KnownLogarithm(twin))


for _op in indexing.gather, slicing.window, views.reshape, views.transpose:
    _op.follow = partial(_after_part, _op)
arithmetic.sqrt.follow = _after_sqrt
arithmetic.absolute.follow = transcendental.hypot.follow = _after_length
arithmetic.square.follow = powers.constant_power.follow = _after_square
powers.power.follow = _after_power
arithmetic.add.follow, arithmetic.subtract.follow = _after_add, _after_subtract
arithmetic.multiply.follow, arithmetic.divide.follow = _after_multiply, _after_divide
arithmetic.reciprocal.follow = _after_reciprocal
transcendental.exp.follow = lambda result, x: set_origin(result, _Exponential(_kept(x, result)))
transcendental.sigmoid.follow = lambda result, x: set_origin(result, _Logistic(_kept(x, result), 1))
transcendental.log.follow, transcendental.log1p.follow = _after_log, _after_log1p
transcendental.log2.follow, transcendental.log10.follow = partial(_after_log, base=2), partial(_after_log, base=10)
for _first in arithmetic.sqrt, arithmetic.absolute, transcendental.hypot, transcendental.exp, transcendental.sigmoid:
    _first.starts_form = True
