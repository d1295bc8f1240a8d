"""The statements.

A `Temp` is assigned by one statement, and is seen by those after it in its block. What changes, or outlives a block,
is in a `Cell`. There are no jumps, so every block runs to its end unless it raises.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from llvmlite import ir
from numba.types import Type

from nbdiff.runtime.abi import BaseContext, Signature

Lowering = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]


@dataclass(eq=False)
class Temp:
    type: Type
    constant: complex | None = None  # a constant needs no statement. For what is no number, 0 means all zero bits.


@dataclass(eq=False)
class Cell:
    type: Type


Temps = tuple[Temp, ...]


class Operation(NamedTuple):
    """Code that Numba writes. Its parameters and its result may be tuples, which statements hold leaf by leaf."""

    lower: Lowering
    parameters: tuple[Type, ...]
    result: Type


class Rule(NamedTuple):
    """A function of tensors that has the same derivative as a statement."""

    function: Callable[..., Any]  # to a tensor, or for arrays to a tree of them
    params: tuple[tuple[str, Hashable], ...] = ()
    shapes: tuple[str, ...] = ()  # for arrays, a letter for each axis of each operand, as in `einsum`


@dataclass(eq=False)
class Statement:
    args: Temps
    outs: Temps

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    def with_blocks(self, *blocks: Block) -> Self:
        return self


Block = list[Statement]


@dataclass(eq=False)
class Compute(Statement):
    """A pure function of scalars. Equal operators give equal results."""

    operation: Operation
    operator: Hashable
    rule: Rule | None = None  # without one, it is constant between its jumps
    is_cheap: bool = True
    is_fast: bool = False  # under `fastmath`


class Role(Enum):
    """What the results of a `Foreign` statement have to do with its arguments."""

    BLANK = auto()  # they are new, and depend on no element of an array
    CONSTANT = auto()  # they are new, and have no derivative
    FRESH = auto()  # they are new
    VIEW = auto()  # they show the first argument's memory, and nothing else happens
    REPEAT = auto()  # a view that may show one element at several places
    SUBSCRIPT = auto()  # a view that is sure to be one, and so needs no reference of its own
    MOVE = auto()  # items go into, out of or between lists, unchanged
    UNKNOWN = auto()  # they may depend on all of them, and share their memory
    ESCAPE = auto()  # like UNKNOWN, and even an integer among them may carry the bits of a float


class Origin(NamedTuple):
    """Where a statement comes from."""

    what: str = ""
    place: str = ""  # the user's file and line
    site: Hashable = None  # the same each time that a function is read


@dataclass(eq=False)
class Foreign(Statement):
    """Anything else that Numba can do. One that turns out to need a derivative is read again, and then looked into."""

    operation: Operation
    role: Role
    writes: Temps = ()
    has_effects: bool = False  # beyond its writes, as a random draw has
    rule: Rule | None = None
    origin: Origin = field(default_factory=Origin)

    @property
    def is_view(self) -> bool:
        return self.role in (Role.VIEW, Role.REPEAT, Role.SUBSCRIPT)


@dataclass(eq=False)
class Allocate(Statement):
    """From its extents, an array."""

    zeroed: bool = False
    on_tape: bool = False  # its memory comes from there, and not from the heap


@dataclass(eq=False)
class Load(Statement):
    """From `(array, *index)`, the element. A negative index counts from the end, and one out of bounds raises."""

    @property
    def index(self) -> Temps:
        return self.args[1:]


@dataclass(eq=False)
class Store(Statement):
    """Takes `(array, *index, value)`. If it `adds`, the order of such statements does not matter."""

    adds: bool = False

    @property
    def index(self) -> Temps:
        return self.args[1:-1]


@dataclass(eq=False)
class Get(Statement):
    cell: Cell


@dataclass(eq=False)
class Set(Statement):
    cell: Cell
    adds: bool = False


@dataclass(eq=False)
class If(Statement):
    then: Block
    otherwise: Block

    @property
    def blocks(self) -> Sequence[Block]:
        return self.then, self.otherwise

    def with_blocks(self, *blocks: Block) -> Self:
        return replace(self, then=blocks[0], otherwise=blocks[1])


@dataclass(eq=False)
class Loop(Statement):
    body: Block

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)

    def with_blocks(self, *blocks: Block) -> Self:
        return replace(self, body=blocks[0])


@dataclass(eq=False)
class For(Loop):
    """Takes a count, and runs its body with `index` at each number below that."""

    index: Temp
    backwards: bool = False
    parallel: bool = False  # the user says that the iterations are independent


@dataclass(eq=False)
class Tasks(For):
    """A loop on the thread pool, unless its second argument is true.

    Each task has a tape of its own, and its own copy of the cells that it sets.
    """


@dataclass(eq=False)
class While(Loop):
    """Runs its body, and then again for as long as that leaves `again` true."""

    again: Temp


@dataclass(eq=False)
class Raise(Statement):
    exception: type[BaseException]
    arguments: tuple[object, ...]


@dataclass(eq=False)
class Function:
    parameters: Temps = ()
    body: Block = field(default_factory=list)
    results: Temps = ()


@dataclass(eq=False)
class Call(Statement):
    """Only a recursive function is called. All others are inlined."""

    function: Function


@dataclass(eq=False)
class Record:
    """What a loop keeps of each iteration for its reverse. On the tape, each temp has a column."""

    address: Temp
    rows: Temp
    row: Temp
    temps: list[Temp] = field(default_factory=list)

    @property
    def place(self) -> Temps:
        return self.address, self.rows, self.row


@dataclass(eq=False)
class Reserve(Statement):
    """From a number of rows, a record's address."""

    record: Record


@dataclass(eq=False)
class Keep(Statement):
    """Takes `(*record.place, temp)`. An array that is kept stays alive for as long as the record does."""

    record: Record
    is_new: bool = False  # the array was made in this iteration, so it adds to the size of the record


@dataclass(eq=False)
class Restore(Statement):
    """From `record.place`, a temp that was kept. It is the same `Temp`, so reverse code reads like forward code."""

    record: Record


@dataclass(eq=False)
class OnTape(Statement):
    """Calls a function of `runtime/tape.py` on the tape."""

    name: str


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def functions_of(main: Function) -> list[Function]:
    found = [main]
    for function in found:
        for statement in walk(function.body):
            if isinstance(statement, Call) and statement.function not in found:
                found.append(statement.function)
    return found


def free_temps(block: Sequence[Statement]) -> list[Temp]:
    """Those that a block reads and does not assign, in the order of their first use."""
    free: dict[Temp, None] = {}
    assigned: set[Temp] = set()
    for statement in block:
        free.update({x: None for x in reads(statement) if x not in assigned and x.constant is None})
        assigned.update(statement.outs)
    return list(free)


def reads(statement: Statement) -> list[Temp]:
    if isinstance(statement, For):
        return [*statement.args, *(x for x in free_temps(statement.body) if x is not statement.index)]
    if isinstance(statement, While):
        return free_temps([*statement.body, Statement((statement.again,), ())])
    return [*statement.args, *(x for block in statement.blocks for x in free_temps(block))]


def cells_set(block: Sequence[Statement]) -> dict[Cell, None]:
    return {statement.cell: None for statement in walk(block) if isinstance(statement, Set)}


def cells_entering(block: Sequence[Statement]) -> list[Cell]:
    """Those that a block may read before it has set them."""
    entering: dict[Cell, None] = {}

    def visit(block: Sequence[Statement], settled: set[Cell]) -> set[Cell]:
        for statement in block:
            if isinstance(statement, Set) and not statement.adds:
                settled.add(statement.cell)
            elif isinstance(statement, Get | Set) and statement.cell not in settled:
                entering[statement.cell] = None
            elif statement.blocks:
                after = set.intersection(*(visit(inner, set(settled)) for inner in statement.blocks))
                settled = settled if isinstance(statement, For) else after
        return settled

    visit(block, set())
    return list(entering)


def is_pure(statement: Statement) -> bool:
    """Whether it gives the same results wherever it runs."""
    return isinstance(statement, Compute) or (isinstance(statement, Foreign) and statement.is_view)


def has_loops(block: Sequence[Statement]) -> bool:
    return any(isinstance(statement, Loop | Call) for statement in walk(block))
