"""Compiling a function, with its tapes and Variable updates, into one native call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree

from nbdiff.compiler.dump import summary
from nbdiff.compiler.executable import Program, Refused
from nbdiff.core.errors import OtherBranch, RetraceWarning, TracingError, name_of, signature_of, warn
from nbdiff.core.forks import Locking
from nbdiff.core.graph import Graph
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, Timing, current, innermost, under
from nbdiff.core.spec import Shape
from nbdiff.core.tensor import Tensor, is_concrete, operand
from nbdiff.core.updating import updating
from nbdiff.core.variable import Variable
from nbdiff.runtime import objects
from nbdiff.runtime.waiting import compiling
from nbdiff.transforms.control_flow.regions import call
from nbdiff.transforms.jit.guards import Guards, write_hold
from nbdiff.transforms.jit.signature import Signature, flatten, is_live, write_plain_signature
from nbdiff.transforms.jit.stand_ins import NeedsOriginal
from nbdiff.transforms.staging import Staged, given
from nbdiff.transforms.update import run_updating
from nbdiff.transforms.wrappers import Wrapper, as_function
from nbdiff.tuning import LOOSE_NODES

MAX_TRACES, WARN_AFTER = 64, 32


def _is_result(leaf: object) -> bool:
    return is_live(leaf) or isinstance(leaf, int)


class Compiled(NamedTuple):
    run: Callable[..., Any]
    steps: list[tuple[str, str, str]]  # the ops, shapes and line of each step that it times


class Trace(Locking):
    """A function as a graph for one kind of arguments, and the program compiled from that."""

    __slots__ = ("direct", "guards", "hidden")
    shapes_vary = False  # whether the function has met other shapes too

    def __init__(self, f: Callable[..., Any], signature: Signature, created_are_local: bool) -> None:
        def run(*live: Tensor) -> list[Tensor]:
            leaves, self.structure = flatten(signature.call(f, live))
            tracer = current().tracer
            assert tracer is not None
            by_value = [_is_result(x) or (created_are_local and id(x) in tracer.created) for x in leaves]
            self.leaves = [None if value else leaf for leaf, value in zip(leaves, by_value)]
            return [operand(leaf) for leaf, value in zip(leaves, by_value) if value]

        super().__init__()  # the lock keeps one thread's update from undoing another's
        self.name, self.guards = name_of(f), Guards(f, signature.static)
        self.staged = staged = Staged([run], signature.specs, created_are_local, given(signature.live), can_assume=True)
        # A tensor that is being differentiated, and came through a dict or an attribute, is another one next time.
        if tracked := [x for x in staged.hidden if not isinstance(x, Variable) and current().tracks(x)]:
            staged.dependencies.append(lambda: all(map(current().tracks, tracked)))
        self.guards.settle(staged.dependencies, staged.used(), is_kept=not staged.is_first_call)
        self.written, self.hidden = staged.written, tuple(staged.hidden)
        self.direct: Callable[..., Any] | None = None  # `run`, once it is compiled, if that is all there is to a call
        self.graph = Graph(staged.graph.inputs, [*staged.graph.outputs, *(var for _, var in staged.initialised)])
        self.count = sum(x is None for x in self.leaves)
        self.is_plain = self.count == len(self.leaves) and not staged.initialised
        # One array, or a tuple of them, comes back from native code just as the function returned it.
        self.is_direct = self.is_plain and (
            self.structure.is_leaf() or self.structure == optree.tree_structure((0,) * self.count)
        )

    def assigns(self, variables: Sequence[Tensor]) -> bool:
        return bool(variables) and not set(variables).isdisjoint(self.written)

    def _compile(self, timed: bool) -> Compiled:
        updates, is_single = len(self.written), self.is_direct and self.structure.is_leaf()
        loose = self.shapes_vary and len(self.graph.nodes) >= LOOSE_NODES
        with compiling(self.name):
            program = Program(self.graph, self.graph.input_specs, updates=updates, timed=timed, loose=loose)
        returns = updates if is_single else range(updates, len(self.graph.outputs))
        steps = [(*summary(step), step.source or "") for step in program.timed_steps]
        return Compiled(program.function(returns, updates, Refused), steps)

    @cached_property
    def run(self) -> Callable[..., Any]:
        run = self._compile(timed=False).run
        self.direct = run if self.is_direct and not self.written else None
        return run

    @cached_property
    def timed(self) -> Compiled:
        return self._compile(timed=True)

    def call(self, live: Sequence[Any], run: Callable[..., Any] | None = None) -> Any:
        """Run with no recorder open, updating Variables in place."""
        run = run or self.run
        if self.written:
            thread = get_ident()
            with self._lock:
                try:
                    updating[thread] = [self.written]
                    outs = run_updating(run, self.written, (*live, *self.hidden))
                finally:
                    updating.pop(thread, None)
        else:
            outs = run_updating(run, (), (*live, *self.hidden))
        return outs if self.is_direct else self._result(outs)

    def call_timed(self, live: Sequence[Tensor]) -> tuple[object, list[Timing]]:
        run, steps = self.timed
        counters = np.zeros((len(steps), 2), np.int64)
        result = self.call(live, lambda *given: run(*given, counters))
        return result, [
            Timing(ops, calls, ns / 1e9, *place) for (ops, *place), (calls, ns) in zip(steps, counters.tolist())
        ]

    def record(self, live: Sequence[Tensor]) -> Any:
        """Run as one op, which tapes and accumulators can differentiate."""
        return self._result(self.staged.finish(call(*self.staged.operands(live), graph=self.graph)))

    def initialise(self, live: Sequence[Tensor]) -> None:
        """After a first call has failed, give the Variables that it made their first values, for the next call."""
        with under(EAGER):
            inputs = [x if x.spec.weak else ops.alias(x) for x in self.staged.operands(live)]
            for variable, first in self.staged.started_from.items():
                if not is_concrete(variable):
                    with suppress(Exception):  # that value is what failed, and eager code would have made no Variable
                        EAGER.write(variable, Graph(self.graph.inputs, [first]).replay(inputs)[0])

    def _result(self, outs: Sequence[Tensor]) -> Any:
        if self.is_plain:
            return self.structure.unflatten(outs)
        for (variable, _), value in zip(self.staged.initialised, outs[self.count :]):
            EAGER.write(variable, value)
        remaining = iter(outs)
        return self.structure.unflatten([next(remaining) if leaf is None else leaf for leaf in self.leaves])


def _write_call(py: objects.Frame) -> None:
    """`Jitted.__call__`. With plain arguments, no recorder and a trace that holds, it may run no Python at all."""
    f, self = py.f, py.item(py.arguments, 0)

    def in_general() -> None:
        py.leave_to(_call_in_general)

    with f.when((py.keywords != 0) | ~py.is_(py.value_of(innermost), EAGER)):
        in_general()
    key, live = write_plain_signature(py, py.after_self(), in_general)
    with f.when((found := py.lookup(py.get(self, "_traces", Jitted), key)) == 0):
        in_general()
    traces = py.items(found)
    with f.count(0, traces.count) as i, f.when(write_hold(py, py.get(trace := py.item(traces, i), "guards", Trace))):
        run, result = py.get(trace, "direct", Trace), f.cell(0, "ptr")
        with f.when(py.is_(run, None)) as otherwise:
            result.set(py.call(py.constant(Trace.call), trace, py.pack(live), catching=(OtherBranch,)))
            otherwise()
            result.set(py.call(run, live, py.items(py.get(trace, "hidden", Trace)), catching=(OtherBranch, Refused)))
        with f.when(result.get() == 0):
            in_general()
        py.ret(result.get())
    in_general()


def _call_in_general(jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
    return jitted._call(args, kwargs)


class Jitted(Wrapper, Locking):
    """A function under `jit`."""

    __slots__ = ("_traces",)

    def __init__(self, f: Callable[..., Any]) -> None:
        Wrapper.__init__(self, f, functools.partial(Jitted, f))  # a copy leaves the traces behind
        Locking.__init__(self)
        self._f = f
        self._traces: dict[tuple[object, ...], tuple[Trace, ...]] = {}
        self._count = 0
        self._first_shapes: list[Shape] = []
        self._needs_originals = False  # see `stand_ins`

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], views_by_reference: bool = False) -> Any:
        recorder = current()
        if recorder.tracer or recorder.inspecting:
            signature = Signature(args, kwargs, views_by_reference=True, originals=True)
            leaves, structure = flatten(signature.call(self._f, signature.live))
            return structure.unflatten([ops.alias(leaf) if _is_result(leaf) else leaf for leaf in leaves])
        signature = Signature(args, kwargs, views_by_reference, self._needs_originals)
        failed: list[Trace] = []  # those that took another Python branch
        while True:
            if (trace := self._find(signature, failed)) is None:
                with self._lock:
                    if (trace := self._find(signature, failed) or self._trace(signature)) is None:
                        return self._call(args, kwargs, views_by_reference)
                    if trace.staged.is_first_call:
                        return self._first_call(trace, signature)
                    is_new = self._keep(signature, trace)
            else:
                is_new = False
            if trace.assigns(signature.viewed):
                return self._call(args, kwargs, views_by_reference=True)
            try:
                return recorder.run_compiled(trace, signature.live)
            except OtherBranch:
                if is_new:
                    raise
                failed.append(trace)

    def _trace(self, signature: Signature) -> Trace | None:
        try:
            with compiling(name_of(self._f)):
                trace = Trace(self._f, signature, created_are_local=False)
        except NeedsOriginal:
            if self._needs_originals:
                raise TracingError("a pandas argument of a jit function was used after its trace ended") from None
            self._needs_originals = True
            return None
        shapes = [spec.shape for spec in signature.specs]
        self._first_shapes = self._first_shapes or shapes
        trace.shapes_vary = shapes != self._first_shapes
        return trace

    def _first_call(self, trace: Trace, signature: Signature) -> Any:
        """Run a trace that made Variables. Tracing again shows which of them every call makes anew."""
        if trace.assigns(signature.viewed):
            raise TracingError(f"{trace.name} makes Variables, and assigns one whose slice it is given. Pass a copy.")
        if current() is not EAGER and any(variable.trainable for variable, _ in trace.staged.initialised):
            warn(f"{trace.name} made Variables that open tapes miss in this call. Call it once before.")
        try:
            result = current().run_compiled(trace, signature.live)
        except BaseException:
            trace.initialise(signature.live)
            raise
        self._keep(signature, Trace(self._f, signature, created_are_local=True))
        return result

    def _find(self, signature: Signature, failed: Sequence[Trace]) -> Trace | None:
        return next((x for x in self._traces.get(signature.key, ()) if x not in failed and x.guards.hold()), None)

    def _keep(self, signature: Signature, trace: Trace) -> bool:
        """Whether it is new."""
        if trace in self._traces.get(signature.key, ()):
            return False
        self._count += 1
        if self._count == WARN_AFTER:
            warn(f"{name_of(self._f)} has been traced {WARN_AFTER} times, {self._cause(signature)}", RetraceWarning)
        others = [x for x in self._traces.pop(signature.key, ()) if not x.guards.is_outdated()]
        self._traces[signature.key] = trace, *others
        if sum(map(len, self._traces.values())) > MAX_TRACES:
            oldest = next(iter(self._traces))
            self._traces[oldest] = self._traces[oldest][:-1]
            if not self._traces[oldest]:
                del self._traces[oldest]
        return True

    def _cause(self, signature: Signature) -> str:
        last = next(reversed(self._traces))
        if last == signature.key:
            return "because its Python branches, or a global, an attribute, an item or an ndarray, keep changing."
        for (kind, place, *_), old, new in zip(signature.structure.paths(), last, signature.key):
            if old != new:
                code = getattr(inspect.unwrap(self._f), "__code__", None)
                name = code.co_varnames[place] if not kind and code and place < code.co_argcount else place
                advice = "Pad arrays to one shape, and pass integers as arrays."
                return f"because argument {name!r} keeps changing. {advice}"
        return "because the structure of its arguments keeps changing."


objects.make_callable(Jitted, _write_call, lambda jitted: signature_of(jitted._f))


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `f`, for each shape and dtype of its arguments, into one native call with the same results.

    Arrays, floats and Variables are live. Other arguments, and the Python state that `f` reads, select a trace.
    """
    return Jitted(as_function(f))
