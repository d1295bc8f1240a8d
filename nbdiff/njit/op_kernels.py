"""An op's compiled kernels as Numba functions on arrays, for `Op.forward` and `Op.backward`.

A kernel is chosen by shapes and strides, which Numba's types leave out. So these functions step out to Python for
that choice, and the arithmetic is that of the very kernel that the tape runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from nbdiff.autodiff.pullback import Pullback
from nbdiff.core.op import Mask, Op, Params
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.tensor import Tensor, from_array, to_array
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.runtime.abi import as_dtype


def _as_numba(name: str, run: Callable[..., Any], result_type: Callable[..., Any]) -> Any:
    def on_arrays(arrays: Sequence[Any]) -> Any:
        with under(EAGER):
            return run(*(from_array(to_array(x)) for x in arrays))

    @overload(on_arrays)
    def compiled(arrays):  # type: ignore[no-untyped-def]
        returned = result_type(*(x if isinstance(x, types.Array) else types.Array(x, 0, "C") for x in arrays))

        def call(arrays):  # type: ignore[no-untyped-def]
            with numba.objmode(result=returned):
                result = on_arrays(arrays)
            return result

        return call

    def kernel(*arrays: Any) -> Any:
        return on_arrays(arrays)

    kernel.__name__ = kernel.__qualname__ = name
    return numba.njit(kernel)


def forward_kernel(op: Op) -> Any:
    def result_type(*arrays: Any) -> Any:
        out = op.plan([from_array(np.zeros((1,) * x.ndim, as_dtype(x.dtype))) for x in arrays], {}).results[0]
        return types.Array(numba.from_dtype(out.dtype), out.ndim, "C")

    return _as_numba(op.name, lambda *operands: np.asarray(op(*operands)), result_type)


def backward_kernel(op: Op, needed: Mask, params: Params) -> Any:
    def run(*tensors: Tensor) -> tuple[np.ndarray | None, ...]:
        count = (len(tensors) - len(needed)) // 2
        cotangents, outs, inputs = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
        plan = op.plan(inputs, dict(params))
        if len(outs) != len(plan.results) or not all(x.spec.matches(y) for x, y in zip(tensors, plan.results * 2)):
            raise ValueError(
                f"the backward kernel of {op.name} takes a cotangent and a result like {plan.results}, then the inputs"
            )
        pullback = Pullback(plan, needed)
        values = [*inputs, *(from_array(np.asarray(x)) for x in outs)]
        saved = [values[i].payload for i in pullback.reads]
        serials = [0] * len(values)
        found = (
            pullback(pullback.tracked, cotangents, serials, saved)
            if pullback.is_differentiable
            else [None] * len(needed)
        )
        return tuple(
            np.asarray(zeros(x.spec) if g is None else g) if wanted else None
            for g, x, wanted in zip(found, inputs, needed)
        )

    def result_type(*arrays: Any) -> Any:
        inputs = arrays[len(arrays) - len(needed) :]
        return types.Tuple(
            [types.Array(x.dtype, x.ndim, "C") if wanted else types.none for x, wanted in zip(inputs, needed)]
        )

    return _as_numba(f"{op.name}_backward", run, result_type)
