"""The one thread pool.

`parallel(task, context, chunks)` calls `task(context, chunk)` for every chunk. Each thread starts on a share of
its own, which keeps data in one core's cache from loop to loop, and then helps with the others' shares.
The caller works too and never waits for a worker to wake. It runs alone while the pool is busy.

ARM reorders plain loads and stores, so every hand-over goes through a sequentially consistent atomic. Opening JOB
publishes the task and the shares, and lowering JOINED publishes a worker's results. A worker raises JOINED and then
reads JOB, while the caller closes JOB and then reads JOINED, so at least one of them sees the other.
"""

import ctypes
import os

from nbdiff.core.forks import in_each_child
from nbdiff.runtime import cores, native
from nbdiff.runtime.ir import Function, Int, Unit, Value
from nbdiff.tuning import SPINS, YIELD_EVERY

# Words of the shared state. Those that different threads write are a cache line apart.
THREADS, STARTED, BUSY = range(3)  # THREADS is the limit as the present job found it
JOB, TASK, CONTEXT = 16, 17, 18  # JOB is odd while workers may join
JOINED = 32
RECORDS, RECORD_WORDS = 48, 16
NEXT, END, ASLEEP, LOCK = 0, 1, 8, 9  # within a thread's record
STATE_WORDS = RECORDS + cores.MAX_THREADS * RECORD_WORDS


def _state(f: Function, word: Int) -> Value:
    return f.at(f.symbol("pool"), word)


def _of_thread(f: Function, thread: Int, word: int) -> Value:
    return _state(f, RECORDS + thread * RECORD_WORDS + word)


def _load(f: Function, address: Value) -> Value:
    return f.emit(f"load atomic i64, {address} seq_cst, align 8", "i64")


def _modify(f: Function, operation: str, address: Value, amount: int) -> Value:
    return f.emit(f"atomicrmw {operation} {address}, i64 {amount} seq_cst", "i64")


def _relax(f: Function, spins: Value) -> None:
    """Wait a moment. Now and then offer the core to whoever we may be waiting for."""
    if native.target().is_x86:
        f.call("llvm.x86.sse2.pause", "void")
    elif native.target().triple.startswith(("aarch64", "arm64")):
        f.call("llvm.aarch64.hint", "void", f.constant(1, "i32"))  # ARM's `yield`
    with f.when((spins & YIELD_EVERY - 1) == 0):
        f.call("SwitchToThread" if os.name == "nt" else "sched_yield", "i32")


def _write_work(module: Unit) -> None:
    f = module.define("work", "void", "i64")
    threads = f.load(_state(f, THREADS))
    task, context = f.load(_state(f, TASK), "ptr"), f.load(_state(f, CONTEXT), "ptr")
    with f.count(0, threads) as distance:
        owner = (f.arguments[0] + distance) % threads
        end = f.load(_of_thread(f, owner, END))
        with f.forever() as continue_if:
            continue_if(_load(f, _of_thread(f, owner, NEXT)) < end)
            chunk = _modify(f, "add", _of_thread(f, owner, NEXT), 1)
            continue_if(chunk < end)
            f.call(task, "void", context, chunk)


def _write_worker(module: Unit) -> None:
    f = module.define("worker", "void", "i64")
    thread, finished, spins = f.arguments[0], f.cell(0), f.cell(0)
    with f.forever():
        job = _load(f, _state(f, JOB))
        with f.when(((job & 1) == 1) & (job != finished.get()) & (thread < f.load(f.external("limit")))) as otherwise:
            _modify(f, "add", _state(f, JOINED), 1)
            with f.when(_load(f, _state(f, JOB)) == job):  # still open, so the caller will wait for us
                f.call("work", "void", thread)
            _modify(f, "sub", _state(f, JOINED), 1)
            finished.set(job)
            spins.set(0)
            otherwise()
            spins.set(spins.get() + 1)
            _relax(f, spins.get())
            with f.when(spins.get() > SPINS):
                # A job that opens just now is missed, which costs time only: the next one wakes us.
                _modify(f, "xchg", _of_thread(f, thread, ASLEEP), 1)
                f.call("PyThread_acquire_lock", "i32", f.load(_of_thread(f, thread, LOCK), "ptr"), f.constant(1, "i32"))
                spins.set(0)


def _write_parallel(module: Unit) -> None:
    f = module.define("parallel", "void", "ptr", "ptr", "i64", public=True)
    task, context, chunks = f.arguments
    threads = f.load(f.external("limit"))
    alone = f.cell((threads == 1) | (chunks <= 1))
    with f.when(~alone.get()):
        alone.set(_modify(f, "xchg", _state(f, BUSY), 1) == 1)
    with f.when(alone.get()):
        with f.count(0, chunks) as chunk:
            f.call(task, "void", context, chunk)
        f.ret()
    with f.when(f.load(_state(f, STARTED)) < threads - 1, rarely=True):
        with f.count(f.load(_state(f, STARTED)) + 1, threads) as thread:
            lock = f.call("PyThread_allocate_lock", "ptr")
            f.call("PyThread_acquire_lock", "i32", lock, f.constant(1, "i32"))  # so that the worker's acquire sleeps
            f.store(lock, _of_thread(f, thread, LOCK))
            f.call("PyThread_start_new_thread", "i64", f.symbol("worker"), thread)
        f.store(threads - 1, _state(f, STARTED))
    f.store(threads, _state(f, THREADS))
    f.store(task, _state(f, TASK))
    f.store(context, _state(f, CONTEXT))
    with f.count(0, threads) as thread:
        f.store(chunks * thread // threads, _of_thread(f, thread, NEXT))
        f.store(chunks * (thread + 1) // threads, _of_thread(f, thread, END))
    _modify(f, "add", _state(f, JOB), 1)
    with f.count(1, f.min(threads, chunks)) as thread, f.when(_load(f, _of_thread(f, thread, ASLEEP)) == 1):
        _modify(f, "xchg", _of_thread(f, thread, ASLEEP), 0)
        f.call("PyThread_release_lock", "void", f.load(_of_thread(f, thread, LOCK), "ptr"))
    f.call("work", "void", 0)
    _modify(f, "add", _state(f, JOB), 1)
    spins = f.cell(0)
    with f.forever() as continue_if:
        continue_if(_load(f, _state(f, JOINED)) != 0)
        spins.set(spins.get() + 1)
        _relax(f, spins.get())
    _modify(f, "xchg", _state(f, BUSY), 0)


def _write() -> Unit:
    module = Unit()
    module.reserve("pool", 8 * STATE_WORDS)
    _write_work(module)
    _write_worker(module)
    _write_parallel(module)
    return module


@native.once
def _library() -> native.Library:
    native.keep_forever(cores.limit)
    library = native.library(
        native.Source("pool", _write), ["parallel", "pool"], {"limit": ctypes.addressof(cores.limit)}
    )
    # A child has none of the workers, so its first job starts new ones.
    in_each_child(lambda: ctypes.memset(library["pool"], 0, 8 * STATE_WORDS))
    return library


def address(name: str) -> int:
    return _library()[name]
