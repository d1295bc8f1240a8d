"""Widens a scalar kernel to vectors, one instruction at a time.

LLVM's loop vectoriser is slow to run and declines at will. Doing it here makes speed and rounding predictable.
Branches become masks, and a call that has no vector form runs for the lanes that need it.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Sequence
from typing import Any

from nbdiff.runtime.cache import digest
from nbdiff.runtime.ir import Function, Value, mangled, stored_kind

_BINARY = {"fadd", "fsub", "fmul", "fdiv", "add", "sub", "mul", "shl", "lshr", "ashr", "and", "or", "xor"}
_DIVISIONS = {"sdiv", "udiv", "srem", "urem"}
_CASTS = {"trunc", "zext", "sext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp", "bitcast"}
_ACTIONS = {"binary": _BINARY, "convert": _CASTS, "unary": {"fneg", "freeze"}, "select": {"select"}}
_VECTOR_INTRINSICS = {
    *"fabs sqrt fmuladd copysign floor ceil trunc rint nearbyint roundeven minnum maxnum".split(),
    *"abs smin smax umin umax fshl fshr ctpop is.fpclass".split(),
}
_EXACT_IN_LIBM = {"sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint"}  # Numba calls these by their C names
_IMMEDIATE_LAST = {"abs", "is.fpclass"}
_SCALAR_KIND = re.compile(r"float|double|i\d+")
_TRUE, _FALSE = ["i1", "true"], ["i1", "false"]

# An instruction is [result name, action, detail, result kind, *operands]. An operand is a name or [kind, literal].
ScalarInstruction = list[Any]


class _Unsupported(Exception):
    pass


class _Flattener:
    """Rewrites an acyclic function as one straight line of instructions."""

    def __init__(self, function: Any) -> None:
        self.names = {argument.name: f"x{i}" for i, argument in enumerate(function.arguments)}
        self.instructions: list[ScalarInstruction] = []
        self.edges: dict[tuple[str, str], Any] = {}  # the condition under which each jump is taken
        blocks = {block.name: list(block.instructions) for block in function.blocks}
        self.targets = {name: self._targets(block[-1]) for name, block in blocks.items()}
        for name in reversed(list(graphlib.TopologicalSorter(self.targets).static_order())):
            entering = [condition for (_, target), condition in self.edges.items() if target == name] or [_TRUE]
            mask = entering[0]
            for condition in entering[1:]:
                mask = self._add("select", "", "i1", mask, _TRUE, condition)
            for instruction in blocks[name]:
                self.names[instruction.name] = self._translate(instruction, name, mask)

    @staticmethod
    def _targets(terminator: Any) -> list[str]:
        return [name.strip('"') for name in re.findall(r'label %("[^"]+"|[-\w.$]+)', str(terminator))]

    def _add(self, action: str, detail: str, kind: str, *operands: Any) -> str:
        if not _SCALAR_KIND.fullmatch(kind):
            raise _Unsupported
        self.instructions.append([f"t{len(self.instructions)}", action, detail, kind, *operands])
        return self.instructions[-1][0]

    def _operand(self, value: Any) -> Any:
        if not value.is_constant:
            return self.names[value.name]
        kind, text = str(value).split(" ", 1)
        if " " in text or not _SCALAR_KIND.fullmatch(kind):
            raise _Unsupported
        return [kind, text]

    def _translate(self, instruction: Any, block: str, mask: Any) -> Any:
        opcode, kind, values = instruction.opcode, str(instruction.type), list(instruction.operands)
        if opcode == "br":
            return self._branch(block, mask, values)
        if opcode == "call":
            return self._call(values[-1].name, kind, mask, values[:-1])
        operands = [self._operand(value) for value in values]
        if opcode == "phi":
            result, *others = operands
            for source, other in zip(list(instruction.incoming_blocks)[1:], others):
                result = self._add("select", "", kind, self.edges[source.name, block], other, result)
            return result
        if opcode == "ret":
            return self._add("unary", "freeze", str(values[0].type), *operands)
        if opcode in ("icmp", "fcmp"):
            predicate = re.findall(r"(\w+) (?:float|double|i\d+) ", str(instruction))[0]
            return self._add("compare", predicate, kind, *operands)
        if opcode in _DIVISIONS:  # lanes that skip this block must not trap
            divisor = self._add("select", "", kind, mask, operands[1], [kind, "1"])
            return self._add("binary", opcode, kind, operands[0], divisor)
        for action, opcodes in _ACTIONS.items():
            if opcode in opcodes:
                return self._add(action, opcode, kind, *operands)
        raise _Unsupported

    def _branch(self, block: str, mask: Any, values: Sequence[Any]) -> None:
        if len(self.targets[block]) == 1:
            self.edges[block, self.targets[block][0]] = mask
            return
        taken = self._operand(values[0])
        for target, condition in zip(self.targets[block], (taken, self._add("binary", "xor", "i1", taken, _TRUE))):
            self.edges[block, target] = self._add("select", "", "i1", mask, condition, _FALSE)

    def _call(self, name: str, kind: str, mask: Any, values: Sequence[Any]) -> Any:
        if name == "llvm.assume":
            return None
        if name.removesuffix("f") in _EXACT_IN_LIBM:
            name = f"llvm.{name.removesuffix('f')}.{kind}"
        if not name.startswith("llvm."):
            raise _Unsupported
        operands, stem = [self._operand(value) for value in values], name[len("llvm.") : name.rindex(".")]
        if stem in _VECTOR_INTRINSICS:
            return self._add("intrinsic", stem, kind, *operands)
        return self._add("each", name, kind, mask, *operands)


def flatten(function: Any) -> list[ScalarInstruction] | None:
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
        return cls([["t0", "each", symbol, result, _TRUE, *(f"x{i}" for i in range(arity))]], {symbol: address})

    def __repr__(self) -> str:
        return self._digest

    def write(self, f: Function, arguments: Sequence[Value]) -> Value:
        lanes = max((x.lanes for x in arguments), default=0)
        values = {f"x{i}": f.coerce(x, x.kind, lanes) for i, x in enumerate(arguments)}

        def value(operand: Any) -> Value:
            if isinstance(operand, str):
                return values[operand]
            kind, text = operand
            return Value(f, f"splat ({kind} {text})" if lanes else text, kind, lanes)

        for name, action, detail, kind, *raw in self.instructions:
            operands = [value(operand) for operand in raw]
            if action == "convert":
                result = f.convert(detail, operands[0], kind)
            elif action == "unary":
                result = f.emit(f"{detail} {operands[0]}", kind, lanes)
            elif action == "select":
                result = f.select(*operands)
            elif action == "intrinsic":
                if detail in _IMMEDIATE_LAST:
                    operands[-1] = Value(f, raw[-1][1], raw[-1][0])
                result = f.call(f"llvm.{detail}.{mangled(operands[0].kind, lanes)}", kind, *operands, lanes=lanes)
            elif action == "each":
                result = _call_each(f, detail, kind, operands[0], operands[1:])
            else:
                result = getattr(f, action)(detail, *operands)
            values[name] = result
        return result


def _call_each(f: Function, callee: str, kind: str, mask: Value, operands: Sequence[Value]) -> Value:
    """Call a scalar function for the lanes in `mask`. The loop is out of line, as it is either rare or slow anyway."""
    lanes, result = mask.lanes, f.cell(0, kind, mask.lanes)
    with f.when(f.any(mask), rarely=True):
        if not lanes:
            result.set(f.call(callee, kind, *operands))
        else:
            name = f"each{lanes}.{callee}"
            kinds = [x.kind for x in (mask, *operands)]
            if name not in f.module.functions:
                each = f.module.define(name, "void", *["ptr"] * (len(kinds) + 1), attributes="noinline")
                _write_each(each, callee, kind, kinds, lanes)
            spilled = [f.cell(f.to_stored(x)).address for x in (mask, *operands, result.get())]
            f.call(name, "void", *spilled)
            result.set(f.from_stored(f.load(spilled[-1], stored_kind(kind), lanes), kind))
    return result.get()


def _write_each(f: Function, callee: str, kind: str, kinds: Sequence[str], lanes: int) -> None:
    with f.count(0, lanes) as lane:
        *sources, target = (f.at(pointer, lane, stored_kind(k)) for pointer, k in zip(f.arguments, [*kinds, kind]))
        wanted, *operands = (f.from_stored(f.load(source, stored_kind(k)), k) for source, k in zip(sources, kinds))
        with f.when(wanted):
            f.store(f.to_stored(f.call(callee, kind, *operands)), target)
