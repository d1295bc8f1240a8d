"""What differs between machines: cores, stacks, and the builds of Python and SciPy."""

import ctypes
import math

import pytest
import threadpoolctl

from nbdiff import tuning
from nbdiff.runtime import cores, symbols
from support.processes import finish, run_script, start


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "300000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("3:cpu,cpuacct:/docker/a\n0::/", {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, "cpu,cpuacct/cpu.cfs_period_us": "100000\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.quota(tmp_path, tmp_path / "membership") == expected


def test_threadpoolctl_sees_and_limits_the_pool():
    script = """
        import threadpoolctl
        from nbdiff.runtime import pool

        def workers():
            nd.exp(nd.ones(10**6))
            return pool.ctypes.c_int64.from_address(pool.address("pool") + 8 * pool.STARTED).value

        with threadpoolctl.threadpool_limits(1):
            print(workers())
        print(workers())
    """
    assert run_script(script, NUMBA_NUM_THREADS=3).split() == ["0", "2"]
    (ours,) = threadpoolctl.ThreadpoolController().select(user_api="nbdiff").info()
    assert ours["num_threads"] == cores.thread_count()


def test_free_threaded_python_is_refused_at_import():
    script = """if True:
        import sysconfig
        sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
        try:
            import nbdiff
        except ImportError as error:
            print(error)
    """
    assert "does not run on free-threaded Python" in finish(start("-c", script))


def test_a_lapack_with_wide_integers_is_refused(monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 3)
    def ilaver(major, minor, patch):
        major[0], minor[0], patch[0] = 3, 12, 0

    symbols._verify_lapack.__wrapped__()
    monkeypatch.setattr(symbols, "get_cython_function_address", lambda *_: ctypes.cast(ilaver, ctypes.c_void_p).value)
    with pytest.raises(RuntimeError, match="32-bit integers"):
        symbols._verify_lapack.__wrapped__()


def test_the_largest_frames_fit_the_promised_stack():
    script = f"""
        import threading

        def loss(x, a, b):
            return nd.nn.log_softmax(np.tanh(np.tanh(x.T @ a) @ b.T) @ b)[:, 0].sum()

        arguments = np.ones((300, 400)), np.ones((300, 330)) / 300, np.ones((330, 330)) / 330
        step, results = nd.jit(nd.grad(loss, (1, 2))), []
        step(*arguments)
        threading.stack_size({(512 if tuning.SMALL_STACKS else 1024) << 10})
        (thread := threading.Thread(target=lambda: results.extend(step(*arguments)))).start()
        thread.join()
        print(len(results))
    """
    assert run_script(script) == "2\n"


def test_large_products_can_go_through_scipys_blas():
    """As they do on macOS. The callback counts the calls, and passes each on."""
    script = """
        import ctypes
        from nbdiff.runtime import native
        native.has_accelerate.cache_clear()
        sys.platform, platform, native._blas_name = "darwin", sys.platform, lambda: "Accelerate"
        assert native.has_accelerate()
        sys.platform = platform

        from nbdiff.compiler.cpu import accelerate
        kind, calls, kept, imports = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13), [], [], accelerate.imports

        def counted(dtype):
            gemm = kind(imports(dtype)["blas_gemm"])
            kept.append(kind(lambda *pointers: calls.append(gemm(*pointers))))
            return {"blas_gemm": ctypes.cast(kept[-1], ctypes.c_void_p).value}

        accelerate.imports = counted
        for dtype in "f4", "f8":
            a, b = np.random.default_rng(0).integers(-3, 4, (2, 300, 300)).astype(dtype)
            for f in (
                lambda a, b: a @ b,
                lambda a, b: a.T[7:] @ b[:, :99],
                lambda a, b: a[:, 5:] @ b.T[5:] + 1,
                lambda a, b: a.reshape(3, 100, 300) @ b.reshape(3, 100, 300).mT,
            ):
                for run in nd.jit(f), lambda *x: f(*map(nd.asarray, x)):
                    calls.clear()
                    assert np.array_equal(run(a, b), f(a, b)) and calls
            for f in lambda a, b: a[::-1, ::2] @ b[::2, ::3], lambda a, b: np.broadcast_to(a[0], (300, 300)) @ b:
                assert np.array_equal(nd.jit(f)(a, b), f(a, b))
    """
    run_script(script, NUMBA_NUM_THREADS=1)
