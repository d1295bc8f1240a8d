"""Calls and time per kernel."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from nbdiff.core.errors import TracingError
from nbdiff.core.interrupts import Exit
from nbdiff.core.op import Gradients, Plan
from nbdiff.core.recorder import EAGER, CompiledFunction, DerivativeRule, Recorder, current, under
from nbdiff.core.tensor import Tensor


class Row(NamedTuple):
    kernel: str
    calls: int
    seconds: float


class Profile:
    """Print it for a table, or read `rows`."""

    def __init__(self) -> None:
        self._timer = _Timer()

    def __enter__(self) -> Self:
        if current().tracer:
            raise TracingError("profile would time the tracing, so open it outside the traced function")
        self._timer.__enter__()
        return self

    __exit__ = Exit("_timer")

    @property
    def rows(self) -> list[Row]:
        """One for each kernel, the slowest first."""
        return sorted(self._timer.rows.values(), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        total = sum(row.seconds for row in self.rows) or 1
        lines = [
            f"{row.calls:>9,} {row.seconds * 1e3:>11.3f} {row.seconds / total:>6.1%}  {row.kernel}" for row in self.rows
        ]
        return "\n".join([f"{'calls':>9} {'total ms':>11} {'share':>6}  kernel", *lines])

    __repr__ = __str__


class _Timer(Recorder):
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}

    def _add(self, name: str, calls: int, seconds: float) -> None:
        old = self.rows.get(name, Row(name, 0, 0.0))
        self.rows[name] = Row(name, old.calls + calls, old.seconds + seconds)

    def _timed(self, name: str, run: Callable[..., Any], *arguments: object) -> Any:
        start = time.perf_counter()
        result = run(*arguments)
        self._add(name, 1, time.perf_counter() - start)
        return result

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        plan.compile()
        return self._timed(plan.op.name, self.parent.apply, plan, operands)

    def run_rule(self, rule: DerivativeRule, inputs: Sequence[Tensor]) -> Gradients:
        if self.parent is not EAGER:
            return super().run_rule(rule, inputs)
        with under(EAGER):
            return self._timed(rule.name, rule.native, *inputs)

    def run_compiled(self, trace: CompiledFunction, arguments: Sequence[Tensor]) -> object:
        if self.parent is not EAGER:
            return super().run_compiled(trace, arguments)
        result, steps = trace.call_timed(arguments)
        for label, calls, seconds in steps:
            self._add(f"{trace.name}: {label}", calls, seconds)
        return result


def profile() -> Profile:
    """A context that counts calls and time per kernel, compiling aside. Print it afterwards.

    A `jit` function gets a row for each fused loop, named by the ops in it.
    """
    return Profile()
