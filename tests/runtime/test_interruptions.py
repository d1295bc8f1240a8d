"""Ctrl-C at any instant, other threads and a shortage of memory leave nothing half done."""

import os
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest

import nbdiff as nd
from nbdiff.kernels import factorizations
from support.processes import posix_only, run_script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits the data segment")

INTERRUPTING = """
    import random, signal
    from nbdiff.core.recorder import EAGER, current
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    random.seed(0)
    work()
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                work()
            time.sleep(0.01)  # a finalizer may have swallowed the interrupt
        except KeyboardInterrupt:
            assert current() is EAGER and is_whole()
"""
WORK = {
    "recorders": """
        x, is_whole = nd.ones(2), lambda: True
        def work():
            with nd.GradientTape(), nd.ForwardAccumulator(x, x):
                nd.vmap(nd.grad(nd.sin))(x)
    """,
    "a step": """
        weights, optimizer = [nd.Variable(np.zeros(2)) for _ in range(6)], nd.optim.SGD(1.0)
        gradients = [nd.ones(2)] * 5 + [nd.IndexedSlices([1.0, 1.0], [0, 1], (2,))]
        work = lambda: optimizer.apply_gradients(zip(gradients, weights))
        is_whole = lambda: {x for w in weights for x in w.tolist()} == {-optimizer.iterations.item()}
    """,
    "SAM": """
        weights, optimizer = [nd.Variable(0.0) for _ in range(4)], nd.optim.SAM(nd.optim.SGD(1.0), 0.3)
        work = lambda: optimizer.minimize(lambda: sum(weights), weights)
        is_whole = lambda: {w.item() for w in weights} == {-optimizer.iterations.item()}
    """,
    "restore": """
        weights, paths = [nd.Variable(0.0) for _ in range(30)], [os.environ["FOLDER"] + f"/{k}" for k in range(2)]
        for k, path in enumerate(paths):
            nd.save(path, [w.assign(k) for w in weights])
        work = lambda: [nd.restore(path, weights) for path in paths]
        is_whole = lambda: len({w.item() for w in weights}) == 1
    """,
}


@posix_only
@pytest.mark.parametrize("script", WORK.values(), ids=WORK)
def test_an_interrupt_leaves_nothing_open_or_half_done(script, tmp_path):
    run_script(textwrap.dedent(script) + textwrap.dedent(INTERRUPTING), FOLDER=tmp_path)


def test_a_rule_that_fails_for_one_variable_updates_none():
    class Picky(nd.optim.Optimizer):
        @staticmethod
        def rule(gradient, *, learning_rate):
            return learning_rate * gradient.reshape(2)

    first, second, optimizer = nd.Variable(np.zeros(2)), nd.Variable(np.zeros(3)), Picky(1.0)
    with pytest.raises(ValueError, match="reshape"):
        optimizer.apply_gradients([(np.ones(2), first), (np.ones(3), second)])
    assert not first.numpy().any() and optimizer.iterations == 0


@pytest.mark.parametrize("way", ["jit", "assign_add", "optimizer"])
def test_a_value_read_beside_a_training_thread_is_whole_and_stays(way):
    v, optimizer, stop = nd.Variable(np.zeros(1 << 21)), nd.optim.SGD(1.0), threading.Event()
    step = {
        "jit": nd.jit(lambda: v.assign_add(1.0).shape),
        "assign_add": lambda: v.assign_add(1.0),
        "optimizer": lambda: optimizer.apply_gradients([(nd.broadcast_to(nd.ones(()), v.shape), v)]),
    }[way]
    step()
    thread = threading.Thread(target=lambda: [type(step()) for _ in iter(stop.is_set, True)])
    thread.start()
    try:
        for _ in range(10):
            stop.wait(0.02)
            first = (view := v.numpy())[[0, -1]]
            stop.wait(0.02)
            assert {*first, *view[[0, -1]]} == {first[0]}
            del view
    finally:
        stop.set()
        thread.join()


LIMIT = """
    import resource
    def allow(megabytes):
        used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), resource.RLIM_INFINITY))
"""


@linux_only
def test_saving_and_new_results_fit_in_what_memory_is_left(tmp_path):
    script = f"""
    x, model = nd.ones(1 << 20), [nd.Variable(np.ones(1 << 22)) for _ in range(4)]
    x + 1
    allow(60)
    nd.save({str(tmp_path / "model")!r}, model)
    allow(240)
    [x + 1 for _ in range(25)]
    assert (nd.broadcast_to(x, (15, 1 << 20)) + 1).shape[0] == 15
    """
    run_script(LIMIT + script)


@posix_only
def test_a_checkpoint_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe"):
        nd.save(pipe, nd.Variable(1.0))
    assert pipe.is_fifo()


def test_a_checkpoint_names_a_trained_variable_that_it_leaves_out(tmp_path):
    kept, lost, optimizer = nd.Variable(0.0), nd.Variable(0.0, name="lost"), nd.optim.SGD(0.1)
    optimizer.minimize(lambda: kept + lost, [kept, lost])
    with pytest.warns(UserWarning, match="'lost'"):
        nd.save(tmp_path / "model", [kept, optimizer])


def test_a_workspace_past_32_bits_is_refused():
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, "f4"), (47_000, 47_000), (0, 0))
    with pytest.raises(ValueError, match="32 bits"):
        factorizations._checked_eigh.py_func(huge, huge[0], huge, 0)
    with pytest.raises(ValueError, match="32 bits"):
        factorizations.svd.kernel.py_func(huge, huge, huge[0], huge, 0)


def test_an_accumulator_lets_go_of_its_primals():
    accumulator = nd.ForwardAccumulator(primal := nd.ones(3), np.ones(3))
    reference = weakref.ref(primal)
    del primal
    assert reference() is None and accumulator.jvp(nd.ones(3)) is None


def test_a_view_that_is_looked_at_during_a_pause_keeps_its_gradient():
    w = nd.Variable(2.0)
    with nd.GradientTape() as tape:
        tail = (y := nd.zeros(3))[1:]
        y += w
        with tape.stop_recording():
            repr(tail)
        loss = tail.sum()
    assert tape.gradient(loss, w) == 2


def test_no_home_directory_gives_one_warning():
    script = """
        import platformdirs, warnings
        def homeless(name):
            raise RuntimeError("could not determine the home directory")
        platformdirs.user_cache_dir = homeless
        with warnings.catch_warnings(record=True) as caught:
            assert nd.sin(nd.zeros(())) + 1 == 1
        assert len(caught) == 1
    """
    run_script(script, NBDIFF_CACHE_DIR="")


@pytest.mark.parametrize("variables", [{"PMIX_RANK": 0, "SLURM_STEP_NUM_TASKS": 1}, {"PMI_SIZE": ""}])
def test_a_job_of_one_rank_keeps_pythons_own_handling_of_errors(variables):
    run_script("assert sys.excepthook is sys.__excepthook__", **variables)
