"""Holds SciPy's OpenBLAS to one thread while any kernel of ours is inside it.

Its idle threads would spin on the pool's cores, and its rounding depends on their number. The setting is
process-wide, so the first kernel to enter saves it and the last to leave puts it back. Another BLAS is left alone.
So is OpenBLAS on Windows, where a library's handle does not find the names of the libraries that it links to.
"""

import ctypes
import importlib
from functools import partial

from nbdiff.core.forks import in_each_child
from nbdiff.runtime import abi, native
from nbdiff.runtime.ir import Unit

LOCK, INSIDE, SAVED = range(3)  # the words of the shared state


def _controls() -> dict[str, int]:
    """The addresses of OpenBLAS's getter and setter, if SciPy's LAPACK links to them."""
    lapack = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_lapack").__file__)
    for prefix in "scipy_openblas", "openblas":
        found = {f"{verb}_threads": getattr(lapack, f"{prefix}_{verb}_num_threads", None) for verb in ("get", "set")}
        if all(found.values()):
            return {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in found.items()}  # type: ignore[arg-type, misc]
    return {}


def _write(controllable: bool) -> Unit:
    module = Unit()
    module.reserve("limiter", 8 * 3)
    for name, step in ("enter", 1), ("leave", -1):
        f = module.define(name, "void", public=True)
        if not controllable:
            continue
        lock, inside, saved = (f.at(f.symbol("limiter"), word) for word in (LOCK, INSIDE, SAVED))
        f.call("PyThread_acquire_lock", "i32", f.load(lock, "ptr"), f.constant(1, "i32"))
        before = f.load(inside)
        f.store(before + step, inside)
        with f.when(f.min(before, before + step) == 0):
            if name == "enter":
                f.store(f.call("get_threads", "i32"), saved)
            with f.when(f.load(saved, "i32") > 1):
                f.call("set_threads", "void", f.constant(1, "i32") if name == "enter" else f.load(saved, "i32"))
        f.call("PyThread_release_lock", "void", f.load(lock, "ptr"))
    return module


@native.once
def _library() -> native.Library:
    controls = _controls()
    write = partial(_write, bool(controls))
    library = native.library(native.Source(("blas threads", *controls), write), ["enter", "leave", "limiter"], controls)
    state = (ctypes.c_int64 * 3).from_address(library["limiter"])
    new_lock = abi.python_api("PyThread_allocate_lock", ctypes.c_void_p)

    def reset() -> None:
        state[LOCK], state[INSIDE] = new_lock(), 0

    reset()
    in_each_child(reset)  # the threads that were inside are gone
    return library


def address(name: str) -> int:
    """Of `enter` or `leave`."""
    return _library()[name]
