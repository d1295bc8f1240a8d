"""Turns Numba kernels into pieces of our programs."""

from __future__ import annotations

import json
from collections.abc import Sequence

import llvmlite.binding as llvm
from numba import from_dtype, types

from nbdiff.compiler.cpu.widen import ScalarCode, ScalarInstruction, flatten
from nbdiff.core.spec import DType
from nbdiff.runtime import abi, native
from nbdiff.runtime.abi import Dispatcher
from nbdiff.runtime.cache import digest
from nbdiff.runtime.ir import Unit, element_type
from nbdiff.runtime.symbols import address_of


def _key(kernel: Dispatcher, *signature: object) -> tuple[object, ...]:
    function = kernel.py_func
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    closure = [_key(cell) if hasattr(cell, "py_func") else getattr(cell, "__name__", repr(cell)) for cell in cells]
    place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
    return place, closure, signature


def _compile(kernel: Dispatcher, argument_types: Sequence[types.Type], returned: types.Type) -> abi.Lowered:
    lowered = abi.lower(kernel.py_func, argument_types, returned)
    if lowered.holds_addresses:
        raise TypeError(f"the kernel {kernel.__name__} holds an address, so its code cannot be cached")
    return lowered


def keep_only(module: llvm.ModuleRef, name: str) -> None:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    native.run_passes(module, ["global_dead_code_eliminate"])


def pack(module: llvm.ModuleRef) -> bytes:
    symbols = (*module.functions, *module.global_variables)
    missing = [symbol.name for symbol in symbols if symbol.is_declaration and not symbol.name.startswith("llvm.")]
    return json.dumps(missing).encode() + b"\n" + native.object_code(module)


_loaded: dict[int, tuple[bytes, str]] = {}


@native.once
def load(packed: bytes, name: str) -> int:
    missing, code = packed.split(b"\n", 1)
    library = native.link([code], [name], {symbol: _resolve(symbol) for symbol in json.loads(missing)})
    native.keep_forever(library)
    _loaded[library[name]] = packed, name
    return library[name]


def code_at(address: int) -> tuple[bytes, str] | None:
    """What `load` was given, if the address came from there."""
    return _loaded.get(address)


def _resolve(symbol: str) -> int:
    if address := address_of(symbol):
        return address
    abi.start_numba()  # registers its runtime and helpers
    if not (address := llvm.address_of_symbol(symbol)):
        raise abi.incompatible(f"a kernel calls {symbol}, which this process does not have")
    return address


def _scalar_text(kernel: Dispatcher, dtypes: Sequence[DType], result: DType) -> str:
    """IR whose function `scalar` is the kernel with a plain C signature."""
    text, name, _ = _compile(kernel, [from_dtype(dtype) for dtype in dtypes], from_dtype(result))
    wrapper = Unit()
    f = wrapper.define("scalar", element_type(result), *map(element_type, dtypes), public=True)
    arguments = map(f.to_stored, f.arguments)
    # The status is dropped, as a scalar kernel fails through a `Check` and never by raising.
    returned = abi.call_numba(f, f.symbol(f'"{name}"'), *arguments).result
    f.ret(f.convert("trunc", f.load(returned, "i8"), "i1") if f.result == "i1" else f.load(returned, f.result))
    return f"{text}\n{wrapper}"


@native.once
def scalar_code(kernel: Dispatcher, dtypes: tuple[DType, ...], result: DType) -> ScalarCode:
    """A scalar kernel as instructions that can be widened or, failing that, as a function to call for each lane."""

    def build() -> bytes:
        tidy = ["sroa", "instruction_combine", "simplify_cfg"]
        with native.parsed(_scalar_text(kernel, dtypes, result)) as module:
            native.run_passes(module, ["always_inliner", *tidy, *tidy, "lower_switch", "instruction_namer"])
            keep_only(module, "scalar")
            instructions = flatten(module.get_function("scalar"))
            return json.dumps(instructions).encode() + b"\n" + (b"" if instructions else pack(module))

    instructions, packed = native.cached(_key(kernel, dtypes, result), build).split(b"\n", 1)
    if packed:
        return ScalarCode.external(
            f"kernel_{digest(packed)}", len(dtypes), element_type(result), load(packed, "scalar")
        )
    return ScalarCode([ScalarInstruction.from_json(*fields) for fields in json.loads(instructions)])


def array_type(dtype: DType, ndim: int, writable: bool) -> types.Array:
    return types.Array(from_dtype(dtype), ndim, "C", readonly=not writable)


@native.once
def array_kernel(kernel: Dispatcher, argument_types: tuple[types.Type, ...]) -> int:
    """The address of one of our array kernels, which has Numba's calling convention."""

    def build() -> bytes:
        text, name, _ = _compile(kernel, argument_types, types.none)
        with native.parsed(text) as module:
            module.get_function(name).name = "kernel"
            keep_only(module, "kernel")
            return pack(module)

    return load(native.cached(_key(kernel, *map(str, argument_types)), build), "kernel")
