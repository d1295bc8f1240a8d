"""Eager functions of a million elements, as a multiple of NumPy's time in the same run."""

import timeit

import numpy as np

import nbdiff as nd

GRID = np.linspace(-3, 3, 1000)
CASES = {
    "sort": lambda x, i: np.sort(x),
    "argsort": lambda x, i: np.argsort(x),
    "median": lambda x, i: np.median(x),
    "correlate": lambda x, i: np.correlate(x, x[:32]),
    "argmax": lambda x, i: np.argmax(x),
    "nanmax": lambda x, i: np.nanmax(x),
    "interp": lambda x, i: np.interp(x, GRID, GRID),
    "floor_divide": lambda x, i: i // 7,
    "transposed_add": lambda x, i: x.reshape(1000, -1).T + x.reshape(1000, -1),
}


def track_time(case):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=1_000_000), rng.integers(-(10**9), 10**9, 1_000_000)
    ours, theirs = (
        min(timeit.repeat(lambda inputs=inputs: CASES[case](*inputs), number=1, repeat=15))
        for inputs in ([*map(nd.asarray, arrays)], arrays)
    )
    return ours / theirs


track_time.params, track_time.param_names, track_time.unit = list(CASES), ("function",), "times NumPy's"
