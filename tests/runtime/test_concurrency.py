"""Threads, forks, simultaneous starts, Ctrl-C and idling."""

from support.processes import PATIENCE, finish, posix_only, run_script, start_script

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
        import itertools, signal, threading
        done = threading.Event()

        def keep_busy():
            for size in itertools.takewhile(lambda _: not done.is_set(), itertools.count(2)):
                compiled(x)
                nd.jit(nd.cos)(np.ones(size % 5 + 1))

        check(x)
        (busy := threading.Thread(target=keep_busy, daemon=True)).start()
        for _ in range(5):
            time.sleep(0.03)
            if not (child := os.fork()):
                signal.alarm(60)
                check(x + 1)
                os._exit(int(nd.jit(nd.square)(3.0).item()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        check(x)
        done.set()
        busy.join()  # before Python 3.14, a daemon thread that is ended inside C++ code aborts the process
        print("done")
    """
    assert run_script(WORK + script, NUMBA_NUM_THREADS=2) == "done\n"


@posix_only
def test_a_child_inherits_no_lock_from_a_thread_that_traces_or_updates():
    script = """
        import signal, threading
        parent, inside, v = os.getpid(), threading.Event(), nd.Variable(0.0)

        @nd.jit
        def slow_to_trace(x):
            if os.getpid() == parent:
                inside.set()
                threading.Event().wait()
            return x + 1

        @nd.jit
        def slow_to_run(end):
            v.assign(nd.while_loop(lambda x: x < end, lambda x: x + 1, 0.0))

        slow_to_run(1.0)
        threading.Thread(target=slow_to_trace, args=[1.0], daemon=True).start()
        threading.Thread(target=slow_to_run, args=[np.inf], daemon=True).start()
        inside.wait()
        time.sleep(0.1)
        if not (child := os.fork()):
            signal.alarm(60)
            slow_to_run(5.0)
            os._exit(int(slow_to_trace(1.0) + v))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(script) == "7\n"  # and the interpreter exits under the two threads


def test_six_processes_start_at_once_on_an_empty_cache(tmp_path):
    script = WORK + "        check(x); print('right')"
    processes = [start_script(script, NBDIFF_CACHE_DIR=tmp_path / "new", PYTHONWARNINGS="error") for _ in range(6)]
    assert [finish(process) for process in processes] == ["right\n"] * 6
    assert {len(path.stem) for path in (tmp_path / "new").iterdir()} == {40}, "a temporary file was left"


@posix_only
def test_ctrl_c_stops_an_endless_compiled_loop():
    """Each loop may use two more seconds of CPU, a measure that other load on the machine does not stretch."""
    script = """
        import numba, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

        @numba.njit(nogil=True)
        def simulate(x):
            for _ in range(10**6):
                x = np.sin(x)
            return x

        def repeat(body, x, end):
            return nd.while_loop(lambda s: s[0] < end, lambda s: (s[0] + 1, body(s[1])), (0.0, x))[1]

        def interrupt():
            sent.append(time.process_time())
            os.kill(os.getpid(), signal.SIGINT)

        spin, sent = nd.jit(repeat), []
        nested, opaque = lambda x: repeat(nd.sin, x, 10**6), nd.register_op("simulate", simulate)
        for body, start in (nd.sin, 1.0), (nd.sin, x), (nested, 1.0), (opaque, 1.0):
            once = spin(body, start, 1.0)
            try:
                threading.Timer(0.2, interrupt).start()
                spin(body, start, np.inf)
            except KeyboardInterrupt:
                print(time.process_time() - sent[-1] < 2, np.array_equal(spin(body, start, 1.0), once))
        check(x)
    """
    assert run_script(WORK + script, NUMBA_NUM_THREADS=2) == "True True\n" * 4


def test_an_idle_pool_uses_no_cpu_and_lets_the_interpreter_exit():
    script = """
        check(x)
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before)
    """
    assert float(run_script(WORK + script, NUMBA_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)) < 0.05


def test_a_result_is_freed_after_our_modules_at_exit():
    script = "np.kept = nd.exp(np.ones(1_000_000)).numpy()"
    process = start_script(script, PYTHONMALLOC="debug")  # which overwrites what has been freed
    assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0


def test_ctrl_c_while_compiling_leaves_the_library_usable(tmp_path):
    """The exception's traceback puts the half-built module into a cycle, for the garbage collector to free."""
    script = """
        import gc
        from nbdiff.runtime import native
        finish = native.run_passes

        def interrupted(module, names):
            raise KeyboardInterrupt

        def attempt():
            try:
                nd.square(3.0)
            except KeyboardInterrupt as error:
                cycle = error
                print("stopped")

        native.run_passes = interrupted
        attempt()
        gc.collect()
        native.run_passes = finish
        print(nd.square(3.0).item())
    """
    assert run_script(script, NBDIFF_CACHE_DIR=tmp_path) == "stopped\n9.0\n"
