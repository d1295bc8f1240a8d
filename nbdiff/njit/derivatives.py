"""The kernels of a user's `@njit` function as ops, each with the others as its derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from numba import types

from nbdiff.autodiff.derived import or_zeros
from nbdiff.core.masks import mask_of, spread
from nbdiff.core.op import Gradients, Mask, Plan, ops
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import cast, filled, total
from nbdiff.njit.kernels import ARGUMENTS, MODES, RESULTS, Kernels
from nbdiff.njit.user_ops import Foreign


def _sum(*lists: Gradients) -> Gradients:
    return [total(terms) for terms in zip(*lists)]


def _any(vectors: Gradients) -> bool:
    return any(mask_of(vectors))


class Derivatives:
    """The function for arguments and results of known shapes, and the products with its derivatives."""

    def __init__(self, kernels: Kernels, arguments: Sequence[Spec], results: Sequence[Spec]) -> None:
        self.kernels, self.arguments, self.results = kernels, [spec.dense for spec in arguments], results
        self.op = functools.cache(lambda mode, active: _Op(self, mode, active))

    def _of_results(self, vectors: Gradients) -> list[Tensor]:
        return or_zeros(vectors, self.results, self.kernels.has_derivative)

    def pull(self, x: Sequence[Tensor], needed: Mask, cotangents: Gradients) -> Gradients:
        if not (any(needed) and _any(cotangents)):
            return [None] * len(x)
        return spread(needed, self.op("reverse", needed)(*x, *self._of_results(cotangents))[len(self.results) :])

    def push(self, x: Sequence[Tensor], tangents: Gradients) -> tuple[Sequence[Tensor], Gradients]:
        if not _any(tangents):
            return (), [None] * len(self.results)
        found = self.op("forward", mask_of(tangents))(*x, *or_zeros(tangents, self.arguments, mask_of(tangents)))
        return found[: len(self.results)], spread(self.kernels.has_derivative, found[len(self.results) :])

    def hvp(
        self, x: Sequence[Tensor], needed: Mask, cotangents: Gradients, tangents: Gradients
    ) -> tuple[Gradients, Gradients]:
        """The results' tangents, and the Hessian of `cotangents . results` times the tangents."""
        if not (_any(tangents) and _any(cotangents)):
            return self.push(x, tangents)[1], [None] * len(x)
        active, count = tuple(map(any, zip(needed, mask_of(tangents)))), len(self.results)
        vectors = *or_zeros(tangents, self.arguments, active), *self._of_results(cotangents)
        found = self.op("reverse of forward", active)(*x, *vectors)[count:]
        products = spread(active, found[sum(self.kernels.has_derivative) :])
        return spread(self.kernels.has_derivative, found), [
            h if wanted else None for h, wanted in zip(products, needed)
        ]

    def second_jvp(self, x: Sequence[Tensor], first: Gradients, second: Gradients) -> Gradients:
        """The results' second derivative along two directions."""
        if not _any(second):
            return [None] * len(self.results)
        active = tuple(map(any, zip(mask_of(first), mask_of(second))))
        vectors = *or_zeros(first, self.arguments, active), *or_zeros(second, self.arguments, active)
        return spread(
            self.kernels.has_derivative, self.op("forward of forward", active)(*x, *vectors)[len(self.results) :]
        )


class _Op(Foreign):
    """One of the kernels in `MODES`. Each gives the function's results first."""

    def __init__(self, call: Derivatives, mode: str, active: Mask) -> None:
        self.call, self.mode, self.active = call, mode, active
        sides = {
            ARGUMENTS: [*compress(call.arguments, active)],
            RESULTS: [*compress(call.results, call.kernels.has_derivative)],
        }
        self.results = (*call.results, *(spec for side in MODES[mode].gives for spec in sides[side]))
        super().__init__(
            call.kernels.function, lambda *_: self.results, name=call.kernels.name, multiple=True, register=False
        )

    def address(self, specs: Sequence[Spec], argument_types: tuple[types.Type, ...], load: Callable[..., int]) -> int:
        return self.call.kernels.address(self.mode, self.active)

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        count = len(plan.specs)
        gradients = range(count + len(self.call.results), count + len(plan.results)) if self.mode == "gradient" else ()
        return [*range(count), *gradients]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """One run gives a real scalar together with its gradient, so that the backward pass has only to scale it."""
        if self.mode != "value" or self.call.kernels.ranks[:1] != [0] or not self.call.results[0].real_floating:
            return plan
        return Plan(self.call.op("gradient", tracked), plan.specs, {})

    def _split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Gradients]:
        """The arguments, and the vectors that this kernel was given with one entry per argument or result."""
        count, call = len(self.call.arguments), self.call
        if MODES[self.mode].order == 2:
            raise self.no_derivative(" beyond the second, as it is an @njit function")
        mask = self.active if self.mode == "forward" else call.kernels.has_derivative
        return operands[:count], spread(mask, operands[count:]) if operands[count:] else [None] * len(call.results)

    def _cotangents(self, given: Gradients) -> Gradients:
        return [filled(self.call.results[0], 1), *given[1:]] if self.mode == "gradient" else given

    def vjp(self, needed: Mask, g: Gradients, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        call, (x, given), count = self.call, self._split(operands), len(self.call.results)
        wanted, of_vectors = needed[: len(x)], needed[len(x) :]
        if self.mode == "gradient" and not _any(g[1:]) and all(compress(self.active, wanted)):
            gradients = spread(self.active, out[count:])
            return [
                cast(ops.chain(g[0], y), y.dtype) if want and y is not None else None
                for y, want in zip(gradients, wanted)
            ]
        direct = call.pull(x, wanted, g[:count])
        if not _any(g[count:]):
            return [*direct, *[None] * len(of_vectors)]
        if self.mode == "forward":
            cotangents = spread(call.kernels.has_derivative, g[count:])
            products = call.hvp(x, wanted, cotangents, given)[1] if any(wanted) else [None] * len(x)
            vectors = compress(call.pull(x, tuple(map(bool, spread(self.active, of_vectors))), cotangents), self.active)
            return [*_sum(direct, products), *vectors]
        tangents = spread(self.active, g[count:])
        pushed, products = call.hvp(x, wanted, self._cotangents(given) if any(wanted) else [None] * count, tangents)
        vectors = compress(pushed, call.kernels.has_derivative)
        return [*_sum(direct, products), *(vector if want else None for want, vector in zip(of_vectors, vectors))]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> Any:
        return self.call.push(operands, tangents) if self.mode == "value" else None

    def jvp(self, tangents: Gradients, out: Any, *operands: Tensor, **params: Any) -> Any:
        call, (x, given), (of_x, of_given) = self.call, self._split(operands), self._split(tangents)
        if self.mode == "forward":
            second = _sum(call.second_jvp(x, given, of_x), call.push(x, of_given)[1])
            return (*call.push(x, of_x)[1], *compress(second, call.kernels.has_derivative))
        pushed, products = call.hvp(x, self.active, self._cotangents(given), of_x)
        return (*pushed, *compress(_sum(products, call.pull(x, self.active, of_given)), self.active))
