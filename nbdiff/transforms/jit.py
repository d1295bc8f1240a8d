"""Compiling a function, with its tapes and Variable updates, into one native call."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import optree

from nbdiff.autodiff.wrappers import Wrapper
from nbdiff.compiler.executable import Program, Refused
from nbdiff.core.aliasing import freeze
from nbdiff.core.errors import RetraceWarning, name_of, warn
from nbdiff.core.graph import Graph
from nbdiff.core.lazy import cached_property
from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec, array_spec
from nbdiff.core.tensor import WEAK_FLOAT, Tensor, as_function, operand
from nbdiff.core.variable import Variable
from nbdiff.transforms.guards import Guards, observers
from nbdiff.transforms.regions import call
from nbdiff.transforms.staging import Staged
from nbdiff.transforms.update import run_updating

MAX_TRACES, WARN_AFTER = 64, 32


class _Same:
    """A key that matches only this very object."""

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.thing is self.thing


def _is_live(leaf: Any) -> bool:
    """Whether a leaf's value is passed at each call, as opposed to selecting a trace."""
    if isinstance(leaf, Tensor):
        return not leaf._is_variable
    return isinstance(leaf, float) or (hasattr(leaf, "__array__") and not isinstance(leaf, type | str))


class _Arguments:
    """One call's arguments, split into live values and a key."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = optree.tree_flatten((args, kwargs))
        self.live: list[Tensor] = []
        self.places: list[int | None] = []  # of each leaf among the live values
        seen: dict[int, int] = {}  # a Tensor that is passed twice is one tensor inside too, as a tape can tell
        parts: list[Any] = []
        for leaf in self.leaves:
            if not _is_live(leaf):
                self.places.append(None)
                parts.append(self._static(leaf))
                continue
            place = seen.setdefault(id(leaf), len(self.live)) if isinstance(leaf, Tensor) else len(self.live)
            self.places.append(place)
            if place < len(self.live):
                parts.append(place)
            else:
                self.live.append(value := operand(leaf, borrow=True))
                parts.append(value._spec if value._spec.weak or value._spec.contiguous else value._spec.dense)
        self.specs = [part for part in parts if isinstance(part, Spec)]
        is_flat = not kwargs and len(self.live) == len(args) == len(parts) and all(map(is_, self.leaves, args))
        self.key = tuple(parts) if is_flat else (*parts, self.structure)

    @staticmethod
    def _static(leaf: Any) -> Any:
        if isinstance(leaf, Variable):
            return _Same(leaf)
        if type(leaf).__hash__ is None:
            raise TypeError(
                f"jit cannot take an argument of type {type(leaf).__name__}: it is no array, and is not hashable"
            )
        return type(leaf), leaf

    def apply(self, f: Callable[..., Any], live: Sequence[Tensor]) -> Any:
        given = [freeze(x._snapshot(), "it is an argument of a jit function; write to a copy") for x in live]
        args, kwargs = self.structure.unflatten(
            [x if i is None else given[i] for x, i in zip(self.leaves, self.places)]
        )
        return f(*args, **kwargs)


def _is_result(leaf: Any) -> bool:
    return _is_live(leaf) or isinstance(leaf, int)


class Timed(NamedTuple):
    run: Callable[..., Any]
    labels: list[str]


class Trace:
    """A function as a graph for one kind of arguments, and the program compiled from that."""

    def __init__(self, f: Callable[..., Any], arguments: _Arguments, created_are_local: bool) -> None:
        def run(*live: Tensor) -> list[Tensor]:
            leaves, self.structure = optree.tree_flatten(arguments.apply(f, live))
            created: Any = current().tracer
            by_value = [_is_result(x) or (created_are_local and id(x) in created.created) for x in leaves]
            self.leaves = [None if value else leaf for leaf, value in zip(leaves, by_value)]
            return [operand(leaf) for leaf, value in zip(leaves, by_value) if value]

        names = observers(f)
        before = [observe() for observe in names]
        self.staged = staged = Staged([run], arguments.specs, created_are_local)
        self.guards = Guards(names, before, staged.dependencies)
        self.name, self._updating = name_of(f), threading.RLock()  # so that no thread's update is lost
        self.written, self.hidden = staged.written, staged.hidden
        self.graph = Graph(staged.graph.inputs, [*staged.graph.outputs, *(var for _, var in staged.newborn)])
        self.count = sum(x is None for x in self.leaves)
        self.is_plain = self.count == len(self.leaves) and not staged.newborn
        # One array, or a tuple of them, comes back from native code just as the function returned it.
        self.is_direct = self.is_plain and (
            self.structure.is_leaf() or self.structure == optree.tree_structure((0,) * self.count)
        )

    def _compile(self, timed: bool) -> tuple[Callable[..., Any], list[str]]:
        updates, is_single = len(self.written), self.is_direct and self.structure.is_leaf()
        program = Program(self.graph, self.graph.input_specs, updates=updates, timed=timed)
        returns = updates if is_single else range(updates, len(self.graph.outputs))
        return program.function(returns, updates, Refused), program.labels

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self._compile(timed=False)[0]

    @cached_property
    def timed(self) -> Timed:
        return Timed(*self._compile(timed=True))

    def call(self, live: Sequence[Any], run: Callable[..., Any] | None = None) -> Any:
        """Run with no recorder open, updating Variables in place."""
        try:
            if self.written:
                with self._updating:
                    outs = (run or self.run)(*self.written, *live, *self.hidden)
            else:
                outs = (run or self.run)(*live, *self.hidden)
        except Refused:
            outs = Refused  # what goes wrong next is not this exception's fault
        if outs is Refused:
            with self._updating:
                outs = run_updating(run or self.run, self.written, (*live, *self.hidden))
        return outs if self.is_direct else self._result(outs)

    def record(self, live: Sequence[Tensor]) -> Any:
        """Run as one op, which tapes and accumulators can differentiate."""
        return self._result(self.staged.finish(call(*self.staged.operands(live), graph=self.graph)))

    def _result(self, outs: Sequence[Tensor]) -> Any:
        if self.is_plain:
            return self.structure.unflatten(outs)
        for (variable, _), value in zip(self.staged.newborn, outs[self.count :]):
            variable._store(value)
        remaining = iter(outs)
        return self.structure.unflatten([next(remaining) if leaf is None else leaf for leaf in self.leaves])


class Jitted(Wrapper):
    """A function under `jit`."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, functools.partial(Jitted, f))  # a copy leaves the traces behind
        self._f = f
        self._traces: dict[Any, list[Trace]] = {}
        self._lock, self._count = threading.RLock(), 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and current() is EAGER:  # the short way, for plain arrays and a known trace
            key: list[Spec | None] = []
            passed: list[int] = []
            for x in args:
                kind = type(x)
                if kind is Tensor:
                    key.append(None if x._serial in passed else x._spec)
                    passed.append(x._serial)
                elif kind is np.ndarray:
                    key.append(array_spec(x.shape, x.dtype, x.strides))
                else:
                    key.append(WEAK_FLOAT if kind is float else None)
            for trace in self._traces.get(tuple(key), ()):
                if trace.guards.hold():
                    return trace.call(args)
        return self._call(_Arguments(args, kwargs))

    def _call(self, arguments: _Arguments) -> Any:
        recorder = current()
        if recorder.tracer or recorder.inspecting:
            leaves, structure = optree.tree_flatten(arguments.apply(self._f, arguments.live))
            return structure.unflatten([ops.alias(leaf) if _is_result(leaf) else leaf for leaf in leaves])
        if trace := self._find(arguments):
            return recorder.run_compiled(trace, arguments.live)
        with self._lock:
            trace = self._find(arguments) or Trace(self._f, arguments, False)
            if trace.staged.is_first_call:
                # This trace is the first call, and the next shows which Variables every call makes anew.
                result = recorder.run_compiled(trace, arguments.live)
                self._keep(arguments, Trace(self._f, arguments, True))
                return result
            self._keep(arguments, trace)
        return recorder.run_compiled(trace, arguments.live)

    def _find(self, arguments: _Arguments) -> Trace | None:
        return next((trace for trace in self._traces.get(arguments.key, ()) if trace.guards.hold()), None)

    def _keep(self, arguments: _Arguments, trace: Trace) -> None:
        if trace in self._traces.get(arguments.key, ()):
            return
        self._count += 1
        if self._count == WARN_AFTER:
            warn(f"{name_of(self._f)} has been traced {WARN_AFTER} times, {self._cause(arguments)}", RetraceWarning)
        self._traces[arguments.key] = [trace, *self._traces.pop(arguments.key, ())]
        if sum(map(len, self._traces.values())) > MAX_TRACES:
            oldest = next(iter(self._traces))
            self._traces[oldest] = self._traces[oldest][:-1]
            if not self._traces[oldest]:
                del self._traces[oldest]

    def _cause(self, arguments: _Arguments) -> str:
        last = next(reversed(self._traces))
        if last == arguments.key:
            return "because a global, a closure value or a module's attribute keeps changing. Pass it as an argument."
        for (kind, place, *_), old, new in zip(arguments.structure.paths(), last, arguments.key):
            if old != new:
                code = getattr(inspect.unwrap(self._f), "__code__", None)
                name = code.co_varnames[place] if not kind and code and place < code.co_argcount else place
                return (
                    f"because argument {name!r} keeps changing. Pad arrays to one shape, and pass integers as arrays."
                )
        return "because the structure of its arguments keeps changing."


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `f`, for each shape and dtype of its arguments, into one native call with the same results.

    Arrays, floats and Variables are live. Other arguments, and the names that `f` itself reads, select a trace.
    """
    return Jitted(as_function(f))
