"""The four families of ops. Each supplies shapes, unbroadcasting, the forward-mode rule and batching."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypedDict, Unpack

import numpy as np

from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, ops
from nbdiff.core.protocols import Check, DTypes, ElementwiseOp, KernelOp, ReductionOp
from nbdiff.core.spec import FLOAT32, DType, Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import WEAK_INT, Tensor, TensorLike, literal, operand
from nbdiff.core.tracer import constant_of, producer, trace_optional
from nbdiff.kernels.toolkit.rule_helpers import (
    aligned,
    broadcast,
    cast,
    common_dtype,
    conform,
    filled,
    reshape,
    strong,
    total,
    unbroadcast,
    zeros,
)
from nbdiff.kernels.toolkit.scalar import Number, kernel
from nbdiff.runtime.abi import Dispatcher
from nbdiff.tuning import CHEAP, HEAVY

Rule = Callable[..., Tensor | None]
Rewrite = Callable[..., Tensor | float | None]  # the operands' result by a cheaper way, or its constant value
Promotion = Callable[..., tuple[Sequence[DType], DType]]
Cores = Callable[..., Sequence[Shape]]


class ElementwiseOptions(TypedDict, total=False):
    name: str
    cost: int
    commutes: bool
    rewrite: Rewrite
    check: Check


class OpaqueOptions(TypedDict, total=False):
    name: str
    cores: Cores
    multiple: bool
    jvp: Rule
    register: bool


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


class Elementwise(ElementwiseOp):
    """A scalar kernel, mapped over broadcast operands.

    `rules[i](g, out, *inputs, **params)` is `g` times the partial derivative by input `i`, or None if there is none.
    It serves both modes. `promotion` is a NumPy ufunc to follow, or `(*specs) -> (input dtypes, result dtype)`.
    """

    confines_nan = fusible = True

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
    ) -> None:
        super().__init__(name or kernel.__name__)
        self.kernel = kernel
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
        if len(specs) != len(self.rules):
            raise TypeError(f"{self.name}() takes {len(self.rules)} arrays but {len(specs)} were given")
        if params and self.ufunc:
            raise TypeError(f"nbdiff's {self.name}() takes no argument {next(iter(params))!r}")
        return DTypes(*self.promotion(*specs, **params))

    def check_for(self, dtypes: Sequence[DType]) -> Check | None:
        return self.check if self.check and dtypes[0].kind in self.check.kinds else None

    def infer(self, *specs: Spec, **params: object) -> Spec:
        return make_spec(broadcast_shapes(*(spec.shape for spec in specs)), self.dtypes(*specs, **params).result)

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return tuple(spec.has_derivative and rule is not None for spec, rule in zip(specs, self.rules))

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return flat not in self.rules and derivative_is_constant(plan, varies)

    def _partials(self, vectors: Gradients, out: Tensor, inputs: Sequence[Tensor], params: Params) -> Gradients:
        dtypes, _ = self.dtypes(*(x.spec for x in inputs), **params)
        inputs = [cast(x, dtype) for x, dtype in zip(inputs, dtypes)]
        return [
            None if vector is None or rule is None else rule(cast(vector, out.dtype), out, *inputs, **params)
            for vector, rule in zip(vectors, self.rules)
        ]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *inputs: Tensor, **params: object) -> Gradients:
        partials = self._partials([g if wanted else None for wanted in needed], out, inputs, params)
        return [None if part is None else unbroadcast(part, x.spec) for part, x in zip(partials, inputs)]

    def jvp(self, tangents: Gradients, out: Tensor, *inputs: Tensor, **params: object) -> Tensor | None:
        tangent = total(self._partials(tangents, out, inputs, params))
        return None if tangent is None else conform(tangent, out.spec)

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: object) -> Tensor:
        ndim = max(x.ndim - is_batched for x, is_batched in zip(inputs, batched))
        return self(*(aligned(x, is_batched, ndim) for x, is_batched in zip(inputs, batched)), **params)

    def simplify(self, specialised: bool, *inputs: Tensor, **params: object) -> Tensor | None:
        spec = self.infer(*(x.spec for x in inputs), **params)
        narrow = [source.operands[0] if (source := producer(x, ops.broadcast_to)) else x for x in inputs]
        if any(x is not y for x, y in zip(inputs, narrow)):  # compute first, broadcast afterwards
            return conform(self(*narrow, **params), spec)
        if self.rewrite and (simpler := self.rewrite(*inputs, **params)) is not None:
            return conform(simpler, spec) if isinstance(simpler, Tensor) else filled(spec, simpler)
        values = [constant_of(x) for x in inputs]
        if self.ufunc and self.cost < HEAVY and not self.check and None not in values:
            with np.errstate(all="ignore"):
                dtypes, _ = self.dtypes(*(x.spec for x in inputs))
                return filled(spec, self.ufunc(*(np.array(x).astype(t) for x, t in zip(values, dtypes))))
        return None


def _like_ufunc(ufunc: np.ufunc, *specs: Spec) -> tuple[Sequence[DType], DType]:
    strong = any(not spec.weak for spec in specs)
    python_types = {"f": float, "i": int, "u": int}
    given = [python_types.get(spec.dtype.kind, spec.dtype) if spec.weak and strong else spec.dtype for spec in specs]
    *inputs, result = (FLOAT32 if x == np.float16 else x for x in ufunc.resolve_dtypes((*given, None)))
    return inputs, result


def floating(*specs: Spec) -> tuple[Sequence[DType], DType]:
    """The promotion of a function of real numbers."""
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
    It gets `vector` and `out` in shapes that broadcast against `x`.
    """

    cannot_fail = confines_nan = fusible = True

    def __init__(
        self,
        name: str,
        kernel: Dispatcher,
        identity: Callable[[DType], float],
        rule: Callable[..., Tensor],
        wide: bool = False,
    ) -> None:
        super().__init__(name)
        self.kernel, self._identity, self.rule, self.wide, self.cost = kernel, identity, rule, wide, 1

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
        return [broadcast(self.rule(g, out, x, axes), x.shape)]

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
        return None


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


class Opaque(KernelOp):
    """A Numba kernel on whole arrays: `kernel(*inputs, *outputs, *integer parameters)`. It may raise.

    `shapes(*specs, **params)` gives the spec of the output, or a tuple of them if `multiple`.
    `cores(*extents)` gives the shapes that the kernel takes, as `lambda n, k: [(n, n), (n, k)]` does for a linear
    system; it gets the parameters too if it has keywords. The kernel and `shapes` see only those trailing axes, and
    the others broadcast. Without `cores`, they see all axes.
    `rules[i](g, out, *inputs, **params)` is the gradient of input `i`, or None if it has none; with several outputs,
    an entry of `g` may be None. The forward-mode rule is derived from these unless `jvp` gives it.
    """

    def __init__(
        self,
        kernel: Dispatcher,
        shapes: Callable[..., Any],
        *rules: Rule | None,
        name: str = "",
        cores: Cores | None = None,
        multiple: bool = False,
        jvp: Rule | None = None,
        register: bool = True,
    ) -> None:
        super().__init__(name or kernel.__name__, register)
        self.kernel, self.shapes, self.rules, self.cores = kernel, shapes, rules, cores
        self.multiple, self.forward_rule = multiple, jvp

    def core_shapes(self, extents: Sequence[int], params: Params) -> Sequence[Shape]:
        assert self.cores is not None
        return self.cores(*extents, **params if self.cores.__code__.co_kwonlyargcount else {})

    def free_axes(self, params: Params) -> list[tuple[int, int]]:
        """For each argument of `cores`, the first input and core axis that have it as their extent."""
        assert self.cores is not None
        marks = [-10 * (i + 1) for i in range(self.cores.__code__.co_argcount)]  # which no real extent can be
        shapes = self.core_shapes(marks, params)
        return [next((i, shape.index(mark)) for i, shape in enumerate(shapes) if mark in shape) for mark in marks]

    def core_ranks(self, specs: Sequence[Spec], params: Params) -> Sequence[int]:
        if self.cores is None:
            return [spec.ndim for spec in specs]
        return [len(shape) for shape in self.core_shapes([1] * self.cores.__code__.co_argcount, params)]

    def batch_shape(self, specs: Sequence[Spec], params: Params) -> Shape:
        ranks = self.core_ranks(specs, params)
        for spec, rank in zip(specs, ranks, strict=True):
            if spec.ndim < rank:
                raise ValueError(
                    f"{self.name} needs an array of at least {rank} dimensions, not one of shape {spec.shape}"
                )
        return broadcast_shapes(*(spec.shape[: spec.ndim - rank] for spec, rank in zip(specs, ranks)))

    def kernel_for(self, specs: Sequence[Spec]) -> Dispatcher:
        return self.kernel

    def integers(self, params: Params) -> list[int]:
        code = self.kernel.py_func.__code__
        return [int(params[name]) for name in code.co_varnames[: code.co_argcount] if name in params]

    def infer(self, *specs: Spec, **params: object) -> Spec | tuple[Spec, ...]:
        batch = self.batch_shape(specs, params)
        cores = [x.shape[x.ndim - rank :] for x, rank in zip(specs, self.core_ranks(specs, params))]
        results = self.shapes(*(make_spec(core, x.dtype) for core, x in zip(cores, specs)), **params)
        if self.cores and cores != [*self.core_shapes([cores[i][axis] for i, axis in self.free_axes(params)], params)]:
            raise ValueError(f"the shapes {[x.shape for x in specs]} do not fit together as operands of {self.name}")
        results = [make_spec(batch + x.shape, x.dtype) for x in (results if self.multiple else [results])]
        return tuple(results) if self.multiple else results[0]

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return tuple(spec.has_derivative and rule is not None for spec, rule in zip(specs, self.rules, strict=True))

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return derivative_is_constant(plan, varies)

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: object) -> Gradients:
        found = [
            rule(g, out, *inputs, **params) if wanted and rule else None for wanted, rule in zip(needed, self.rules)
        ]
        return [None if part is None else unbroadcast(part, x.spec) for part, x in zip(found, inputs)]

    def jvp(self, tangents: Gradients, out: Any, *inputs: Tensor, **params: object) -> Any:
        return self.forward_rule(tangents, out, *inputs, **params) if self.forward_rule else NotImplemented

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: object) -> Any:
        if self.cores is None:
            return NotImplemented
        ranks = self.core_ranks([x.spec for x in inputs], params)
        lead = max(x.ndim - is_batched - rank for x, is_batched, rank in zip(inputs, batched, ranks))
        return self(*(aligned(x, b, lead + rank) for x, b, rank in zip(inputs, batched, ranks)), **params)


def opaque(
    shapes: Callable[..., object], *rules: Rule | None, **options: Unpack[OpaqueOptions]
) -> Callable[[Callable[..., None]], Opaque]:
    """Define an opaque op from the decorated array function, which Numba compiles."""
    return lambda function: Opaque(kernel(function), shapes, *rules, **options)
