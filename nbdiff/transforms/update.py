"""Updating Variables in one pass, with one compiled kernel for all shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from nbdiff.compiler.executable import Program, Refused
from nbdiff.core.aliasing import owns_buffer
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, concrete, value_of
from nbdiff.core.tracer import trace
from nbdiff.core.variable import Variable

Update = tuple[Sequence[Variable], Sequence[Tensor]]
MAX_ATTEMPTS = 1000
_spec = attrgetter("spec")


def run_updating(run: Callable[..., Any], variables: Sequence[Variable], inputs: Sequence[Any]) -> Any:
    """Call a program that refused its arguments, with dense inputs and Variables that share no memory."""
    inputs = [_dense(x) if isinstance(x, Tensor) else x for x in inputs]
    for _ in range(MAX_ATTEMPTS):
        for variable in variables:
            if not owns_buffer(variable):
                variable.payload = concrete(variable, "updating a Variable").copy()
        with suppress(Refused):  # another thread took a view meanwhile
            return run(*variables, *inputs)
    raise RuntimeError("a Variable cannot be updated in place, because other threads keep taking views of it")


def _dense(x: Tensor) -> np.ndarray:
    data = concrete(x, "calling a compiled function")
    return data if x.spec.contiguous else data.copy()


class InPlace:
    """`rule(*values, *inputs, **options) -> (*new values, *results)` as an update of Variables.

    The rule may read nothing but its arguments. Inputs are values, never Variables. Options must be hashable, and
    select a kernel. Under a tape it is still one kernel, whose results the tape does not follow.
    """

    def __init__(self, rule: Callable[..., Sequence[Tensor]]) -> None:
        self._rule = rule
        self._kernels: dict[Hashable, dict[tuple[Spec, ...], Callable[..., Any]]] = {}

    def __call__(
        self, variables: Sequence[Variable], inputs: Sequence[Tensor], **options: Hashable
    ) -> Sequence[Tensor]:
        return self.each([(variables, inputs)], (), **options)[0]

    def each(self, updates: Iterable[Update], shared: Sequence[Tensor], **options: Hashable) -> list[Sequence[Tensor]]:
        """The results of many updates, whose inputs all end with `shared`."""
        recorder, results = current(), []
        if recorder.tracer or recorder.inspecting:
            for variables, inputs in updates:
                outs = self._rule(*(value_of(x) for x in variables), *inputs, *shared, **options)
                for variable, value in zip(variables, outs):
                    variable.assign(value)
                results.append(outs[len(variables) :])
            return results
        kernels = self._kernels.setdefault((*map(_spec, shared), *options.items()), {})
        for variables, inputs in updates:
            own = (*variables, *inputs)
            if (kernel := kernels.get(key := tuple(map(_spec, own)))) is None:
                if len(kernels) >= MAX_PLANS:
                    kernels.clear()
                kernel = kernels[key] = self._compile([*key, *map(_spec, shared)], len(variables), options)
            try:
                results.append(kernel(*own, *shared))
            except Refused:
                results.append(run_updating(kernel, variables, (*inputs, *shared)))
            if recorder is not EAGER:  # a tape that follows an input must learn that an assignment cut it off
                cause = next((x.serial for x in (*inputs, *shared) if recorder.tracks(x)), 0)
                for variable in variables:
                    recorder.write(variable, Tensor(variable.payload, variable.spec, cause))
        return results

    def _compile(self, specs: Sequence[Spec], count: int, options: Mapping[str, Hashable]) -> Callable[..., Any]:
        specs = [spec.traced for spec in specs]
        graph = trace(lambda *x: self._rule(*x, **options), specs)
        assert all(graph.outputs[i].spec.matches(specs[i]) for i in range(count)), "an update changed a spec"
        program = Program(graph, specs, updates=count, specialised=False)
        return program.function(range(count, len(graph.outputs)), count, Refused)
