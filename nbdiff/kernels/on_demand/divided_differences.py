"""The first terms of the series of a function of a Hermitian matrix, in its eigenvectors (Daleckii and Krein).

A `table` has the eigenvalues in its first row, and then the function and its first two derivatives there.
"""

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.arithmetic import chain
from nbdiff.kernels.spectra import as_row
from nbdiff.kernels.toolkit.families import Elementwise, floating
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.rule_helpers import swapped
from nbdiff.kernels.toolkit.scalar import kernel, like


def first_differences(values: Tensor, heights: Tensor, slopes: Tensor) -> Tensor:
    """`(f(x) - f(y)) / (x - y)` for each pair. The mean slope stands in where rounding explains the rest."""
    (x, y), (fx, fy), (sx, sy) = ((as_row(row), swapped(as_row(row))) for row in (values, heights, slopes))
    eps, quotient, mean = float(np.finfo(values.dtype).eps), (fx - fy) / (x - y), (sx + sy) / 2
    is_noise = abs((quotient - mean) * (x - y)) <= 4 * eps * (abs(fx) + abs(fy) + abs(x * sx) + abs(y * sy))
    is_flat = (abs(x - y) < eps**0.5) & (abs(sx - sy) <= eps**0.5 * abs(mean))
    return ops.where((x == y) | (ops.isfinite(mean) & (is_noise | is_flat)), mean, quotient)


@kernel
def _second_difference(table: np.ndarray, first: np.ndarray, i: int, j: int, k: int) -> complex:
    """Of ascending eigenvalues. As in `first_differences`, the mean curvature may stand in."""
    low, high = min(i, j, k), max(i, j, k)
    middle, gap = i + j + k - low - high, (table[0, high] - table[0, low]).real
    mean = (table[3, i] + table[3, j] + table[3, k]) / 6
    if gap == 0:
        return mean
    quotient = (first[middle, high] - first[low, middle]) / gap
    slopes, heights = abs(table[2, low]) + abs(table[2, high]), abs(table[1, low]) + abs(table[1, high])
    eps = np.finfo(table.real.dtype).eps
    noise = 4 * eps * heights / gap + (4 * eps * heights * abs(mean)) ** 0.5 + eps ** (2 / 3) * slopes
    return mean if abs(quotient - mean) * gap <= noise else quotient


@kernel
def _is_zero(x: np.ndarray) -> bool:
    for value in x.flat:
        if value != 0:
            return False
    return True


@opaque(
    lambda table, first, p, q: p,
    None,
    None,
    lambda g, out, table, first, p, q: ops.second_order_term(table, first, g, swapped(q)),
    lambda g, out, table, first, p, q: ops.second_order_term(table, first, swapped(p), g),
    cores=lambda n: [(4, n), (n, n), (n, n), (n, n)],
    holomorphic=True,
)
def second_order_term(table: np.ndarray, first: np.ndarray, p: np.ndarray, q: np.ndarray, out: np.ndarray) -> None:
    """`p @ q`, with each term weighted by a second difference. Until the second derivative, one of the two is zero."""
    out.fill(0)
    if not (_is_zero(p) or _is_zero(q)):
        for i in range(len(p)):
            for j in range(len(p)):
                for k in range(len(p)):
                    out[i, k] += _second_difference(table, first, i, j, k) * p[i, j] * q[j, k]


def _remainder_rule(g: Tensor, out: Tensor, x: Tensor, order: int) -> Tensor:
    if not order:
        raise left_out.no_derivative(" past the second: those of funm end there")
    return chain(g, left_out(x, order=order - 1))


# Zero, as are its derivatives up to `order`. It stands for the rest of a series, so that asking for more is an error.
left_out: Elementwise = Elementwise(
    kernel(lambda x: like(x, 0)), lambda x, order: floating(x), _remainder_rule, name="series_remainder"
)
