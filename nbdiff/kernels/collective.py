"""A weighted mean over the processes of a job, as an op that compiled code can run."""

import ctypes
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.scalar import Definition
from nbdiff.runtime.abi import BaseContext, Signature, TypingContext

# Sums an array over all processes, in place, given its address, its length and the bytes of an element.
Summation = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@intrinsic
def _sum_everywhere(
    _: TypingContext, function: types.Type, address: types.Type, length: types.Type, itemsize: types.Type
) -> Definition:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), generate


# It stays out of the registry, since it jumps to the address that it is given.
@opaque(lambda channel, weight, forbidden, values: (channel, values), *[None] * 4, multiple=True, register=False)
def mean_over_ranks(
    channel: np.ndarray,
    weight: np.ndarray,
    forbidden: np.ndarray,
    values: np.ndarray,
    next_channel: np.ndarray,
    out: np.ndarray,
) -> None:
    """`values` holds a flag for each of `forbidden`, then the data, then a 1. No rank may set a forbidden flag.

    `channel` holds the address of a Summation. As data, it leaves the code cacheable. It is handed from each call to
    the next, so that the compiler neither drops nor reorders one.
    """
    flags, share = len(forbidden), weight[0]
    if not 0 <= share < np.inf:
        raise ValueError("a rank's weight must be finite and not negative")
    for i in range(flags):
        out[i] = values[i]
    for i in range(flags, len(out)):
        out[i] = share * values[i] if share else 0  # the mean over an empty shard is NaN
    _sum_everywhere(channel[0], out.ctypes.data, len(out), out.itemsize)
    next_channel[0], total = channel[0], out[-1]
    if total == 0:
        raise ValueError("every rank has a weight of zero, so there is nothing to average")
    for i in range(flags):
        if forbidden[i] and out[i]:
            raise ValueError(
                "a gradient is None or sparse on this rank but not on another. Under jit, all ranks must use "
                "the same variables in the same way: branch with nd.cond, or run this step eagerly."
            )
    for i in range(flags, len(out)):
        out[i] /= total
