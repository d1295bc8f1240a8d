"""The four families of ops. Each supplies shapes, unbroadcasting, the forward-mode rule and batching."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import Gradients, Mask, Op, Plan, ops
from nbdiff.core.spec import FLOAT32, DType, Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.tracer import constant_of, made_by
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
from nbdiff.kernels.toolkit.scalar import kernel

Rule = Callable[..., Any]
HEAVY = 16  # the cost of a transcendental function, in vector instructions


def flat(g: Tensor, *_: Any, **__: Any) -> Tensor:
    """The rule of a function that is constant between its jumps."""
    return zeros(g._spec)


class Elementwise(Op):
    """A scalar kernel, mapped over broadcast operands.

    `rules[i](g, out, *inputs, **params)` is `g` times the partial derivative by input `i`, or None if there is none.
    It serves both modes. `promotion` is a NumPy ufunc to follow, or `(*specs) -> (input dtypes, result dtype)`.
    """

    lowering = "elementwise"

    def __init__(
        self,
        forward: Any,
        promotion: Any,
        *rules: Rule | None,
        name: str = "",
        cost: int = 1,
        commutes: bool = False,
        rewrite: Rule | None = None,
        check: Check | None = None,
    ) -> None:
        super().__init__(name or forward.__name__, forward)
        self.ufunc = promotion if isinstance(promotion, np.ufunc) and promotion.__name__ == self.name else None
        self.promotion = functools.partial(_like_ufunc, promotion) if isinstance(promotion, np.ufunc) else promotion
        self.rules, self.cost, self.commutes, self.rewrite, self.check = rules, cost, commutes, rewrite, check
        self.fallible = check is not None
        self.__doc__ = forward.__doc__ or (f"Elementwise, as `{self.name}` in NumPy or SciPy." if self.ufunc else None)

    def admit(self, operands: Sequence[Any]) -> tuple[Tensor, ...]:
        admitted = tuple([operand(x, borrow=True) for x in operands])
        for x in operands:
            if type(x) is int and not 0 <= x <= 127:
                dtypes, result = self.signature(*(y._spec for y in admitted))
                if result.kind in "iu":
                    np.array(x, result)  # raises OverflowError, as NumPy does
                elif dtypes[0].kind in "iu" and dtypes[0].itemsize < 8:  # a comparison, which must not wrap
                    return tuple(strong(y) for y in admitted)
        return admitted

    def signature(self, *specs: Spec, **params: Any) -> tuple[Sequence[DType], DType]:
        if len(specs) != len(self.rules):
            raise TypeError(f"{self.name}() takes {len(self.rules)} arrays but {len(specs)} were given")
        if params and self.ufunc:
            raise TypeError(f"nbdiff's {self.name}() takes no argument {next(iter(params))!r}")
        return self.promotion(*specs, **params)

    def check_for(self, dtypes: Sequence[DType]) -> Check | None:
        return self.check if self.check and dtypes[0].kind in self.check.kinds else None

    def infer(self, *specs: Spec, **params: Any) -> Spec:
        return make_spec(broadcast_shapes(*(spec.shape for spec in specs)), self.signature(*specs, **params)[1])

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return tuple(spec.floating and rule is not None for spec, rule in zip(specs, self.rules))

    def _partials(self, vectors: Gradients, out: Tensor, inputs: Sequence[Tensor], params: Any) -> Gradients:
        dtypes, _ = self.signature(*(x._spec for x in inputs), **params)
        inputs = [cast(x, dtype) for x, dtype in zip(inputs, dtypes)]
        return [
            None if vector is None or rule is None else rule(cast(vector, out.dtype), out, *inputs, **params)
            for vector, rule in zip(vectors, self.rules)
        ]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *inputs: Tensor, **params: Any) -> Gradients:
        partials = self._partials([g if wanted else None for wanted in needed], out, inputs, params)
        return [None if part is None else unbroadcast(part, x._spec) for part, x in zip(partials, inputs)]

    def jvp(self, tangents: Gradients, out: Tensor, *inputs: Tensor, **params: Any) -> Tensor | None:
        tangent = total(self._partials(tangents, out, inputs, params))
        return None if tangent is None else conform(tangent, out._spec)

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: Any) -> Tensor:
        ndim = max(x.ndim - is_batched for x, is_batched in zip(inputs, batched))
        return self(*(aligned(x, is_batched, ndim) for x, is_batched in zip(inputs, batched)), **params)

    def simplify(self, specialised: bool, *inputs: Tensor, **params: Any) -> Tensor | None:
        spec = self.infer(*(x._spec for x in inputs), **params)
        narrow = [source.operands[0] if (source := made_by(x, ops.broadcast_to)) else x for x in inputs]
        if any(x is not y for x, y in zip(inputs, narrow)):  # compute first, broadcast afterwards
            return conform(self(*narrow, **params), spec)
        if self.rewrite and (simpler := self.rewrite(*inputs, **params)) is not None:
            return conform(simpler, spec) if isinstance(simpler, Tensor) else filled(spec, simpler)
        values = [constant_of(x) for x in inputs]
        if self.ufunc and self.cost < HEAVY and not self.check and None not in values:
            with np.errstate(all="ignore"):
                dtypes, _ = self.signature(*(x._spec for x in inputs))
                return filled(spec, self.ufunc(*(np.array(x).astype(t) for x, t in zip(values, dtypes))))
        return None


class Check:
    """A condition on an elementwise op's inputs, for the dtype kinds in `kinds`. Where it fails, the op raises."""

    cost = 1

    def __init__(self, holds: Any, kinds: str, exception: type[Exception], message: str) -> None:
        self.forward, self.kinds = kernel(holds), kinds
        self.error = lambda _: exception(message)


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


def elementwise(promotion: Any, *rules: Rule | None, **options: Any) -> Callable[[Any], Elementwise]:
    """Define an elementwise op from the decorated scalar function, which Numba compiles."""
    return lambda function: Elementwise(kernel(function), promotion, *rules, **options)


class Reduction(Op):
    """An associative scalar kernel, folded over `axes`.

    `rule(vector, out, x, axes)` is `vector` times the derivative of the result by each element.
    It gets `vector` and `out` in shapes that broadcast against `x`.
    """

    lowering = "reduction"

    def __init__(
        self, name: str, forward: Any, identity: Callable[[DType], Any], rule: Rule, wide: bool = False
    ) -> None:
        super().__init__(name, forward)
        self.identity, self.rule, self.wide, self.cost = identity, rule, wide, 1

    def accumulator(self, dtype: DType) -> DType:
        """Adding float32 in float64 is more accurate than pairwise summation, in any order."""
        return np.dtype("f8") if self.wide and dtype.kind == "f" else dtype

    def infer(self, x: Spec, *, axes: Shape, keepdims: bool, dtype: DType | None = None) -> Spec:
        """Integers may name a wider `dtype`, which saves a converted copy."""
        shape = _kept(x.shape, axes) if keepdims else tuple(n for i, n in enumerate(x.shape) if i not in axes)
        return make_spec(shape, x.dtype if dtype is None else dtype)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, axes: Shape, keepdims: bool) -> Gradients:  # type: ignore[override]
        kept = _kept(x.shape, axes)
        if axes != tuple(range(len(axes))):  # leading axes broadcast as they are
            g, out = reshape(g, kept), reshape(out, kept)
        return [broadcast(self.rule(g, out, x, axes), x.shape)]

    def jvp(self, tangents: Gradients, out: Tensor, x: Tensor, *, axes: Shape, keepdims: bool) -> Tensor:  # type: ignore[override]
        return ops.sum(
            self.rule(tangents[0], reshape(out, _kept(x.shape, axes)), x, axes), axes=axes, keepdims=keepdims
        )

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(*operands, **params | {"axes": tuple(axis + 1 for axis in params["axes"])})

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        (x,), out = operands, self.infer(operands[0]._spec, **params)
        if specialised and all(x.shape[axis] == 1 for axis in params["axes"]):
            return reshape(cast(x, out.dtype), out.shape)
        return None


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


@kernel
def copy(x: Any) -> Any:
    return x


class Linear(Op):
    """An op that moves or adds elements. It is linear in its first `linear` operands; any others are indices.

    So it is its own forward-mode rule, and its `vjp` reads nothing but the indices.
    """

    linear: int | None = None  # all of them

    def __init__(self, name: str, forward: Any = copy) -> None:
        super().__init__(name, forward)

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int] | None:
        return () if self.eager_vjp else None

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Tensor, **params: Any) -> Tensor:
        count = self.linear or len(operands)
        filled_in = [zeros(x._spec) if tangent is None else tangent for tangent, x in zip(tangents[:count], operands)]
        return self(*filled_in, *operands[count:], **params)


class Opaque(Op):
    """A Numba kernel on whole arrays: `kernel(*inputs, *outputs, *integer parameters)`. It may raise.

    `shapes(*specs, **params)` gives the spec of the output, or a tuple of them if `multiple`.
    With `ranks`, the kernel and `shapes` see only that many trailing axes of each input, and the others broadcast.
    `rules[i](g, out, *inputs, **params)` is the gradient of input `i`, or None if it has none; with several outputs,
    an entry of `g` may be None. The forward-mode rule is derived from these unless `jvp` gives it.
    """

    lowering = "kernel"
    fallible = True
    foreign = False  # a user's kernel, which is never cached

    def __init__(
        self,
        forward: Any,
        shapes: Callable[..., Any],
        *rules: Rule | None,
        name: str = "",
        ranks: Sequence[int] | None = None,
        multiple: bool = False,
        jvp: Rule | None = None,
        register: bool = True,
    ) -> None:
        super().__init__(name or forward.__name__, forward, register)
        self.shapes, self.rules, self.ranks = shapes, rules, ranks
        self.multiple, self.forward_rule = multiple, jvp

    def core_ranks(self, *specs: Spec) -> Sequence[int]:
        return self.ranks or [spec.ndim for spec in specs]

    def batch_shape(self, *specs: Spec) -> Shape:
        for spec, rank in zip(specs, self.core_ranks(*specs), strict=True):
            if spec.ndim < rank:
                raise ValueError(
                    f"{self.name} needs an array of at least {rank} dimensions, not one of shape {spec.shape}"
                )
        return broadcast_shapes(*(spec.shape[: spec.ndim - rank] for spec, rank in zip(specs, self.core_ranks(*specs))))

    def kernel_for(self, *specs: Spec) -> Any:
        return self.forward

    def integers(self, **params: Any) -> list[int]:
        code = self.forward.py_func.__code__
        return [int(params[name]) for name in code.co_varnames[: code.co_argcount] if name in params]

    def infer(self, *specs: Spec, **params: Any) -> Any:
        batch = self.batch_shape(*specs)
        cores = [make_spec(x.shape[x.ndim - rank :], x.dtype) for x, rank in zip(specs, self.core_ranks(*specs))]
        results = self.shapes(*cores, **params)
        results = [make_spec(batch + x.shape, x.dtype) for x in (results if self.multiple else [results])]
        return tuple(results) if self.multiple else results[0]

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return tuple(spec.floating and rule is not None for spec, rule in zip(specs, self.rules, strict=True))

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: Any) -> Gradients:
        return [
            unbroadcast(rule(g, out, *inputs, **params), x._spec) if wanted and rule else None
            for wanted, rule, x in zip(needed, self.rules, inputs)
        ]

    def jvp(self, tangents: Gradients, out: Any, *inputs: Tensor, **params: Any) -> Any:
        return self.forward_rule(tangents, out, *inputs, **params) if self.forward_rule else NotImplemented

    def batch(self, size: int, batched: Mask, *inputs: Tensor, **params: Any) -> Any:
        if self.ranks is None:
            return NotImplemented
        lead = max(x.ndim - is_batched - rank for x, is_batched, rank in zip(inputs, batched, self.ranks))
        return self(*(aligned(x, b, lead + rank) for x, b, rank in zip(inputs, batched, self.ranks)), **params)


def opaque(shapes: Callable[..., Any], *rules: Rule | None, **options: Any) -> Callable[[Any], Opaque]:
    """Define an opaque op from the decorated array function, which Numba compiles."""
    return lambda function: Opaque(kernel(function), shapes, *rules, **options)
