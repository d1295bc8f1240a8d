"""Widens a scalar kernel to vectors, one instruction at a time.

LLVM's loop vectoriser is slow to run and declines at will. Doing it here makes speed and rounding predictable.
Branches become masks, and a call that has no vector form runs for the lanes that need it.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from llvmlite.binding import ValueKind, ValueRef

from nbdiff.runtime.cache import digest
from nbdiff.runtime.ir import Function, Value, mangled, stored_type

_BINARY = {"fadd", "fsub", "fmul", "fdiv", "add", "sub", "mul", "shl", "lshr", "ashr", "and", "or", "xor"}
_DIVISIONS = {"sdiv", "udiv", "srem", "urem"}
_CASTS = {"trunc", "zext", "sext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp", "bitcast"}
_ACTIONS: dict[Action, set[str]] = {
    "binary": _BINARY,
    "convert": _CASTS,
    "unary": {"fneg", "freeze"},
    "select": {"select"},
}
_VECTOR_INTRINSICS = {
    *"fabs sqrt fmuladd copysign floor ceil trunc rint nearbyint roundeven minnum maxnum".split(),
    *"abs smin smax umin umax fshl fshr ctpop is.fpclass".split(),
}
_EXACT_IN_LIBM = {"sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint"}  # Numba calls these by their C names
_IMMEDIATE_LAST = {"abs", "is.fpclass"}
_SCALAR_KIND = re.compile(r"float|double|i\d+")

Action = Literal["binary", "compare", "convert", "unary", "select", "intrinsic", "each"]


class Immediate(NamedTuple):
    """A constant, as LLVM spells it."""

    element: str
    text: str


Operand = str | Immediate  # a name is `x0` for an argument, or `t0` for the result of an instruction
_TRUE, _FALSE = Immediate("i1", "true"), Immediate("i1", "false")


class ScalarInstruction(NamedTuple):
    """`opcode` is LLVM's, a comparison's predicate or a callee. "each" calls that where its first operand holds."""

    action: Action
    opcode: str
    element: str
    operands: tuple[Operand, ...]

    @classmethod
    def from_json(cls, action: Action, opcode: str, element: str, operands: list[str | list[str]]) -> Self:
        return cls(action, opcode, element, tuple(x if isinstance(x, str) else Immediate(*x) for x in operands))


def _predicate(comparison: ValueRef) -> str:
    """llvmlite has no accessor for it. The text is `%name = fcmp [flags] predicate type a, b`."""
    words = str(comparison).split()
    return words[words.index(str(next(iter(comparison.operands)).type)) - 1]


def _successors(terminator: ValueRef) -> list[str]:
    """The blocks that an instruction jumps to, with the one for a true condition first. LLVM stores them in reverse."""
    return [x.name for x in terminator.operands if x.value_kind == ValueKind.basic_block][::-1]


class _Unsupported(Exception):
    pass


class _Flattener:
    """Rewrites an acyclic function as one straight line of instructions."""

    def __init__(self, function: ValueRef) -> None:
        self.names: dict[str, Operand] = {argument.name: f"x{i}" for i, argument in enumerate(function.arguments)}
        self.instructions: list[ScalarInstruction] = []
        self.edges: dict[tuple[str, str], Operand] = {}  # the condition under which each jump is taken
        blocks = {block.name: list(block.instructions) for block in function.blocks}
        self.targets = {name: _successors(block[-1]) for name, block in blocks.items()}
        for name in reversed(list(graphlib.TopologicalSorter(self.targets).static_order())):
            entering = [condition for (_, target), condition in self.edges.items() if target == name] or [_TRUE]
            mask = entering[0]
            for condition in entering[1:]:
                mask = self._add("select", "", "i1", mask, _TRUE, condition)
            for instruction in blocks[name]:
                if (result := self._translate(instruction, name, mask)) is not None:
                    self.names[instruction.name] = result

    def _add(self, action: Action, opcode: str, element: str, *operands: Operand) -> str:
        if not _SCALAR_KIND.fullmatch(element):
            raise _Unsupported
        self.instructions.append(ScalarInstruction(action, opcode, element, operands))
        return f"t{len(self.instructions) - 1}"

    def _operand(self, value: ValueRef) -> Operand:
        if not value.is_constant:
            return self.names[value.name]
        constant = Immediate(*str(value).split(" ", 1))
        if " " in constant.text or not _SCALAR_KIND.fullmatch(constant.element):
            raise _Unsupported
        return constant

    def _translate(self, instruction: ValueRef, block: str, mask: Operand) -> Operand | None:
        opcode, element, values = instruction.opcode, str(instruction.type), list(instruction.operands)
        if opcode == "br":
            self._branch(block, mask, values)
            return None
        if opcode == "call":
            return self._call(values[-1].name, element, mask, values[:-1])
        if opcode == "switch":
            raise _Unsupported
        operands = [self._operand(value) for value in values]
        if opcode == "phi":
            result, *others = operands
            for source, other in zip(list(instruction.incoming_blocks)[1:], others):
                result = self._add("select", "", element, self.edges[source.name, block], other, result)
            return result
        if opcode == "ret":
            return self._add("unary", "freeze", str(values[0].type), *operands)
        if opcode in ("icmp", "fcmp"):
            return self._add("compare", _predicate(instruction), element, *operands)
        if opcode in _DIVISIONS:  # lanes that skip this block must not trap
            divisor = self._add("select", "", element, mask, operands[1], Immediate(element, "1"))
            return self._add("binary", opcode, element, operands[0], divisor)
        for action, opcodes in _ACTIONS.items():
            if opcode in opcodes:
                return self._add(action, opcode, element, *operands)
        raise _Unsupported

    def _branch(self, block: str, mask: Operand, values: Sequence[ValueRef]) -> None:
        if len(self.targets[block]) == 1:
            self.edges[block, self.targets[block][0]] = mask
            return
        taken = self._operand(values[0])
        for target, condition in zip(self.targets[block], (taken, self._add("binary", "xor", "i1", taken, _TRUE))):
            self.edges[block, target] = self._add("select", "", "i1", mask, condition, _FALSE)

    def _call(self, name: str, element: str, mask: Operand, values: Sequence[ValueRef]) -> Operand | None:
        if name == "llvm.assume":
            return None
        if name.removesuffix("f") in _EXACT_IN_LIBM:
            name = f"llvm.{name.removesuffix('f')}.{element}"
        if not name.startswith("llvm."):
            raise _Unsupported
        operands, stem = [self._operand(value) for value in values], name[len("llvm.") : name.rindex(".")]
        if stem in _VECTOR_INTRINSICS:
            return self._add("intrinsic", stem, element, *operands)
        return self._add("each", name, element, mask, *operands)


def flatten(function: ValueRef) -> list[ScalarInstruction] | None:
    """The instructions of an LLVM function, or None if it has loops, memory or foreign calls."""
    try:
        return _Flattener(function).instructions
    except (_Unsupported, graphlib.CycleError):
        return None


class ScalarCode:
    """A scalar kernel that can be written out at any width."""

    def __init__(self, instructions: list[ScalarInstruction], imports: dict[str, int] | None = None) -> None:
        self.instructions, self.imports = instructions, imports or {}
        self._digest = digest(instructions)[:16]

    @classmethod
    def external(cls, symbol: str, arity: int, result: str, address: int) -> ScalarCode:
        call = ScalarInstruction("each", symbol, result, (_TRUE, *(f"x{i}" for i in range(arity))))
        return cls([call], {symbol: address})

    def __repr__(self) -> str:
        return self._digest

    def write(self, f: Function, arguments: Sequence[Value]) -> Value:
        lanes = max((x.lanes for x in arguments), default=0)
        values = {f"x{i}": f.coerce(x, x.element, lanes) for i, x in enumerate(arguments)}

        def value(operand: Operand, lanes: int = lanes) -> Value:
            if isinstance(operand, str):
                return values[operand]
            return Value(
                f, f"splat ({operand.element} {operand.text})" if lanes else operand.text, operand.element, lanes
            )

        for position, (action, opcode, element, given) in enumerate(self.instructions):
            operands = [value(operand) for operand in given]
            match action:
                case "binary":
                    result = f.binary(opcode, *operands)
                case "compare":
                    result = f.compare(opcode, *operands)
                case "convert":
                    result = f.convert(opcode, operands[0], element)
                case "unary":
                    result = f.emit(f"{opcode} {operands[0]}", element, lanes)
                case "select":
                    result = f.select(*operands)
                case "intrinsic":
                    if opcode in _IMMEDIATE_LAST:
                        operands[-1] = value(given[-1], lanes=0)
                    result = f.call(
                        f"llvm.{opcode}.{mangled(operands[0].element, lanes)}", element, *operands, lanes=lanes
                    )
                case "each":
                    result = _call_each(f, opcode, element, operands[0], operands[1:])
            values[f"t{position}"] = result
        return result


def _call_each(f: Function, callee: str, element: str, mask: Value, operands: Sequence[Value]) -> Value:
    """Call a scalar function for the lanes in `mask`. The loop is out of line, as it is either rare or slow anyway."""
    lanes, result = mask.lanes, f.cell(0, element, mask.lanes)
    with f.when(f.any(mask), rarely=True):
        if not lanes:
            result.set(f.call(callee, element, *operands))
        else:
            name = f"each{lanes}.{callee}"
            kinds = [x.element for x in (mask, *operands)]
            if name not in f.module.functions:
                each = f.module.define(name, "void", *["ptr"] * (len(kinds) + 1), attributes="noinline")
                _write_each(each, callee, element, kinds, lanes)
            spilled = [f.cell(f.to_stored(x)).address for x in (mask, *operands, result.get())]
            f.call(name, "void", *spilled)
            result.set(f.from_stored(f.load(spilled[-1], stored_type(element), lanes), element))
    return result.get()


def _write_each(f: Function, callee: str, element: str, kinds: Sequence[str], lanes: int) -> None:
    with f.count(0, lanes) as lane:
        *sources, target = (f.at(pointer, lane, stored_type(k)) for pointer, k in zip(f.arguments, [*kinds, element]))
        wanted, *operands = (f.from_stored(f.load(source, stored_type(k)), k) for source, k in zip(sources, kinds))
        with f.when(wanted):
            f.store(f.to_stored(f.call(callee, element, *operands)), target)
