"""Ops, tapes and `jit` are entered through native code, which must count references and fail as Python would."""

import gc
import inspect
import signal
import sys
import tracemalloc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from support.processes import posix_only, run_script

SCALE = 2.0
X, NDARRAY, ROWS = nd.asarray(np.arange(1.0, 5.0)), np.arange(4.0), nd.asarray([0, 0, 3])
WEIGHT, OPTIMIZER = nd.Variable(np.ones(4)), nd.optim.SGD(1e-6)


def of_everything(x):
    first, second = nd.linalg.eigh(nd.diag(x))
    parts = x[0] * x[1], x[1:].sum(), x[ROWS].sum(), nd.sqrt(x) ** 2, 2 - x * WEIGHT + NDARRAY, first + second[0]
    return nd.concatenate([part.reshape(-1) for part in parts * 4]).sum(axis=0)


scaled, paired = nd.jit(lambda x, y, n: x * y * n * SCALE), nd.jit(lambda x: {"x": x, "twice": 2 * x})
trained = nd.jit(lambda x: OPTIMIZER.minimize(lambda: (WEIGHT * x).sum(), [WEIGHT]))
picked = nd.jit(lambda x, i: x[i])
CALLS = {
    "operators": lambda: (X * X, 2.5 * X, X + 0.0, X - 3, X / NDARRAY[1:2], WEIGHT * X, X @ X, X * [1, 2, 3, 4]),
    "gradient": lambda: nd.grad(of_everything)(X),
    "second order": lambda: nd.grad(lambda x: nd.grad(lambda y: nd.sin(y[1:] * x[0]).sum())(x).sum())(X),
    "jit": lambda: (scaled(X, NDARRAY, 3), scaled(X, 0.5, 3), scaled(X, X, n=1), paired(X), trained(X)),
}
FAILING = {
    "shapes that differ": lambda: nd.grad(lambda x: x + x[1:])(X),
    "an index out of range": lambda: nd.grad(lambda x: x[ROWS + 1].sum())(X),
    "the same under jit": lambda: picked(X, ROWS + 1),
    "a list by keyword": lambda: nd.registry["sum"](X, axes=[0], keepdims=False),
}


@pytest.mark.parametrize("name", CALLS | FAILING)
def test_a_call_leaves_no_reference_and_no_memory_behind(name):
    def call():
        with pytest.raises((ValueError, IndexError, TypeError)) if name in FAILING else nullcontext():
            (CALLS | FAILING)[name]()

    def repeat(count):
        for _ in range(count):
            call()
        gc.collect()
        watched = X, X.payload, X.spec, NDARRAY, ROWS, WEIGHT, scaled, nd.multiply, nd.Tensor
        # CPython's cache of attribute lookups slowly fills with names that optree has asked for.
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*optree*")])
        return [sys.getrefcount(x) for x in watched], sum(trace.size for trace in held.traces)

    call()
    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = repeat(50), repeat(500)
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 500 * 16  # less than any one object for each call


def test_a_tape_frees_what_it_saved_as_it_walks():
    def spy(x):
        def backward(g):
            alive.append(saved() is not None)
            return g

        return x, backward

    for _ in range(2):  # the second time, every kernel has run before
        alive = []
        with nd.GradientTape() as tape:
            tape.watch(X)
            inner = nd.exp(nd.custom_gradient(spy)(X))
            saved, total = weakref.ref(inner.payload), (inner * inner).sum()
        del inner
        tape.gradient(total, X)
        assert alive == [False]


def test_a_gradient_is_not_added_onto_an_array_that_another_value_shares():
    def f(x, y):
        picks = x[0] + x[1:].sum()  # whose gradients come last, when those of x and y are one array
        return picks + ((x + y) ** 2).sum()

    for _ in range(3):
        of_x, of_y = nd.grad(f, argnums=(0, 1))(X, NDARRAY)
        assert_array_equal(of_y, 2 * (X.numpy() + NDARRAY))
        assert_array_equal(of_x, of_y + 1)


def test_long_tapes_and_many_operands():
    def f(x):
        for _ in range(700):
            x = x * 1.001 + 1
        return nd.concatenate([x] * 100).sum()

    for _ in range(2):
        assert_allclose(nd.grad(f)(X), np.full(4, 100 * 1.001**700))
    summed = nd.jit(lambda *xs: sum(xs))
    for count in 16, 17, 40, 16, 17, 40:
        assert summed(*map(float, range(count))) == count * (count - 1) / 2


def test_jit_tells_one_tensor_twice_from_two_of_a_kind():
    @nd.jit
    def slope(x, y):
        with nd.GradientTape() as tape:
            tape.watch(x)
            total = (x * y).sum()
        return tape.gradient(total, x)

    for _ in range(2):
        assert_array_equal(slope(X, X + 0), X)
        assert_array_equal(slope(X, X), 2 * X)


def test_an_error_in_a_guard_reaches_the_caller():
    armed = []

    class Key:
        def __hash__(self):
            if armed:
                raise KeyboardInterrupt
            return 0

    table = {(key := Key()): X}
    f = nd.jit(lambda x: x * table[key])
    assert_array_equal(f(f(X)), X**3)
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        f(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nd.Tensor.__mul__(X),
        lambda: nd.Tensor.__mul__(X, X, X),
        lambda: nd.Tensor.__mul__(X, other=X),
        lambda: nd.Tensor.__mul__("text", X),
        lambda: nd.Tensor.__new__(nd.Tensor) * X,
        lambda: nd.sin(),
        lambda: type(nd.sin).__call__(),
        lambda: type(nd.sin).__call__(None, X),
        lambda: type(scaled).__call__(),
        lambda: type(scaled).__call__(X, X),
    ],
)
def test_a_wrong_call_raises(call):
    with pytest.raises((TypeError, AttributeError, IndexError)):
        call()


def test_ops_and_jit_functions_have_signatures():
    assert list(inspect.signature(nd.sin).parameters) == ["operands", "params"]
    assert inspect.getfullargspec(scaled).args == list(inspect.signature(scaled).parameters) == ["x", "y", "n"]


def test_the_import_links_no_native_code():
    assert run_script("from nbdiff.runtime import abi; print(abi.verify.cache_info().currsize)").strip() == "0"


@posix_only
def test_a_signal_is_handled_in_the_middle_of_a_long_walk():
    with nd.GradientTape(persistent=True) as tape:
        tape.watch(X)
        y = X
        for _ in range(50_000):
            y = y * 1.0
    tape.gradient(y, X)
    places = set()
    before = signal.signal(signal.SIGVTALRM, lambda _, frame: places.add(frame.f_locals.get("stop")))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
        for _ in range(20):
            tape.gradient(y, X)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert len(places - {None}) > 1
