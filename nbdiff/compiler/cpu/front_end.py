"""Turns Numba kernels into pieces of our programs, by driving Numba's compiler pipeline directly."""

from __future__ import annotations

import ctypes
import json
import pickle
from collections.abc import Container, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import from_dtype, types
from numba.core import callconv, cgutils, compiler
from numba.core.bytecode import FunctionIdentity
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import ExtractByteCode

from nbdiff.compiler.cpu.widen import ScalarCode, flatten
from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.cache import digest
from nbdiff.runtime.ir import Module, kind_of
from nbdiff.runtime.symbols import address_of


def _key(kernel: Any, *signature: object) -> tuple[object, ...]:
    function = kernel.py_func
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    closure = [_key(cell) if hasattr(cell, "py_func") else getattr(cell, "__name__", repr(cell)) for cell in cells]
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    return place, closure, signature


def _compile(kernel: Any, argument_types: Sequence[Any], returned: Any) -> tuple[str, str]:
    """The IR that Numba makes of a kernel, and the name of its function."""
    flags = compiler.Flags()
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_compile = flags.nrt = flags.forceinline = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    result = compiler.compile_extra(*contexts, kernel.py_func, tuple(argument_types), returned, flags, {})
    if result.library.has_dynamic_globals:
        raise TypeError(f"the kernel {kernel.__name__} holds an address, so its code cannot be cached")
    return result.library.get_llvm_str(), result.fndesc.llvm_func_name


def _keep_only(module: Any, name: str) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    native.run_passes(module, ["global_dead_code_eliminate"])


def _pack(module: Any) -> bytes:
    symbols = (*module.functions, *module.global_variables)
    missing = [symbol.name for symbol in symbols if symbol.is_declaration and not symbol.name.startswith("llvm.")]
    return json.dumps(missing).encode() + b"\n" + native.object_code(module)


def _load(packed: bytes, name: str) -> int:
    missing, code = packed.split(b"\n", 1)
    library = native.link(code, [name], {symbol: _resolve(symbol) for symbol in json.loads(missing)})
    native.keep_forever(library)
    return library[name]


def _resolve(symbol: str) -> int:
    if address := address_of(symbol):
        return address
    with global_compiler_lock:
        cpu_target.target_context.refresh()  # registers Numba's runtime and helpers
    return llvm.address_of_symbol(symbol)


def _scalar_text(kernel: Any, dtypes: Sequence[DType], result: DType) -> str:
    """IR whose function `scalar` is the kernel with a plain C signature."""
    text, name = _compile(kernel, [from_dtype(dtype) for dtype in dtypes], from_dtype(result))
    wrapper = Module()
    f = wrapper.define("scalar", kind_of(result), *map(kind_of, dtypes), public=True)
    arguments = map(f.to_stored, f.arguments)
    returned = f.allocate("i64")
    f.call(f.symbol(f'"{name}"'), "i32", returned, f.allocate("ptr"), *arguments)
    f.leave(f.convert("trunc", f.load(returned, "i8"), "i1") if f.result == "i1" else f.load(returned, f.result))
    return f"{text}\n{wrapper}"


@native.once
def scalar_code(kernel: Any, dtypes: tuple[DType, ...], result: DType) -> ScalarCode:
    """A scalar kernel as instructions that can be widened or, failing that, as a function to call for each lane."""

    def build() -> bytes:
        tidy = ["sroa", "instruction_combine", "simplify_cfg"]
        with native.parsed(_scalar_text(kernel, dtypes, result)) as module:
            native.run_passes(module, ["always_inliner", *tidy, *tidy, "lower_switch", "instruction_namer"])
            _keep_only(module, "scalar")
            instructions = flatten(module.get_function("scalar"))
            return json.dumps(instructions).encode() + b"\n" + (b"" if instructions else _pack(module))

    instructions, packed = native.cached(_key(kernel, dtypes, result), build).split(b"\n", 1)
    if packed:
        return ScalarCode.external(f"kernel_{digest(packed)}", len(dtypes), kind_of(result), _load(packed, "scalar"))
    return ScalarCode(json.loads(instructions))


def array_type(dtype: DType, ndim: int, writable: bool) -> Any:
    return types.Array(from_dtype(dtype), ndim, "C", readonly=not writable)


@native.once
def own_array_kernel(kernel: Any, argument_types: tuple[Any, ...]) -> int:
    """The address of one of our array kernels, which has Numba's calling convention."""

    def build() -> bytes:
        text, name = _compile(kernel, argument_types, types.none)
        with native.parsed(text) as module:
            module.get_function(name).name = "kernel"
            _keep_only(module, "kernel")
            return _pack(module)

    return _load(native.cached(_key(kernel, *map(str, argument_types)), build), "kernel")


def foreign_array_kernel(kernel: Any, argument_types: tuple[Any, ...]) -> int:
    """The address of a user's kernel. We cannot tell what it depends on, so we never cache its code."""
    try:
        kernel.compile(argument_types)
    except NumbaError as error:
        raise TypeError(
            f"Numba cannot compile a user's kernel or its derivative for these arguments:\n{error}"
        ) from None
    result = kernel.overloads[argument_types]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


class _ExceptionInfo(ctypes.Structure):
    _fields_ = ("pickle", ctypes.c_void_p), ("size", ctypes.c_int32)


def raised_exception(address: int | None) -> Exception:
    """What an array kernel raised. Arguments that it computed at run time are left out."""
    if not address:
        return RuntimeError("a Numba kernel failed")
    info = _ExceptionInfo.from_address(address)
    kind, arguments, _ = pickle.loads(ctypes.string_at(info.pickle, info.size))
    return kind(*(x for x in arguments or () if isinstance(x, str | int | float)))


def call_program(
    context: Any,
    builder: Any,
    address: int,
    buffers: Sequence[Any],
    workspace: Any,
    errors: Mapping[int, Exception],
    passed_on: Container[int],
) -> None:
    """Call a specialised program from code that Numba is generating. At `passed_on` sites, a kernel has raised."""
    word, pointer = cgutils.intp_t, cgutils.voidptr_t
    table = cgutils.alloca_once(builder, pointer, size=len(buffers) + 1)
    status = cgutils.alloca_once(builder, word, size=2)
    for position, buffer in enumerate(buffers):
        builder.store(builder.bitcast(buffer, pointer), builder.gep(table, [word(position)]))
    builder.store(word(0), status)
    kind = ir.FunctionType(ir.VoidType(), [pointer] * 4).as_pointer()
    program = builder.bitcast(context.add_dynamic_addr(builder, address, "program"), kind)
    builder.call(program, [builder.bitcast(x, pointer) for x in (table, pointer(None), workspace, status)])
    for site, error in errors.items():
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", builder.load(status), word(site))):
            if site in passed_on:
                raised = builder.inttoptr(builder.load(builder.gep(status, [word(1)])), callconv.excinfo_ptr_t)
                context.call_conv.return_status_propagate(
                    builder, context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, raised)
                )
            else:
                context.call_conv.return_user_exc(builder, type(error), error.args)


def result_type(function: Any, argument_types: Sequence[Any]) -> Any:
    """What Numba would have a Python function return, from type inference alone. Raises NumbaError."""
    flags, contexts = compiler.Flags(), (cpu_target.typing_context, cpu_target.target_context)
    cpu_target.options.parse_as_flags(flags, {"nopython": True})
    with global_compiler_lock, ConfigStack().enter(flags):
        state = compiler.Compiler(*contexts, None, tuple(argument_types), None, flags, {}).state
        state.func_id, state.lifted, state.lifted_from = FunctionIdentity.from_function(function), (), None
        passes = compiler.DefaultPassBuilder.define_untyped_pipeline(state)
        passes.add_pass(NopythonTypeInference)
        passes.finalize()
        ExtractByteCode().run_pass(state)
        passes.run(state)
    return state.return_type
