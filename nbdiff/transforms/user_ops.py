"""Ops made of users' own Numba kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from nbdiff.core.errors import GradientError
from nbdiff.core.op import Gradients, Mask, Op, _registry
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import spread
from nbdiff.kernels.families import Opaque, total


@numba.njit
def _store(result: Any, target: Any) -> None:
    value = np.asarray(result)
    if value.shape != target.shape:
        raise ValueError("a kernel given to register_op returned an array of the wrong shape")
    flat = target.flat
    for i, element in enumerate(value.flat):  # slice assignment takes Numba seconds to compile
        flat[i] = element


def _storing(kernel: Any, specs: Sequence[Spec], picks: Sequence[int | None], tail: str = "") -> Any:
    """A kernel in our form, which calls the user's and stores its result, or the picked parts of it."""
    inputs, targets = [f"x{i}" for i in range(len(specs))], [f"out{i}" for i in range(len(picks))]
    given = "".join(f"{x}, " if spec.ndim else f"{x}[()], " for x, spec in zip(inputs, specs))
    lines = [f"def call({', '.join(inputs + targets)}):", f"result = kernel({given}{tail})"]
    lines += [f"store(result{'' if pick is None else [pick]}, {target})" for pick, target in zip(picks, targets)]
    namespace = {"kernel": kernel, "store": _store, "__name__": __name__}
    exec("\n    ".join(lines), namespace)  # only our own names and integers
    return numba.njit(namespace["call"], nogil=True, error_model="numpy")


class _UserKernel(Opaque):
    """Its Numba function is built for each combination of ranks, so that 0-d arrays arrive as scalars."""

    foreign = True
    picks: Sequence[int | None] = (None,)
    tail = ""

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return tuple(spec.floating for spec in specs)

    def kernel_for(self, *specs: Spec) -> Any:
        key = tuple(bool(spec.ndim) for spec in specs)
        kernels = vars(self).setdefault("kernels", {})
        if key not in kernels:
            kernels[key] = _storing(self.forward, specs, self.picks, self.tail)
        return kernels[key]


class _Derivative(_UserKernel):
    """Takes `(vector, out, *inputs)`, and gives arrays like the chosen ones of `(out, *inputs)`."""

    def __init__(self, name: str, kernel: Any, chosen: Mask, joint: bool = False) -> None:
        super().__init__(
            kernel, lambda _, *specs: tuple(compress(specs, chosen)), name=name, multiple=True, register=False
        )
        if joint:
            self.picks, self.tail = list(compress(range(len(chosen)), chosen[1:])), repr(chosen[1:])

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: Any) -> Gradients:
        raise self.no_derivative(". For higher orders, write the rule in ops with nd.custom_gradient")


class UserOp(_UserKernel):
    def __init__(
        self, name: str, forward: Any, backward: Any, jvp: Sequence[Any], shape: Callable[..., Any] | None
    ) -> None:
        super().__init__(forward, cache(self._result), name=name)
        self._backward, self._shape, self._backward_op = backward, shape, cache(self._make_backward)
        self._tangent_ops = [kernel and _Derivative(f"the jvp kernel of {name}", kernel, (True,)) for kernel in jvp]

    def _result(self, *specs: Spec) -> Spec:
        if len(specs) != (count := self.forward.py_func.__code__.co_argcount):
            raise TypeError(f"{self.name}() takes {count} arrays but {len(specs)} were given")
        try:
            if self._shape is None:
                result = np.asarray(self.forward(*(np.full(x.shape, x.floating, x.dtype)[()] for x in specs)))
                return make_spec(result.shape, result.dtype)
            signature = tuple(numba.typeof(np.empty((2,) * x.ndim, x.dtype)[()]) for x in specs)
            self.forward.compile(signature)
        except NumbaError as error:
            raise TypeError(f"Numba cannot compile the kernel of {self.name} for {specs}:\n{error}") from None
        except Exception as error:
            if self._shape is None:
                error.add_note(f"{self.name} was tried on ones to find its shape. To avoid that, give it `shape=`.")
            raise
        returned = self.forward.overloads[signature].signature.return_type
        dtype = numba.np.numpy_support.as_dtype(getattr(returned, "dtype", returned))
        return make_spec(tuple(map(int, self._shape(*(x.shape for x in specs)))), dtype)

    def _make_backward(self, needed: Mask) -> _Derivative:
        joint = is_jitted(self._backward)
        kernel = self._backward if joint else self._backward[needed.index(True)]
        if kernel is None:
            raise self.no_derivative(f" by input {needed.index(True)}, for which it was given no backward kernel")
        return _Derivative(f"the backward kernel of {self.name}", kernel, (False, *needed), joint)

    def jvp(self, tangents: Gradients, out: Any, *inputs: Tensor, **params: Any) -> Any:
        given = [(i, tangent) for i, tangent in enumerate(tangents) if tangent is not None]
        if missing := [i for i, _ in given if self._tangent_ops[i] is None]:
            raise self.no_derivative(f" in forward mode by input {missing[0]}, for which it was given no `jvp` kernel")
        return total(self._tangent_ops[i](tangent, out, *inputs)[0] for i, tangent in given)

    def vjp(self, needed: Mask, g: Any, out: Any, *inputs: Tensor, **params: Any) -> Gradients:
        if is_jitted(self._backward):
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
    `shape(*shapes)` gives the result's shape. Without it, `forward` is tried once on ones, with zeros for integers.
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
