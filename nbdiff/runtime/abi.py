"""All that nbdiff assumes about the insides of CPython, NumPy, Numba, llvmlite and optree.

No other module imports a private name of theirs, or knows an offset, an API slot or a calling convention. A wrong
offset would corrupt memory in silence, so `verify` holds each against a live object before any native code runs.
"""

from __future__ import annotations

import ctypes
import math
import pickle
import platform
import sysconfig
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types

from nbdiff.core.aliasing import owns_buffer
from nbdiff.core.tensor import from_array
from nbdiff.runtime.ir import Function, Int, Value


def incompatible(what: str) -> RuntimeError:
    found = ", ".join(f"{module.__name__} {module.__version__}" for module in (np, numba, llvmlite))
    return RuntimeError(
        f"nbdiff does not work with this combination of Python {platform.python_version()}, {found}: {what}. "
        "Install versions that it was tested with, and please report this."
    )


if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise ImportError(
        "nbdiff does not run on free-threaded Python: it reads reference counts, and reuses buffers under the GIL. "
        "Use a standard build of Python, on which nbdiff's own threads already run in parallel."
    )

try:
    from numba.core import callconv, cgutils, compiler, inline_closurecall, typed_passes
    from numba.core import ir as numba_ir
    from numba.core.analysis import compute_cfg_from_blocks
    from numba.core.base import BaseContext
    from numba.core.bytecode import FunctionIdentity
    from numba.core.codegen import get_host_cpu_features
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.dispatcher import Dispatcher
    from numba.core.errors import NumbaError
    from numba.core.lowering import Lower
    from numba.core.pythonapi import _UnboxContext as UnboxContext
    from numba.core.registry import CPUDispatcher, cpu_target
    from numba.core.targetconfig import ConfigStack
    from numba.core.typing import Signature, fold_arguments, templates
    from numba.core.typing.context import BaseContext as TypingContext
    from numba.core.unsafe.eh import end_try_block, exception_check, exception_match, mark_try_block
    from numba.core.untyped_passes import ExtractByteCode
    from numba.core.utils import pysignature
    from numba.np.arrayobj import get_array_memory_extents
    from numba.np.numpy_support import as_dtype
    from numba.np.ufunc.dufunc import DUFunc
    from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found, unused-ignore]
    from numpy.linalg._linalg import EighResult, EigResult, QRResult, SlogdetResult, SVDResult
    from optree.registry import _NODETYPE_REGISTRY as OPTREE_REGISTRY

    llvm_lock = llvm.ffi.lib._lock._lock
    _emit_unlocked = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
except (ImportError, AttributeError) as error:
    raise incompatible(str(error)) from error

__all__ = [
    "OPTREE_REGISTRY",
    "BaseContext",
    "CPUDispatcher",
    "DUFunc",
    "Dispatcher",
    "EigResult",
    "EighResult",
    "Lower",
    "NumbaError",
    "QRResult",
    "SVDResult",
    "Signature",
    "SlogdetResult",
    "TypingContext",
    "UnboxContext",
    "as_dtype",
    "cgutils",
    "compute_cfg_from_blocks",
    "cpu_target",
    "exception_check",
    "fold_arguments",
    "get_array_memory_extents",
    "get_host_cpu_features",
    "global_compiler_lock",
    "mark_try_block",
    "numba_ir",
    "pysignature",
]

# CPython's and NumPy's objects, in words of 8 bytes

_HEADER = object.__basicsize__ // 8
REFERENCE_COUNT, TYPE = 0, _HEADER - 1
FLOAT_VALUE = ARRAY_DATA = LENGTH = _HEADER
ARRAY_BASE, ARRAY_WEAK_REFERENCES = _HEADER + 4, np.ndarray.__weakrefoffset__ // 8
TUPLE_ITEMS = tuple.__basicsize__ // 8

FAST_CALL, KEYWORDS = 0x80, 0x2  # METH_FASTCALL and METH_KEYWORDS
HANDLER_NAME, HANDLER_VERSION = b"mem_handler", 1
_NUMPY_ABI = 0x02000000  # NumPy keeps its slots in place for as long as this stays the same
_NUMPY_SLOTS = {"abi_version": 0, "ndarray": 2, "new_from_descr": 94, "set_handler": 304, "get_handler": 305}
_NUMPY_SLOTS["functions_of_dtype"] = 365
_ARRAY_FUNCTIONS = {"argmax": 26, "sort": 33, "argsort": 36, "argmin": 46}  # words of `PyArray_ArrFuncs`


class MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = ("name", ctypes.c_char_p), ("call", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)


class MemoryHandler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


@cache
def slot(kind: type, name: str) -> int:
    """The word in which instances keep one of their `__slots__`. It is found by filling that of a blank one."""
    blank: object = object.__new__(kind)
    setattr(blank, name, mark := object())
    words = range(_HEADER, kind.__basicsize__ // 8)
    if len(found := [word for word in words if _word(id(blank), word) == id(mark)]) != 1:
        raise incompatible(f"it assumes that a {kind.__name__} holds its `{name}` in line")
    return found[0]


def python_api(name: str, result: type | None, *parameters: type) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_capsule_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def numpy_api(name: str) -> int:
    """An address in NumPy's C API table."""
    return _word(_capsule_pointer(_ARRAY_API, None), _NUMPY_SLOTS[name])


def array_function(name: str, dtype: np.dtype) -> int:
    """The address of one of NumPy's routines for a dtype."""
    verify()
    table = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(numpy_api("functions_of_dtype"))(dtype)
    if not (address := _word(table, _ARRAY_FUNCTIONS[name])):
        raise incompatible(f"NumPy has no {name} for {dtype} in its C API")
    return address


def has_references(f: Function, thing: Value, count: int) -> Value:
    return f.field(thing, REFERENCE_COUNT, "i32") == count


def is_shared(f: Function, array: Value, holders: int = 1) -> Value:
    """The opposite of `owns_buffer`, as native code: whether anything but its known holders can see an ndarray."""
    others = f.field(array, ARRAY_BASE) | f.field(array, ARRAY_WEAK_REFERENCES)
    return ~has_references(f, array, holders) | (others != 0)


# Numba's calling convention: `status = function(&result, &exception, *flattened arguments)`

_RETURNED_VALUE, _RETURNED_NONE = 0, -2
_ARRAY_FIELDS = "meminfo", "parent", "nitems", "itemsize", "data", "shape", "strides"
RETURNED, RAISED = _RETURNED_NONE, 1
WORDS_BEFORE_ARGUMENTS, DATA_WORD = 2, _ARRAY_FIELDS.index("data")  # an array's shape and strides follow its data


class Outcome(NamedTuple):
    has_raised: Value
    result: Value  # a pointer to it
    exception: Value  # a pointer to what `raised_exception` takes


class _ExceptionInfo(ctypes.Structure):
    _fields_ = ("pickle", ctypes.c_void_p), ("size", ctypes.c_int32)


def array_arguments(f: Function, data: Value, shape: Sequence[Int], itemsize: int) -> list[Int]:
    """A C-ordered array that Numba does not own, as arguments of a call."""
    strides = [math.prod(shape[axis + 1 :], start=itemsize) for axis in range(len(shape))]
    null = f.constant(0, "ptr")
    return [null, null, math.prod(shape), itemsize, data, *shape, *strides]


def call_numba(f: Function, function: str | Value, *arguments: Int) -> Outcome:
    result, exception = f.allocate("i64"), f.allocate("ptr")
    status = f.call(function, "i32", result, exception, *arguments)
    return Outcome((status != _RETURNED_VALUE) & (status != _RETURNED_NONE), result, exception)


def raised_exception(address: int | None) -> Exception:
    """What a Numba function raised. Arguments that it computed at run time are left out."""
    if not address:
        return RuntimeError("a Numba kernel failed")
    info = _ExceptionInfo.from_address(address)
    kind, arguments, _ = pickle.loads(ctypes.string_at(info.pickle, info.size))
    return kind(*(x for x in arguments or () if isinstance(x, str | int | float)))


def call_from_python(address: int, arrays: Sequence[np.ndarray]) -> None:
    """Call a function of C-ordered arrays that returns nothing."""
    words = [n for x in arrays for n in (0, 0, x.size, x.itemsize, x.ctypes.data, *x.shape, *x.strides)]
    result, exception = ctypes.c_int64(), ctypes.c_void_p()
    function = ctypes.CFUNCTYPE(ctypes.c_int32)(address)
    if function(ctypes.byref(result), ctypes.byref(exception), *map(ctypes.c_int64, words)) != _RETURNED_NONE:
        raise raised_exception(exception.value)


def reraise(context: BaseContext, builder: ir.IRBuilder, address: ir.Value) -> None:
    """In code that Numba is generating, raise what another Numba function has raised."""
    raised = builder.inttoptr(address, callconv.excinfo_ptr_t)
    status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, raised)
    context.call_conv.return_status_propagate(builder, status)


def object_code(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`machine.emit_object` without llvmlite's lock. No other thread may have the machine or the module's context."""
    lib = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        if not (buffer := _emit_unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    finally:
        lib.LLVMPY_DisposeMemoryBuffer(buffer)


# Numba's compiler


class Lowered(NamedTuple):
    text: str  # LLVM IR
    name: str  # of the function in it
    holds_addresses: bool


def start_numba() -> None:
    """Load all that Numba can compile, which takes half a second the first time."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()


@cache
def compile_inline(function: Callable[..., object], arguments: tuple[types.Type, ...], result: types.Type) -> Any:
    """Numba's `CompileResult` for a function that only other compiled code calls."""
    flags = compiler.Flags()
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_compile = flags.nrt = flags.forceinline = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, result, flags, {})


def lower(function: Callable[..., object], arguments: Sequence[types.Type], result: types.Type) -> Lowered:
    """What Numba makes of a Python function, short of machine code."""
    compiled = compile_inline.__wrapped__(function, tuple(arguments), result)
    compiled.library._finalize_final_module = lambda: None  # the step that would make machine code
    compiled.library.finalize()  # links in the function's callees, and optimises
    text = compiled.library.get_llvm_str()
    return Lowered(text, compiled.fndesc.llvm_func_name, ADDRESS_PREFIX in text)


TRY_FUNCTIONS = mark_try_block, end_try_block, exception_check, exception_match
LENGTHS_OF_ITERATORS = (inline_closurecall.length_of_iterator,)  # as an array comprehension asks for them
ADDRESS_PREFIX = "numba.dynamic.globals"  # of a global that holds an address in this process


def _flags(options: Mapping[str, object]) -> compiler.Flags:
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, {"nopython": True, **options})
    return flags


@contextmanager
def compiling(function: Dispatcher) -> Iterator[None]:
    """With the same flags as Numba would have, we get the overloads that it has compiled already."""
    with global_compiler_lock, ConfigStack().enter(_flags(function.targetoptions)):
        start_numba()
        yield


def typed_ir(
    function: Callable[..., object],
    arguments: tuple[types.Type, ...],
    result: types.Type | None,
    options: Mapping[str, object],
    declared: Mapping[str, types.Type],
) -> Any:
    """The state of Numba's compiler after it has typed a function, and before it makes any loop parallel.

    None for a function with a `with` block, which Numba compiles in pieces.
    """
    flags = _flags(options) if options else ConfigStack().top().copy()
    with ConfigStack().enter(flags):
        contexts = cpu_target.typing_context, cpu_target.target_context
        state = compiler.Compiler(*contexts, None, arguments, result, flags, dict(declared)).state
        state.func_id, state.lifted, state.lifted_from = FunctionIdentity.from_function(function), (), None
        passes = compiler.DefaultPassBuilder.define_untyped_pipeline(state)
        for name in "NopythonTypeInference", "PreLowerStripPhis", "InlineOverloads", "NopythonRewrites":
            passes.add_pass(getattr(typed_passes, name))
        passes.finalize()
        ExtractByteCode().run_pass(state)
        try:
            passes.run(state)
        except compiler._EarlyPipelineCompletion:
            return None
    return state


def chosen_overload(callee: types.Type, arguments: tuple[types.Type, ...]) -> Dispatcher | None:
    """The implementation that `@overload` has compiled for a call."""
    for template in getattr(callee, "templates", ()):
        if entry := getattr(template, "_compiled_overloads", {}).get(arguments):
            found = (x for x, _ in template._impl_cache.values() if x is not None and arguments in x.overloads)
            return next((x for x in found if x.overloads[arguments].entry_point is entry), None)
    return None


def _users(candidates: Iterable[object]) -> list[object]:
    functions = [getattr(template, "_overload_func", template) for template in candidates]
    return [x for x in functions if x.__module__.split(".")[0] not in ("numba", "nbdiff")]


def users_overloads(function: object) -> list[object]:
    """What users have registered as a function's implementations."""
    entries = [kind for key, kind in templates.builtin_registry.globals if key is function]
    return _users(template for kind in entries for template in getattr(kind, "templates", ()))


def users_attributes(names: Container[str]) -> list[object]:
    return _users(x for x in templates.builtin_registry.attributes if getattr(x, "_attr", None) in names)


def is_opaque(function: Dispatcher, signature: Signature) -> bool:
    """Whether a function is a generator, or has a block that runs in Python."""
    compiled = function.overloads.get(signature.args)
    return isinstance(signature.return_type, types.Generator) or bool(compiled and compiled.lifted)


@contextmanager
def lowering() -> Iterator[tuple[BaseContext, Callable[[], list[llvm.ModuleRef]]]]:
    """A context in which to write LLVM IR, and a function that gives the modules that the IR has come to call."""
    base = cpu_target.target_context
    context = base.subtarget(
        enable_nrt=True, enable_boundscheck=True, error_model=callconv.create_error_model("numpy", base)
    )
    library = context.codegen().create_library("nbdiff")
    library.add_linking_library(numba.core.runtime.rtsys.library)
    with context.push_code_library(library):
        yield context, lambda: [x._get_module_for_linking() for x in dict.fromkeys(library._linking_libraries)]


def compiled_address(function: Dispatcher, arguments: tuple[types.Type, ...]) -> int:
    """Of the code that a dispatcher compiles for these types. It has Numba's calling convention."""
    function.compile(arguments)
    compiled = function.overloads[arguments]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def declared_signatures(function: Dispatcher) -> list[Signature]:
    """The signatures given to `@njit`, if any. Numba compiles such a function for no others."""
    return [] if function._can_compile else function.nopython_signatures


# The checks


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + 8 * index).value


def _facts_of_objects() -> Iterator[tuple[str, bool]]:
    """Each assumption, and whether it holds. An earlier one makes it safe to test the later ones."""
    yield "a pointer has 8 bytes", ctypes.sizeof(ctypes.c_void_p) == 8
    tensor, number = from_array(np.zeros(3)), 1.5
    pair, array = (tensor, number), id(tensor.payload)
    yield "an object's header ends with its type", _word(array, TYPE) == id(np.ndarray)
    yield "a float's value follows its header", ctypes.c_double.from_address(id(number) + 8 * FLOAT_VALUE).value == 1.5
    yield "a tuple's length follows its header", _word(id(pair), LENGTH) == len(pair)
    yield "a tuple's items are in line", _word(id(pair), TUPLE_ITEMS + 1) == id(number)
    data, _ = tensor.payload.__array_interface__["data"]
    yield "an array's data follows its header", _word(array, ARRAY_DATA) == data

    def signs_of_sharing() -> tuple[int, ...]:
        count = ctypes.c_int32.from_address(array + 8 * REFERENCE_COUNT).value
        return count - 1, _word(array, ARRAY_BASE), _word(array, ARRAY_WEAK_REFERENCES)

    yield "a new array has one reference", owns_buffer(tensor) and not any(signs_of_sharing())
    view = tensor.payload[1:]
    yield "a view refers to its base", _word(id(view), ARRAY_BASE) == array and signs_of_sharing()[0] == 1
    del view
    reference = weakref.ref(tensor.payload)
    yield "an array lists its weak references", signs_of_sharing()[2] == id(reference) and not owns_buffer(tensor)
    method = MethodDefinition.from_address(_word(id(divmod), _HEADER))
    yield "a builtin points to its definition", method.name == b"divmod" and method.flags == FAST_CALL


def _facts_of_numpy() -> Iterator[tuple[str, bool]]:
    yield "NumPy's C API has version 2", ctypes.CFUNCTYPE(ctypes.c_uint)(numpy_api("abi_version"))() == _NUMPY_ABI
    yield "NumPy's C API lists ndarray", numpy_api("ndarray") == id(np.ndarray)
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object)(numpy_api("get_handler"))()
    handler = MemoryHandler.from_address(_capsule_pointer(capsule, HANDLER_NAME))
    yield "NumPy's memory handlers have version 1", handler.version == HANDLER_VERSION


def _facts_of_numba() -> Iterator[tuple[str, bool]]:
    model = numba.core.datamodel.default_manager[types.float64[:, ::1]]
    yield "Numba passes an array by its seven fields", tuple(model._fields) == _ARRAY_FIELDS
    codes = callconv.RETCODE_OK.constant, callconv.RETCODE_NONE.constant
    yield "Numba's status is 0 or -2 on success", codes == (_RETURNED_VALUE, _RETURNED_NONE)
    pickled, size = callconv.excinfo_t.elements[:2]
    yield "Numba's exceptions start with a pickle", isinstance(pickled, ir.PointerType) and size == ir.IntType(32)
    yield "Numba can pass an exception on", hasattr(callconv.CPUCallConv, "_get_return_status")


@cache
def verify() -> None:
    for facts in _facts_of_objects, _facts_of_numpy, _facts_of_numba:
        for assumption, holds in facts():
            if not holds:
                raise incompatible(f"it assumes that {assumption}")
