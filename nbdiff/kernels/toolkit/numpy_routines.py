"""NumPy's own sorts and searches of a contiguous vector, for kernels. They use the widest vectors, and need no GIL."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.runtime import abi
from nbdiff.runtime.abi import BaseContext, Signature, TypingContext, cgutils
from nbdiff.runtime.symbols import emit_call

_ADDRESS = ir.IntType(8).as_pointer()


def address(symbol: str) -> int:
    name, dtype = symbol.split("_")
    return abi.array_function(name, np.dtype(dtype))


def _routine(name: str, place_of_count: int) -> Callable[..., None]:
    """A function of vectors. The routine gets their data, the first one's length among those, and a last null."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        kinds = signature.args[0]
        arrays = [
            context.make_array(x)(context, builder, y)
            for x, y in zip(kinds, cgutils.unpack_tuple(builder, arguments[0]))
        ]
        values = [builder.bitcast(array.data, _ADDRESS) for array in arrays]
        values.insert(place_of_count, arrays[0].nitems)
        emit_call(builder, __name__, f"{name}_{kinds[0].dtype}", ir.IntType(32), [*values, _ADDRESS(None)])
        return context.get_dummy_value()

    def define(_: TypingContext, *arrays: types.Type) -> tuple[Signature, Callable[..., ir.Value]] | None:
        is_contiguous = all(isinstance(x, types.Array) and x.layout == "C" for x in arrays)
        if not is_contiguous or any(x.dtype != types.int64 for x in arrays[1:]):
            return None
        return types.void(types.StarArgTuple.from_types(arrays)), generate

    define.__name__ = name
    return intrinsic(define)


sort = _routine("sort", 1)  # (x), in place
argsort = _routine("argsort", 2)  # (x, positions), which must start as `arange`; it is not stable
argmax, argmin = _routine("argmax", 1), _routine("argmin", 1)  # (x, one position), for an x that is not empty
