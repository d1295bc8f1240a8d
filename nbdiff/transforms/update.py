"""Updating Variables in one pass, with one compiled kernel for all shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbdiff.compiler.executable import Program
from nbdiff.core.aliasing import owns_buffer
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, serials
from nbdiff.core.tracer import trace
from nbdiff.core.variable import Variable


def claim_buffers(variables: Sequence[Variable]) -> None:
    """Copy the value of each Variable that something else still holds, so that all can be written in place."""
    for variable in variables:
        if not owns_buffer(variable):
            variable._data = variable._concrete("updating a Variable").copy()


def mark_written(variables: Sequence[Variable]) -> None:
    for variable in variables:
        variable._serial = next(serials)


class InPlace:
    """`rule(*values, *inputs, **options) -> new values` as an update of Variables.

    The rule may read nothing but its arguments. Options must be hashable, and select a kernel.
    """

    def __init__(self, rule: Callable[..., Sequence[Tensor]]) -> None:
        self._rule = rule
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, variables: Sequence[Variable], inputs: Sequence[Tensor], **options: Any) -> None:
        if current() is not EAGER:
            for variable, value in zip(variables, self._rule(*(x._read() for x in (*variables, *inputs)), **options)):
                variable.assign(value)
            return
        specs = [x._spec for x in (*variables, *inputs)]
        if (kernel := self._kernels.get(key := (*specs, *options.items()))) is None:
            if len(self._kernels) >= MAX_PLANS:
                self._kernels.clear()
            graph, updated = trace(lambda *x: self._rule(*x, **options), specs), range(len(variables))
            assert all(new.spec.matches(old) for new, old in zip(graph.outputs, specs)), (
                "an update changed a shape or dtype"
            )
            kernel = self._kernels[key] = Program(
                graph, specs, (), in_place=dict(zip(updated, updated)), specialised=False
            ).run
        inputs = [x._snapshot() if x._is_variable else x for x in inputs]
        claim_buffers(variables)
        kernel(*variables, *inputs)
        mark_written(variables)
