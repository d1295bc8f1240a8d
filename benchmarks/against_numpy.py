"""Eager functions of a million elements, as a multiple of NumPy's time in the same run."""

import timeit
from functools import partial

import numpy as np

import nbdiff as nd

GRID = np.linspace(-3, 3, 1000)
CASES = {
    "sort": lambda xp, x, i: xp.sort(x),
    "argsort": lambda xp, x, i: xp.argsort(x),
    "median": lambda xp, x, i: xp.median(x),
    "correlate": lambda xp, x, i: xp.correlate(x, x[:32]),
    "argmax": lambda xp, x, i: xp.argmax(x),
    "nanmax": lambda xp, x, i: xp.nanmax(x),
    "interp": lambda xp, x, i: xp.interp(x, GRID, GRID),
    "floor_divide": lambda xp, x, i: i // 7,
    "transposed_add": lambda xp, x, i: x.reshape(1000, -1).T + x.reshape(1000, -1),
}


def track_time(case):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=1_000_000), rng.integers(-(10**9), 10**9, 1_000_000)
    ours, theirs = (
        min(timeit.repeat(partial(CASES[case], xp, *map(xp.asarray, arrays)), number=1, repeat=15)) for xp in (nd, np)
    )
    return ours / theirs


track_time.params, track_time.param_names, track_time.unit = list(CASES), ("function",), "times NumPy's"
