"""Calls and time per kernel."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from nbdiff.core.errors import TracingError, user_line
from nbdiff.core.interrupts import Exit
from nbdiff.core.op import Gradients, Plan
from nbdiff.core.recorder import EAGER, CompiledFunction, DerivativeRule, Recorder, current, under
from nbdiff.core.tensor import Tensor


class _Counts(NamedTuple):
    kernel: str
    calls: int
    seconds: float


class Row(_Counts):
    """It unpacks into its first three fields."""

    shapes = ""  # of the operands, or of the loops and products in a compiled step
    line = ""  # in the user's code, as `file:number`. That of a backward kernel is the one that asked for the gradient.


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
        """One for each kernel, shapes and line, the slowest first."""
        return sorted(self._timer.rows.values(), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        total = sum(row.seconds for row in self.rows) or 1
        lines = [f"{'calls':>9} {'total ms':>11} {'share':>6}  {'line':24} kernel and shapes"]
        for row in self.rows:
            counts = f"{row.calls:>9,} {row.seconds * 1e3:>11.3f} {row.seconds / total:>6.1%}"
            lines.append(f"{counts}  {os.path.basename(row.line):24} {row.kernel}  {row.shapes}")
        return "\n".join(lines)

    __repr__ = __str__


class _Timer(Recorder):
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str, str], Row] = {}

    def _add(self, kernel: str, calls: int, seconds: float, shapes: str, line: str) -> None:
        old = self.rows.get((kernel, shapes, line), Row(kernel, 0, 0.0))
        new = self.rows[kernel, shapes, line] = Row(kernel, old.calls + calls, old.seconds + seconds)
        new.shapes, new.line = shapes, line

    def _timed(self, name: str, operands: Sequence[Tensor], run: Callable[..., Any], *arguments: object) -> Any:
        start = time.perf_counter()
        result = run(*arguments)
        seconds = time.perf_counter() - start
        self._add(name, 1, seconds, " ".join(str(list(x.shape)) for x in operands), user_line())
        return result

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        plan.compile()
        return self._timed(plan.op.name, operands, self.parent.apply, plan, operands)

    def run_rule(self, rule: DerivativeRule, inputs: Sequence[Tensor]) -> Gradients:
        if self.parent is not EAGER:
            return super().run_rule(rule, inputs)
        with under(EAGER):
            return self._timed(rule.name, inputs, rule.native, *inputs)

    def run_compiled(self, trace: CompiledFunction, arguments: Sequence[Tensor]) -> object:
        if self.parent is not EAGER:
            return super().run_compiled(trace, arguments)
        result, steps = trace.call_timed(arguments)
        for step in steps:
            self._add(*step._replace(kernel=f"{trace.name}: {step.kernel}", line=step.line or user_line()))
        return result


def profile() -> Profile:
    """A context that counts calls and time per kernel, compiling aside. Print it afterwards.

    A `jit` function gets a row for each fused loop, named by the ops in it. Each row has its shapes and your line.
    """
    return Profile()
