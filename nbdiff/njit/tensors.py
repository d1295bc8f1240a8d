"""A Tensor as an argument of an `@njit` function, which sees a read-only array."""

from __future__ import annotations

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from nbdiff.core.errors import TracingError
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, is_concrete
from nbdiff.runtime import abi


class TensorType(types.Array):
    def __init__(self, dtype: types.Type, ndim: int, layout: str) -> None:
        super().__init__(dtype, ndim, layout, readonly=True, name=f"Tensor({dtype}, {ndim}d, {layout})")


register_model(TensorType)(models.ArrayModel)


def _as_array(x: Tensor) -> np.ndarray:
    if not is_concrete(x) or current().tracer or current().tracks(x):
        raise TracingError(
            "an @njit function was given a tensor that is being differentiated or traced, which Numba cannot follow. "
            "Call `nd.from_numba(f)` in place of `f`."
        )
    return x.numpy()


@typeof_impl.register(Tensor)
def _type_of(x: Tensor, _: object) -> TensorType:
    kind = numba.typeof(_as_array(x))
    return TensorType(kind.dtype, kind.ndim, kind.layout)


@unbox(TensorType)
def _unbox(kind: TensorType, tensor: ir.Value, c: abi.UnboxContext) -> NativeValue:
    array = c.pyapi.call_method(tensor, "numpy")
    native = c.unbox(types.Array(kind.dtype, kind.ndim, kind.layout, readonly=True), array)
    c.pyapi.decref(array)
    return native
