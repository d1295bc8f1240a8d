"""Updating Variables in one pass, with one compiled kernel for all shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from threading import get_ident
from typing import Any

import numpy as np

from nbdiff.compiler.executable import Program, Refused
from nbdiff.compiler.simplify import simplify
from nbdiff.core.aliasing import owns_buffer
from nbdiff.core.graph import Graph, Var
from nbdiff.core.masks import spread
from nbdiff.core.op import MAX_PLANS
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, concrete, value_of
from nbdiff.core.tracer import trace
from nbdiff.core.updating import updating
from nbdiff.core.variable import Variable
from nbdiff.kernels.maps import is_map, mapped
from nbdiff.transforms.staging import Staged

Update = tuple[Sequence[Variable], Sequence[Tensor]]
Commit = Callable[[], list[Sequence[Tensor]]]
_Call = tuple[Callable[..., Any], Sequence[Variable], Sequence[Tensor], int]  # with the first Variable's serial
MAX_ATTEMPTS = 1000
_spec = attrgetter("spec")


def run_updating(run: Callable[..., Any], variables: Sequence[Variable], inputs: Sequence[Any]) -> Any:
    """Call a program. If it refuses, give it dense inputs and Variables that share no memory."""
    try:
        return run(*variables, *inputs)
    except Refused:
        pass  # what goes wrong next is not this exception's fault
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


def _assign(found: Sequence[Update]) -> list[Sequence[Tensor]]:
    for variables, outs in found:
        for variable, value in zip(variables, outs):
            variable.assign(value)
    return [outs[len(variables) :] for variables, outs in found]


def _must_see(recorder: Recorder, updates: Sequence[Update], shared: Sequence[Tensor]) -> bool:
    inputs = itertools.chain(shared, *(inputs for _, inputs in updates))
    return recorder.tracer is not None or recorder.inspecting or any(map(recorder.tracks, inputs))


def _run(calls: Sequence[_Call], attempts: Iterator[int]) -> list[Sequence[Tensor]]:
    recorder, thread, is_resumed, results = current(), get_ident(), next(attempts), []
    try:
        updating[thread] = [call[1] for call in calls]
        for kernel, variables, inputs, serial in calls:
            if is_resumed and variables and variables[0].serial != serial:  # which the kernel has replaced
                continue
            results.append(run_updating(kernel, variables, inputs))
            if recorder is not EAGER:
                for variable in variables:
                    recorder.write(variable, Tensor(variable.payload, variable.spec))
    finally:
        updating.pop(thread, None)
    return results


class _Seen:
    """A rule as the recorders see it: op by op or, in a trace, as one node if it is elementwise and only assigns."""

    def __init__(self, rule: Callable[..., Sequence[Tensor]]) -> None:
        self._rule = rule
        self._maps: dict[Hashable, Graph | None] = {}

    def __call__(self, variables: Sequence[Variable], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        values, recorder = [*map(value_of, variables), *inputs], current()
        if not (variables and recorder.tracer) or any(map(recorder.tracks, values)):
            return self._rule(*values)
        given = list(map(recorder.tracer.var, values))
        key = tuple((var.spec.traced, var.constant is None or var.constant.tobytes()) for var in given)
        if key not in self._maps:
            self._maps[key] = self._as_map(given, len(variables))
        if (graph := self._maps[key]) is None:
            return self._rule(*values)
        return mapped(*(x for x, var in zip(values, given) if var.constant is None), graph=graph)

    def _as_map(self, given: Sequence[Var], results: int) -> Graph | None:
        """The constants go into the graph, where they fold."""

        def rule(*live: Tensor) -> Sequence[Tensor]:
            values = spread([var.constant is None for var in given], live)
            return self._rule(*(Tensor(var.constant, var.spec) if x is None else x for x, var in zip(values, given)))

        staged = Staged([rule], [var.spec for var in given if var.constant is None], created_are_local=True)
        if staged.hidden or staged.written or len(staged.graph.outputs) != results:
            return None
        return graph if is_map(graph := simplify(staged.graph, True)) else None


class InPlace:
    """`rule(*values, *inputs, **options) -> (*new values, *results)` as an update of Variables.

    The rule may read nothing but its arguments. Inputs are values, never Variables. Options must be hashable, and
    select a kernel. If a tape or an accumulator follows an input, the rule runs op by op, in its sight.
    """

    def __init__(self, rule: Callable[..., Sequence[Tensor]]) -> None:
        self._rule = rule
        self._kernels: dict[Hashable, dict[tuple[Spec, ...], Callable[..., Any]]] = {}

    def __call__(
        self, variables: Sequence[Variable], inputs: Sequence[Tensor], **options: Hashable
    ) -> Sequence[Tensor]:
        return self.each([(variables, inputs)], (), **options)[0]

    def each(self, updates: Sequence[Update], shared: Sequence[Tensor], **options: Hashable) -> list[Sequence[Tensor]]:
        """The results of many updates, whose inputs all end with `shared`."""
        return self.prepare(updates, shared, **options)()

    def prepare(self, updates: Sequence[Update], shared: Sequence[Tensor], **options: Hashable) -> Commit:
        """Compile the updates, which may raise. The function returned makes those that it has not made yet."""
        recorder = current()
        if recorder is not EAGER and _must_see(recorder, updates, shared):
            rule = _Seen(partial(self._rule, **options))
            return partial(_assign, [(xs, rule(xs, (*inputs, *shared))) for xs, inputs in updates])
        kernels, calls = self._kernels.setdefault((*map(_spec, shared), *options.items()), {}), []
        for variables, inputs in updates:
            if (kernel := kernels.get(key := tuple(map(_spec, (*variables, *inputs))))) is None:
                if len(kernels) >= MAX_PLANS:
                    kernels.clear()
                kernel = kernels[key] = self._compile([*key, *map(_spec, shared)], len(variables), options)
            calls.append((kernel, variables, (*inputs, *shared), variables[0].serial if variables else 0))
        return partial(_run, calls, itertools.count())

    def _compile(self, specs: Sequence[Spec], count: int, options: Mapping[str, Hashable]) -> Callable[..., Any]:
        specs = [spec.traced for spec in specs]
        graph = trace(lambda *x: self._rule(*x, **options), specs)
        assert all(graph.outputs[i].spec.matches(specs[i]) for i in range(count)), "an update changed a spec"
        program = Program(graph, specs, updates=count, specialised=False)
        return program.function(range(count, len(graph.outputs)), count, Refused)
