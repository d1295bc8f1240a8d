"""Native functions of Python objects, for the few steps that every eager op and every `jit` call takes.

They use CPython's API, and trust nothing that they are given: a wrong type raises, as it would in Python.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, cast

from nbdiff.core.lazy import cached_property
from nbdiff.runtime import abi, native
from nbdiff.runtime.ir import Cell, Int, Operand, Unit, Value

_new_function = abi.python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object
)
_as_method = abi.python_api("PyInstanceMethod_New", ctypes.py_object, ctypes.py_object)


Catching = tuple[type[Exception], ...]
FEW = 16  # objects, for which there is room on the stack


class Objects(NamedTuple):
    """Some references in a row, which something else keeps alive."""

    first: Value
    count: Int  # type: ignore[assignment]


class Local(Cell):
    """A variable that holds an object, or at first null."""

    def set(self, value: Operand) -> None:
        self.function.call("Py_IncRef", "void", value)
        self.take(value)

    def take(self, new: Operand) -> None:
        """Take over a new reference."""
        old = self.get()
        super().set(new)
        with self.function.when(old != 0):
            self.function.call("Py_DecRef", "void", old)


class Frame:
    """One such function, while it is written. It holds each object that it meets until it returns or raises."""

    def __init__(self) -> None:
        self.f = f = Unit().define("function", "ptr", "ptr", "ptr", "i64", "ptr", public=True)
        self.closure, first, count, self.keywords = f.arguments
        self.arguments = Objects(first, count)
        self.constants: dict[str, object] = {}
        self._held: list[Local] = []
        self._answer, self._start, self._end = f.cell(0, "ptr"), f.fresh(), f.fresh()
        self._setup = f.fresh()  # which is written last, when it is known what the frame holds
        f.jump(self._setup)
        f.place(self._start)

    def finish(self) -> str:
        f = self.f
        f.place(self._end)
        for local in self._held:
            local.take(0)
        f.ret(self._answer.get())
        f.place(self._setup)
        for local in self._held:
            Cell.set(local, 0)
        f.jump(self._start)
        return str(f.module)

    # References

    def constant(self, thing: object) -> Value:
        self.constants[name := f"constant{len(self.constants)}"] = thing
        return self.f.external(name)

    def name(self, text: str) -> Value:
        return self.constant(sys.intern(text))

    def shared(self, reference: Value) -> Value:
        self.f.call("Py_IncRef", "void", reference)
        return reference

    def local(self) -> Local:
        self._held.append(Local(self.f, "ptr"))
        return self._held[-1]

    def hold(self, new: Value) -> Value:
        """Take over a new reference, which may be null. In a loop, that of the round before is let go."""
        self.local().take(new)
        return new

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is met inside is let go at its end."""
        first = len(self._held)
        yield
        for local in self._held[first:]:
            local.take(0)

    def raise_if(self, failed: Value, error: Exception | None = None) -> None:
        """Leave with an error like this one, or else with the one that is set."""
        with self.f.when(failed, rarely=True):
            if error:
                self.f.call("PyErr_SetObject", "void", self.constant(type(error)), self.constant(error.args))
            self.f.jump(self._end)

    def _catch(self, kinds: Catching) -> None:
        if kinds:
            self.raise_if(self.f.call("PyErr_ExceptionMatches", "i32", self.constant(kinds)) == 0)
            self.f.call("PyErr_Clear", "void")
        else:
            self.f.jump(self._end)

    def checked(self, new: Value) -> Value:
        self.raise_if(new == 0)
        return self.hold(new)

    def api(self, function: str, *arguments: Int) -> Value:
        """The object that one of CPython's functions returns."""
        return self.checked(self.f.call(function, "ptr", *arguments))

    def do(self, function: str, *arguments: Int) -> Value:
        """The number that one returns, which is negative if it raised."""
        self.raise_if((status := self.f.call(function, "i32", *arguments)) < 0)
        return status

    def ret(self, result: Value) -> None:
        self._answer.set(self.shared(result))
        self.f.jump(self._end)

    def parameters(self, count: int) -> list[Value]:
        self.raise_if(self.keywords != 0, TypeError("expected no keyword arguments"))
        return self.unpack(self.arguments, count)

    def after_self(self) -> Objects:
        """The other arguments by position. There must be a first."""
        return Objects(self.f.at(self.arguments.first, 1), self.arguments.count - 1)

    def keyword_items(self) -> Objects:
        f, pairs = self.f, self.f.cell(self.constant(()))
        with f.when(self.keywords != 0):
            value = f.cell(f.at(self.arguments.first, self.arguments.count))

            def pair(name: Value) -> Value:
                made = self.pack(self.join(name, f.load(value.get(), "ptr")))
                value.set(f.at(value.get(), 1))
                return made

            pairs.set(self.pack(self.items(self.keywords), pair))
        return self.items(pairs.get())

    # Objects

    def is_(self, x: Value, thing: object) -> Value:
        return x == self.constant(thing)

    def type_of(self, x: Value) -> Value:
        return self.f.field(x, abi.TYPE, "ptr")

    def has_type(self, x: Value, kind: type) -> Value:
        return self.is_(self.type_of(x), kind)

    def get(self, x: Value, name: str, usual: type | None = None) -> Value:
        """`x.name`. If x is of the `usual` type, which has a slot of that name, no lookup is needed."""
        f, found = self.f, self.f.cell(0, "ptr")
        if usual:
            with f.when(self.has_type(x, usual)):
                found.set(self.shared(f.field(x, abi.slot(usual, name), "ptr")))
        with f.when(found.get() == 0, rarely=bool(usual)):
            found.set(f.call("PyObject_GetAttr", "ptr", x, self.name(name)))
        return self.checked(found.get())

    def flag(self, x: Value, name: str, usual: type | None = None) -> Value:
        """An attribute that is a bool."""
        return self.is_(self.get(x, name, usual), True)

    def integer(self, x: Value) -> Value:
        number = self.f.call("PyLong_AsLongLong", "i64", x)
        with self.f.when(number == -1, rarely=True):
            self.raise_if(self.f.call("PyErr_Occurred", "ptr") != 0)
        return number

    def call(self, callee: Value, *arguments: Value | Objects, catching: Catching = ()) -> Value:
        """An `Objects` stands for all that it holds. If an exception is caught, the result is null."""
        result = self.f.call("PyObject_Vectorcall", "ptr", callee, *self.join(*arguments), 0)
        with self.f.when(result == 0, rarely=True):
            self._catch(catching)
        return self.hold(result)

    def leave_to(self, function: Callable[..., object]) -> None:
        """Return what a function makes of this call's arguments."""
        self.ret(self.api("PyObject_Vectorcall", self.constant(function), *self.arguments, self.keywords))

    def call_method(self, x: Value, name: str, *arguments: Value) -> Value:
        given = self.join(x, *arguments)
        return self.api("PyObject_VectorcallMethod", self.name(name), given.first, given.count, 0)

    def value_of(self, variable: object) -> Value:
        """That of a context variable with a default."""
        found = self.f.cell(0, "ptr")
        self.do("PyContextVar_Get", self.constant(variable), 0, found.address)
        return self.checked(found.get())

    # Containers

    def lookup(self, table: Value, key: Value, catching: Catching = ()) -> Value:
        """`table[key]` of a dict, or null."""
        found = self.f.call("PyDict_GetItemWithError", "ptr", table, key)
        with self.f.when(found == 0), self.f.when(self.f.call("PyErr_Occurred", "ptr") != 0, rarely=True):
            self._catch(catching)
        return self.hold(self.shared(found))

    def contains(self, group: Value, key: Value) -> Value:
        """Of a set."""
        return self.do("PySet_Contains", group, key) != 0

    def items(self, sequence: Value) -> Objects:
        f, found = self.f, self.f.cell(sequence)
        with f.when(~self.has_type(sequence, tuple), rarely=True):
            found.set(self.api("PySequence_Tuple", sequence))
        return Objects(f.at(found.get(), abi.TUPLE_ITEMS), f.field(found.get(), abi.LENGTH))

    def item(self, objects: Objects, index: Int) -> Value:
        self.raise_if(self.f.compare("uge", index, objects.count), IndexError("tuple index out of range"))
        return self.f.field(objects.first, index, "ptr")

    def unpack(self, objects: Objects, count: int) -> list[Value]:
        self.raise_if(self.f.compare("ne", objects.count, count), TypeError(f"expected {count} values"))
        return [self.f.field(objects.first, i, "ptr") for i in range(count)]

    def join(self, *parts: Value | Objects) -> Objects:
        f = self.f
        if all(isinstance(part, Value) for part in parts):
            return Objects(f.record(cast(Sequence[Value], parts)), len(parts))
        runs = [self.join(part) if isinstance(part, Value) else part for part in parts]
        if len(runs) == 1:
            return runs[0]
        total, filled = sum(run.count for run in runs), cast(Int, 0)
        first = f.cell(f.allocate(f"[{FEW} x ptr]"))
        with f.when(total > FEW, rarely=True):  # a bytes object's memory is freed with the frame
            first.set(f.call("PyBytes_AsString", "ptr", self.api("PyBytes_FromStringAndSize", 0, 8 * total)))
        for run in runs:
            with f.count(0, run.count) as i:
                f.store(f.field(run.first, i, "ptr"), f.at(first.get(), filled + i))
            filled += run.count
        return Objects(first.get(), total)

    def pack(self, objects: Objects, element: Callable[[Value], Value] = lambda x: x) -> Value:
        """`tuple(map(element, objects))`."""
        f, made = self.f, self.api("PyTuple_New", objects.count)
        with f.count(0, objects.count) as i:
            f.store(self.shared(element(f.field(objects.first, i, "ptr"))), f.at(made, abi.TUPLE_ITEMS + i))
        return made


Writer = Callable[[Frame], None]


@cache
def _written(write: Writer) -> tuple[native.Source, dict[str, object]]:
    write(frame := Frame())
    text = frame.finish()
    return native.Source(text, lambda: text), frame.constants


@native.once
def _loaded(write: Writer) -> tuple[abi.MethodDefinition, native.Library, object]:
    source, constants = _written(write)
    library = native.library(source, ["function"], {name: id(x) for name, x in constants.items()})
    name = write.__name__.removeprefix("_write_").encode()
    return abi.MethodDefinition(name, library["function"], abi.FAST_CALL | abi.KEYWORDS, None), library, constants


class method:
    """A method that `write` writes, and that sees the `closure` as a tuple. It has the signature of `like`.

    When it is first looked up, it is compiled, and a builtin function takes the place of this object.
    """

    def __init__(self, write: Writer, *closure: object, like: Callable[..., object] | None = None) -> None:
        self._write, self._closure, self.__wrapped__ = write, closure, like
        native.basics[write] = lambda: _written(write)[0]

    @cached_property
    def _builtin(self) -> Callable[..., Any]:
        return _new_function(ctypes.addressof(_loaded(self._write)[0]), self._closure, "nbdiff")

    def __call__(self, *arguments: Any) -> Any:
        return self._builtin(*arguments)

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        loaded = _as_method(self._builtin)
        for base in owner.__mro__:
            for name in [name for name, member in list(vars(base).items()) if member is self]:
                setattr(base, name, loaded)
        return loaded.__get__(instance, owner)


class _Signature:
    """`inspect` cannot tell the signature of a native `__call__`, so instances say it. Their class does not."""

    def __init__(self, of: Callable[[Any], inspect.Signature]) -> None:
        self._of = of

    def __get__(self, instance: object, owner: type) -> inspect.Signature | None:
        return None if instance is None else self._of(instance)


def make_callable(kind: Any, write: Writer, signature: Callable[[Any], inspect.Signature]) -> None:
    kind.__call__, kind.__signature__ = method(write), _Signature(signature)
