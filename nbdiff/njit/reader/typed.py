"""What Numba knows of a function for some argument types, and how it would compile one statement of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.types import Type

from nbdiff.core.errors import GradientError
from nbdiff.njit.ir.statements import Operation
from nbdiff.runtime import abi
from nbdiff.runtime.abi import BaseContext, Lower, Signature, numba_ir


class Callee(NamedTuple):
    """A Python function that Numba compiles."""

    function: Callable[..., object]
    arguments: tuple[Type, ...]
    result: Type | None = None  # where a signature says what it is
    owner: abi.Dispatcher | None = None  # has the options of `@njit`

    @property
    def is_the_users(self) -> bool:
        return is_the_users(self.function)


def is_the_users(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").split(".")[0] not in ("numba", "nbdiff")


@dataclass(eq=False)
class Typed:
    ir: numba_ir.FunctionIR
    types: Mapping[str, Type]
    signatures: Mapping[object, Signature]  # of each call, operator and assignment to an item
    result: Type
    is_parallel: bool
    is_fast: bool
    checks_division: bool


def type_function(callee: Callee, function: Callable[..., object]) -> Typed:
    """`function` is the callee's, or a copy of it."""
    owner = callee.owner
    options, declared = (owner.targetoptions, owner.locals) if owner else ({}, {})
    state = abi.typed_ir(function, callee.arguments, callee.result, options, declared)
    if state is None:
        place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        raise GradientError(f"nbdiff cannot differentiate a `with` block in @njit code (in the function at {place})")
    flags = state.flags
    is_parallel, checks_division = bool(options.get("parallel")), flags.error_model == "python"
    return Typed(
        state.func_ir,
        state.typemap,
        state.calltypes,
        state.return_type,
        is_parallel,
        bool(flags.fastmath),
        checks_division,
    )


def overload_of(callee: Type, signature: Signature) -> Callee | None:
    """The Python function that an `@overload` chose for a call. A method's takes its receiver first."""
    if isinstance(callee, types.BoundFunction):
        if (choose := getattr(callee.template, "_overload_func", None)) is None:
            return None
        arguments = signature.as_function().args
        overloads = abi.cpu_target.typing_context.resolve_value_type(choose)
        return overload_of(overloads, signature.return_type(*arguments))
    chosen = abi.chosen_overload(callee, signature.args)
    return chosen and Callee(chosen.py_func, signature.args, signature.return_type, chosen)


class _Lowering(Lower):
    """Numba's lowering for one statement, whose variables come from us."""

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, typed: Typed, values: Mapping[str, ir.Value]
    ) -> None:
        self.context, self.builder, self._values = context, builder, values
        self.fndesc = SimpleNamespace(typemap=typed.types, calltypes=typed.signatures)
        self.pyapi, self.func_ir = context.get_python_api(builder), typed.ir
        self._loc_notify_registry: list[object] = []
        self.debuginfo = SimpleNamespace(mark_location=lambda *_: None)

    def loadvar(self, name: str) -> ir.Value:
        return self._values[name]


def as_numba_does(typed: Typed, node: numba_ir.Inst, result: Type) -> tuple[Operation, list[numba_ir.Var]]:
    """An expression or a statement as an operation, and the variables that it takes."""
    variables = list({var.name: var for var in node.list_vars()}.values())

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        lowering = _Lowering(context, builder, typed, {var.name: x for var, x in zip(variables, args)})
        lowering.loc = node.loc
        return lowering.lower_expr(result, node) if isinstance(node, numba_ir.Expr) else lowering.lower_inst(node)

    return Operation(lower, tuple(typed.types[var.name] for var in variables), result), variables


@numba.njit
def _print(*items: object) -> None:
    print(*items)


def printing(kinds: Sequence[Type]) -> Operation:
    """`print` needs Python objects that only a function of Numba's own has, so this calls one by its address."""
    together = types.StarArgTuple.from_types(kinds)

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        address = context.add_dynamic_addr(builder, abi.compiled_address(_print, (together,)), "print")
        function = builder.bitcast(address, context.call_conv.get_function_type(types.none, [together]).as_pointer())
        call: Callable[..., object] = context.call_conv.call_function
        call(builder, function, types.none, [together], [context.make_tuple(builder, together, args)])

    return Operation(lower, tuple(kinds), types.none)
