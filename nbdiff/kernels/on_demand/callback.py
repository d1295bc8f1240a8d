"""A call to Python from inside a program."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.types import Type

from nbdiff.core.lazy import cached_property
from nbdiff.core.op import Gradients, Mask, Params, Plan, Runner
from nbdiff.core.protocols import KernelOp
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Shape, Spec
from nbdiff.core.tensor import Tensor, concrete, from_array
from nbdiff.runtime import abi

ArrayFunction = Callable[..., Sequence[np.ndarray]]
_pending = threading.local()  # an exception, while the program that it has stopped returns


def _array_at(address: int, spec: Spec) -> np.ndarray:
    if not spec.size:
        return np.empty(spec.shape, spec.dtype)
    return np.ndarray(spec.shape, spec.dtype, memoryview((ctypes.c_char * spec.nbytes).from_address(address)))


class Callback(KernelOp):
    """`function(*ndarrays)`, which gives arrays of just the `results`' specs. It gets copies, which it may keep."""

    multiple = foreign = specialised = True

    def __init__(self, name: str, function: ArrayFunction, operands: Sequence[Spec], results: Sequence[Spec]) -> None:
        super().__init__(name, register=False)
        self.function, self.operands, self.results = function, tuple(x.dense for x in operands), tuple(results)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Callback):
            return False
        return other.function is self.function and (other.operands, other.results) == (self.operands, self.results)

    def __hash__(self) -> int:
        return id(self.function)

    def infer(self, *specs: Spec) -> tuple[Spec, ...]:
        return self.results

    def _call(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        with under(EAGER):
            return self.function(*(x.copy() for x in arrays))

    def runner(self, plan: Plan) -> Runner:
        def run(*operands: Tensor) -> tuple[Tensor, ...]:
            results = self._call([concrete(x, self.name) for x in operands])
            return tuple(from_array(np.array(x, spec.dtype, order="C")) for x, spec in zip(results, self.results))

        return run

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return ()

    def vjp(self, needed: Mask, g: Gradients, out: object, *operands: Tensor) -> Gradients:
        raise self.no_derivative(". Give it one with nd.custom_gradient or nd.custom_jvp")

    # As a kernel

    def core_ranks(self, specs: Sequence[Spec], params: Params) -> Sequence[int]:
        return [spec.ndim for spec in specs]

    def batch_shape(self, specs: Sequence[Spec], params: Params) -> Shape:
        return ()

    def integers(self, params: Params) -> list[int]:
        return []

    def kernel_for(self, specs: Sequence[Spec]) -> abi.Dispatcher:
        raise TypeError(f"{self.name} calls Python, so it is no Numba function")

    def error(self, detail: int | None) -> Exception:
        """A program holds this method, and through it the native entry below."""
        if detail is None:
            return RuntimeError(f"{self.name} raised an exception")
        return vars(_pending).pop("exception")

    def address(self, specs: Sequence[Spec], argument_types: tuple[Type, ...], load: Callable[..., int]) -> int:
        return ctypes.cast(self._entry, ctypes.c_void_p).value or 0

    @cached_property
    def _entry(self) -> Any:
        """A C function with the arguments of a Numba kernel. ctypes takes the GIL for it."""
        specs, places, count = [*self.operands, *self.results], [], abi.WORDS_BEFORE_ARGUMENTS
        for spec in specs:
            places.append(count + abi.DATA_WORD)
            count = places[-1] + 1 + 2 * spec.ndim

        def entry(*words: int) -> int:
            try:
                arrays = [_array_at(words[place], spec) for place, spec in zip(places, specs)]
                results = self._call(arrays[: len(self.operands)])
                for target, result in zip(arrays[len(self.operands) :], results, strict=True):
                    target[...] = result
            except BaseException as exception:  # Ctrl-C too
                _pending.exception = exception
                return abi.RAISED
            return abi.RETURNED

        return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * count)(entry)


def call_python(name: str, function: ArrayFunction, results: Sequence[Spec], *operands: Tensor) -> tuple[Tensor, ...]:
    return Callback(name, function, [x.spec for x in operands], results)(*operands)
