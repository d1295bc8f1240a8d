"""Threads, forks, simultaneous starts, Ctrl-C and idling."""

import os
import signal
import time

import pytest

from processes import finish, run_script, start_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

# Large enough to use the pool.
WORK = """
        x = np.linspace(0, 1, 200_000).reshape(400, 500)
        compiled = nd.jit(nd.grad(lambda x: nd.sin(x * 2).sum(1).sum()))

        def check(x):
            np.testing.assert_allclose(compiled(x).numpy(), 2 * np.cos(2 * x), atol=1e-12)
"""


def test_eight_threads_share_a_jit_function_and_have_their_own_tapes():
    script = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        together = threading.Barrier(8)

        def work(number):
            w = nd.Variable(np.full(50, float(number)))
            together.wait()
            for step in range(15):
                with nd.GradientTape() as tape:
                    y = (w * w).sum()
                assert tape.watched_variables()[0] is w and len(tape.watched_variables()) == 1
                assert (tape.gradient(y, w).numpy() == 2 * (number + step)).all()
                w.assign_add(1.0)
                check(x + number)
            return w.numpy()[0] - number

        print(sum(ThreadPoolExecutor(8).map(work, range(8))))
    """
    assert float(run_script(WORK + script, NUMBA_NUM_THREADS=2)) == 8 * 15


@posix_only
def test_a_child_computes_after_a_fork_from_a_busy_parent():
    script = """
        import signal, threading

        def keep_busy():
            for size in range(2, 10**9):
                compiled(x)
                nd.jit(nd.cos)(np.ones(size % 5 + 1))

        check(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            time.sleep(0.03)
            if not (child := os.fork()):
                signal.alarm(60)
                check(x + 1)
                os._exit(int(nd.jit(nd.square)(3.0).item()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        check(x)
        print("done")
    """
    assert run_script(WORK + script, NUMBA_NUM_THREADS=2) == "done\n"


def test_six_processes_start_at_once_on_an_empty_cache(tmp_path):
    script = WORK + "        check(x); print('right')"
    processes = [start_script(script, NBDIFF_CACHE_DIR=tmp_path / "new", PYTHONWARNINGS="error") for _ in range(6)]
    assert [finish(process) for process in processes] == ["right\n"] * 6
    assert {len(path.stem) for path in (tmp_path / "new").iterdir()} == {40}, "a temporary file was left"


@posix_only
def test_ctrl_c_stops_an_endless_compiled_loop():
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        spin = nd.jit(lambda x, end: nd.while_loop(lambda s: s[0] < end, lambda s: (s[0] + 1, nd.sin(s[1])), (0.0, x)))
        for start in np.ones(1), x:
            spin(start, 1.0)
            try:
                print("spinning", flush=True)
                spin(start, np.inf)
            except KeyboardInterrupt:
                assert spin(start, 3.0)[0] == 3
        check(x)
        print("usable")
    """
    process = start_script(WORK + script, NUMBA_NUM_THREADS=2)
    for _ in range(2):
        if process.stdout.readline() == "spinning\n":
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
    assert finish(process) == "usable\n"


def test_an_idle_pool_uses_no_cpu_and_lets_the_interpreter_exit():
    script = """
        check(x)
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before)
    """
    assert float(run_script(WORK + script, NUMBA_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)) < 0.05
