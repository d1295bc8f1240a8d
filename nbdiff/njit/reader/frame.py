"""One call of a function, as it is being read: its variables and its control flow."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from numba import types
from numba.types import Type

from nbdiff.njit.ir.builder import FALSE, TRUE, Builder
from nbdiff.njit.ir.statements import Cell, For, Temp
from nbdiff.njit.ir.values import Value, leaf_types
from nbdiff.njit.reader.conversions import convert
from nbdiff.njit.reader.flow import Flow
from nbdiff.njit.reader.reductions import as_parallel
from nbdiff.njit.reader.typed import Typed
from nbdiff.runtime.abi import LENGTHS_OF_ITERATORS, numba_ir


@dataclass(eq=False)
class Virtual:
    """What exists only while a function is read, such as an iterator. `realise` has Numba make the real thing."""

    realise: Callable[[], Value]


@dataclass(eq=False)
class Iterable(Virtual):
    count: Callable[[], Temp]
    item: Callable[[Temp], Value | Virtual]
    has_fixed_count: bool = True
    is_prange: bool = False


@dataclass(eq=False)
class Cursor(Virtual):
    """An iterator. A counted loop sets `step` to its index and whether that is valid."""

    over: Iterable
    position: Cell
    step: tuple[Temp, Temp] | None = None


@dataclass(eq=False)
class Item(Virtual):
    """The next item of an iterator. A loop's header names it before it knows that there is one."""

    fetch: Callable[[], Value | Virtual]
    header: int


class Frame(ABC):
    def __init__(self, builder: Builder, typed: Typed, flow: Flow, arguments: Sequence[Value]) -> None:
        self.b, self.typed, self.flow, self.arguments = builder, typed, flow, arguments
        self.label = flow.entry
        self._held: dict[str, Value | Virtual] = {}
        self._cells: dict[Hashable, list[Cell]] = {}
        self._flags: dict[int, Cell | None] = {}  # of the blocks that are not written at their jump
        self._rounds: dict[int, Cell | None] = {}  # for each open loop, whether it goes round again

    @abstractmethod
    def statement(self, node: numba_ir.Stmt) -> None:
        """Read anything but a jump, a branch or a return."""

    def run(self) -> Value:
        self._enter(self.flow.entry)
        return self._fetch(None, self.typed.result)

    # Variables

    def held(self, var: numba_ir.Var) -> Value | Virtual:
        if var.name in self.flow.changing or var.name not in self._held:
            return self._fetch(var.name, self.typed.types[var.name])
        found = self._held[var.name]
        return found.fetch() if isinstance(found, Item) and found.header != self.label else found

    def value(self, var: numba_ir.Var) -> Value:
        return real(self.held(var))

    def assign(self, name: str, value: Value | Virtual) -> None:
        if (
            isinstance(value, Cursor)
            and not name.startswith("$")
            and not all(map(self._only_loops, self.flow.uses(name)))
        ):
            # An iterator has state, so it is realised once. Numba's own names start with `$`, and have one use.
            value = value.realise()
        if name in self.flow.changing:
            self._put(name, convert(self.b, real(value), self.typed.types[name]))
        else:
            self._held[name] = value if isinstance(value, Virtual) else convert(self.b, value, self.typed.types[name])

    def _only_loops(self, use: numba_ir.Inst) -> bool:
        if isinstance(use, numba_ir.Expr) and use.op == "call":
            return getattr(self.typed.types[use.func.name], "typing_key", None) in LENGTHS_OF_ITERATORS
        return isinstance(use, numba_ir.Var) or (isinstance(use, numba_ir.Expr) and use.op in ("getiter", "iternext"))

    def _cells_of(self, key: Hashable, kind: Type) -> list[Cell]:
        return self._cells.setdefault(key, [Cell(leaf) for leaf in leaf_types(kind)])

    def _fetch(self, key: Hashable, kind: Type) -> Value:
        return Value(kind, tuple(map(self.b.get, self._cells_of(key, kind))))

    def _put(self, key: Hashable, value: Value) -> None:
        for cell, leaf in zip(self._cells_of(key, value.type), value.leaves):
            self.b.set(cell, leaf)

    # Control flow

    def _enter(self, label: int) -> None:
        if label not in self.flow.loops:
            return self._block(label)
        cursor = self._held.get(self.flow.iterator_of(label) or "")
        if isinstance(cursor, Cursor) and cursor.over.has_fixed_count:
            return self._counted_loop(label, cursor)

        def body() -> Temp:
            self._rounds[label] = again = self.b.cell(FALSE)
            self._block(label)
            del self._rounds[label]
            return self.b.get(again)

        return self._followed(label, self.flow.exits(label), lambda: self.b.repeat(body))

    def _counted_loop(self, header: int, cursor: Cursor) -> None:
        b = self.b
        start, count = b.get(cursor.position), cursor.over.count()
        self._rounds[header] = None
        is_parallel = cursor.over.is_prange and not b.is_in_prange
        b.is_in_prange |= is_parallel
        with b.loop(b.apply(operator.sub, count, start)) as index:
            cursor.step = b.plus(start, index), TRUE
            self._block(header)
        del self._rounds[header]
        if is_parallel and isinstance(loop := b.block[-1], For):
            b.is_in_prange = False
            b.block.pop()
            b.add(*as_parallel(loop))
        b.set(cursor.position, count)
        cursor.step = count, FALSE
        self._block(header)
        cursor.step = None

    def _block(self, label: int) -> None:
        def write() -> None:
            *body, last = self.flow.blocks[label].body
            self.label = label
            self.read(body)
            if isinstance(last, numba_ir.Jump):
                self._jump(last.target)
            elif isinstance(last, numba_ir.Branch):
                condition = convert(self.b, self.value(last.cond), types.boolean).temp
                self.b.branch(condition, partial(self._jump, last.truebr), partial(self._jump, last.falsebr))
            elif isinstance(last, numba_ir.Return):
                self._put(None, convert(self.b, self.value(last.value), self.typed.result))
            else:
                self.statement(last)

        self._followed(label, self.flow.followers(label), write)

    def read(self, nodes: Sequence[numba_ir.Stmt]) -> None:
        for node in nodes:
            self.statement(node)

    def _followed(self, label: int, followers: Sequence[int], write: Callable[[], None]) -> None:
        for follower in followers:
            self._flags[follower] = None if self.flow.always_reaches(label, follower) else self.b.cell(FALSE)
        write()
        for follower in followers:
            flag = self._flags.pop(follower)
            self.b.branch(TRUE if flag is None else self.b.get(flag), partial(self._enter, follower))

    def _jump(self, target: int) -> None:
        flags = self._rounds if target in self._rounds else self._flags
        if target not in flags:
            self._enter(target)
        elif flag := flags[target]:
            self.b.set(flag, TRUE)


def real(x: Value | Virtual) -> Value:
    return x.realise() if isinstance(x, Virtual) else x
