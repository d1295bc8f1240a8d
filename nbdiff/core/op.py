"""The op record, the registry, and the plan that an op keeps for each kind of operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from nbdiff.core import hooks
from nbdiff.core.errors import GradientError, user_line
from nbdiff.core.lazy import cached_property
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, operand

Params = dict[str, Any]
Mask = tuple[bool, ...]
Gradients = Sequence[Tensor | None]
Kernel = Callable[..., Gradients]
MAX_PLANS = 2048

_registry: dict[str, Op] = {}
registry: Mapping[str, Op] = MappingProxyType(_registry)


class _Ops:
    """The registry by attribute, so that a rule can name an op that is defined later."""

    def __getattr__(self, name: str) -> Any:
        if name not in _registry:
            raise AttributeError(name)
        setattr(self, name, _registry[name])
        return _registry[name]


ops = _Ops()


class Op:
    """One primitive. A family subclasses this; tensors are passed by position and static parameters by keyword.

    Where an op has `multiple` results, each `out`, `g` or result below is a tuple.
    """

    lowering = ""  # which of the compiler's lowerings supplies the loops
    multiple = False
    aliases = False  # whether a result may share memory with an operand
    fallible = False  # whether it can fail on some values, so that a trace notes the user's line
    updates = False  # whether the result is operand 0 with some elements changed, which no rule reads
    overwrites = False  # whether such an update replaces those elements, so that their gradient ends there
    gives_rows = False  # whether a Variable that only such ops read gets its gradient as IndexedSlices
    specialised = False  # whether even its eager kernel is compiled for the shapes
    severs = "has no derivative"  # what `tape.explain` says when a path ends here
    eager_vjp: Callable[..., Kernel] | None = None  # makes `Pullback.kernel` without tracing, where plans are many
    accumulate: Callable[..., Tensor] | None = None  # adds operand 0's gradient to a running total, sparsely

    def __init__(self, name: str, forward: Any = None, register: bool = True) -> None:
        self.name = self.__name__ = name
        self.plans: dict[tuple[Any, ...], Plan] = {}
        if forward is not None:
            self.forward = forward
        if register:
            if name in _registry:
                raise ValueError(f"an op named {name!r} is already registered")
            _registry[name] = self

    @cached_property
    def forward(self) -> Any:
        """The op's Numba kernel. Where the compiler writes all of it, this takes and returns whole arrays."""
        return hooks.numba_forward(self)

    def backward(self, needed: Sequence[bool], **params: Any) -> Any:
        """The Numba function `(g, out, *inputs) -> gradients`, compiled from the rules for just the inputs needed."""
        return hooks.numba_backward(self, tuple(map(bool, needed)), tuple(params.items()))

    def __call__(self, *operands: Any, **params: Any) -> Any:
        for x in operands:
            if type(x) is not Tensor:
                operands = self.admit(operands)
                break
        key = (operands[0]._spec,) if len(operands) == 1 else tuple([x._spec for x in operands])
        try:
            plan = self.plans.get((*key, *params.items()) if params else key)
        except TypeError:
            raise TypeError(f"{self.name}() takes no array or list by keyword, but got {list(params)}") from None
        plan = plan or self.plan(operands, params)
        recorder = current()
        return plan.run(*operands) if recorder is EAGER else recorder.apply(plan, operands)

    def admit(self, operands: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple([operand(x, not self.aliases) for x in operands])

    def plan(self, operands: Sequence[Tensor], params: Params) -> Plan:
        specs = tuple([x._spec for x in operands])
        key = (*specs, *params.items())
        plans = self.plan_cache(params)
        if (plan := plans.get(key)) is None:
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plan = plans[key] = Plan(self, specs, params)
        return plan

    def plan_cache(self, params: Params) -> dict[Any, Any]:
        return self.plans

    def infer(self, *specs: Any, **params: Any) -> Any:
        """The result's spec. Raises what NumPy raises for bad operands."""
        raise NotImplementedError

    def runner(self, plan: Plan) -> Callable[..., Any]:
        """The function that computes a plan eagerly."""
        return hooks.compile_plan(plan)

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        """Which operands a derivative passes through."""
        return tuple([spec.floating for spec in specs])

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        """Which results have a derivative with respect to the tracked operands."""
        return tuple([spec.floating and True in tracked for spec in plan.results])

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """The plan that a tape runs in place of this one. It may append results for its backward pass."""
        return plan

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int] | None:
        """The positions in `(*operands, *results)` that `vjp` reads, or None to find out by tracing and compile it."""
        return None

    def vjp(self, needed: Mask, g: Any, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        """One gradient per operand: None where it is not needed, or is zero."""
        raise self.no_derivative()

    def jvp(self, tangents: Gradients, out: Any, *operands: Tensor, **params: Any) -> Any:
        """The result's tangent. NotImplemented has it derived from `vjp`."""
        return NotImplemented

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> Any:
        """Results and tangents from one pass, for ops where that is cheaper than `jvp` afterwards."""
        return NotImplemented

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Any:
        """Apply the op along axis 0 of the batched operands. NotImplemented has it run in a native loop."""
        return NotImplemented

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Any:
        """A cheaper way to the same value, or None. Unless `specialised`, each choice costs another kernel."""
        return None

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], **params: Any) -> Any:
        """The results from a cheaper op that leaves out unused ones, with None in their place. Or None."""
        return None

    def put_back(self, base: Tensor, value: Tensor, **params: Any) -> Tensor:
        """For a view: its base after `value` is written through it."""
        raise NotImplementedError

    def no_derivative(self, reason: str = "") -> GradientError:
        return GradientError(f"{self.name} has no derivative{reason} (asked for at {user_line()})")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)


def _registered(name: str) -> Op:
    return registry[name]


class Plan:
    """An op with its parameters and its operands' specs: all that can be worked out before the values are known."""

    __slots__ = ("derived", "differentiable", "in_place", "op", "params", "pullbacks", "results", "run", "specs")

    def __init__(self, op: Op, specs: tuple[Spec, ...], params: Params, in_place: bool = False) -> None:
        self.op, self.specs, self.params, self.in_place = op, specs, params, in_place
        results = op.infer(*specs, **params)
        self.results: tuple[Spec, ...] = results if op.multiple else (results,)
        self.differentiable = op.differentiable(*specs, **params)
        self.run: Callable[..., Any] = self._first_run
        self.pullbacks: dict[tuple[bool | None, ...], Any] = {}
        self.derived: dict[Any, Any] = {}

    def _first_run(self, *operands: Tensor) -> Any:
        return self.compile()(*operands)

    def compile(self) -> Callable[..., Any]:
        if self.run == self._first_run:
            self.run = self.op.runner(self)
        return self.run

    def overwriting(self) -> Plan:
        """The twin that writes its result over operand 0."""
        if (twin := self.derived.get("in place")) is None:
            twin = self.derived["in place"] = Plan(self.op, self.specs, self.params, in_place=True)
        return twin

    def unpack(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.op.multiple else (result,)

    def pack(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.op.multiple else results[0]
