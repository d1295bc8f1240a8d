"""Which names may share memory, and when that memory is written."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from numba import types

from nbdiff.njit.ir.statements import (
    Allocate,
    Call,
    Cell,
    Foreign,
    Function,
    Get,
    Loop,
    Role,
    Set,
    Statement,
    Store,
    Temp,
    free_temps,
    functions_of,
    walk,
)  # fmt: skip
from nbdiff.njit.ir.values import is_reference

Name = Temp | Cell
T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], edges: Mapping[T, Iterable[T]]) -> set[T]:
    found = set(frontier := list(starts))
    while frontier:
        new = set(edges.get(frontier.pop(), ())) - found
        found |= new
        frontier += new
    return found


def statements_of(main: Function) -> list[Statement]:
    return [statement for function in functions_of(main) for statement in walk(function.body)]


def base_of(view: Statement) -> Temp:
    return next(x for x in view.args if isinstance(x.type, types.Array))


def handed_on(statement: Statement) -> Iterator[tuple[Name, Name]]:
    """Pairs of names of which the second may come to hold what the first does, or a view of it."""
    if isinstance(statement, Get):
        yield statement.cell, statement.outs[0]
    elif isinstance(statement, Set):
        yield statement.args[0], statement.cell
    elif isinstance(statement, Call):
        yield from zip(statement.args, statement.function.parameters)
        yield from zip(statement.function.results, statement.outs)
    elif isinstance(statement, Foreign) and statement.is_view:
        yield base_of(statement), statement.outs[0]
    elif isinstance(statement, Foreign) and statement.role in (Role.MOVE, Role.UNKNOWN, Role.ESCAPE):
        containers = [x for x in statement.writes if not isinstance(x.type, types.Array)]
        yield from itertools.product(statement.args, [*statement.outs, *containers])


def written_by(statement: Statement) -> Sequence[Temp]:
    return (
        statement.args[:1]
        if isinstance(statement, Store)
        else statement.writes
        if isinstance(statement, Foreign)
        else ()
    )


class Memory:
    """A *root* is where memory comes from: an argument or an allocation. A *group* holds all names that are linked."""

    def __init__(self, main: Function) -> None:
        statements = statements_of(main)
        onwards: dict[Name, list[Name]] = defaultdict(list)
        either_way: dict[Name, list[Name]] = defaultdict(list)
        for source, target in (pair for statement in statements for pair in handed_on(statement)):
            if is_reference(source.type) and is_reference(target.type) and getattr(source, "constant", None) is None:
                onwards[source].append(target)
                either_way[source].append(target)
                either_way[target].append(source)
                if not isinstance(source.type, types.Array) and not isinstance(target.type, types.Array):
                    onwards[target].append(source)  # what is put into a list is there under all its names
        self._groups: dict[Name, Name] = {}
        for name in either_way:
            if name not in self._groups:
                self._groups |= dict.fromkeys(reachable([name], either_way), name)
        makers = [x for x in statements if isinstance(x, Allocate) or (isinstance(x, Foreign) and not x.is_view)]
        self.roots: dict[Name, set[Temp]] = defaultdict(set)
        for root in (*main.parameters, *free_temps(main.body), *(out for x in makers for out in x.outs)):
            for name in reachable([root], onwards) if is_reference(root.type) else ():
                self.roots[name].add(root)
        self._clock = itertools.count()
        self.first_time: dict[Statement, int] = {}  # when each statement starts, or the outermost loop around it
        self.last_write: dict[Temp, int] = {}
        self._time(main.body, None, [])

    def group(self, name: Name) -> Name:
        return self._groups.get(name, name)

    def _time(self, block: Sequence[Statement], loop_start: int | None, open_calls: list[Function]) -> None:
        for statement in block:
            now = next(self._clock)
            start = self.first_time.setdefault(statement, now if loop_start is None else loop_start)
            self.last_write |= dict.fromkeys(self.roots_written(statement), now)
            for inner in statement.blocks:
                self._time(inner, start if isinstance(statement, Loop) else loop_start, open_calls)
            if isinstance(statement, Call) and statement.function not in open_calls:
                self._time(statement.function.body, start, [*open_calls, statement.function])

    def roots_written(self, statement: Statement) -> set[Temp]:
        roots = {root for x in written_by(statement) for root in self.roots[x]}
        moves_items = isinstance(statement, Foreign) and statement.role is Role.MOVE
        return {root for root in roots if not (moves_items and isinstance(root.type, types.Array))}

    def is_stable(self, array: Name, statement: Statement) -> bool:
        """Whether an array holds, to the very end, what it does when a statement runs."""
        return all(self.last_write.get(root, -1) < self.first_time[statement] for root in self.roots[array])
