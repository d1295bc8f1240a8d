"""Ops made of users' own Numba kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numba
import numpy as np
import optree
from numba import types
from numba.extending import is_jitted

from nbdiff.core.errors import GradientError
from nbdiff.core.masks import spread
from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, _registry
from nbdiff.core.spec import Shape, Spec, make_spec
from nbdiff.core.tensor import Tensor, is_concrete
from nbdiff.kernels.toolkit.opaque import Opaque
from nbdiff.kernels.toolkit.rule_helpers import total
from nbdiff.njit.fingerprint import Frozen
from nbdiff.njit.generated import define, numbered
from nbdiff.njit.kernels import Kernels
from nbdiff.njit.shapes import result_shapes
from nbdiff.runtime import abi
from nbdiff.runtime.abi import Dispatcher, NumbaError, as_dtype, declared_signatures


@numba.njit
def _store(result: Any, target: Any) -> None:
    value = np.asarray(result)
    if value.shape != target.shape:
        raise ValueError("a kernel given to register_op returned an array of the wrong shape")
    flat = target.flat
    for i, element in enumerate(value.flat):  # slice assignment takes Numba seconds to compile
        flat[i] = element


def _as_given(kernel: Dispatcher, array: np.ndarray) -> np.ndarray:
    """An input of the very type that the kernel will get."""
    array.flags.writeable = bool(declared_signatures(kernel))
    return array[()]


class Foreign(Opaque):
    """Its kernel is a user's. We cannot tell what that depends on, so it is not cached, unless a subclass can."""

    foreign = True

    def address(self, specs: Sequence[Spec], argument_types: tuple[types.Type, ...], load: Callable[..., int]) -> int:
        try:
            return abi.compiled_address(self.kernel_for(specs), argument_types)
        except NumbaError as error:
            raise TypeError(
                f"Numba cannot compile a user's kernel or its derivative for these arguments:\n{error}"
            ) from None

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return tuple(spec.has_derivative for spec in specs)

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return True  # we cannot look inside, so whoever uses it in a rule vouches for it


class _UserKernel(Foreign):
    """Calls a user's kernel, and stores what it returns. With `needed`, it is a joint backward kernel."""

    def __init__(self, kernel: Any, shapes: Callable[..., Any], needed: Mask | None = None, **options: Any) -> None:
        super().__init__(kernel, shapes, **options)
        self._needed, self._storing = needed, cache(self._make_storing)

    def kernel_for(self, specs: Sequence[Spec]) -> Dispatcher:
        return self._storing(tuple(bool(spec.ndim) for spec in specs))

    def _make_storing(self, are_arrays: Mask) -> Any:
        inputs = numbered("x", len(are_arrays))
        array = "{}.copy()" if declared_signatures(self.kernel) else "{}"  # a signature takes no read-only array
        given = [array.format(x) if is_array else f"{x}[()]" for x, is_array in zip(inputs, are_arrays)]
        results = ["result"]
        if self._needed is not None:
            given.append(repr(self._needed))
            results = [f"result[{i}]" for i, wanted in enumerate(self._needed) if wanted]
        outputs = numbered("y", len(results))
        lines = [f"result = kernel({', '.join(given)})", *map("store({}, {})".format, results, outputs)]
        storing = define(inputs + outputs, lines, kernel=self.kernel, store=_store)
        return numba.njit(storing, nogil=True, error_model="numpy")


class _Derivative(_UserKernel):
    """Takes `(vector, out, *inputs)`, and gives arrays like the chosen ones of `(out, *inputs)`."""

    def __init__(self, name: str, kernel: Any, chosen: Mask, joint: bool = False) -> None:
        def shapes(vector: Spec, *specs: Spec) -> tuple[Spec, ...]:
            return tuple(compress(specs, chosen))

        super().__init__(kernel, shapes, chosen[1:] if joint else None, name=name, multiple=True, register=False)

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: Any) -> Gradients:
        raise self.no_derivative(". For higher orders, write the rule in ops with nd.custom_gradient")


class UserOp(_UserKernel):
    def __init__(
        self, name: str, forward: Any, backward: Any, jvp: Sequence[Any], shape: Callable[..., Any] | None
    ) -> None:
        super().__init__(forward, self._result, name=name)
        self._results: dict[tuple[Spec, ...], Spec] = {}
        self.forward = forward
        self.backward_kernels, self._shape, self._backward_op = backward, shape, cache(self._make_backward)
        self._tangent_ops = [kernel and _Derivative(f"the jvp kernel of {name}", kernel, (True,)) for kernel in jvp]

    def plan(self, operands: Sequence[Tensor], params: Params) -> Plan:
        if (specs := tuple(x.spec.dense for x in operands)) not in self._results:
            if len(specs) != (count := self.kernel.py_func.__code__.co_argcount):
                raise TypeError(f"{self.name}() takes {count} arrays but {len(specs)} were given")
            try:
                self._results[specs] = self._typed(specs, self._shape or (lambda *_: self._learnt(operands)))
            except NumbaError as error:
                raise TypeError(f"Numba cannot compile the kernel of {self.name} for {specs}:\n{error}") from None
        return super().plan(operands, params)

    def _result(self, *specs: Spec) -> Spec:
        return self._results[specs]

    def _learnt(self, operands: Sequence[Tensor]) -> Shape:
        """The result's shape: from this very call if its values are known, or else from the kernel's code."""
        if all(map(is_concrete, operands)):
            return np.shape(self.kernel(*(_as_given(self.kernel, np.array(x.payload, order="C")) for x in operands)))
        structure = optree.tree_structure((0,) * len(operands))
        kernels = Kernels(self.kernel, Frozen(), structure, {}, [(x.dtype, x.ndim) for x in operands])
        return result_shapes(kernels, operands)[0]

    def _typed(self, specs: Sequence[Spec], shape: Callable[..., Any]) -> Spec:
        kinds = tuple(numba.typeof(_as_given(self.kernel, np.empty((2,) * x.ndim, x.dtype))) for x in specs)
        signature = self.kernel.typingctx.resolve_function_type(numba.typeof(self.kernel), kinds, {})
        if signature is None:
            raise TypeError(f"no signature of the kernel of {self.name} takes {specs}")
        dtype = as_dtype(getattr(signature.return_type, "dtype", signature.return_type))
        return make_spec(tuple(map(int, shape(*(x.shape for x in specs)))), dtype)

    def backward_kernel(self, position: int) -> Dispatcher:
        if self.backward_kernels[position] is None:
            raise self.no_derivative(f" by input {position}, for which it was given no backward kernel")
        return self.backward_kernels[position]

    def _make_backward(self, needed: Mask) -> _Derivative:
        joint = is_jitted(self.backward_kernels)
        kernel = self.backward_kernels if joint else self.backward_kernel(needed.index(True))
        return _Derivative(f"the backward kernel of {self.name}", kernel, (False, *needed), joint)

    def jvp(self, tangents: Gradients, out: Any, *inputs: Tensor, **params: Any) -> Any:
        given = [(i, tangent) for i, tangent in enumerate(tangents) if tangent is not None]
        if missing := [i for i, _ in given if self._tangent_ops[i] is None]:
            raise self.no_derivative(f" in forward mode by input {missing[0]}, for which it was given no `jvp` kernel")
        return total(self._tangent_ops[i](tangent, out, *inputs)[0] for i, tangent in given)

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: Any) -> Gradients:
        if is_jitted(self.backward_kernels):
            return spread(needed, self._backward_op(needed)(g, out, *inputs))
        alone = [tuple(i == j for j in range(len(needed))) for i in range(len(needed))]
        return [self._backward_op(mask)(g, out, *inputs)[0] if wanted else None for mask, wanted in zip(alone, needed)]


def register_op(
    name: str, forward: Any, backward: Any = None, *, jvp: Any = None, shape: Callable[..., Any] | None = None
) -> Op:
    """Make an op of `@numba.njit` kernels. It is pruned on a tape, and called natively inside `jit`.

    `forward(*inputs)` returns an array or a scalar. Kernels get read-only C-ordered arrays, and scalars for 0-d ones.
    `backward` is a sequence with one kernel `(g, out, *inputs) -> gradient` or None per input, or one joint kernel
    `(g, out, *inputs, needed) -> tuple of gradients`, whose entries are ignored where `needed[i]` is False.
    `jvp`, which forward mode needs, has one kernel `(tangent, out, *inputs) -> tangent of out` or None per input.
    `shape(*shapes)` gives the result's shape. Without it, that is learnt from `forward` and the first call.
    """
    count = forward.py_func.__code__.co_argcount if is_jitted(forward) else 0
    backward = [None] * count if backward is None else backward
    jvp = [None] * count if jvp is None else jvp if isinstance(jvp, list | tuple) else [jvp]
    kernels = backward if isinstance(backward, list | tuple) else [backward]
    if not all(is_jitted(kernel) for kernel in (forward, *filter(None, (*kernels, *jvp)))):
        raise TypeError(f"the kernels of {name} must be functions decorated with @numba.njit")
    if is_jitted(backward) and count == 1 and backward.py_func.__code__.co_argcount == 3:
        backward = [backward]
    if len(jvp) != count or (not is_jitted(backward) and len(backward) != count):
        raise GradientError(
            f"{name} has {count} inputs, and needs as many backward or jvp kernels, with None for any gap"
        )
    if isinstance(_registry.get(name), UserOp):  # as when a notebook cell runs again
        del _registry[name]
    return UserOp(name, forward, backward, jvp, shape)
