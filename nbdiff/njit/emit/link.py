"""Joins a kernel with the code of Numba's that it calls, and optimises the whole once."""

from __future__ import annotations

from typing import NamedTuple

import llvmlite.binding as llvm

from nbdiff.compiler.cpu.front_end import keep_only, pack
from nbdiff.njit.emit.control import write_kernel
from nbdiff.njit.emit.functions import Unit
from nbdiff.njit.ir.memory import Memory
from nbdiff.njit.ir.statements import Function
from nbdiff.runtime import abi, native

ENTRY = "kernel"


class Code(NamedTuple):
    packed: bytes
    holds_addresses: bool  # then it is good for this process only


def compile_kernel(main: Function) -> Code:
    with abi.lowering() as (context, libraries):
        write_kernel(unit := Unit(context, Memory(main)), main, ENTRY)
    with llvm.parse_assembly(str(unit.module)) as module:
        module.verify()
        native.run_passes(module, ["sroa", "instruction_combine", "simplify_cfg", "refprune"])
        for code in libraries():
            module.link_in(code, preserve=True)
        keep_only(module, ENTRY)
        holds_addresses = any(x.name.startswith(abi.ADDRESS_PREFIX) for x in module.global_variables)
        native.optimise(module)
        return Code(pack(module), holds_addresses)
