"""Appends statements to a block, and builds each pure one once."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from numba import types
from numba.types import Type

from nbdiff.core.op import ops
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.statements import (
    Allocate,
    Block,
    Cell,
    Compute,
    For,
    Get,
    If,
    Load,
    Operation,
    Raise,
    Rule,
    Set,
    Statement,
    Store,
    Temp,
    Temps,
    While,
    cells_set,
    walk,
)  # fmt: skip
from nbdiff.njit.ir.values import INEXACT, Value, leaf_types

_NEUTRAL: dict[Hashable, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}
_FOLDED = *_NEUTRAL, operator.eq, operator.ne, operator.lt, operator.gt, operator.le, operator.ge


@lru_cache(4096)
def _constant(text: str, value: complex, kind: Type) -> Temp:
    return Temp(kind, value)


def constant(value: complex, kind: Type = types.intp) -> Temp:
    return _constant(repr(value), value, kind)  # the text tells 0.0 from -0.0


ZERO, ONE = constant(0), constant(1)
TRUE, FALSE = constant(True, types.boolean), constant(False, types.boolean)


def array_like(kind: Type, layout: str = "") -> Type:
    """The type of a new array that can stand in for one of this type."""
    return types.Array(kind.dtype, kind.ndim, layout or ("F" if kind.layout == "F" else "C"))


class Builder:
    def __init__(self) -> None:
        self.block: Block = []
        self.is_in_prange = False  # as in Numba, only the outermost one is parallel
        self._computed: ChainMap[Hashable, Temps] = ChainMap()
        self._contents: dict[Cell, Temp] = {}  # as far as they are known here

    @property
    def is_outermost(self) -> bool:
        return len(self._computed.maps) == 1

    def add(self, *statements: Statement) -> None:
        self.block += statements
        for cell in cells_set(statements):
            self._contents.pop(cell, None)

    # Scalars

    def compute(
        self,
        operation: Operation,
        args: Sequence[Temp],
        name: Hashable,
        rule: Rule | None = None,
        cheap: bool = True,
        fast: bool = False,
    ) -> Value:
        if (key := (name, operation.result, *args)) not in self._computed:
            self._computed[key] = outs = tuple(map(Temp, leaf_types(operation.result)))
            self.add(Compute(tuple(args), outs, operation, name, rule, cheap, fast))
        return Value(operation.result, self._computed[key])

    def apply(
        self, function: Hashable, *args: Temp, rule: Rule | None = None, cheap: bool = True, fast: bool = False
    ) -> Temp:
        """Call a function of scalars as Numba would."""
        if function in _FOLDED and all(x.type == types.intp for x in args):
            x, y = args
            if function in _NEUTRAL and y.constant == _NEUTRAL[function]:
                return x
            if function in (operator.add, operator.mul) and x.constant == _NEUTRAL[function]:
                return y
            if function not in _NEUTRAL and callable(function) and None not in (x.constant, y.constant):
                return constant(function(x.constant, y.constant), types.boolean)
        _, signature = operations.resolved(function, tuple(x.type for x in args))
        if len(signature.args) == len(args):
            args = tuple(map(self.cast, args, signature.args))
        else:
            signature = signature.replace(args=tuple(x.type for x in args))
        operation = operations.arithmetic(function, signature, operations.FAST if fast else ())
        return self.compute(operation, args, function, rule, cheap, fast).temp

    def cast(self, x: Temp, kind: Type) -> Temp:
        if x.type == (kind := types.unliteral(kind)):
            return x
        if isinstance(x.constant, int) and abs(x.constant) < 2**24 and isinstance(kind, types.Float):
            return constant(float(x.constant), kind)
        rule = Rule(ops.positive) if isinstance(kind, INEXACT) else None
        return self.compute(operations.cast(x.type, kind), [x], "cast", rule).temp

    def select(self, condition: Temp, x: Temp, y: Temp) -> Temp:
        if condition.constant is not None:
            return x if condition.constant else y
        return self.compute(operations.select(x.type), [condition, x, y], "select", Rule(ops.where)).temp

    def plus(self, x: Temp, y: Temp) -> Temp:
        return self.apply(operator.add, x, y, rule=Rule(ops.add))

    def both(self, x: Temp, y: Temp) -> Temp:
        return self.select(x, y, FALSE)

    def either(self, x: Temp, y: Temp) -> Temp:
        return self.select(x, TRUE, y)

    def least(self, x: Temp, y: Temp) -> Temp:
        return self.select(self.apply(operator.lt, x, y), x, y)

    def greatest(self, x: Temp, y: Temp) -> Temp:
        return self.select(self.apply(operator.gt, x, y), x, y)

    # Memory

    def get(self, cell: Cell) -> Temp:
        if cell not in self._contents:
            self._contents[cell] = Temp(cell.type)
            self.add(Get((), (self._contents[cell],), cell))
        return self._contents[cell]

    def set(self, cell: Cell, value: Temp, adds: bool = False) -> None:
        self.add(Set((value,), (), cell, adds))
        if not adds:
            self._contents[cell] = value

    def cell(self, initial: Temp) -> Cell:
        self.set(cell := Cell(initial.type), initial)
        return cell

    def allocate(self, kind: Type, shape: Sequence[Temp], zeroed: bool = False, on_tape: bool = False) -> Temp:
        self.add(Allocate(tuple(shape), (array := Temp(kind),), zeroed, on_tape))
        for axis, extent in enumerate(shape):
            self._computed[("extent", axis), types.intp, array] = (extent,)
        return array

    def is_untouched(self, array: Temp) -> bool:
        """Whether an array was allocated in this block, and has no other name or view so far."""
        for statement in reversed(self.block):
            if isinstance(statement, Allocate) and statement.outs == (array,):
                return True
            if any(array in x.args and not isinstance(x, Load | Store | Compute) for x in walk([statement])):
                break
        return False

    def shape(self, array: Temp) -> list[Temp]:
        axes = range(array.type.ndim)
        return [self.compute(operations.extent(array.type, axis), [array], ("extent", axis)).temp for axis in axes]

    def size(self, shape: Sequence[Temp]) -> Temp:
        size = ONE
        for extent in shape:
            size = self.apply(operator.mul, size, extent)
        return size

    def overlap(self, a: Temp, b: Temp) -> Temp:
        return self.compute(operations.overlap(a.type, b.type), [a, b], "overlap").temp

    def load(self, array: Temp, index: Sequence[Temp]) -> Temp:
        """An element that has just been stored is the value itself, which the adjoint may not need to keep."""
        last = next((x for x in reversed(self.block) if not isinstance(x, Compute | Load | Get | Set)), None)
        if isinstance(last, Store) and not last.adds and last.args[:-1] == (array, *index):
            return last.args[-1]
        self.add(Load((array, *index), (element := Temp(array.type.dtype),)))
        return element

    def store(self, array: Temp, index: Sequence[Temp], value: Temp, adds: bool = False) -> None:
        self.add(Store((array, *index, self.cast(value, array.type.dtype)), (), adds))

    def assign(self, target: Temp, source: Temp, adds: bool = False) -> None:
        """From an array of the same shape, or a scalar."""
        with self.loops(self.shape(target), target.type.layout) as index:
            self.store(
                target, index, self.load(source, index) if isinstance(source.type, types.Array) else source, adds
            )

    def copy(self, array: Temp, kind: Type | None = None, on_tape: bool = False) -> Temp:
        self.assign(result := self.allocate(kind or array_like(array.type), self.shape(array), on_tape=on_tape), array)
        return result

    # Control flow

    @contextmanager
    def nested(self, repeats: bool = False) -> Iterator[Block]:
        """Build a block that the caller will put into a statement."""
        outer = self.block, self._computed, self._contents
        self.block, self._computed = [], self._computed.new_child()
        self._contents = {} if repeats else dict(self._contents)
        try:
            yield self.block
        finally:
            self.block, self._computed, self._contents = outer

    def branch(self, condition: Temp, then: Callable[[], object], otherwise: Callable[[], object] = tuple) -> None:
        if condition.constant is not None:
            (then if condition.constant else otherwise)()
            return
        with self.nested() as first:
            then()
        with self.nested() as second:
            otherwise()
        self.add(If((condition,), (), first, second))

    def fail(self, exception: type[BaseException], *arguments: object) -> None:
        self.add(Raise((), (), exception, arguments))

    def require(self, condition: Temp, exception: type[BaseException], message: str) -> None:
        self.branch(condition, tuple, lambda: self.fail(exception, message))

    @contextmanager
    def loop(self, count: Temp) -> Iterator[Temp]:
        index = Temp(types.intp)
        with self.nested(repeats=True) as body:
            yield index
        self.add(For((count,), (), self._hoisted(body, index), index, False))

    @contextmanager
    def loops(self, shape: Sequence[Temp], layout: str = "C") -> Iterator[list[Temp]]:
        step = -1 if layout == "F" else 1
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(extent)) for extent in shape[::step]][::step]

    def repeat(self, write: Callable[[], Temp]) -> None:
        """A loop whose body gives whether to run it again."""
        with self.nested(repeats=True) as body:
            again = write()
        self.add(While((), (), self._hoisted(body), again))

    def _hoisted(self, body: Block, index: Temp | None = None) -> Block:
        """A loop's body, after what is the same in each iteration has been moved ahead of it."""
        changing = cells_set(body)

        def strip(block: Block) -> Block:
            fixed = [x for x in block if isinstance(x, Get) and x.cell not in changing]
            self.add(*fixed)
            return [x.with_blocks(*map(strip, x.blocks)) if isinstance(x, If) else x for x in block if x not in fixed]

        rest: Block = []
        varying = {index}
        for statement in strip(body):
            if isinstance(statement, Compute) and varying.isdisjoint(statement.args):
                self.add(statement)
            else:
                rest.append(statement)
                varying.update(statement.outs)
        return rest
