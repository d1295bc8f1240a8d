"""Ufuncs of `scipy.special` that are a line in ours, and that SciPy's own Python code calls."""

import math
from collections.abc import Callable

from nbdiff import special
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor


def _exprel(x: Tensor) -> Tensor:
    """`expm1(x) / x`. Near 0 it is a series, so that its derivatives are accurate there too."""
    is_near, series = abs(x) < 0.1, x * 0 + 1
    for n in range(14, 1, -1):
        series = 1 + series * x / n
    return ops.where(is_near, series, ops.expm1(x) / ops.where(is_near, 1, x))


def _box_cox(logarithm: Tensor, power: Tensor) -> Tensor:
    return ops.where(ops.isinf(logarithm), ops.expm1(power * logarithm) / power, logarithm * _exprel(power * logarithm))


def _student(df: Tensor, t: Tensor) -> Tensor:
    from nbdiff import stats

    return stats.t.cdf(t, df)


COMPOSITES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in ("log1p", "expm1", "exp2", "cbrt")},
    "exp10": lambda x: 10.0**x,
    "cosm1": lambda x: -2 * ops.sin(x / 2) ** 2,
    "sindg": lambda x: ops.sin(x * (math.pi / 180)),
    "cosdg": lambda x: ops.cos(x * (math.pi / 180)),
    "exprel": _exprel,
    "boxcox": lambda x, power: _box_cox(ops.log(x), power),
    "boxcox1p": lambda x, power: _box_cox(ops.log1p(x), power),
    "huber": lambda d, r: ops.where(d < 0, math.inf, ops.where(abs(r) <= d, r * r / 2, d * (abs(r) - d / 2))),
    "pseudo_huber": lambda d, r: ops.where(d < 0, math.inf, ops.chain_divide(d * r * r, d + ops.hypot(d, r))),
    "binom": lambda n, k: 1 / ((n + 1) * special.beta(n - k + 1, k + 1)),
    "loggamma": lambda x: ops.where(x < 0, math.nan, special.gammaln(x)),
    "stdtr": _student,
    "chdtr": lambda df, x: special.gammainc(df / 2, x / 2),
    "chdtrc": lambda df, x: special.gammaincc(df / 2, x / 2),
    "fdtr": lambda m, n, x: special.betainc(m / 2, n / 2, m * x / (n + m * x)),
    "fdtrc": lambda m, n, x: special.betainc(n / 2, m / 2, n / (n + m * x)),
}
