"""A small builder of LLVM IR text, with structured control flow and vectors of any width.

Python ints mix freely with integer values, so one piece of code serves constant and run-time extents.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbdiff.core.spec import DType

FLOATS = {"float": "f32", "double": "f64"}


def element_type(dtype: DType) -> str:
    """The LLVM type of an element in a register."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def stored_type(element: str) -> str:
    """The LLVM type of an element in memory, where a bool takes a byte."""
    return "i8" if element == "i1" else element


def type_name(element: str, lanes: int = 0) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def mangled(element: str, lanes: int = 0) -> str:
    """How a type is spelt in the name of an intrinsic."""
    return (f"v{lanes}" if lanes else "") + {**FLOATS, "ptr": "p0"}.get(element, element)


def _arithmetic(instruction: str, neutral: int | None = None, swapped: bool = False) -> Callable[[Value, Int], Any]:
    def method(self: Value, other: Int) -> Int:
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and instruction == "mul":
            return 0
        return self.function.binary(instruction, *((other, self) if swapped else (self, other)))

    return method


def _comparison(predicate: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.function.compare(predicate, self, other)


class Value:
    """An SSA value: so many `lanes` of an `element` type, or one scalar. The operators are those of signed integers."""

    __slots__ = ("element", "function", "lanes", "text")

    def __init__(self, function: Function, text: str, element: str, lanes: int = 0) -> None:
        self.function, self.text, self.element, self.lanes = function, text, element, lanes

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _arithmetic("add", 0)
    __mul__ = __rmul__ = _arithmetic("mul", 1)
    __sub__, __rsub__ = _arithmetic("sub", 0), _arithmetic("sub", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv", 1), _arithmetic("sdiv", swapped=True)
    __mod__, __rmod__ = _arithmetic("srem"), _arithmetic("srem", swapped=True)
    __and__, __or__ = _arithmetic("and"), _arithmetic("or")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("slt", "sle", "sgt", "sge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))  # type: ignore[assignment]

    def __invert__(self) -> Value:
        return self.function.binary("xor", self, -1)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value while its code is being written")


Int = int | Value  # an integer that is known now, or only at run time
Operand = float | Value


class Cell:
    """A mutable local, which LLVM turns into a register."""

    def __init__(self, function: Function, element: str, lanes: int = 0) -> None:
        self.function, self.element, self.lanes = function, element, lanes
        self.address = function.allocate(type_name(element, lanes))

    def get(self) -> Value:
        return self.function.emit(
            f"load {type_name(self.element, self.lanes)}, {self.address}", self.element, self.lanes
        )

    def set(self, value: Operand) -> None:
        self.function.line(f"store {self.function.coerce(value, self.element, self.lanes)}, {self.address}")


class Unit:
    """One LLVM module."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def define(self, name: str, result: str, *parameters: str, attributes: str = "", public: bool = False) -> Function:
        """Each parameter is a type, optionally followed by its attributes."""
        self.functions[name] = Function(self, name, result, parameters, attributes, public)
        return self.functions[name]

    def reserve(self, name: str, size: int) -> None:
        """A zeroed global of `size` bytes."""
        self.declarations[name] = f"@{name} = global [{size} x i8] zeroinitializer, align 64"

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())])


class Function:
    def __init__(
        self, module: Unit, name: str, result: str, parameters: Sequence[str], attributes: str, public: bool
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.arguments = [Value(self, f"%a{i}", text.split()[0]) for i, text in enumerate(parameters)]
        signature = ", ".join(f"{text} %a{i}" for i, text in enumerate(parameters))
        self._head = [f"define {'' if public else 'internal '}{result} @{name}({signature}) nounwind {attributes} {{"]
        self._head.append("entry:")
        self._lines: list[str] = []
        self._names = 0

    def __str__(self) -> str:
        return "\n".join([*self._head, *self._lines, "ret void" if self.result == "void" else "unreachable", "}"])

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = "%" + self.fresh()
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    # Values

    def constant(self, number: float, element: str = "i64", lanes: int = 0) -> Value:
        if element in FLOATS:
            text = "0x" + struct.pack(">d", number).hex()
        elif element == "ptr":
            text = "null"
        else:
            text = ("true" if number else "false") if element == "i1" else str(int(number))
        return Value(self, f"splat ({element} {text})" if lanes else text, element, lanes)

    def vector(self, numbers: Sequence[int], element: str = "i32") -> Value:
        return Value(self, "<" + ", ".join(f"{element} {n}" for n in numbers) + ">", element, len(numbers))

    def symbol(self, name: str) -> Value:
        return Value(self, "@" + name, "ptr")

    def external(self, name: str) -> Value:
        """The address of data that the linker is given."""
        self.module.declarations[name] = f"@{name} = external global i8"
        return self.symbol(name)

    def coerce(self, value: Operand, element: str = "i64", lanes: int = 0) -> Value:
        if not isinstance(value, Value):
            return self.constant(value, element, lanes)
        if value.lanes or not lanes:
            return value
        first = self.emit(f"insertelement <1 x {value.element}> poison, {value}, i32 0", value.element, 1)
        return self.shuffle(first, first, [0] * lanes)

    def _alike(self, a: Operand, b: Operand, lanes: int = 0) -> tuple[Value, Value]:
        values = [x for x in (a, b) if isinstance(x, Value)]
        element, lanes = values[0].element if values else "i64", max([lanes, *(x.lanes for x in values)])
        return self.coerce(a, element, lanes), self.coerce(b, element, lanes)

    def binary(self, instruction: str, a: Operand, b: Operand) -> Value:
        a, b = self._alike(a, b)
        return self.emit(f"{instruction} {a}, {b.text}", a.element, a.lanes)

    def compare(self, predicate: str, a: Operand, b: Operand) -> Value:
        a, b = self._alike(a, b)
        return self.emit(f"{'fcmp' if a.element in FLOATS else 'icmp'} {predicate} {a}, {b.text}", "i1", a.lanes)

    def select(self, condition: Int, a: Operand, b: Operand) -> Any:
        if not isinstance(condition, Value):
            return a if condition else b
        a, b = self._alike(a, b, condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def min(self, a: Int, b: Int) -> Any:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Int) -> Any:
        return self.select(a > b, a, b)

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        return self.emit(f"{instruction} {value} to {type_name(element, value.lanes)}", element, value.lanes)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.emit(f"shufflevector {a}, {b}, {self.vector(order)}", a.element, len(order))

    def lane(self, value: Value, index: Int) -> Value:
        return self.emit(f"extractelement {value}, {self.coerce(index)}", value.element) if value.lanes else value

    def any(self, mask: Value) -> Value:
        return self.call(f"llvm.vector.reduce.or.{mangled('i1', mask.lanes)}", "i1", mask) if mask.lanes else mask

    # Memory

    def to_stored(self, value: Value) -> Value:
        return self.convert("zext", value, "i8") if value.element == "i1" else value

    def from_stored(self, value: Value, element: str) -> Value:
        return value != 0 if element == "i1" else value

    def allocate(self, type_text: str, count: Int | None = None) -> Value:
        """Stack memory. Without a run-time `count` it is reserved once, on entry."""
        if count is not None:
            return self.emit(f"alloca {type_text}, {self.coerce(count)}, align 64", "ptr")
        name = "%" + self.fresh()
        self._head.append(f"{name} = alloca {type_text}" + (", align 64" if type_text.startswith("[") else ""))
        return Value(self, name, "ptr")

    def zeros(self) -> Value:
        """The address of more zero bytes than any vector has."""
        self.module.declarations["zeros"] = "@zeros = private constant [4096 x i8] zeroinitializer, align 64"
        return self.symbol("zeros")

    def cell(self, initial: Operand, element: str = "i64", lanes: int = 0) -> Cell:
        initial = self.coerce(initial, element, lanes)
        cell = Cell(self, initial.element, initial.lanes)
        cell.set(initial)
        return cell

    def at(self, pointer: Value, index: Int, element: str = "i64") -> Value:
        """The address of element `index`."""
        if type(index) is int and index == 0:
            return pointer
        index = self.coerce(index)
        return self.emit(f"getelementptr {element}, {pointer}, {index}", "ptr", pointer.lanes or index.lanes)

    def load(self, pointer: Value, element: str = "i64", lanes: int = 0, mask: Value | None = None) -> Value:
        """Adjacent elements, or one from each of a vector of pointers. Lanes outside `mask` are 0 and not read."""
        lanes = lanes or pointer.lanes
        if mask is None and not pointer.lanes:
            return self.emit(f"load {type_name(element, lanes)}, {pointer}, align 1", element, lanes)
        name = f"llvm.masked.{'gather' if pointer.lanes else 'load'}.{mangled(element, lanes)}"
        arguments = self.constant(1, "i32"), self._mask(mask, lanes), self.constant(0, element, lanes)
        return self.call(f"{name}.{mangled('ptr', pointer.lanes)}", element, pointer, *arguments, lanes=lanes)

    def store(self, value: Operand, pointer: Value, mask: Value | None = None) -> None:
        value = self.coerce(value)
        if mask is None and not pointer.lanes:
            return self.line(f"store {value}, {pointer}, align 1")
        name = f"llvm.masked.{'scatter' if pointer.lanes else 'store'}.{mangled(value.element, value.lanes)}"
        arguments = self.constant(1, "i32"), self._mask(mask, value.lanes)
        self.call(f"{name}.{mangled('ptr', pointer.lanes)}", "void", value, pointer, *arguments)
        return None

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return self.coerce(True if mask is None else mask, "i1", lanes)

    def field(self, pointer: Value, index: Int, element: str = "i64") -> Value:
        """Word `index` of a record."""
        return self.load(self.at(pointer, index), element)

    def record(self, words: Sequence[Int]) -> Value:
        """A record of words on the stack."""
        pointer = self.allocate(f"[{len(words)} x i64]")
        for index, word in enumerate(words):
            self.store(word, self.at(pointer, index))
        return pointer

    def copy(self, target: Value, source: Value, size: Int) -> None:
        self.call("llvm.memcpy.p0.p0.i64", "void", target, source, size, self.constant(False, "i1"))

    # Control flow

    def call(self, callee: str | Value, result: str, *arguments: Operand, lanes: int = 0) -> Any:
        values, returned = [self.coerce(x) for x in arguments], type_name(result, lanes)
        if isinstance(callee, str):
            self.module.declarations[callee] = f"declare {returned} @{callee}({', '.join(x.type for x in values)})"
            callee = self.symbol(callee)
        instruction = f"call {returned} {callee.text}({', '.join(map(str, values))})"
        return self.line(instruction) if result == "void" else self.emit(instruction, result, lanes)

    def ret(self, value: Operand | None = None) -> None:
        self.line("ret void" if value is None else f"ret {self.coerce(value, self.result)}")
        self.line(f"{self.fresh()}:")

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}\n{self.fresh()}:")

    def place(self, label: str) -> None:
        self.line(f"br label %{label}\n{label}:")

    @contextmanager
    def when(self, condition: Int, rarely: bool = False) -> Iterator[Callable[[], None]]:
        """An `if`. Calling what it yields starts the `else`."""
        then, other, end = self.fresh(), [self.fresh()], self.fresh()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.line(f"br {self.coerce(condition, 'i1')}, label %{then}, label %{other[0]}{weights}\n{then}:")

        def otherwise() -> None:
            self.line(f"br label %{end}\n{other.pop()}:")

        yield otherwise
        if other:
            otherwise()
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Int], None]]:
        """A loop. Calling what it yields with a condition leaves the loop unless the condition holds."""
        top, end = self.fresh(), self.fresh()
        self.place(top)

        def continue_if(condition: Int) -> None:
            label = self.fresh()
            self.line(f"br {self.coerce(condition, 'i1')}, label %{label}, label %{end}\n{label}:")

        yield continue_if
        self.line(f"br label %{top}\n{end}:")

    @contextmanager
    def count(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Any]:
        """A loop over `range(start, stop, step)`."""
        if type(start) is int and type(stop) is int and type(step) is int and len(range(start, stop, step)) == 1:
            yield start
            return
        counter = self.cell(start)
        with self.when(start < stop), self.forever() as continue_if:
            index = counter.get()
            yield index
            following = self.binary("add nsw", index, step)
            counter.set(following)
            continue_if(following < stop)
