"""The limits that docs/limits.md states, and memory over long runs."""

import gc
import sys
import weakref
from contextlib import ExitStack

import numpy as np
import pytest

import nbdiff as nd
from nbdiff.core import tracer
from nbdiff.transforms.jit.function import MAX_TRACES
from support.processes import FULL_SIZE, posix_only, run_script


def test_rank_64_works_and_65_is_refused(mode):
    x = np.arange(4.0).reshape((2, *(1,) * 62, 2))
    np.testing.assert_array_equal(mode(nd.grad(lambda x: (x * x.T).sum()))(x).numpy(), 2 * x.T)
    with pytest.raises(ValueError, match="at most 64"):
        mode(lambda x: x[None])(nd.asarray(x))


def test_100_tapes_nest_and_one_more_is_refused():
    v = nd.Variable(3.0)
    with ExitStack() as stack:
        tapes = [stack.enter_context(nd.GradientTape()) for _ in range(100)]
        y = v * v
        with pytest.raises(RecursionError, match="100"):
            stack.enter_context(nd.GradientTape())
    assert tapes[0].gradient(y, v).item() == tapes[-1].gradient(y, v).item() == 6


def test_a_chain_far_deeper_than_pythons_stack(mode):
    length = 20_000 if FULL_SIZE else 1200

    def f(x):
        for _ in range(length):
            x = x * 1.0001 + 0.5
        return x.sum()

    value, slope = mode(nd.value_and_grad(f))(np.ones(3))
    np.testing.assert_allclose([value.item(), *slope.numpy()], [f(np.ones(3)), *[1.0001**length] * 3], rtol=1e-10)


def test_an_endless_trace_is_refused(monkeypatch):
    if not FULL_SIZE:
        monkeypatch.setattr(tracer, "MAX_NODES", 5000)

    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(nd.TracingError, match="scan"):
        nd.jit(endless)(1.0)


def test_many_shapes_keep_few_traces_and_warn_once():
    captured = []

    @nd.jit
    def f(scale, batch):
        held = nd.asarray([0.0, 1.0])
        captured.append(weakref.ref(held.payload))  # lives as long as the trace
        return scale * batch[:2] + held

    with pytest.warns(nd.RetraceWarning, match="'batch'") as seen:
        for size in range(2, 502 if FULL_SIZE else MAX_TRACES + 12):
            assert f(2.0, np.ones(size)).numpy().tolist() == [2, 3]
    gc.collect()
    assert len(seen) == 1 and sum(reference() is not None for reference in captured) == MAX_TRACES


# Its bounded cache of attribute names fills slowly, which would look like a leak.
clear_interpreter_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def growth(step, count):
    """How many more objects are alive after `count` more calls, once caches are full."""
    held = []
    for repeats in min(count, 200), count:
        for _ in range(repeats):
            step()
        gc.collect()
        clear_interpreter_caches()
        held.append(sys.getallocatedblocks())
    return held[1] - held[0]


def test_memory_is_flat_over_training(mode):
    w, optimizer = nd.Variable(np.zeros((8, 3))), nd.optim.AdamW(1e-3)
    x, labels = np.ones((5, 8)), np.arange(5) % 3

    @mode
    def step(x, labels):
        with nd.GradientTape() as tape:
            loss = nd.nn.cross_entropy(x @ w, labels)
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    assert growth(lambda: step(x, labels), 100_000 if FULL_SIZE else 2000) < 100


def test_custom_gradients_that_are_dropped_leave_nothing(mode):
    def make_and_use():
        ballast = np.ones(1000)

        @nd.custom_gradient
        def double(x):
            return x * 2, lambda g: g * ballast.size

        assert mode(nd.grad(double))(1.0).item() == 1000

    assert growth(make_and_use, 1000 if FULL_SIZE else 60) < 50


@posix_only
def test_unloaded_code_leaves_no_native_memory():
    script = """
        import resource
        from nbdiff.runtime import native
        code = [native.assemble(native.Source(None, lambda: "define void @f() { ret void }"))]
        for count in 300, 3000:
            for _ in range(count):
                native.link(code, ["f"], {})
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    before, after = map(int, run_script(script).split())
    assert after < 1.03 * before
