"""Comparisons, logic, bits and choices."""

import math

import numpy as np

from nbdiff.core.errors import OtherBranch
from nbdiff.core.op import ops
from nbdiff.core.protocols import Check
from nbdiff.core.spec import BOOL, DType, Spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import constant_of
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.toolkit import complex_math
from nbdiff.kernels.toolkit.families import Rewrite, elementwise, flat, floating
from nbdiff.kernels.toolkit.rule_helpers import cast, common_dtype
from nbdiff.kernels.toolkit.scalar import Number, kernel, like, select


def _across_signs(ufunc: np.ufunc) -> Rewrite:
    """No dtype holds both int64 and uint64, so a negative number is dealt with apart."""

    def rewrite(x: Tensor, y: Tensor) -> Tensor | None:
        compare = getattr(ops, ufunc.__name__)
        kinds = "".join(dtype.kind for dtype in compare.dtypes(x.spec, y.spec)[0])
        if kinds not in ("iu", "ui"):
            return None
        signed, verdict = (x, ufunc(-1, 0)) if kinds == "iu" else (y, ufunc(0, -1))
        return where(signed < 0, bool(verdict), compare(*(cast(z, np.dtype("u8")) for z in (x, y))))

    return rewrite


@elementwise(np.equal, None, None, commutes=True, rewrite=_across_signs(np.equal), on_pairs=complex_math.equal)
def equal(x: Number, y: Number) -> bool:
    return x == y


@elementwise(
    np.not_equal,
    None,
    None,
    commutes=True,
    rewrite=_across_signs(np.not_equal),
    on_pairs=lambda z, w: ~complex_math.equal(z, w),
)
def not_equal(x: Number, y: Number) -> bool:
    return x != y


@elementwise(np.less, None, None, rewrite=_across_signs(np.less), on_pairs=complex_math.less)
def less(x: Number, y: Number) -> bool:
    return x < y


@elementwise(np.less_equal, None, None, rewrite=_across_signs(np.less_equal), on_pairs=complex_math.less_equal)
def less_equal(x: Number, y: Number) -> bool:
    return x <= y


@elementwise(np.greater, None, None, rewrite=_across_signs(np.greater), on_pairs=lambda z, w: complex_math.less(w, z))
def greater(x: Number, y: Number) -> bool:
    return x > y


@elementwise(
    np.greater_equal,
    None,
    None,
    rewrite=_across_signs(np.greater_equal),
    on_pairs=lambda z, w: complex_math.less_equal(w, z),
)
def greater_equal(x: Number, y: Number) -> bool:
    return x >= y


@elementwise(np.isnan, None, on_pairs=complex_math.isnan)
def isnan(x: Number) -> bool:
    return x != x


@elementwise(np.isinf, None, on_pairs=complex_math.isinf)
def isinf(x: Number) -> bool:
    return abs(x) == math.inf


@elementwise(np.isfinite, None, on_pairs=lambda z: isfinite(z.re) & isfinite(z.im))
def isfinite(x: Number) -> bool:
    return abs(x) < math.inf


@elementwise(np.logical_and, None, None, on_pairs=lambda z, w: ~(z.is_zero() | w.is_zero()))
def logical_and(x: Number, y: Number) -> bool:
    return (x != 0) & (y != 0)


@elementwise(np.logical_or, None, None, on_pairs=lambda z, w: ~(z.is_zero() & w.is_zero()))
def logical_or(x: Number, y: Number) -> bool:
    return (x != 0) | (y != 0)


@elementwise(np.logical_xor, None, None, on_pairs=lambda z, w: z.is_zero() ^ w.is_zero())
def logical_xor(x: Number, y: Number) -> bool:
    return (x != 0) != (y != 0)


@elementwise(np.logical_not, None, on_pairs=lambda z: z.is_zero())
def logical_not(x: Number) -> bool:
    return x == 0


@elementwise(np.bitwise_and, None, None)
def bitwise_and(x: int, y: int) -> int:
    return x & y


@elementwise(np.bitwise_or, None, None)
def bitwise_or(x: int, y: int) -> int:
    return x | y


@elementwise(np.bitwise_xor, None, None)
def bitwise_xor(x: int, y: int) -> int:
    return x ^ y


@elementwise(np.invert, None)
def invert(x: int) -> int:
    return ~x


@elementwise(np.left_shift, None, None)
def left_shift(x: int, y: int) -> int:
    return select(np.uint64(y) < np.uint64(64), like(x, x << (y & like(y, 63))), like(x, 0))


@elementwise(np.right_shift, None, None)
def right_shift(x: int, y: int) -> int:
    return select(np.uint64(y) < np.uint64(64), like(x, x >> (y & like(y, 63))), like(x, -1 if x < 0 else 0))


def _choice(condition: Spec, x: Spec, y: Spec) -> tuple[list[DType], DType]:
    dtype = common_dtype(x, y)
    return [BOOL, dtype, dtype], dtype


def _rewrite_where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    known = constant_of(condition)
    return None if known is None else x if known else y


@elementwise(
    _choice,
    None,
    lambda g, out, condition, x, y: where(condition, g, 0),
    lambda g, out, condition, x, y: where(condition, 0, g),
    rewrite=_rewrite_where,
    on_pairs=complex_math.partwise("where"),
)
def where(condition: bool, x: Number, y: Number) -> Number:
    return select(condition, x, y)


@elementwise(floating, flat, flat, cost=2, on_pairs=complex_math.share)
def share(x: float, y: float) -> float:
    """The slope of `maximum(x, y)` in x: 1, 0, or a half at a tie."""
    return select(x > y, like(x, 1), select(x < y, like(x, 0), select(x == y, like(x, 0.5), like(x, math.nan))))


@elementwise(
    np.maximum,
    lambda g, out, x, y: chain(g, share(x, y)),
    lambda g, out, x, y: chain(g, share(y, x)),
    on_pairs=complex_math.maximum,
)
def maximum(x: Number, y: Number) -> Number:
    """The larger of two, or NaN if either is. A tie shares the gradient equally."""
    return select(x != x, x, select(x > y, x, y))


@elementwise(
    np.minimum,
    lambda g, out, x, y: chain(g, share(y, x)),
    lambda g, out, x, y: chain(g, share(x, y)),
    on_pairs=complex_math.minimum,
)
def minimum(x: Number, y: Number) -> Number:
    """The smaller of two, or NaN if either is. A tie shares the gradient equally."""
    return select(x != x, x, select(x < y, x, y))


@elementwise(
    lambda label, classes: ([np.dtype("i8")] * 2, np.dtype("i8")),
    None,
    None,
    check=Check(
        kernel(lambda label, classes: (label >= 0) & (label < classes)), "i", IndexError, "a label is out of range"
    ),
)
def checked_label(label: int, classes: int) -> int:
    """A class label. Unlike an index, it may not count from the end."""
    return label


@elementwise(
    lambda holds: ([BOOL], BOOL),
    None,
    check=Check(
        kernel(lambda holds: holds),
        "b",
        OtherBranch,
        "a Python branch, mask or index differs between the examples of vmap, or from the call that was traced. "
        "Write it with np.where",
    ),
)
def assumed(holds: bool) -> bool:
    return holds


assumed.must_run = True
