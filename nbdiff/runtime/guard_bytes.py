"""A slow way into a program, for testing the compiler: it surrounds every buffer with bytes that must not change.

They read as NaN, so a stray read shows too. `NBDIFF_GUARD_BYTES=1` turns it on.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, is_concrete, serials
from nbdiff.runtime import native
from nbdiff.runtime.entry import BAD_ARGUMENT

GUARD_BYTES = 512
_PROGRAM = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


def _guarded(spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Memory full of guard bytes, and an array with the spec's layout in the middle of it."""
    strides = [stride * spec.dtype.itemsize for stride in spec.strides]
    reach = [stride * (extent - 1) for stride, extent in zip(strides, spec.shape)] if spec.size else []
    memory = np.full(sum(map(abs, reach)) + spec.dtype.itemsize + 2 * GUARD_BYTES, 255, np.uint8)
    return memory, np.ndarray(spec.shape, spec.dtype, memory, GUARD_BYTES - sum(x for x in reach if x < 0), strides)


def bind(
    library: native.Library,
    *,
    shape_table: Sequence[int],
    arguments: Sequence[Spec],
    results: Sequence[Spec],
    returns: Sequence[int | None] | int,
    variables: int,
    workspace: int,
    temporaries: Sequence[tuple[int, int]],
    on_failure: Callable[[int, int], NoReturn],
    **_: object,
) -> Callable[..., Any]:
    """As `entry.bind`. `temporaries` are the offsets and sizes of the buffers in the workspace."""

    def run(*given: Any) -> Any:
        if any(
            isinstance(x, Tensor) and (x.spec is not spec or not is_concrete(x)) for x, spec in zip(given, arguments)
        ):
            on_failure(BAD_ARGUMENT, 0)
        memories, arrays = zip(*map(_guarded, (*arguments, *results)), (None, np.empty(0)))
        for array, x in zip(arrays, given):
            array[...] = x.payload if isinstance(x, Tensor) else x
        before = [array.tobytes() for array in arrays[: len(given)]]
        scratch, status = np.full(workspace + GUARD_BYTES, 255, np.uint8), np.zeros(2, np.int64)
        table, words = np.array([array.ctypes.data for array in arrays]), np.array([*shape_table, 0], np.int64)
        _PROGRAM(library["program"])(table.ctypes.data, words.ctypes.data, scratch.ctypes.data, status.ctypes.data)
        values = [array.copy() for array in arrays]
        for array in arrays:
            array[..., None].view("i1")[...] = -1
        for offset, size in temporaries:
            scratch[offset : offset + size] = 255
        if any((memory != 255).any() for memory in (*memories[:-1], scratch)):
            raise AssertionError("a compiled program wrote outside its buffers")
        if status[0]:
            on_failure(*status.tolist())
        for position, (x, value, old) in enumerate(zip(given, values, before)):
            if position < variables:
                x.payload, x.serial = value, next(serials)
            elif value.tobytes() != old:
                (x.payload if isinstance(x, Tensor) else x)[...] = value
        found = [*given, *map(Tensor, values[len(given) :], results)]
        return found[returns] if isinstance(returns, int) else tuple(None if i is None else found[i] for i in returns)

    return run
