"""From LLVM IR to code that can be called, by way of the disk cache."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
import scipy

from nbdiff.core.forks import hold_across_fork
from nbdiff.core.version import __version__
from nbdiff.runtime import abi, cores, linker
from nbdiff.runtime.abi import get_host_cpu_features, global_compiler_lock
from nbdiff.runtime.cache import digest, fetch, find, keep, source_digest
from nbdiff.runtime.linker import Library as Library
from nbdiff.runtime.waiting import compiling
from nbdiff.tuning import MAX_COMPILING_THREADS

_FLAGS = "OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "DEBUG_NRT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "USING_SVML"
# Read now, as the files may change while this process runs.
_FOLDERS = "core", "runtime", "compiler", "kernels", "autodiff", "transforms/control_flow"
_SOURCES = source_digest("tuning.py", *(f"{folder}/**/*.py" for folder in _FOLDERS))
hold_across_fork(abi.llvm_lock)
hold_across_fork(global_compiler_lock)


T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_fast_gather(self) -> bool:
        """Intel's have, from Alder Lake on. On its earlier ones, the microcode against Downfall makes it slow."""
        return self.has("avxvnni") and not self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") or self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


@cache
def target() -> Target:
    """The CPU that Numba compiles for, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override."""
    name, features = getattr(numba.config, "CPU_NAME", None), getattr(numba.config, "CPU_FEATURES", None)
    features = get_host_cpu_features() if features is None else features
    return Target(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)


@cache
def has_accelerate() -> bool:
    """Whether SciPy's BLAS is Apple's."""
    return sys.platform == "darwin" and _blas_name().lower() == "accelerate"


def _blas_name() -> str:
    return scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]


def require_numba() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("nbdiff computes with kernels that Numba compiles, so NUMBA_DISABLE_JIT must not be set")


@cache
def environment() -> str:
    """All that compiled code depends on, apart from its own description."""
    versions = __version__, sys.version, numba.__version__, llvmlite.__version__, np.__version__
    flags = [repr(getattr(numba.config, flag, None)) for flag in _FLAGS]
    return digest(target(), has_accelerate(), versions, flags, _SOURCES)


def _new_machine(quick: bool = False) -> llvm.TargetMachine:
    """A `quick` one takes a tenth of the time, and writes slow code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Numba's settings. Addresses have 64 bits, as the linker may put an object's sections far apart.
    reloc = "static" if target().is_x86 else "default"
    return llvm.Target.from_triple(target().triple).create_target_machine(
        target().cpu, target().features, opt=0 if quick else 2, reloc=reloc, codemodel="jitdefault", jit=True
    )


_machine = cache(_new_machine)
_idle_machines: dict[bool, list[llvm.TargetMachine]] = {False: [], True: []}  # each serves one thread at a time


@contextmanager
def parsed(text: str) -> Iterator[llvm.ModuleRef]:
    """An LLVM module. Left to the garbage collector, it could be freed after its context, which crashes."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
        module.verify()
        yield module


def run_passes(module: llvm.ModuleRef, names: Sequence[str]) -> None:
    manager = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))


def optimise(module: llvm.ModuleRef) -> None:
    """LLVM's whole pipeline, loop vectoriser included."""
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)


def object_code(module: llvm.ModuleRef) -> bytes:
    return _machine().emit_object(module)


class Source(NamedTuple):
    """A module that `key` describes in full. `write` supplies its IR, which is vectorised already."""

    key: object
    write: Callable[[], object]
    quick: bool = False


basics: dict[Hashable, Callable[[], Source]] = {}  # the modules that nearly every process loads


def assemble(source: Source) -> bytes:
    with parsed(str(source.write())) as module:
        if not source.quick:
            run_passes(module, ["sroa", "instruction_combine", "simplify_cfg"])
        with abi.llvm_lock:
            idle = _idle_machines[source.quick]
            machine = idle.pop() if idle else _new_machine(source.quick)
        code = abi.object_code(machine, module)
        idle.append(machine)
        return code


def _entry_name(source: Source) -> str:
    return digest(environment(), source.key, source.quick)


def objects(sources: Sequence[Source], meanwhile: Callable[[], object] = lambda: None) -> list[bytes]:
    """The object code of each. Those that the cache lacks are compiled side by side, and beside `meanwhile`."""
    keys = list(map(_entry_name, sources))
    found = dict(zip(keys, map(find, keys)))
    if missing := [(key, source) for key, source in zip(keys, sources) if found[key] is None]:
        with global_compiler_lock, compiling("an op"):
            found |= {key: keep(key, code) for key, code in _side_by_side(missing, meanwhile).items()}
    return [code for key in keys if (code := found[key]) is not None]


def _side_by_side(jobs: list[tuple[str, Source]], meanwhile: Callable[[], object]) -> dict[str, bytes]:
    """The caller works too, and its Ctrl-C ends the others' work. An executor would refuse once Python is exiting."""
    done: dict[str, bytes] = {}
    waiting = iter(jobs)

    def work() -> None:
        for key, source in waiting:
            done[key] = assemble(source)

    def help_out() -> None:
        with suppress(Exception):  # the caller meets it again below
            work()

    count = min(len(jobs), cores.thread_count(), MAX_COMPILING_THREADS)
    helpers = [threading.Thread(target=help_out, daemon=True) for _ in range(1, count)]
    try:
        for helper in helpers:
            helper.start()
        meanwhile()
        work()
    finally:
        deque(waiting, 0)
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return {key: done.get(key) or assemble(source) for key, source in jobs}


def link(code: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    return linker.load(_new_machine(), code, exports, imports)


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    def build_alone() -> bytes:
        with global_compiler_lock, compiling("an op"):
            return build()

    return fetch(digest(environment(), key), build_alone)


def library(source: Source, exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    """Load one module."""
    code = find(_entry_name(source)) or _basic_objects().get(source.key) or objects([source])[0]
    return link([code], exports, imports)


def once(load: Callable[..., T]) -> Callable[..., T]:
    """Memoise a loader whose code must be loaded once, and stay until the process ends."""
    loaded: dict[tuple[Hashable, ...], T] = {}

    def load_once(*arguments: Hashable) -> T:
        if arguments not in loaded:
            with global_compiler_lock:
                if arguments not in loaded:
                    loaded[arguments] = load(*arguments)
                    keep_forever(loaded[arguments])
        return loaded[arguments]

    return load_once


@once
def _basic_objects() -> dict[object, bytes]:
    """With an empty cache Numba has to start, which is all Python. Any other core can compile `basics` in that time."""
    sources = [source() for source in list(basics.values())] if cores.thread_count() > 1 else []
    return {source.key: code for source, code in zip(sources, objects(sources, abi.start_numba))}


def keep_forever(thing: object) -> None:
    """Pool threads and array destructors still run native code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
