"""The primitives behind NumPy's other functions, and those functions in groups. `test_numpy.py` has more values."""

import numpy as np

import nbdiff as nd
from support.records import AWKWARD, INF, NAN, Record, normal, positive, ufunc


def increasing(rng, shape):
    return np.cumsum(rng.uniform(0.5, 1, shape)) - 1.5


def bins(rng, shape):
    return rng.integers(0, 4, shape)


def recurrence(factors, terms):
    results = terms.copy()
    for i in reversed(range(len(factors))):
        results[i] += factors[i] * results[i + 1] if factors[i] and results[i + 1] else 0
    return results


RECORDS = [
    ufunc("copysign", arity=2, slopes=[([[0.0, -2.0, 2.0], [1.0, -0.0, -0.0]], [0, 1, -1])]),
    ufunc("signbit", differentiable=False),
    ufunc("nextafter", arity=2),
    ufunc("cbrt", positive, points=[[[*AWKWARD, 5e-324, 1e308, -27.0]]], ulps=4),
    ufunc(
        "fmod", positive, 2, points=[[[7, -7, -(2**63)], [-2, 2, -1]], [[1.0, -5.5, INF, 1.0], [0.0, 2.0, 1.0, INF]]]
    ),
    Record(
        "cumsum",
        lambda xp, x: xp.cumsum(x, 0),
        [[(3, 2)], [(0, 2)], [(131,)]],
        points=[[AWKWARD], [np.full(3, 100, "i1")], [np.array([2**63, 1, 1], "u8")]],
    ),
    Record(
        "cumprod",
        lambda xp, x: xp.cumprod(x, -1),
        [[(2, 4)], [(2, 0)], [(1,)]],
        points=[[AWKWARD], [[1e200, 1e200, 0.0]]],
        slopes=[([[2.0, 0.0, 3.0]], [1, 8, 0]), ([[0.0, 5.0, 0.0]], [6, 0, 0]), ([[0.0]], [1])],
    ),
    Record(
        "recurrence",
        lambda xp, factors, terms: nd.registry["recurrence"](factors, terms, reverse=True),
        [[(3,), (4,)], [(0,), (1,)]],
        reference=recurrence,
        points=[[[0.0, INF], [1.0, NAN, 0.0]]],
    ),
    Record(
        "convolve",
        lambda xp, a, v: xp.convolve(a, v, "same"),
        [[(5,), (2,)], [(1,), (1,)], [(4,), (70,)]],
        points=[[[1e30, 0.0, 1e-30], [1.0, 0.0]], [[1, 2, 3], [4, 5]]],
        covers=["correlate"],
    ),
    Record(
        "sort",
        lambda xp, x: (xp.sort(x, 0), xp.median(x), xp.quantile(x, 0.3, 1), x[xp.argsort(x[:, 0])]),
        [[(3, 4)], [(70, 1)]],
        points=[[[AWKWARD[:4] + AWKWARD[-1:]]]],
        covers=["argsort"],
    ),
    Record(
        "interp",
        lambda xp, x, knots, values: xp.interp(x, knots, values).astype(x.dtype),
        [[(6,), (4,), (4,)], [(), (1,), (1,)], [(0,), (2,), (2,)]],
        (normal, increasing, normal),
        points=[[AWKWARD, [-1.0, 0.0, 0.5, 0.5, 2.0, 2.0], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]]],
        slopes=[([[-1.0, 0.0, 1.0, 2.0, INF], [0.0, 1.0, 2.0], [0.0, 1.0, 4.0]], [0, 1, 3, 3, 0])],
        covers=["searchsorted"],
    ),
    Record(
        "sinc",
        lambda xp, x: xp.sinc(x / 4),
        [[(5,)], [(0,)]],
        points=[[[0.0, 1e-30, 0.63, 0.64, INF, NAN]]],
        slopes=[([[0.0, 1e-9]], [0, -(np.pi**2) / 48 * 1e-9])],
    ),
    Record(
        "einsum",
        lambda xp, a, b: (xp.einsum("bij,bjk,kk->ib", a, b, b[0]), xp.kron(a[0], xp.tril(b[1]))),
        [[(2, 2, 3), (2, 3, 3)], [(2, 0, 1), (2, 1, 1)]],
    ),
    Record(
        "roll",
        lambda xp, x: (xp.roll(x, (-4, 1), (-1, 0)), xp.roll(x, x.size)),
        [[(2, 3)], [(0, 2)], [(1, 70)]],
    ),
    Record(
        "assembly",
        lambda xp, x: xp.hstack([xp.pad(x, 1, "reflect"), xp.roll(xp.tile(x, 2), 1), xp.pad(xp.repeat(x, 2), 1)]),
        [[(3,)], [(1,)]],
    ),
    Record(
        "bincount",
        lambda xp, weights, x: xp.bincount(x, weights, 4),
        [[(6,), (6,)], [(1,), (1,)]],
        (normal, bins),
    ),
    Record(
        "functions that skip NaN",
        lambda xp, x: xp.nansum(x) + xp.nanmean(x) + xp.nanmax(x) + xp.nanvar(x) + xp.nan_to_num(x),
        [[(3,)]],
        points=[[[1.0, NAN, 3.0]]],
        slopes=[([[1.0, NAN, 3.0]], [2.5, 0, 11.5])],
    ),
]
