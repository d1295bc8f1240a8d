"""What is active: it depends on a chosen input, and a chosen output depends on it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbdiff.njit.ir.memory import Memory, Name, handed_on, reachable, statements_of
from nbdiff.njit.ir.statements import Compute, Foreign, Function, Load, Role, Statement, Store, Temp
from nbdiff.njit.ir.values import holds_floats

_OPAQUE = Role.FRESH, Role.UNKNOWN, Role.ESCAPE


def _flows(statement: Statement) -> Iterator[tuple[Name, Name]]:
    yield from handed_on(statement)
    if isinstance(statement, Load):
        yield statement.args[0], statement.outs[0]
    elif isinstance(statement, Store):
        yield statement.args[-1], statement.args[0]
    elif isinstance(statement, Compute) and statement.rule:
        yield from itertools.product(statement.args, statement.outs)
    elif isinstance(statement, Foreign) and statement.role in _OPAQUE:
        yield from itertools.product(statement.args, (*statement.outs, *statement.writes))


class Activity:
    """All the names of a group of arrays are active together, so each has a shadow wherever the other does."""

    def __init__(self, main: Function, inputs: Sequence[Temp], outputs: Sequence[Temp]) -> None:
        self.memory = memory = Memory(main)
        self.statements = statements_of(main)
        self._onwards: dict[Name, list[Name]] = defaultdict(list)
        backwards: dict[Name, list[Name]] = defaultdict(list)
        for source, target in (pair for statement in self.statements for pair in _flows(statement)):
            if holds_floats(source.type) and holds_floats(target.type) and getattr(source, "constant", None) is None:
                self._onwards[memory.group(source)].append(memory.group(target))
                backwards[memory.group(target)].append(memory.group(source))
        self._varied = reachable(map(memory.group, inputs), self._onwards)
        self._useful = reachable(map(memory.group, outputs), backwards)

    def __call__(self, name: Name) -> bool:
        return self._among(self._varied, name) and self._among(self._useful, name)

    def _among(self, groups: set[Name], name: Name) -> bool:
        return self.memory.group(name) in groups and holds_floats(name.type)

    def obstacles(self) -> list[Foreign]:
        """The statements without a rule that a derivative has to pass."""

        def obstructs(x: Foreign) -> bool:
            is_varied = any(self._among(self._varied, arg) for arg in x.args)
            is_useful = x.role is Role.ESCAPE or any(self._among(self._useful, out) for out in x.outs)
            return (is_varied and is_useful) or any(map(self, x.writes))

        return [
            x for x in self.statements if isinstance(x, Foreign) and x.role in _OPAQUE and not x.rule and obstructs(x)
        ]

    def only_branches(self, given: Temp, outputs: Sequence[Temp]) -> bool:
        """Whether an input is compared with something, and has no other way to reach the outputs."""
        varied = reachable([self.memory.group(given)], self._onwards)
        tests = [x for x in self.statements if isinstance(x, Compute) and any(str(y.type) == "bool" for y in x.outs)]
        is_tested = any(arg in varied for x in tests for arg in x.args)
        return is_tested and not any(self._among(varied, output) for output in outputs)
