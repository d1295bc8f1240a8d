"""What one compilation saves the next: templates of eager ops, loops with loose extents, and whole programs."""

import gc
import io
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbdiff as nd
from nbdiff.compiler import executable
from nbdiff.runtime import native, waiting
from support.processes import run_script


@pytest.fixture
def calls(monkeypatch):
    """`calls(module, name)` is a list that gets the arguments of each later call."""

    def watch(module, name):
        seen, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, **options: (seen.append(x), function(*x, **options))[1])
        return seen

    return watch


@pytest.mark.parametrize("seed", range(4))
def test_eager_ops_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    draw = lambda shape: rng.integers(-4, 5, shape).astype(["f8", "f4"][seed % 2])  # whose sums are exact
    for _ in range(150):
        rank = rng.integers(1, 7)
        shape = rng.choice([1, 2, 3, 4, 5, 8, 17, 40, 301, 50_000][: max(5, 11 - rank)], rank)
        a, b = (draw(np.where(rng.random(rank) < 0.25, 1, shape)[rng.integers(2) :]) for _ in range(2))
        assert_array_equal(nd.subtract(a, b), a - b)
        axes = tuple(axis for axis in range(a.ndim) if rng.random() < 0.5)
        assert_array_equal(nd.sum(a, axes), a.sum(axes))
        if 0 < a.ndim and a.shape[-1] < 500:
            right = draw((*a.shape[: -2 * rng.integers(2)][: max(0, a.ndim - 2)], a.shape[-1], rng.integers(1, 20)))
            assert_array_equal(nd.matmul(a, right), a @ right)


def test_a_new_eager_shape_runs_no_pass(calls):
    ops = [nd.exp, lambda x: x + x[0], lambda x: x.sum(0), lambda x: x @ np.ones((24, 9))]
    for op in ops:
        op(nd.asarray(np.ones((31, 24))))
    schedules = calls(executable, "Schedule")
    for op in ops:
        op(nd.asarray(np.ones((137, 24))))
    assert_allclose(nd.exp(np.ones((4099, 29))), np.e)  # which is cut into chunks
    assert not schedules


def deep(xp, x, w):
    for _ in range(14):
        x = xp.tanh(x @ w - x.mean(1, keepdims=True))
        scores = xp.exp(x @ xp.swapaxes(x, 1, 2) / 64)
        x = scores / scores.sum(-1, keepdims=True) @ x - x.max(-1, keepdims=True) / 8 + x
    return xp.mean(x * x)


def test_after_its_second_shape_a_function_compiles_nothing(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIFF_CACHE_DIR", str(tmp_path))
    rng, f = np.random.default_rng(0), nd.jit(nd.value_and_grad(lambda w, x: deep(nd, x, w)))
    w, v = rng.normal(size=(2, 32, 32)) / 6
    assembled = calls(native, "assemble")
    for shape in (16, 40), (16, 45), (16, 43):
        x = rng.normal(size=(*shape, 32))
        assembled.clear()
        value, gradient = f(w, x)
        assert_allclose(value, deep(np, x, w), rtol=1e-11, equal_nan=False)
        slope = (deep(np, x, w + 1e-7 * v) - deep(np, x, w - 1e-7 * v)) / 2e-7
        assert_allclose(np.sum(gradient.numpy() * v), slope, rtol=1e-5, equal_nan=False)
    assert not assembled


def test_an_edit_compiles_only_the_loops_that_differ(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIFF_CACHE_DIR", str(tmp_path))
    x = np.arange(40.0)
    f = lambda xp, x, last: [xp.sum(x[:n] * (last if n == 39 else 3)) for n in range(20, 40)]
    nd.jit(f)(nd, x, 3)
    assembled = calls(native, "assemble")
    assert_array_equal(nd.jit(f)(nd, x, 4), f(np, x, 4))
    assert len(assembled) == 2  # with the glue


def test_slight_loops_compile_quickly_and_give_the_same_bits(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIFF_CACHE_DIR", str(tmp_path))
    x, assembled = np.random.default_rng(0).normal(size=2_000_000), calls(native, "assemble")
    f = lambda x: nd.exp(nd.tanh(x) * 3) + nd.log(x * x)
    whole, *parts = nd.jit(lambda x: [f(x), *(f(x[:n]) for n in range(30, 40))])(x)
    assert (
        sorted(source.quick for (source,) in assembled if str(source.key).startswith("part")) == [False] + [True] * 10
    )
    assert_allclose(whole, np.exp(np.tanh(x) * 3) + np.log(x * x), atol=1e-13)
    for part in parts:
        assert_array_equal(part, whole[: len(part)])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_second_thread_compiles_the_basics_while_numba_starts(threads, tmp_path):
    script = """
        from nbdiff.runtime import native
        nd.square(nd.asarray([3.0]))
        keys, assemble = [], native.assemble
        native.assemble = lambda source: (keys.append(source.key), assemble(source))[1]
        print(nd.matmul(np.ones((9, 9)), np.ones((9, 9)))[0, 0], ("gemm", np.dtype(float)) in keys)
    """
    assert run_script(script, NBDIFF_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=threads) == f"9.0 {threads == 1}\n"


def test_a_later_process_runs_no_pass_until_the_program_fails(tmp_path):
    script = """
        from nbdiff.compiler import executable
        passes, schedule = [], executable.Schedule
        executable.Schedule = lambda *x: (passes.append(x), schedule(*x))[1]

        @nd.jit
        def f(x, rows):
            for _ in range(12):
                x = nd.cumsum(x @ x.T / 8, 0) / 8 * {}
            return x[rows].sum()

        print(f(np.ones((8, 8)), np.array([7])).item(), len(passes))
        try:
            f(np.ones((8, 8)), np.array([8]))
        except IndexError as error:
            print(error)
    """
    first, second, edited = (run_script(script.format(n), NBDIFF_CACHE_DIR=tmp_path).splitlines() for n in (1, 1, 0))
    assert (first[0].split()[1], second[0].split()[1], edited[0]) == ("1", "0", "0.0 1")
    assert first[0].split()[0] == second[0].split()[0]
    assert first[1] == second[1] and "index 8 is out of bounds" in second[1] and "(at " in second[1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_hears_of_a_long_wait_once(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 0)
    with waiting.compiling("step"), waiting.compiling("an op"):
        deadline = time.monotonic() + (30 if is_terminal else 0.05)
        while not stream.getvalue().endswith("\n") and time.monotonic() < deadline:
            time.sleep(0.01)
    assert stream.getvalue().count("compiling") == stream.getvalue().count("compiling step") == is_terminal
    assert gc.isenabled()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "c8"])
def test_transposed_operands(mode, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(100, size=shape).astype(dtype) for shape in [(3, 131, 2, 70), (3, 70, 2, 131)])
    f = lambda x, y: (y + x.transpose(0, 3, 2, 1), x[::-1, ::-1].transpose(2, 0, 3, 1).reshape(-1))
    for found, expected in zip(mode(f)(nd.asarray(x), nd.asarray(y)), f(x, y)):
        assert_array_equal(found, expected)
