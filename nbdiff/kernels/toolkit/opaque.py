"""Ops that are a Numba kernel on whole arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from nbdiff.core.op import Gradients, Mask, Params, Plan
from nbdiff.core.protocols import KernelOp
from nbdiff.core.spec import Shape, Spec, broadcast_shapes, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.families import Rule, check_real, derivative_is_constant
from nbdiff.kernels.toolkit.rule_helpers import aligned, transposing, unbroadcast
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.runtime.abi import Dispatcher
from nbdiff.tuning import UNROLLED_FACTOR

Cores = Callable[..., Sequence[Shape]]
Unrolled = Callable[..., Tensor | Sequence[Tensor] | None]


class OpaqueOptions(TypedDict, total=False):
    name: str
    cores: Cores
    multiple: bool
    jvp: Rule
    unrolled: Unrolled
    register: bool
    takes_complex: bool
    holomorphic: bool


class Opaque(KernelOp):
    """A Numba kernel on whole arrays: `kernel(*inputs, *outputs, *integer parameters)`. It may raise.

    `shapes(*specs, **params)` gives the spec of the output, or a tuple of them if `multiple`.
    `cores(*extents)` gives the shapes that the kernel takes, as `lambda n, k: [(n, n), (n, k)]` does for a linear
    system; it gets the parameters too if it has keywords. The kernel and `shapes` see only those trailing axes, and
    the others broadcast. Without `cores`, they see all axes.
    `rules[i](g, out, *inputs, **params)` is the gradient of input `i`, or None if it has none; with several outputs,
    an entry of `g` may be None. The forward-mode rule is derived from these unless `jvp` gives it.
    If it `takes_complex` numbers and is `holomorphic`, the rules are written as for real ones, with no conjugate.
    If the first input has tiny matrices, a specialised program runs `unrolled(*inputs, **params)`, unless that is None.
    """

    def __init__(
        self,
        kernel: Dispatcher,
        shapes: Callable[..., Any],
        *rules: Rule | None,
        name: str = "",
        cores: Cores | None = None,
        multiple: bool = False,
        jvp: Callable[..., Tensor | Gradients | None] | None = None,
        unrolled: Unrolled | None = None,
        register: bool = True,
        takes_complex: bool = False,
        holomorphic: bool = False,
    ) -> None:
        super().__init__(name or kernel.__name__, register)
        self.kernel, self.shapes, self.rules, self.cores = kernel, shapes, rules, cores
        self.multiple, self.forward_rule, self.unrolled = multiple, jvp, unrolled
        self.takes_complex, self.is_holomorphic = takes_complex or holomorphic, holomorphic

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
        check_real(self, self.takes_complex or self.foreign, specs)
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
        apply = transposing if self.is_holomorphic else operator.call
        rules = [lambda g, rule=rule: rule and rule(g, out, *inputs, **params) for rule in self.rules]
        found = [apply(rule, g) if wanted else None for wanted, rule in zip(needed, rules)]
        return [None if part is None else unbroadcast(part, x.spec) for part, x in zip(found, inputs)]

    def jvp(self, tangents: Gradients, out: Any, *inputs: Tensor, **params: object) -> Any:
        return self.forward_rule(tangents, out, *inputs, **params) if self.forward_rule else NotImplemented

    def simplify(self, specialised: bool, *inputs: Tensor, **params: object) -> Tensor | Sequence[Tensor] | None:
        if specialised and self.unrolled and all(x.size for x in inputs) and inputs[0].shape[-1] <= UNROLLED_FACTOR:
            return self.unrolled(*inputs, **params)
        return None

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
