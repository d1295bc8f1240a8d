"""The parts and the phases of complex numbers."""

import math

import numpy as np

from nbdiff.core.aliasing import freeze, view
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import cast, move_axis
from nbdiff.ops.arguments import inexact, numpy_function, one_axis, shaping, tensor
from nbdiff.ops.calculus import cumsum, diff
from nbdiff.ops.creation import asarray, zeros_like


@numpy_function()
def real(val: TensorLike) -> Tensor:
    """A view of the real part."""
    val = tensor(val)
    return view(ops.real, val) if val.spec.is_complex else val


@numpy_function()
def imag(val: TensorLike) -> Tensor:
    """A view of the imaginary part."""
    val = tensor(val)
    return view(ops.imag, val) if val.spec.is_complex else freeze(zeros_like(val), "the array is real")


@numpy_function("conj")
def conjugate(x: TensorLike, /) -> Tensor:
    """The complex conjugate."""
    x = tensor(x)
    return ops.conjugate(x) if x.spec.is_complex else asarray(x)


@numpy_function()
def angle(z: TensorLike, deg: bool = False) -> Tensor:
    """The phase, from -pi to pi, or in degrees. Its slope at 0 is 0."""
    phase = ops.arctan2(imag(z), real(z))
    return phase * (180 / math.pi) if deg else phase


@numpy_function()
def iscomplex(x: TensorLike) -> Tensor:
    """Which elements have an imaginary part that is not zero."""
    return imag(x) != 0


@numpy_function()
def isreal(x: TensorLike) -> Tensor:
    """Which elements have an imaginary part of zero."""
    return imag(x) == 0


@numpy_function()
def real_if_close(a: TensorLike, tol: float = 100) -> Tensor:
    """The real part if all imaginary parts are below `tol` roundings, and else the array. It cannot be traced."""
    a = tensor(a)
    if not a.spec.is_complex:
        return a
    limit = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return real(a) if np.all(abs(shaping(a, "the imaginary parts").imag) < limit) else a


@numpy_function()
def unwrap(p: TensorLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Tensor:
    """Add multiples of `period`, so that neighbours differ by at most `discont` or half of that. Its slope is 1."""
    p = tensor(p)
    keeps_integers = p.dtype.kind in "iu" and isinstance(period, int)
    rows = move_axis(inexact(p), one_axis(axis, p.ndim), -1)
    jumps = diff(ops.stop_gradient(rows), prepend=ops.stop_gradient(rows[..., :1]))
    turns = ops.sign(jumps) * ops.ceil(abs(jumps) / period - 0.5)
    turns = ops.where(abs(jumps) < (period / 2 if discont is None else discont), 0, turns)
    result = move_axis(rows - period * cumsum(turns, -1), -1, axis)
    return cast(result, p.dtype) if keeps_integers else result
