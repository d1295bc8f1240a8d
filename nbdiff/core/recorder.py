"""The stack of recorders. Every op goes to the innermost one, which passes it towards `EAGER`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from nbdiff.core.errors import TapeError
from nbdiff.core.interrupts import Exit
from nbdiff.core.lazy import cached_property

if TYPE_CHECKING:
    from nbdiff.core.op import Gradients, Plan, RuleFunction
    from nbdiff.core.tensor import Tensor
    from nbdiff.core.tracer import Tracer
    from nbdiff.core.variable import Variable

MAX_NESTING = 100

Observer = Callable[[], object]  # reads something that a `jit` trace depends on
STALE = object()  # from an observer, it means that the trace must not be used again


class Timing(NamedTuple):
    kernel: str
    calls: int
    seconds: float
    shapes: str
    line: str


class CompiledFunction(Protocol):
    """The trace of a `jit` function, as a recorder can run it."""

    name: str

    def call(self, live: Sequence[Tensor]) -> object:
        """As native code."""

    def call_timed(self, live: Sequence[Tensor]) -> tuple[object, list[Timing]]:
        """The same, and also what each step took."""

    def record(self, live: Sequence[Tensor]) -> object:
        """As one op, which the open recorders see."""


class DerivativeRule(Protocol):
    """A traced derivative rule, as a recorder can run it."""

    name: str

    def replay(self, *inputs: Tensor) -> Gradients:
        """Op by op."""

    @cached_property
    def recorded(self) -> RuleFunction:
        """As few ops as can be, which the open recorders see."""

    @cached_property
    def native(self) -> RuleFunction:
        """As native code."""


class Recorder:
    """Sees each op while it is open. By default it passes everything on."""

    parent: Recorder
    tracer: Tracer | None = None  # the innermost tracer at or outside this recorder
    depth = 0
    is_open = paused = False
    steerings = 0  # how often it, or a tape outside it, has been opened, paused, reset or told to watch
    watchdog: object = None  # see `Exit`
    inspecting = False  # whether something at or outside this recorder needs the value of every op

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        return self.parent.apply(plan, operands)

    def run_compiled(self, trace: CompiledFunction, arguments: Sequence[Tensor]) -> object:
        """Call a `jit` function, when this is the innermost recorder."""
        return trace.record(arguments)

    def run_rule(self, rule: DerivativeRule, inputs: Sequence[Tensor]) -> Gradients:
        """Run a traced derivative rule, when this is the innermost recorder."""
        return rule.replay(*inputs) if self.tracer or self.inspecting else rule.recorded(*inputs)

    def read(self, variable: Variable) -> Tensor:
        return self.parent.read(variable)

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        """Assign, and return what the Variable now holds."""
        return self.parent.write(variable, value)

    def tracks(self, tensor: Tensor) -> bool:
        """Whether a derivative would be lost if this value left nbdiff."""
        return self.parent.tracks(tensor)

    def note_exit(self, tensor: Tensor) -> None:
        """The user took this value out on purpose."""
        self.parent.note_exit(tensor)

    def note_backward(self, serial: int | None) -> None:
        """A tape is about to differentiate the op that made this value, or has finished."""
        self.parent.note_backward(serial)

    def let_go(self, value: Tensor) -> None:
        """Drop any weak reference to a value's array, which its only holder is about to overwrite."""
        self.parent.let_go(value)

    def check_writable(self, handle: Tensor) -> None:
        self.parent.check_writable(handle)

    def depend_on(self, observe: Observer) -> None:
        """Keep the enclosing `jit` trace only while `observe()` gives what it gives when tracing ends."""
        self.parent.depend_on(observe)

    def pause(self, paused: bool) -> None:
        self.paused = paused

    def stack(self) -> Iterator[Recorder]:
        """This recorder and those outside it, innermost first."""
        recorder = self
        while recorder is not EAGER:
            yield recorder
            recorder = recorder.parent

    def __enter__(self) -> Self:
        if self.is_open:
            raise TapeError("this tape, accumulator or profile is already open")
        parent = current()
        if parent.depth >= MAX_NESTING:
            raise RecursionError(f"tapes, accumulators and traces nest at most {MAX_NESTING} deep")
        self.parent, self.tracer, self.inspecting = parent, parent.tracer, parent.inspecting
        self.depth, self.steerings, self.is_open = parent.depth + 1, self.steerings + 1, True
        switch_to(self)
        return self

    __exit__ = Exit()

    def close(self, *_: object) -> None:
        if current() is self:
            switch_to(self.parent)
        else:
            for recorder in current().stack():  # generators can close recorders out of order
                if recorder.parent is self:
                    recorder.parent = self.parent
        self.is_open, self.watchdog = False, None


class _Eager(Recorder):
    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        return plan.run(*operands)

    def run_compiled(self, trace: CompiledFunction, arguments: Sequence[Tensor]) -> object:
        return trace.call(arguments)

    def run_rule(self, rule: DerivativeRule, inputs: Sequence[Tensor]) -> Gradients:
        return rule.native(*inputs)

    def read(self, variable: Variable) -> Tensor:
        return variable._eager_read()

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        variable._eager_write(value)
        return variable

    def tracks(self, tensor: Tensor) -> bool:
        return False

    def _ignore(self, _: object) -> None:
        pass

    note_exit = note_backward = let_go = check_writable = depend_on = _ignore  # type: ignore[assignment]


EAGER: Recorder = _Eager()
innermost = ContextVar("nbdiff_recorder", default=EAGER)
current, switch_to = innermost.get, innermost.set


class under:
    """Run a block as if `recorder` were the innermost one."""

    __slots__ = ("_inner", "_outer", "is_open", "watchdog")
    watchdog: object

    def __init__(self, recorder: Recorder) -> None:
        self._inner, self._outer, self.is_open = recorder, current(), False

    def __enter__(self) -> None:
        self.is_open = True
        switch_to(self._inner)

    __exit__ = Exit()

    def close(self, *_: object) -> None:
        switch_to(self._outer)
        self.is_open, self.watchdog = False, None


@contextmanager
def unpaused() -> Iterator[None]:
    """For work that was put off, and belongs to a time before the pause."""
    paused = [recorder for recorder in current().stack() if recorder.paused]
    try:
        for recorder in paused:
            recorder.pause(False)
        yield
    finally:
        for recorder in paused:
            recorder.pause(True)
