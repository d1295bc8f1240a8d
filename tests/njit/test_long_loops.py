"""Loops whose record passes its budget, and the disk cache."""

import math
import sys
import textwrap

import numpy as np
import pytest
from numba import njit, prange
from numpy.testing import assert_allclose

import nbdiff as nd
from support.processes import posix_only, run_script


def in_place(x, steps):
    old, now, total = np.zeros(len(x)), x.copy(), 0.0
    for t in range(steps):
        for i in range(len(x)):
            old[i] = now[i] + 1e-4 * x[i] * (now[i - 1] - now[i] * old[i])
        old, now = now, old
        total += now[t % len(x)] ** 2 / steps
    return total


def new_arrays(x, steps):
    u, done = x, 0
    while done < steps:
        u, done = (u + 1e-4 * x * (u[::-1] - u * u))[::-1], done + 1
    return np.sum(u * x)


def scalars(x, steps):
    y = x[0]
    for _ in range(100 * steps):
        y += 1e-6 * math.sin(y * x[1])
    return y


def overwritten_weights(x, steps):
    """The weights are read in the deepest loop, so stores to them are undone, also where a segment is run again."""
    weights, y = np.ones(len(x)), 0.0
    for _ in range(2):
        for i in range(len(x)):
            for j in range(i):
                y += weights[j] * x[i] * x[j] / 1e4
    for t in range(steps):
        for i in range(len(x)):
            y += 1e-7 * math.sin(y * x[i])
            weights[i] = t
    for i in range(len(x)):
        weights[i] = -1.0
        y += 0 * x[i]
    return y


@njit
def experiment(x, steps, last, k):
    old, now = np.zeros(len(x)), x * (1 + k / 9)
    for _ in range(steps):
        for i in range(len(x)):
            old[i] = now[i] + 1e-4 * x[i] * (now[i - 1] - now[i] * old[i])
        old, now = now, old
        last[k] = now[k]
    return np.sum(np.sin(now) * old)


def experiments(x, steps):
    total, last = 0.0, np.zeros(3)
    for k in prange(3):
        total += experiment(x, steps, last, k)
    return total * last.sum()


@pytest.mark.parametrize(
    "f",
    [*map(njit, [in_place, new_arrays, scalars, overwritten_weights, experiments]), njit(experiments, parallel=True)],
    ids=lambda f: f.__name__,
)
def test_a_checkpointed_loop_agrees_with_finite_differences(f):
    x, direction = np.random.default_rng(0).uniform(0.5, 1, (2, 100))
    value, gradient = nd.value_and_grad(f)(x, 50_000)
    assert_allclose(value, f(x, 50_000), 1e-12)
    slope = (f(x + 1e-5 * direction, 50_000) - f(x - 1e-5 * direction, 50_000)) / 2e-5
    assert_allclose(gradient.numpy() @ direction, slope, 1e-6)


@posix_only
@pytest.mark.parametrize("runs", ["f", "twice"])
def test_memory_stays_far_below_the_whole_record(runs):
    run_script(f"""
        import numba, resource
        @numba.njit
        def f(x, steps):
            u = x.copy()
            for _ in range(steps):
                for i in range(len(u)):
                    u[i] -= 1e-6 * u[i] * u[i]
            return u.sum()
        @numba.njit
        def twice(x, steps):
            total = 0.0
            for _ in range(2):
                total += f(x, steps) / 2
            return total
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
        nd.grad({runs})(np.ones(1000), 2)
        before = peak()
        gradient = nd.grad({runs})(np.ones(1000), 200_000)  # the record has 1,600 MB
        assert peak() - before < 200_000 and np.allclose(gradient, 1 / 1.2**2, 1e-5)
    """)


PROGRAM = """
    import numba, numpy as np
    TABLE, FACTOR = np.array([{entry}]), {factor}
    @numba.njit({options})
    def inner(x):
        return x ** {power} * TABLE[0]
    @numba.njit
    def f(x):
        return inner(x) * FACTOR
"""


def test_the_disk_cache_is_used_and_never_stale(monkeypatch):
    def slope(**changes):
        settings = {"entry": 1.0, "factor": 1.0, "power": 2, "options": ""} | changes
        exec(textwrap.dedent(PROGRAM.format(**settings)), namespace := {"__name__": "program"})
        return nd.grad(namespace["f"])(2.5).item()

    assert [slope(), slope(entry=2.0), slope(factor=3.0), slope(power=1), slope(options="'f8(i8)'")] == [
        5,
        10,
        15,
        1,
        0,
    ]
    monkeypatch.setattr("nbdiff.njit.kernels.type_function", None)
    assert slope(factor=3.0) == 15


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kept_tape_is_given_back_before_a_memory_error():
    script = """
        import numba, resource

        @numba.njit
        def spiral(x):
            y = x.copy()
            for _ in range(3):
                y = y * y[::-1]
            return y.sum()

        def in_use():
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData")) << 10

        x = nd.ones(10**6)
        nd.grad(spiral)(x), nd.broadcast_to(x, (2, 10**6)) + 1
        resource.setrlimit(resource.RLIMIT_DATA, (in_use() + (1 << 20),) * 2)
        before = in_use()
        try:
            nd.broadcast_to(x, (1000, 10**6)) + 1
        except MemoryError:
            print(before - in_use())
    """
    assert int(run_script(script)) > 40e6  # the free buffers alone hold less
