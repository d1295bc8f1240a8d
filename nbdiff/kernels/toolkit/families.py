"""Elementwise ops, reductions and linear ops. Each family supplies shapes, tangents and batching."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, TypedDict, Unpack

import numpy as np

from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, ops
from nbdiff.core.protocols import Check, DTypes, ElementwiseOp, ReductionOp
from nbdiff.core.spec import FLOAT32, DType, Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import WEAK_INT, Tensor, TensorLike, literal, operand
from nbdiff.core.tracer import constant_of, producer, trace_optional
from nbdiff.kernels.toolkit.complex_math import Formula, Pair
from nbdiff.kernels.toolkit.rule_helpers import (
    aligned,
    broadcast,
    cast,
    common_dtype,
    conform,
    conj,
    filled,
    projected,
    reshape,
    strong,
    total,
    transposing,
    unbroadcast,
    zeros,
)
from nbdiff.kernels.toolkit.scalar import Number, kernel
from nbdiff.runtime.abi import Dispatcher
from nbdiff.tuning import CHEAP, HEAVY

Rule = Callable[..., Tensor | None]
Rewrite = Callable[..., Tensor | complex | None]  # the operands' result by a cheaper way, or its constant value
Promotion = Callable[..., tuple[Sequence[DType], DType]]


class ElementwiseOptions(TypedDict, total=False):
    name: str
    cost: int
    commutes: bool
    rewrite: Rewrite
    check: Check
    on_pairs: Formula
    holomorphic: bool


def flat(g: Tensor, *_: Tensor, **__: object) -> Tensor:
    """The rule of a function that is constant between its jumps."""
    return zeros(g.spec)


def derivative_is_constant(plan: Plan, varies: Mask) -> bool:
    """Whether an op's backward rule for the operands that vary reads neither those nor a result. Then it is linear."""
    op, count = plan.op, len(plan.results)
    needed = tuple(map(operator.and_, varies, plan.differentiable))

    def rule(*values: Tensor) -> Gradients:
        g, out, operands = values[:count], values[count : 2 * count], values[2 * count :]
        return op.vjp(needed, plan.pack(g), plan.pack(out), *operands, **plan.params)

    graph, _ = trace_optional(rule, [*plan.results, *plan.results, *plan.specs])
    return graph.used.isdisjoint(compress(graph.inputs[count:], [*[True] * count, *varies]))


def check_real(op: Op, takes_complex: bool, specs: Sequence[Spec]) -> None:
    if not takes_complex and any(spec.is_complex for spec in specs):
        raise TypeError(f"{op.name} takes real numbers, not complex ones")


class Elementwise(ElementwiseOp):
    """A scalar kernel, mapped over broadcast operands.

    `rules[i](g, out, *inputs, **params)` is `g` times the partial derivative by input `i`, or None if there is none.
    It serves both modes. `promotion` is a NumPy ufunc to follow, or `(*specs) -> (input dtypes, result dtype)`.

    It takes complex numbers if `on_pairs` gives its formula in their parts. Unless it is then `holomorphic`, its rules
    give gradients only, and tangents come from transposing them.
    """

    confines_nan = fusible = is_holomorphic = True
    takes_complex = False

    def __init__(
        self,
        kernel: Dispatcher,
        promotion: np.ufunc | Promotion,
        *rules: Rule | None,
        name: str = "",
        cost: int = 1,
        commutes: bool = False,
        rewrite: Rewrite | None = None,
        check: Check | None = None,
        on_pairs: Formula | None = None,
        holomorphic: bool = True,
        register: bool = True,
    ) -> None:
        super().__init__(name or kernel.__name__, register)
        self.kernel, self.on_pairs = kernel, on_pairs
        self._promotions: dict[Hashable, DTypes] = {}
        if on_pairs:
            self.takes_complex, self.is_holomorphic = True, holomorphic
        self.ufunc = promotion if isinstance(promotion, np.ufunc) and promotion.__name__ == self.name else None
        self.promotion = functools.partial(_like_ufunc, promotion) if isinstance(promotion, np.ufunc) else promotion
        self.rules, self.cost, self.commutes, self.rewrite, self.check = rules, cost, commutes, rewrite, check
        self.cannot_fail, self.cheap = check is None, cost <= CHEAP
        self.__doc__ = kernel.__doc__ or (f"Elementwise, as `{self.name}` in NumPy or SciPy." if self.ufunc else None)

    def admit(self, operands: Sequence[TensorLike]) -> tuple[Tensor, ...]:
        admitted = tuple([operand(x, borrow=True) for x in operands])
        for position, x in enumerate(operands):
            if type(x) is int and not 0 <= x <= 127:
                dtypes, result = self.dtypes(*(WEAK_INT if i == position else y.spec for i, y in enumerate(admitted)))
                if result.kind in "iu":
                    if not all(y.spec.weak for y in admitted) or admitted[position].spec is WEAK_INT:
                        np.array(x, result)  # raises OverflowError, as NumPy does
                elif dtypes[0].kind in "iu" and not np.iinfo(dtypes[0]).min <= x <= np.iinfo(dtypes[0]).max:
                    # A comparison, which must not wrap. A number past 64 bits is beyond any that it meets.
                    far = literal(math.copysign(math.inf, x)) if (own := admitted[position]).spec.real_floating else own
                    return tuple(map(strong, (*admitted[:position], far, *admitted[position + 1 :])))
        return admitted

    def dtypes(self, *specs: Spec, **params: object) -> DTypes:
        key = *[(x.dtype, x.weak) for x in specs], *params.items()
        return self._promotions.get(key) or self._promotions.setdefault(key, self._promote(specs, params))

    def _promote(self, specs: Sequence[Spec], params: Params) -> DTypes:
        if len(specs) != len(self.rules):
            raise TypeError(f"{self.name}() takes {len(self.rules)} arrays but {len(specs)} were given")
        if params and self.ufunc:
            raise TypeError(f"nbdiff's {self.name}() takes no argument {next(iter(params))!r}")
        check_real(self, self.takes_complex, specs)
        return DTypes(*self.promotion(*specs, **params))

    def check_for(self, dtypes: Sequence[DType]) -> Check | None:
        return self.check if self.check and dtypes[0].kind in self.check.kinds else None

    def infer(self, *specs: Spec, **params: object) -> Spec:
        return make_spec(broadcast_shapes(*(spec.shape for spec in specs)), self.dtypes(*specs, **params).result)

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return tuple(spec.has_derivative and rule is not None for spec, rule in zip(specs, self.rules))

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return flat not in self.rules and self.ufunc is not np.sign and derivative_is_constant(plan, varies)

    def _partials(self, out: Tensor, inputs: Sequence[Tensor], params: Params) -> list[Rule]:
        """For each input, its rule as a function of the vector alone."""
        dtypes, _ = self.dtypes(*(x.spec for x in inputs), **params)
        inputs = [projected(x, dtype) for x, dtype in zip(inputs, dtypes)]
        return [
            lambda g, rule=rule: rule and rule(projected(g, out.dtype), out, *inputs, **params) for rule in self.rules
        ]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *inputs: Tensor, **params: object) -> Gradients:
        apply = transposing if self.is_holomorphic else operator.call
        found = [
            apply(rule, g) if wanted else None for wanted, rule in zip(needed, self._partials(out, inputs, params))
        ]
        return [None if part is None else unbroadcast(part, x.spec) for part, x in zip(found, inputs)]

    def jvp(self, tangents: Gradients, out: Tensor, *inputs: Tensor, **params: object) -> Any:
        if not self.is_holomorphic and any(x.spec.is_complex for x in (out, *inputs)):
            return NotImplemented
        tangent = total(rule(t) for t, rule in zip(tangents, self._partials(out, inputs, params)) if t is not None)
        return None if tangent is None else conform(tangent, out.spec)

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: object) -> Tensor:
        ndim = max(x.ndim - is_batched for x, is_batched in zip(inputs, batched))
        return self(*(aligned(x, is_batched, ndim) for x, is_batched in zip(inputs, batched)), **params)

    def simplify(self, specialised: bool, *inputs: Tensor, **params: object) -> Tensor | None:
        spec = self.plan(inputs, params).results[0]
        narrow = [source.operands[0] if (source := producer(x, ops.broadcast_to)) else x for x in inputs]
        if any(map(operator.is_not, inputs, narrow)):  # compute first, broadcast afterwards
            return conform(self(*narrow, **params), spec)
        if self.rewrite and (simpler := self.rewrite(*inputs, **params)) is not None:
            return conform(simpler, spec) if isinstance(simpler, Tensor) else filled(spec, simpler)
        values, (dtypes, _) = list(map(constant_of, inputs)), self.dtypes(*[x.spec for x in inputs], **params)
        if self.ufunc and self.cost < HEAVY and not self.check and None not in values:
            with np.errstate(all="ignore"):
                return filled(spec, self.ufunc(*(np.array(x).astype(t) for x, t in zip(values, dtypes))))
        if self.on_pairs and any(x.spec.is_complex for x in inputs):
            promoted = list(map(cast, inputs, dtypes))
            if not any(x.spec.is_complex for x in promoted):  # as a condition is not
                return self(*promoted, **params)
            result = self.on_pairs(*map(in_parts, promoted), **params)
            return conform(ops.pair(*result) if isinstance(result, Pair) else result, spec)
        return None


def in_parts(x: Tensor) -> Any:
    return Pair(ops.real(x), ops.imag(x)) if x.spec.is_complex else x


def _like_ufunc(ufunc: np.ufunc, *specs: Spec) -> tuple[Sequence[DType], DType]:
    strong = any(not spec.weak for spec in specs)
    python_types = {"c": complex, "f": float, "i": int, "u": int}
    given = [python_types.get(spec.dtype.kind, spec.dtype) if spec.weak and strong else spec.dtype for spec in specs]
    *inputs, result = (FLOAT32 if x == np.float16 else x for x in ufunc.resolve_dtypes((*given, None)))
    return inputs, result


def floating(*specs: Spec) -> tuple[Sequence[DType], DType]:
    """The promotion of a function that has no use for integers."""
    dtype = np.promote_types(common_dtype(*specs), FLOAT32)
    return [dtype] * len(specs), dtype


def elementwise(
    promotion: np.ufunc | Promotion, *rules: Rule | None, **options: Unpack[ElementwiseOptions]
) -> Callable[[Callable[..., object]], Elementwise]:
    """Define an elementwise op from the decorated scalar function, which Numba compiles."""
    return lambda function: Elementwise(kernel(function), promotion, *rules, **options)


class Reduction(ReductionOp):
    """An associative scalar kernel, folded over `axes`.

    `rule(vector, out, x, axes)` is `vector` times the derivative of the result by each element.
    It gets `vector` and `out` in shapes that broadcast against `x`. `of_complex(x, axes)` is the result in other ops.
    """

    cannot_fail = confines_nan = fusible = True

    def __init__(
        self,
        name: str,
        kernel: Dispatcher,
        identity: Callable[[DType], float],
        rule: Callable[..., Tensor],
        of_complex: Callable[[Tensor, Shape], Tensor],
        wide: bool = False,
        register: bool = True,
    ) -> None:
        super().__init__(name, register)
        self.kernel, self._identity, self.rule, self.wide, self.cost = kernel, identity, rule, wide, 1
        self.of_complex = of_complex

    def identity(self, dtype: DType) -> float:
        return self._identity(dtype)

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return derivative_is_constant(plan, varies)

    def accumulator(self, dtype: DType) -> DType:
        """Adding float32 in float64 is more accurate than pairwise summation, in any order."""
        return np.dtype("f8") if self.wide and dtype.kind == "f" else dtype

    def infer(self, x: Spec, *, axes: Shape, keepdims: bool, dtype: DType | None = None) -> Spec:
        """Integers may name a wider `dtype`, which saves a converted copy."""
        shape = _kept(x.shape, axes) if keepdims else tuple(n for i, n in enumerate(x.shape) if i not in axes)
        return make_spec(shape, x.dtype if dtype is None else dtype)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, axes: Shape, keepdims: bool) -> Gradients:
        kept = _kept(x.shape, axes)
        if axes != tuple(range(len(axes))):  # leading axes broadcast as they are
            g, out = reshape(g, kept), reshape(out, kept)
        return [broadcast(conj(self.rule(conj(g), out, x, axes)), x.shape)]

    def jvp(self, tangents: Gradients, out: Tensor, x: Tensor, *, axes: Shape, keepdims: bool) -> Tensor:
        return ops.sum(
            self.rule(tangents[0], reshape(out, _kept(x.shape, axes)), x, axes), axes=axes, keepdims=keepdims
        )

    def batch(self, size: int, batched: Mask, x: Tensor, *, axes: Shape, **params: object) -> Tensor:
        return self(x, axes=tuple(axis + 1 for axis in axes), **params)

    def simplify(
        self, specialised: bool, x: Tensor, *, axes: Shape, keepdims: bool, dtype: DType | None = None
    ) -> Tensor | None:
        out = self.infer(x.spec, axes=axes, keepdims=keepdims, dtype=dtype)
        if specialised and all(x.shape[axis] == 1 for axis in axes):
            return reshape(cast(x, out.dtype), out.shape)
        return reshape(self.of_complex(x, axes), out.shape) if x.spec.is_complex else None


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


@kernel
def copy(x: Number) -> Number:
    return x


class Linear(Op):
    """An op that moves or adds elements. It is linear in its first `linear` operands; any others are indices.

    So it is its own forward-mode rule, and its `vjp` reads nothing but the indices.
    """

    linear: int | None = None  # all of them

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return True  # indices have no derivative, so they never vary

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int] | None:
        return () if self.eager_vjp else None

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Any, **params: Any) -> Tensor | None:
        count = self.linear or len(operands)
        filled_in = [zeros(x.spec) if tangent is None else tangent for tangent, x in zip(tangents[:count], operands)]
        return self(*filled_in, *operands[count:], **params)
