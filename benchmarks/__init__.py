"""asv benchmarks. Each `setup` runs its work once, so that only `compilation.py` times the compiler."""

import numpy as np

import nbdiff as nd

MODES = {"eager": lambda f: f, "jit": nd.jit}


def normal(*shape, dtype="float32", seed=0):
    return nd.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def call_often(call, count):
    """asv makes one call per sample where there is a `setup`, which is too short to time for small work."""
    for _ in range(count):
        call()
