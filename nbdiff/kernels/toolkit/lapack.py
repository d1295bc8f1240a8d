"""Calls to SciPy's LAPACK and BLAS from kernels, and the copies that change a matrix to their order.

They read a matrix by columns, so what they see of one of our arrays is its transpose.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.runtime import blas_threads
from nbdiff.runtime.abi import BaseContext, Signature, TypingContext, cgutils
from nbdiff.runtime.symbols import emit_call

helper = numba.njit(error_model="numpy")

_ADDRESS, _INT = ir.IntType(8).as_pointer(), ir.IntType(32)
_BITS = attrgetter("bitwidth")
_PREFIXES = {types.float32: "s", types.float64: "d", types.complex64: "c", types.complex128: "z"}


def _by_reference(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value, element: types.Number
) -> ir.Value:
    if isinstance(kind, types.Array):
        return builder.bitcast(context.make_array(kind)(context, builder, value).data, _ADDRESS)
    wanted = element if isinstance(kind, types.Float) else types.uint8 if kind == types.uint8 else types.int32
    return builder.bitcast(cgutils.alloca_once_value(builder, context.cast(builder, value, kind, wanted)), _ADDRESS)


def _routine(
    name: str, library: str = "lapack", for_complex: str = "", extra: Sequence[int] = (), has_threads: bool = True
) -> Callable[..., int]:
    """A routine for the dtype of its widest array of floats. It takes scalars by value, and returns LAPACK's `info`.

    The complex one may have another name, and `extra` arguments, which the real one does not get. One that never
    starts threads is spared the lock of `blas_threads`, for which a batch of tiny matrices would queue.
    """

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        kinds = signature.args[0]
        element = max((x.dtype for x in kinds if isinstance(x, types.Array) and x.dtype in _PREFIXES), key=_BITS)
        given = zip(kinds, cgutils.unpack_tuple(builder, arguments[0]))
        pointers = [_by_reference(context, builder, kind, value, element) for kind, value in given]
        is_complex = isinstance(element, types.Complex)
        pointers = [pointer for i, pointer in enumerate(pointers) if is_complex or i not in extra]
        info = cgutils.alloca_once_value(builder, _INT(0))
        if library == "lapack" and not name.startswith("la"):  # the auxiliary routines report nothing
            pointers.append(builder.bitcast(info, _ADDRESS))
        symbol = _PREFIXES[element] + ((is_complex and for_complex) or name)
        if has_threads:
            emit_call(builder, blas_threads.__name__, "enter", ir.VoidType(), [])
        emit_call(builder, f"scipy.linalg.cython_{library}", symbol, ir.VoidType(), pointers)
        if has_threads:
            emit_call(builder, blas_threads.__name__, "leave", ir.VoidType(), [])
        return builder.load(info)

    def define(_: TypingContext, *arguments: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        return types.int32(types.StarArgTuple.from_types(arguments)), generate

    define.__name__ = name
    return intrinsic(define)


getrf, potrf, geqrf, geev, gbsv, gees, trsyl = map(_routine, "getrf potrf geqrf geev gbsv gees trsyl".split())
sytrd, gesdd = _routine("sytrd", for_complex="hetrd"), _routine("gesdd", extra=(12,))
stedc, larft, larfb, steqr = *map(_routine, ("stedc", "larft", "larfb")), _routine("steqr", has_threads=False)
orgqr, orgtr = _routine("orgqr", for_complex="ungqr"), _routine("orgtr", for_complex="ungtr")
gemm, trsm, trsv = (_routine(name, "blas") for name in ("gemm", "trsm", "trsv"))
syrk = _routine("syrk", "blas", for_complex="herk")  # which reads just the real parts of its scalars

ALL, SOME, VECTORS, LOWER, UPPER, LEFT, RIGHT, NO, TRANSPOSE, ADJOINT, UNIT = np.frombuffer(b"ASVLULRNTCU", np.uint8)
FORWARD, BACKWARD, COLUMNWISE, OWN_VECTORS = np.frombuffer(b"FBCI", np.uint8)
WORK_PER_COLUMN = 64  # enough for blocks of 32 reflections
MAX_WORKSPACE = 2**31 - 2**12  # with room for the rounding in `size_asked`
ASK = -1  # as the size of a workspace, has a routine write the size that it wants there


@helper
def size_asked(work: np.ndarray) -> int:
    """float32 may have rounded it down."""
    return int(work[0].real * 1.000001) + 1


@helper
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@helper
def copy_transposed(source: np.ndarray, target: np.ndarray) -> None:
    """As much as fits, in strips that stay in the cache."""
    rows, columns = min(source.shape[0], target.shape[1]), min(source.shape[1], target.shape[0])
    for start in range(0, rows, 32):
        for j in range(columns):
            for i in range(start, min(start + 32, rows)):
                target[j, i] = source[i, j]


@helper
def is_finite(a: np.ndarray, lower: bool) -> bool:
    """Of all elements, or of the lower triangle. LAPACK's iterations may never end on others."""
    finite = True
    for i in range(a.shape[0]):
        for j in range(i + 1 if lower else a.shape[1]):
            finite &= abs(a[i, j]) < math.inf
    return finite
