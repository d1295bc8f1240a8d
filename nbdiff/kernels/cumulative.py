"""Running sums and products, and sliding dot products, along the last axis."""

import numba
import numpy as np

from nbdiff.core.op import Gradients, ops
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import filled, total
from nbdiff.kernels.toolkit.scalar import widened
from nbdiff.tuning import CORRELATED_BLOCK


def _padded(x: Tensor, before: int, after: int, value: float = 0) -> Tensor:
    head, tail = (filled(make_spec((*x.shape[:-1], count), x.dtype), value) for count in (before, after))
    return ops.concatenate(head, x, tail, axis=x.ndim - 1)


@opaque(
    lambda x, reverse: x,
    lambda g, out, x, reverse: ops.cumsum(g, reverse=not reverse),
    cores=lambda n: [(n,)],
    jvp=lambda tangents, out, x, reverse: ops.cumsum(tangents[0], reverse=reverse),
    holomorphic=True,
)
def cumsum(x: np.ndarray, out: np.ndarray, reverse: int) -> None:
    """Running sums, from either end. float32 is added up in float64."""
    if len(x):
        i, step = (len(x) - 1, -1) if reverse else (0, 1)
        running = widened(x[i])
        out[i] = running
        for _ in range(len(x) - 1):
            i += step
            running += x[i]
            out[i] = running


def _by_factors(g: Tensor, out: Tensor, factors: Tensor, terms: Tensor, reverse: bool) -> Tensor:
    flow = recurrence(factors, g, reverse=not reverse)
    return chain(flow[..., :-1], out[..., 1:]) if reverse else chain(flow[..., 1:], out[..., :-1])


def _recurrence_tangent(tangents: Gradients, out: Tensor, factors: Tensor, terms: Tensor, reverse: bool) -> Tensor:
    carried = tangents[0]
    if carried is not None:
        carried = _padded(chain(carried, out[..., 1:] if reverse else out[..., :-1]), int(not reverse), int(reverse))
    return recurrence(factors, total([carried, tangents[1]]), reverse=reverse)


def _recurrence_shape(factors: Spec, terms: Spec, reverse: bool) -> Spec:
    if factors.size != terms.size - 1:
        raise ValueError(f"a recurrence of {terms.size} terms needs {terms.size - 1} factors, not {factors.size}")
    return terms


@opaque(
    _recurrence_shape,
    _by_factors,
    lambda g, out, factors, terms, reverse: ops.recurrence(factors, g, reverse=not reverse),
    cores=lambda n: [(n,), (n + 1,)],
    jvp=_recurrence_tangent,
    holomorphic=True,
)
def recurrence(factors: np.ndarray, terms: np.ndarray, out: np.ndarray, reverse: int) -> None:
    """Each result is its term plus the previous result times the factor between them. A zero beats NaN, as in `chain`.

    Its derivatives are recurrences too, so those of `cumprod` never divide, at any order.
    """
    i, step = (len(factors), -1) if reverse else (0, 1)
    running = widened(terms[i])
    out[i] = running
    for _ in range(len(factors)):
        factor = factors[min(i, i + step)]
        i += step
        running = terms[i] + (0.0 if factor == 0 or running == 0 else factor * running)
        out[i] = running


def _earlier(products: Tensor) -> Tensor:
    return _padded(products[..., :-1], 1, 0, 1)


@opaque(
    lambda x: x,
    lambda g, out, x: chain(recurrence(x[..., 1:], g, reverse=True), _earlier(out)),
    cores=lambda n: [(n,)],
    jvp=lambda tangents, out, x: recurrence(x[..., 1:], chain(tangents[0], _earlier(out)), reverse=False),
    holomorphic=True,
)
def cumprod(x: np.ndarray, out: np.ndarray) -> None:
    """Running products."""
    for i in range(len(x)):
        out[i] = out[i - 1] * x[i] if i else x[i]


_FEW_OVERLAPS = 32  # with fewer, vectors run along the taps


@numba.njit(error_model="numpy", fastmath={"reassoc"})
def _dot(signal: np.ndarray, taps: np.ndarray) -> complex:
    summed = widened(taps[0] * signal[0])
    for j in range(1, len(taps)):
        summed += taps[np.uint64(j)] * signal[np.uint64(j)]
    return summed


def _overlaps(signal: Spec, taps: Spec) -> Spec:
    if not 0 < taps.size <= signal.size:
        raise ValueError(f"cannot slide {taps.size} elements along {signal.size}")
    return make_spec((signal.size - taps.size + 1,), signal.dtype)


@opaque(
    _overlaps,
    lambda g, out, signal, taps: ops.correlate(_padded(g, taps.shape[-1] - 1, taps.shape[-1] - 1), taps[..., ::-1]),
    lambda g, out, signal, taps: ops.correlate(signal, g),
    cores=lambda n, taps: [(n,), (taps,)],
    jvp=lambda tangents, out, signal, taps: total(
        ops.correlate(a, b) for a, b in ((tangents[0], taps), (signal, tangents[1])) if a is not None and b is not None
    ),
    holomorphic=True,
)
def correlate(signal: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    """The dot product of `taps` with each stretch of `signal` that is as long."""
    if len(out) < _FEW_OVERLAPS:
        for i in range(len(out)):
            out[i] = _dot(signal[i:], taps)
        return
    for start in range(0, len(out), CORRELATED_BLOCK):
        block, whole = out[start : start + CORRELATED_BLOCK], len(taps) - len(taps) % 4
        for i in range(len(block)):
            block[i] = 0
        for j in range(0, whole, 4):
            a, b, c, d, x = taps[j], taps[j + 1], taps[j + 2], taps[j + 3], signal[start + j :]
            for i in range(len(block)):
                block[i] += (a * x[i] + b * x[i + 1]) + (c * x[i + 2] + d * x[i + 3])
        for j in range(whole, len(taps)):
            a, x = taps[j], signal[start + j :]
            for i in range(len(block)):
                block[i] += a * x[i]
