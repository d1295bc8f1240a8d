"""A statement of Numba's IR as the functions that read it see it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from numba.types import Type

from nbdiff.core.errors import GradientError
from nbdiff.njit.ir.builder import Builder
from nbdiff.njit.ir.statements import Origin, Role, Rule, Temps
from nbdiff.njit.ir.values import Value
from nbdiff.njit.reader.frame import Virtual
from nbdiff.njit.reader.typed import Callee


class LeaveToNumba(Protocol):
    def __call__(
        self, role: Role, writes: Temps = (), has_effects: bool = False, rule: Rule | None = None
    ) -> Value: ...


@dataclass
class Draws:
    """A derivative may run the function again, so its random draws must repeat."""

    seeded: set[str] = field(default_factory=set)  # the modules whose state it has set
    unseeded: Origin | None = None  # the first draw that would not repeat


@dataclass
class Site:
    """A call, an operator or a subscript, with its arguments."""

    b: Builder
    origin: Origin
    result: Type
    is_active: bool  # whether an earlier reading has found that a derivative passes through it
    is_fast: bool
    checks_division: bool
    draws: Draws
    leave: LeaveToNumba
    inline: Callable[[Callee, Sequence[Value]], Value]
    function: Hashable = None  # for a method, NumPy's function of that name, or else the name
    args: Sequence[Value] = ()
    keywords: Mapping[str, Value] = field(default_factory=dict)
    held: Sequence[Value | Virtual] = ()  # the arguments, before any were realised

    def argument(self, position: int, name: str) -> Value | None:
        return self.args[position] if position < len(self.args) else self.keywords.get(name)


def unsupported(origin: Origin) -> GradientError:
    return GradientError(f"nbdiff cannot differentiate {origin.what} in @njit code (at {origin.place})")
