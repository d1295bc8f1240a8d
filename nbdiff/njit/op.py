"""`from_numba`: from a call's arguments to the op for their types and shapes, and back into the output arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
import optree
from numba import types
from numba.extending import is_jitted

from nbdiff.core.aliasing import is_frozen, lineage, write
from nbdiff.core.errors import TracingError, warn
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import current
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, is_concrete, operand
from nbdiff.core.variable import Variable
from nbdiff.njit.derivatives import Derivatives
from nbdiff.njit.kernels import Setting, ShapeChanged, Typed
from nbdiff.njit.rewrite import rewritten
from nbdiff.njit.source import Source, source_of


def _is_leaf(argument: Any) -> bool:
    return not (argument is None or isinstance(argument, tuple))


def _example(x: Tensor) -> np.ndarray:
    """A copy of the value. While that is unknown, ones for floats and zeros for integers."""
    return np.array(x.payload, order="C") if is_concrete(x) else np.full(x.shape, x.spec.real_floating, x.dtype)


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return lineage(a)[0] is lineage(b)[0]
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _reaches_caller(argument: Any) -> bool:
    """Whether whoever made an argument sees what is written to it, as they would in Numba."""
    tracer = current().tracer
    if not isinstance(argument, Tensor):
        return isinstance(argument, np.ndarray) and not tracer
    root, _ = lineage(argument)
    if isinstance(root, Variable):
        return True
    return not is_frozen(root) and not (tracer and root.serial < tracer.start)


class _FromNumba:
    def __init__(self, source: Source) -> None:
        rewritten(source, 1)  # so that a construct that we cannot handle raises now
        self._source, self._signature = source, inspect.signature(source.function)
        self._typed = functools.cache(self._make_typed)
        self._calls: dict[Any, Derivatives] = {}
        functools.update_wrapper(self, source.function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # as in Numba, the globals are frozen

    def __reduce__(self) -> Any:
        return from_numba, (numba.njit(self._source.signatures or None)(self._source.function),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        settings = {i: Setting(x) for i, x in enumerate(args) if isinstance(x, str) or is_jitted(x)}
        others = tuple([None if i in settings else x for i, x in enumerate(args)])
        leaves, structure = optree.tree_flatten(others, is_leaf=_is_leaf)
        operands = [operand(leaf, borrow=True) for leaf in leaves]
        typed = self._typed(structure, tuple(settings.items()), tuple([(x.dtype, x.ndim) for x in operands]))
        for i in typed.written:
            if any(j != i and _overlap(leaves[i], other) for j, other in enumerate(leaves)):
                raise ValueError(f"{typed.name} writes to an argument that shares memory with another")
        results, count = self._run(typed, operands), len(typed.parts)
        for position, value in zip(typed.written, results[count:]):
            name = self._source.parameters[structure.paths()[position][0]]
            self._write_back(leaves[position], name, value, is_only_result=not count)
        return typed.layout.unflatten(results[:count])

    def _make_typed(self, structure: Any, settings: Any, kinds: Any) -> Typed:
        return Typed(self._source, structure, dict(settings), kinds)

    def _run(self, typed: Typed, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The shapes of array results are learnt from a run, which is repeated when they turn out to have changed."""
        specs = [x.spec for x in operands]
        has_arrays = any(isinstance(part.kind, types.Array) for part in typed.parts)
        scalars = [x for x in operands if has_arrays and not x.ndim and is_concrete(x)]
        is_final = current().tracer is not None  # a trace gets no second try, so there known floats count too
        key = typed, *specs, *(x.payload.item() for x in scalars if is_final or not x.spec.has_derivative)
        if call := self._calls.get(key):
            with suppress(ShapeChanged):
                return call.op("value", ())(*operands)
        shapes = typed.shapes(list(map(_example, operands))) if has_arrays else [()] * len(typed.parts)
        results = [*map(make_spec, shapes, typed.dtypes), *(specs[i].dense for i in typed.written)]
        if call is None or call.results != results:
            if len(self._calls) >= MAX_PLANS:
                self._calls.clear()
            call = self._calls[key] = Derivatives(typed, specs, results)
        return call.op("value", ())(*operands)

    def _write_back(self, argument: Any, name: str, value: Tensor, is_only_result: bool) -> None:
        function, recorder = self._source.code.co_name, current()
        if is_only_result and not isinstance(argument, Tensor) and (recorder.tracer or recorder.tracks(value)):
            raise TracingError(f"{function} gives its result through `{name}`, which must be a Tensor. Use nd.zeros.")
        if not _reaches_caller(argument):
            warn(
                f"what {function} writes to `{name}` does not reach the array that you passed. Pass a Variable or, "
                "for scratch space, an nd.zeros made inside the compiled function."
            )
        if isinstance(argument, Tensor):
            write(argument, lambda _: value, force=True)
        elif _reaches_caller(argument):
            argument[...] = value.payload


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
        _known[f] = _FromNumba(source_of(f))
    return _known[f]
