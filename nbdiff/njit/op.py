"""`from_numba`: from a call's arguments to the op for their types and shapes, and back into the output arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import optree
from numba.extending import is_jitted
from optree import PyTreeSpec

from nbdiff.core.aliasing import is_frozen, lineage, write
from nbdiff.core.errors import TracingError, is_called_by_user, warn
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import current
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, fill_array, is_concrete, operand
from nbdiff.core.variable import Variable
from nbdiff.njit.derivatives import Derivatives
from nbdiff.njit.fingerprint import Fingerprint, Frozen
from nbdiff.njit.kernels import Kernels, Kind, ShapeChanged
from nbdiff.njit.shapes import result_shapes
from nbdiff.runtime.abi import Dispatcher


def _is_leaf(argument: Any) -> bool:
    return not (argument is None or isinstance(argument, tuple))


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
    def __init__(self, function: Dispatcher) -> None:
        self._function, self._frozen = function, Frozen()
        self._signature = inspect.signature(function.py_func)
        self._is_variadic = any(x.kind is x.VAR_POSITIONAL for x in self._signature.parameters.values())
        self._kernels = functools.cache(self._make_kernels)
        self._calls: dict[Hashable, Derivatives] = {}
        Fingerprint(self._frozen, function)  # which freezes the globals, as Numba does
        functools.update_wrapper(self, function.py_func, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # so that `jit` does not watch those globals

    def __reduce__(self) -> tuple[object, tuple[Dispatcher]]:
        return from_numba, (self._function,)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.writing_to(lambda argument: argument, args, kwargs)

    def writing_to(
        self, target: Callable[[Any], Any], args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """Call it. What it writes to an argument goes to `target(argument)`."""
        if kwargs or self._is_variadic or len(args) != len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        settings = {i: x for i, x in enumerate(args) if isinstance(x, str) or is_jitted(x)}
        others = tuple([None if i in settings else x for i, x in enumerate(args)])
        leaves, structure = optree.tree_flatten(others, is_leaf=_is_leaf)
        operands = [operand(leaf, borrow=True) for leaf in leaves]
        kernels = self._kernels(structure, tuple(settings.items()), tuple([(x.dtype, x.ndim) for x in operands]))
        for i in kernels.written:
            if any(j != i and _overlap(leaves[i], other) for j, other in enumerate(leaves)):
                raise ValueError(f"{kernels.name} writes to an argument that shares memory with another")
        results, count = self._run(kernels, operands), len(kernels.dtypes)
        for position, value in zip(kernels.written, results[count:]):
            name = list(self._signature.parameters)[structure.paths()[position][0]]
            self._write_back(target(leaves[position]), name, value, is_only_result=not count)
        return kernels.layout.unflatten(results[:count])

    def _make_kernels(
        self, structure: PyTreeSpec, settings: Iterable[tuple[int, object]], kinds: Sequence[Kind]
    ) -> Kernels:
        return Kernels(self._function, self._frozen, structure, dict(settings), kinds)

    def _run(self, kernels: Kernels, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Where the shapes of the results depend on values, the last shapes are tried first."""
        specs, needed = [x.spec for x in operands], [operands[i] for i in kernels.needed_for_shapes]
        key = (
            kernels,
            *specs,
            *(x.payload.item() for x in needed if not x.ndim and not x.spec.has_derivative and is_concrete(x)),
        )
        if (call := self._calls.get(key)) and not (needed and current().tracer):  # a trace gets no second try
            with suppress(ShapeChanged):
                return call.op("value", ())(*operands)
        results = [
            *map(make_spec, result_shapes(kernels, operands), kernels.dtypes),
            *(specs[i].dense for i in kernels.written),
        ]
        if call is None or call.results != results:
            if len(self._calls) >= MAX_PLANS:
                self._calls.clear()
            call = self._calls[key] = Derivatives(kernels, specs, results)
        return call.op("value", ())(*operands)

    def _write_back(self, argument: Any, name: str, value: Tensor, is_only_result: bool) -> None:
        function, recorder = self._function.py_func.__name__, current()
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
            fill_array(argument, value)
            if recorder.tracks(value) and is_called_by_user(depth=3):
                warn(
                    f"{function} has filled the ndarray `{name}` with differentiated values, and what NumPy alone "
                    "computes from it has no derivative. Make the array with nd.zeros."
                )


op_for = functools.cache(_FromNumba)  # its native code is never unloaded, so there is nothing to gain by forgetting it


def from_numba(f: Any) -> Callable[..., Any]:
    """Make an `@njit` function an op, with derivatives up to the second in both modes.

    What the function writes into an array argument reaches a Tensor differentiably, and an ndarray as plain values.
    """
    if isinstance(f, _FromNumba):
        return f
    if not is_jitted(f):
        raise TypeError(f"from_numba takes a function decorated with @numba.njit, not {type(f).__name__}")
    return op_for(f)
