"""Updating Variables in one pass, with one compiled kernel for all shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbdiff.compiler.executable import Program, Refused
from nbdiff.core.aliasing import owns_buffer
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.core.variable import Variable


def run_updating(run: Callable[..., Any], variables: Sequence[Variable], inputs: Sequence[Any]) -> Any:
    """Call a program that refused its arguments, with dense inputs and Variables that share no memory."""
    inputs = [_dense(x) if isinstance(x, Tensor) else x for x in inputs]
    while True:
        for variable in variables:
            if not owns_buffer(variable):
                variable._data = variable._concrete("updating a Variable").copy()
        with suppress(Refused):  # another thread took a view meanwhile
            return run(*variables, *inputs)


def _dense(x: Tensor) -> np.ndarray:
    data = x._concrete("calling a compiled function")
    return data if x._spec.contiguous else data.copy()


class InPlace:
    """`rule(*values, *inputs, **options) -> new values` as an update of Variables.

    The rule may read nothing but its arguments. Options must be hashable, and select a kernel.
    """

    def __init__(self, rule: Callable[..., Sequence[Tensor]]) -> None:
        self._rule = rule
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def kernel(self, variables: Sequence[Variable], inputs: Sequence[Tensor], **options: Any) -> Callable[..., Any]:
        """The eager update for arguments like these, as `kernel(*variables, *inputs)`. It may raise `Refused`."""
        key = (*[x._spec for x in variables], *[x._spec for x in inputs], *options.items())
        if (kernel := self._kernels.get(key)) is None:
            if len(self._kernels) >= MAX_PLANS:
                self._kernels.clear()
            specs = [x._spec if x._spec.weak else x._spec.dense for x in (*variables, *inputs)]
            graph = trace(lambda *x: self._rule(*x, **options), specs)
            assert all(new.spec.matches(old) for new, old in zip(graph.outputs, specs)), "an update changed a spec"
            program = Program(graph, specs, updates=len(variables), specialised=False)
            kernel = self._kernels[key] = program.function((), len(variables), Refused)
        return kernel

    def __call__(self, variables: Sequence[Variable], inputs: Sequence[Tensor], **options: Any) -> None:
        if current().tracer or current().inspecting:
            for variable, value in zip(variables, self._rule(*(x._read() for x in (*variables, *inputs)), **options)):
                variable.assign(value)
            return
        kernel = self.kernel(variables, inputs, **options)
        try:
            kernel(*variables, *inputs)
        except Refused:
            run_updating(kernel, variables, inputs)
