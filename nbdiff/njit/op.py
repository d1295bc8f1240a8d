"""A user's `@njit` function as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
import optree
from numba import types
from numba.extending import is_jitted

from nbdiff.core.aliasing import lineage, write
from nbdiff.core.errors import TracingError
from nbdiff.core.op import MAX_PLANS, Gradients, Mask, Plan, ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.tracer import spread
from nbdiff.kernels.families import Opaque, cast, filled, total
from nbdiff.njit.kernels import ARGUMENTS, MODES, Typed
from nbdiff.njit.rewrite import rewritten
from nbdiff.transforms.derived import mask_of, or_zeros


def _sum(*lists: Gradients) -> Gradients:
    return [total(terms) for terms in zip(*lists)]


def _any(vectors: Gradients) -> bool:
    return any(mask_of(vectors))


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return lineage(a)[0] is lineage(b)[0]
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


class Call:
    """The function for arguments and results of known shapes, and the products with its derivatives."""

    def __init__(self, typed: Typed, arguments: Sequence[Spec], results: Sequence[Spec]) -> None:
        self.typed, self.arguments, self.results = typed, [spec.dense for spec in arguments], results
        self.op = functools.cache(lambda mode, active: _Op(self, mode, active))

    def _of_results(self, vectors: Gradients) -> list[Tensor]:
        return or_zeros(vectors, self.results, self.typed.floating)

    def pull(self, x: Sequence[Tensor], needed: Mask, cotangents: Gradients) -> Gradients:
        if not (any(needed) and _any(cotangents)):
            return [None] * len(x)
        return spread(needed, self.op("reverse", needed)(*x, *self._of_results(cotangents))[len(self.results) :])

    def push(self, x: Sequence[Tensor], tangents: Gradients) -> tuple[Sequence[Tensor], Gradients]:
        if not _any(tangents):
            return (), [None] * len(self.results)
        found = self.op("forward", mask_of(tangents))(*x, *or_zeros(tangents, self.arguments, mask_of(tangents)))
        return found[: len(self.results)], spread(self.typed.floating, found[len(self.results) :])

    def curve(
        self, x: Sequence[Tensor], needed: Mask, cotangents: Gradients, tangents: Gradients
    ) -> tuple[Gradients, Gradients]:
        """The results' tangents, and the Hessian of `cotangents . results` times the tangents."""
        if not (_any(tangents) and _any(cotangents)):
            return self.push(x, tangents)[1], [None] * len(x)
        active, count = tuple(map(any, zip(needed, mask_of(tangents)))), len(self.results)
        vectors = *or_zeros(tangents, self.arguments, active), *self._of_results(cotangents)
        found = self.op("reverse of forward", active)(*x, *vectors)[count:]
        products = spread(active, found[sum(self.typed.floating) :])
        return spread(self.typed.floating, found), [h if wanted else None for h, wanted in zip(products, needed)]

    def bend(self, x: Sequence[Tensor], first: Gradients, second: Gradients) -> Gradients:
        """The results' second derivative along two directions."""
        if not _any(second):
            return [None] * len(self.results)
        active = tuple(map(any, zip(mask_of(first), mask_of(second))))
        vectors = *or_zeros(first, self.arguments, active), *or_zeros(second, self.arguments, active)
        return spread(self.typed.floating, self.op("forward of forward", active)(*x, *vectors)[len(self.results) :])


class _Op(Opaque):
    """One of the kernels in `MODES`. Each gives the function's results first."""

    foreign = True

    def __init__(self, call: Call, mode: str, active: Mask) -> None:
        self.call, self.mode, self.active = call, mode, active
        sides = {True: [*compress(call.arguments, active)], False: [*compress(call.results, call.typed.floating)]}
        specs = (*call.results, *(spec for side, _ in MODES[mode].gives for spec in sides[side == ARGUMENTS]))
        kernel = call.typed.kernel(mode, active)
        super().__init__(kernel, lambda *_: specs, name=call.typed.function.__name__, multiple=True, register=False)

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return tuple(spec.floating for spec in specs)

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        count = len(plan.specs)
        gradients = range(count + len(self.call.results), count + len(plan.results)) if self.mode == "gradient" else ()
        return [*range(count), *gradients]

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """One run gives a scalar result together with its gradient, so that the backward pass has only to scale it."""
        parts = self.call.typed.parts
        if self.mode != "value" or not parts or not isinstance(parts[0].kind, types.Float):
            return plan
        return Plan(self.call.op("gradient", tracked), plan.specs, {})

    def _split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Gradients]:
        """The arguments, and the vectors that this kernel was given with one entry per argument or result."""
        count, call = len(self.call.arguments), self.call
        if MODES[self.mode].order == 2:
            raise self.no_derivative(" beyond the second, as it is an @njit function")
        mask = self.active if self.mode == "forward" else call.typed.floating
        return operands[:count], spread(mask, operands[count:]) if operands[count:] else [None] * len(call.results)

    def _cotangents(self, given: Gradients) -> Gradients:
        return [filled(self.call.results[0], 1), *given[1:]] if self.mode == "gradient" else given

    def vjp(self, needed: Mask, g: Gradients, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        call, (x, given), count = self.call, self._split(operands), len(self.call.results)
        wanted, of_vectors = needed[: len(x)], needed[len(x) :]
        if self.mode == "gradient" and not _any(g[1:]) and all(compress(self.active, wanted)):
            gradients = spread(self.active, out[count:])
            return [cast(ops.chain(g[0], y), y.dtype) if want else None for y, want in zip(gradients, wanted)]
        direct = call.pull(x, wanted, g[:count])
        if not _any(g[count:]):
            return [*direct, *[None] * len(of_vectors)]
        if self.mode == "forward":
            cotangents = spread(call.typed.floating, g[count:])
            curved = call.curve(x, wanted, cotangents, given)[1] if any(wanted) else [None] * len(x)
            vectors = compress(call.pull(x, tuple(map(bool, spread(self.active, of_vectors))), cotangents), self.active)
            return [*_sum(direct, curved), *vectors]
        tangents = spread(self.active, g[count:])
        pushed, curved = call.curve(x, wanted, self._cotangents(given) if any(wanted) else [None] * count, tangents)
        vectors = compress(pushed, call.typed.floating)
        return [*_sum(direct, curved), *(vector if want else None for want, vector in zip(of_vectors, vectors))]

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> Any:
        return self.call.push(operands, tangents) if self.mode == "value" else NotImplemented

    def jvp(self, tangents: Gradients, out: Any, *operands: Tensor, **params: Any) -> Any:
        call, (x, given), (of_x, of_given) = self.call, self._split(operands), self._split(tangents)
        if self.mode == "forward":
            bent = _sum(call.bend(x, given, of_x), call.push(x, of_given)[1])
            return (*call.push(x, of_x)[1], *compress(bent, call.typed.floating))
        pushed, curved = call.curve(x, self.active, self._cotangents(given), of_x)
        return (*pushed, *compress(_sum(curved, call.pull(x, self.active, of_given)), self.active))


class _FromNumba:
    def __init__(self, function: Any) -> None:
        rewritten(function, 1)  # so that a construct that we cannot handle raises now
        self._function, self._signature = function, inspect.signature(function)
        self._typed = functools.cache(functools.partial(Typed, function))
        self._calls: dict[Any, Call] = {}
        functools.update_wrapper(self, function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # as in Numba, the globals are frozen

    def __reduce__(self) -> Any:
        return from_numba, (numba.njit(self._function),)

    def _call_for(self, structure: Any, operands: Sequence[Tensor]) -> Call:
        specs = tuple([x._spec for x in operands])
        typed = self._typed(structure, tuple([(spec.dtype, spec.ndim) for spec in specs]))
        has_arrays = any(isinstance(part.kind, types.Array) for part in typed.parts)
        integers = [
            x._data.item()
            for x in operands
            if has_arrays and not (x._spec.floating or x.ndim) and type(x._data) is np.ndarray
        ]
        if (call := self._calls.get(key := (structure, specs, *integers))) is None:
            shapes = [()] * len(typed.parts)
            if has_arrays:  # their shapes are learnt from a run, on ones where the values are not known yet
                arrays = [
                    np.array(
                        x._data if type(x._data) is np.ndarray else np.full(x.shape, x._spec.floating),
                        x.dtype,
                        order="C",
                    )
                    for x in operands
                ]
                for i, array in enumerate(arrays):
                    array.flags.writeable = i in typed.written
                shapes = list(
                    map(
                        np.shape,
                        optree.tree_leaves(typed.plain(*structure.unflatten([x if x.ndim else x[()] for x in arrays]))),
                    )
                )
            if len(self._calls) >= MAX_PLANS:
                self._calls.clear()
            results = [*map(make_spec, shapes, typed.dtypes), *(specs[i].dense for i in typed.written)]
            call = self._calls[key] = Call(typed, specs, results)
        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        leaves, structure = optree.tree_flatten(args, is_leaf=lambda x: isinstance(x, list))
        operands = [operand(leaf, borrow=True) for leaf in leaves]
        call = self._call_for(structure, operands)
        for i in call.typed.written:
            if any(j != i and _overlap(leaves[i], other) for j, other in enumerate(leaves)):
                raise ValueError(f"{self._function.__name__} writes to an argument that shares memory with another")
        results, count = call.op("value", ())(*operands), len(call.typed.parts)
        for position, value in zip(call.typed.written, results[count:]):
            self._write_back(leaves[position], value, is_only_result=not count)
        return call.typed.layout.unflatten(results[:count])

    def _write_back(self, argument: Any, value: Tensor, is_only_result: bool) -> None:
        if isinstance(argument, Tensor):
            write(argument, lambda _: value, own_handle=True)
        elif is_only_result and (current().tracer or current().tracks(value)):
            name = self._function.__name__
            raise TracingError(f"{name} gives its result through an argument, which must be a Tensor. Use nd.zeros.")
        elif isinstance(argument, np.ndarray) and not current().tracer:
            argument[...] = value._data


_known: WeakKeyDictionary[Any, _FromNumba] = WeakKeyDictionary()


def from_numba(f: Any) -> Callable[..., Any]:
    """Make an `@njit` function an op, with derivatives up to the second in both modes.

    What the function writes into an array argument reaches a Tensor differentiably, and an ndarray as plain values.
    """
    if isinstance(f, _FromNumba):
        return f
    if not is_jitted(f):
        raise TypeError(f"from_numba takes a function decorated with @numba.njit, not {type(f).__name__}")
    if f not in _known:
        _known[f] = _FromNumba(f.py_func)
    return _known[f]
