"""Parallel loops as tasks, cut by their length alone so that results do not depend on the number of threads.

Where iterations add to the same place, each task adds to a copy of its own, and the copies are summed in order. Where
they add only to their neighbours' rows, as the reverse of a stencil does, the even tasks run and then the odd ones.
A loop that we cannot show to be safe in one of these ways runs on one thread.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from numba import types

from nbdiff.njit.derive.checkpoints import part_of
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import FALSE, ONE, ZERO, Builder, constant
from nbdiff.njit.ir.memory import Memory, Name, base_of, statements_of, written_by
from nbdiff.njit.ir.statements import (
    Block,
    Call,
    Compute,
    For,
    Foreign,
    Function,
    Get,
    Load,
    Role,
    Set,
    Statement,
    Store,
    Tasks,
    Temp,
    Temps,
    functions_of,
    walk,
)  # fmt: skip
from nbdiff.tuning import PRIVATE_ELEMENTS, TASKS


class _Row(NamedTuple):
    """An index that is the loop's, plus values from outside the loop, plus a constant."""

    axis: int
    terms: frozenset[tuple[Temp, int]]
    widths: Temps  # of the rows of a flat index
    offset: int


class _Access(NamedTuple):
    rows: Sequence[_Row]
    reads: bool
    adds: bool


class _Plan(NamedTuple):
    private: list[Temp]
    reach: int  # how far apart the rows are that one iteration adds to
    rivals: list[tuple[Temp, Temp]]  # arrays that must not overlap


class _Function(NamedTuple):
    """What is known of the code around a loop."""

    memory: Memory
    choices: Mapping[Temp, Temps]  # the two alternatives of each result of a `select`
    repeating: set[Name]  # the groups of arrays in which two rows may be the same memory

    @classmethod
    def of(cls, main: Function) -> _Function:
        memory, statements = Memory(main), statements_of(main)
        choices = {x.outs[0]: x.args[1:] for x in statements if isinstance(x, Compute) and x.operator == "select"}
        repeats = [x for x in statements if isinstance(x, Foreign) and x.role is Role.REPEAT]
        return cls(memory, choices, {memory.group(x.outs[0]) for x in repeats})


class _Analysis:
    def __init__(self, loop: For, function: _Function) -> None:
        self.loop, self.memory, self.choices, self.repeating = loop, *function
        self.statements = list(walk(loop.body))
        self.makers = {out: statement for statement in self.statements for out in statement.outs}
        self.inner = {x.index: x.args[0] for x in self.statements if isinstance(x, For)}  # with their counts

    def _linear(self, x: Temp) -> Counter[Temp]:
        maker = self.makers.get(x)
        if isinstance(x.constant, int):
            return Counter({ONE: x.constant})
        if not isinstance(maker, Compute) or maker.operator not in (operator.add, operator.sub) or x.type != types.intp:
            return Counter({x: 1})
        total, other = map(self._linear, maker.args)
        (total.update if maker.operator is operator.add else total.subtract)(other)
        return total

    def _unflattened(self, terms: Counter[Temp], widths: Temps = ()) -> tuple[Counter[Temp], Temps]:
        """The row and the widths of a flat index such as `row * width + column`, whose column is below the width."""
        for product, factor in terms.items():
            maker, column = self.makers.get(product), {x: n for x, n in terms.items() if n and x is not product}
            if factor == 1 and isinstance(maker, Compute) and maker.operator is operator.mul:
                for row, width in maker.args, maker.args[::-1]:
                    if product.type == types.intp and width not in self.makers and self._is_below(column, width):
                        return self._unflattened(self._linear(row), (*widths, width))
        return terms, widths

    def _is_below(self, column: Mapping[Temp, int], width: Temp) -> bool:
        if column.keys() <= {ONE}:
            return isinstance(width.constant, int) and 0 <= column.get(ONE, 0) < width.constant
        (index, factor), *others = column.items()
        if factor != 1 or others or index not in self.inner or width in self.inner:
            return False
        count = self.inner[index]
        return count is width or self.choices.get(count) == (width, ZERO)  # as `range(width)` counts

    def _rows(self, index: Sequence[Temp]) -> list[_Row]:
        rows = []
        for axis, (terms, widths) in enumerate(self._unflattened(self._linear(x)) for x in index):
            offset = terms.pop(ONE, 0)
            is_fixed = not any(x in self.makers or x in self.inner for x in terms) and self.loop.index not in widths
            if terms[self.loop.index] and is_fixed:
                rows.append(_Row(axis, frozenset(terms.items()), widths, offset))
        return rows

    def _locate(self, array: Temp, index: Sequence[Temp]) -> tuple[Temp, Sequence[_Row]]:
        """The array behind any views that the loop takes, and the rows of it that an access stays within."""
        while isinstance(maker := self.makers.get(array), Foreign) and maker.is_view:
            kind = maker.operation.parameters[-1]
            is_plain = maker.role is Role.SUBSCRIPT and len(maker.args) - 1 == getattr(kind, "count", 1)
            array, index = base_of(maker), maker.args[1:] if is_plain else ()
        return array, self._rows(index)

    def plan(self) -> _Plan | None:
        accesses: dict[Temp, list[_Access]] = defaultdict(list)
        for statement in self.statements:
            if isinstance(statement, Call) or (isinstance(statement, Foreign) and statement.has_effects):
                return None
            if isinstance(statement, Load | Store):
                array, rows = self._locate(statement.args[0], statement.index)
                accesses[array].append(_Access(rows, isinstance(statement, Load), getattr(statement, "adds", False)))
            elif isinstance(statement, Foreign) and not statement.is_view and statement.role is not Role.BLANK:
                for x in statement.args:
                    array, rows = self._locate(x, ())
                    accesses[array].append(_Access(rows, x not in written_by(statement), False))
        shared = {x: found for x, found in accesses.items() if not self._is_local(x)}
        written = [x for x, found in shared.items() if not all(access.reads for access in found)]
        private, reach = [], 0
        for array in written:
            if array in self.makers or not isinstance(array.type, types.Array):
                return None
            spread, only_adds = _spread(shared[array]), all(access.adds for access in shared[array])
            if array.type.layout == "A" and self.memory.group(array) in self.repeating:
                spread = None
            if spread != 0 and not (only_adds and array.type.layout != "F" and array.type.ndim):
                return None
            private += [array] * (spread is None)
            reach = max(reach, spread or 0)
        group = self.memory.group
        rivals = [
            (x, y)
            for x in written
            if x not in private
            for y in shared
            if y is not x and y not in private and group(x) is group(y)
        ]
        is_checkable = all(y not in self.makers and isinstance(y.type, types.Array) for _, y in rivals)
        return _Plan(private, reach, rivals) if is_checkable else None

    def _is_local(self, x: Temp) -> bool:
        return all(root in self.makers for root in self.memory.roots[x]) and (
            x in self.makers or not self.memory.roots[x]
        )


def _spread(accesses: Sequence[_Access]) -> int | None:
    """How far apart the rows are that accesses stay within. None if they stay within none."""
    spreads = []
    for first in accesses[0].rows:
        offsets = [row.offset for access in accesses for row in access.rows if row[:-1] == first[:-1]]
        spreads += [max(offsets) - min(offsets)] * (len(offsets) == len(accesses))
    return min(spreads, default=None)


def _as_tasks(b: Builder, loop: For, plan: _Plan) -> None:
    (count,), statements = loop.args, list(walk(loop.body))
    apply = b.apply
    own = {x.cell for x in statements if isinstance(x, Get) or (isinstance(x, Set) and not x.adds)}
    sums = list(dict.fromkeys(x.cell for x in statements if isinstance(x, Set) and x.cell not in own))
    tasks = b.least(constant(TASKS), apply(operator.floordiv, count, constant(plan.reach + 1)))
    for array in plan.private:
        room = apply(operator.floordiv, constant(PRIVATE_ELEMENTS), b.plus(b.size(b.shape(array)), ONE))
        tasks = b.least(tasks, b.plus(room, constant(2)))
    phases = constant(2 if plan.reach else 1)
    tasks = b.greatest(apply(operator.sub, tasks, apply(operator.mod, tasks, phases)), phases)  # so the ends never meet
    partial_sums = [b.allocate(types.Array(cell.type, 1, "C"), [tasks]) for cell in sums]
    copies = [
        b.allocate(types.Array(x.type.dtype, x.type.ndim + 1, "C"), [tasks, *b.shape(x)], zeroed=True)
        for x in plan.private
    ]
    is_serial = reduce(b.either, itertools.starmap(b.overlap, plan.rivals), FALSE)
    with b.loop(phases) as phase:
        at_once, slot = apply(operator.floordiv, tasks, phases), Temp(types.intp)
        with b.nested(repeats=True) as body:
            task = b.plus(apply(operator.mul, slot, phases), phase)
            start, stop = (
                apply(operator.floordiv, apply(operator.mul, count, k), tasks) for k in (task, b.plus(task, ONE))
            )
            for array, copy in zip(plan.private, copies):
                b.add(
                    Foreign(
                        (copy, task),
                        (array,),
                        operations.call(operator.getitem, [copy.type, types.intp]),
                        Role.SUBSCRIPT,
                    )
                )
            for cell in sums:
                b.set(cell, constant(0, cell.type))
            b.add(part_of(loop, start, apply(operator.sub, stop, start)))
            for cell, partial in zip(sums, partial_sums):
                b.store(partial, [task], b.get(cell))
        b.add(Tasks((at_once, is_serial), (), body, slot))
    with b.loop(tasks) as task:
        for cell, partial in zip(sums, partial_sums):
            b.set(cell, b.load(partial, [task]), adds=True)
        for array, copy in zip(plan.private, copies):
            with b.loops(b.shape(array)) as index:
                b.store(array, index, b.load(copy, [task, *index]), adds=True)


def _planned(main: Function, rewrite: bool) -> Function:
    around = _Function.of(main)

    def visit(block: Sequence[Statement], is_inside: bool) -> Block:
        b = Builder()
        for statement in block:
            is_candidate = isinstance(statement, For) and statement.parallel
            plan = (
                _Analysis(statement, around).plan()
                if isinstance(statement, For) and is_candidate and not is_inside
                else None
            )
            statement = statement.with_blocks(*(visit(x, is_inside or bool(plan)) for x in statement.blocks))
            if plan and rewrite and isinstance(statement, For):
                _as_tasks(b, statement, plan)
            else:
                b.add(replace(statement, parallel=bool(plan)) if isinstance(statement, For) else statement)
        return b.block

    for function in functions_of(main):
        function.body = visit(function.body, False)
    return main


def drop_unsafe(main: Function) -> Function:
    """Before it is differentiated, make serial each `prange` whose iterations may depend on each other."""
    return _planned(main, rewrite=False)


def into_tasks(main: Function) -> Function:
    return _planned(main, rewrite=True)
