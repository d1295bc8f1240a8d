"""The op record, the registry, and the plan that an op keeps for each kind of operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from nbdiff.core import hooks
from nbdiff.core.errors import GradientError, user_line
from nbdiff.core.lazy import cached_property
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, TensorLike, operand

if TYPE_CHECKING:
    from nbdiff.core.graph import Node
    from nbdiff.runtime.abi import Dispatcher

Params = dict[str, Any]
Mask = tuple[bool, ...]
Gradients = Sequence[Tensor | None]
RuleFunction = Callable[..., Gradients]  # from cotangents or tangents, and saved values
Runner = Callable[..., Any]  # computes a plan: from its operands to a Tensor, or a tuple of them
Plans = dict[Hashable, "Plan"]
WithTangents = tuple[Sequence[Tensor], Gradients]
MAX_PLANS = 2048

_registry: dict[str, Op] = {}
registry: Mapping[str, Op] = MappingProxyType(_registry)


class _Ops:
    """The registry by attribute, so that a rule can name an op that is defined later."""

    def __getattr__(self, name: str) -> Op:
        if name not in _registry:
            raise AttributeError(name)
        setattr(self, name, _registry[name])
        return _registry[name]


ops = _Ops()


class Op:
    """One primitive. Tensors are passed by position, and static parameters by keyword.

    Each op belongs to a family in `protocols.py`, which says what the compiler may ask of it, or else `simplify`
    replaces it with ops that do. Where it has `multiple` results, each `out`, `g` or result below is a tuple.
    """

    multiple = False
    aliases = False  # a result may share memory with an operand
    specialised = False  # even its eager code is compiled for the shapes
    cut_reason = "has no derivative"  # what `tape.explain` says when a path ends here

    # Traits. Each allows a short cut, so an op that says nothing is treated safely. `is_linear` is one too.
    elementwise = False  # each element of the result depends on just the operands' elements at that place
    cheap = False  # computing it again costs less than saving it
    cannot_fail = False  # it neither raises nor hangs, whatever the values
    confines_nan = False  # where a cotangent is zero, a NaN among the values does not reach the gradients
    fusible = False  # one piece of eager code for it and its neighbours serves all shapes
    commutes = False  # the order of its operands does not matter

    must_run = False  # it checks an assumption of the trace, so it runs even if nothing uses its result

    # These let the backward pass of an op that reads or writes part of operand 0 cost only that part.
    updates = False  # the result is operand 0 with some elements changed, which no rule reads
    overwrites = False  # such an update replaces those elements, so that their gradient ends there
    gives_rows = False  # a Variable that only such ops read gets its gradient as IndexedSlices
    accumulate: Callable[..., Tensor] | None = None  # adds operand 0's gradient to a running total
    eager_vjp: Callable[[Plan, Mask, bool], RuleFunction] | None = None  # `vjp` in NumPy, where plans are too many

    # For derivatives at singular points: see `kernels/smooth_forms.py` and `kernels/degeneracy.py`.
    follow: Callable[..., Tensor] | None = None  # under a recorder, gives the result from it and the operands
    starts_form = False  # `follow` is called even if no operand has an origin
    has_twin = False  # the result has another's derivative, unless the parameter `as_written` is set
    is_degenerate: Callable[..., Tensor] | None = None  # from the results: whether a tangent may not exist

    def __init__(self, name: str, register: bool = True) -> None:
        self.name = self.__name__ = name
        self.plans: Plans = {}
        self.is_unique = register  # its name tells it from every other op, in every process
        if register:
            if name in _registry:
                raise ValueError(f"an op named {name!r} is already registered")
            _registry[name] = self

    @cached_property
    def forward(self) -> Dispatcher:
        """The op as a Numba function of arrays. For an op with parameters, `forward(**params)` is that function."""
        return hooks.numba_forward(self)

    def backward(self, needed: Sequence[bool], **params: Hashable) -> Dispatcher:
        """The Numba function `(g, out, *inputs) -> gradients`, for just the inputs needed."""
        return hooks.numba_backward(self, tuple(map(bool, needed)), params)

    if TYPE_CHECKING:  # `nbdiff.ops.calls` attaches it

        def __call__(self, *operands: Any, **params: Any) -> Any: ...

    def admit(self, operands: Sequence[TensorLike]) -> tuple[Tensor, ...]:
        return tuple([operand(x, not self.aliases) for x in operands])

    def plan(self, operands: Sequence[Tensor], params: Params) -> Plan:
        specs = tuple([x.spec for x in operands])
        key = (*specs, *params.items())
        plans = self.plan_cache(params)
        if (plan := plans.get(key)) is None:
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plan = plans[key] = Plan(self, specs, params)
        return plan

    def plan_cache(self, params: Params) -> Plans:
        return self.plans

    def infer(self, *specs: Any, **params: Any) -> Any:
        """The result's spec. Raises what NumPy raises for bad operands."""
        raise NotImplementedError

    def runner(self, plan: Plan) -> Runner:
        """The function that computes a plan eagerly."""
        return hooks.compile_plan(plan)

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        """Which operands a derivative passes through."""
        return tuple([spec.has_derivative for spec in specs])

    def flows(self, plan: Plan, tracked: Mask) -> Mask:
        """Which results have a derivative with respect to the tracked operands."""
        return tuple([spec.has_derivative and True in tracked for spec in plan.results])

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        """Whether the results are known to be linear in the operands that vary, taken together."""
        return False

    def recorded_as(self, plan: Plan, tracked: Mask) -> Plan:
        """The plan that a tape runs in place of this one. It may append results for its backward pass."""
        return plan

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int] | None:
        """The positions in `(*operands, *results)` that `vjp` reads, or None to find out by tracing and compile it."""
        return None

    def vjp(self, needed: Mask, g: Any, out: Any, *operands: Any, **params: Any) -> Gradients:
        """One gradient per operand: None where it is not needed, or is zero."""
        raise self.no_derivative()

    def jvp(self, tangents: Gradients, out: Any, *operands: Any, **params: Any) -> Any:
        """The result's tangent. NotImplemented has it derived from `vjp`."""
        return NotImplemented

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents | None:
        """Results, in C order, and tangents from one pass, for ops where that is cheaper than `jvp` afterwards."""
        return None

    def batch(self, size: int, batched: Mask, *operands: Any, **params: Any) -> Any:
        """Apply the op along axis 0 of the batched operands. NotImplemented has it run in a native loop."""
        return NotImplemented

    def simplify(self, specialised: bool, *operands: Any, **params: Any) -> Any:
        """A cheaper way to the same value, or None. Unless `specialised`, each choice costs another kernel."""
        return None

    def without_unused(self, operands: Sequence[Tensor], used: Sequence[bool], params: Params) -> Gradients | None:
        """The results from a cheaper op that leaves out unused ones, with None in their place. Or None."""
        return None

    def added_onto(self, total: Tensor, node: Node, result: int) -> Tensor | None:
        """`total` plus a result of the node that is mostly zeros, at the cost of the rest. Or None."""
        return None

    def put_back(self, base: Tensor, value: Tensor, params: Params) -> Tensor:
        """For a view: its base after `value` is written through it."""
        raise NotImplementedError

    def no_derivative(self, reason: str = "") -> GradientError:
        return GradientError(f"{self.name} has no derivative{reason} (asked for at {user_line()})")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Callable[[str], Op], tuple[str]]:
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
        self.run: Runner = self._first_run
        self.pullbacks: dict[tuple[bool | None, ...], Any] = {}
        self.derived: dict[Hashable, Any] = {}

    def _first_run(self, *operands: Tensor) -> Any:
        return self.compile()(*operands)

    def compile(self) -> Runner:
        if self.run == self._first_run:
            self.run = self.op.runner(self)
        return self.run

    def overwriting(self) -> Plan:
        """The twin that writes its result over operand 0."""
        if (twin := self.derived.get("in place")) is None:
            twin = self.derived["in place"] = Plan(self.op, self.specs, self.params, in_place=True)
        return twin

    def unpack(self, result: Any) -> tuple[Tensor, ...]:
        return tuple(result) if self.op.multiple else (result,)

    def pack(self, results: Sequence[object]) -> Any:
        return tuple(results) if self.op.multiple else results[0]
