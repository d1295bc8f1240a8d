"""Loads object code with MCJIT, the linker that Numba uses on every platform.

MCJIT cannot unload a part of what it holds, so each library has an engine of its own, and goes with it.
"""

from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from nbdiff.runtime import abi


class Library(dict[str, int]):
    """The addresses of exported names. The code is unloaded when this is dropped."""

    engine: llvm.ExecutionEngine | None = None


def load(
    machine: llvm.TargetMachine, code: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]
) -> Library:
    """The library takes over the machine. Names that are not among the `imports` are looked for in the process."""
    abi.verify()
    declared = llvm.parse_assembly("\n".join(f'@"{name}" = external global i8' for name in imports))
    library = Library()
    engine = library.engine = llvm.create_mcjit_compiler(declared, machine)
    for name, address in imports.items():
        engine.add_global_mapping(declared.get_global_variable(name), address)
    for piece in code:
        engine.add_object_file(llvm.ObjectFileRef.from_data(piece))
    library.update({name: engine.get_function_address(name) for name in exports})
    if missing := [name for name, address in library.items() if not address]:
        raise RuntimeError(f"nbdiff's compiled code does not define {missing}. Please report this.")
    return library
