"""The op that puts a user's derivative rule in place of a function's own path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nbdiff.autodiff.derived import or_zeros
from nbdiff.autodiff.linearity import Linearity, check_results
from nbdiff.autodiff.tangents import transposed
from nbdiff.core.errors import GradientError, user_line
from nbdiff.core.graph import Graph
from nbdiff.core.masks import mask_of, present, spread
from nbdiff.core.op import Gradients, Mask, Op, Params, Plan, Plans, Runner, ops
from nbdiff.core.recorder import EAGER, Recorder, current
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import Tensor, serials, snapshot, value_of
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import with_batch
from nbdiff.transforms.staging import Staged, stage
from nbdiff.transforms.vmap import batched_graph
from nbdiff.transforms.wrappers import Function

MAX_SELF_REFERENCE = 4  # a traced rule that calls its own function gives derivatives up to this order
_tracing_rules: ContextVar[tuple[Function, ...]] = ContextVar("nbdiff_tracing_rules", default=())


class Captures(Recorder):
    """Notes what a user's code reads from outside, and whether a tracked value leaves it."""

    def __init__(self) -> None:
        self.start, self.leaked = next(serials), False
        self.variables: dict[int, Variable] = {}
        self.captured: dict[int, Tensor] = {}
        self.reads: list[tuple[Variable, Tensor]] = []
        self._values_of_variables: set[int] = set()

    def apply(self, plan: Plan, operands: Sequence[Tensor]) -> Any:
        self.note([x for x, passes in zip(operands, plan.differentiable) if passes])
        return self.parent.apply(plan, operands)

    def note(self, values: Sequence[Tensor]) -> None:
        for x in values:
            if x.serial < self.start and x.serial not in self._values_of_variables and x.spec.has_derivative:
                self.captured[x.serial] = snapshot(x)

    def read(self, variable: Variable) -> Tensor:
        value = self.parent.read(variable)
        self._values_of_variables.add(value.serial)
        if value.spec.has_derivative:
            self.variables[id(variable)] = variable
            self.reads.append((variable, snapshot(value)))
        return value

    def note_exit(self, tensor: Tensor) -> None:
        self.leaked |= self.parent.tracks(tensor)
        self.parent.note_exit(tensor)


class Substitution(Recorder):
    """Makes Variables read as the values paired with them, until they are assigned."""

    def __init__(self, pairs: Sequence[tuple[Variable, Tensor]]) -> None:
        self.values = {id(variable): value for variable, value in pairs}

    def read(self, variable: Variable) -> Tensor:
        return snapshot(self.values[id(variable)]) if id(variable) in self.values else self.parent.read(variable)

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        self.values.pop(id(variable), None)
        return self.parent.write(variable, value)


@dataclass(frozen=True, eq=False)
class CustomRule:
    """A linear map from cotangents of the results to those of the inputs or, if `forward`, from tangents.

    The op's operands are `(*results, *inputs, *closed, *extras)`. `closed` are tensors that the body captured, and
    that the rule therefore says nothing about. `extras` are what a traced rule reads.
    """

    name: str
    linear: Callable[[Sequence[Tensor], Sequence[Tensor]], Gradients]  # (vectors, extras)
    forward: bool
    results: int
    inputs: int
    closed: int = 0
    leaked: bool = False
    traced: tuple[Graph, Mask] | None = None  # the graph behind `linear`, and which of its results are not None


def _traced_linear(graph: Graph, found: Mask) -> dict[str, Any]:
    return {
        "linear": lambda vectors, extras: spread(found, graph.replay([*vectors, *extras])),
        "traced": (graph, found),
    }


class Custom(Op):
    """Hands on a body's results, and replaces the path from them to its inputs with a rule."""

    multiple = aliases = cheap = cannot_fail = confines_nan = True
    cut_reason = "is given no gradient by its custom rule"

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return True  # it only hands on results, and the ops that made them are checked

    def plan_cache(self, params: Params) -> Plans:
        return {}

    def infer(self, *specs: Spec, rule: CustomRule) -> tuple[Spec, ...]:
        return tuple(spec.dense for spec in specs[: rule.results])

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        rule: CustomRule = params["rule"]
        return tuple(
            x.has_derivative and 0 <= i < rule.inputs + rule.closed for i, x in enumerate(specs, -rule.results)
        )

    def runner(self, plan: Plan) -> Runner:
        count = len(plan.results)
        return lambda *operands: tuple(Tensor(x.payload, x.spec) for x in operands[:count])

    def simplify(self, specialised: bool, *operands: Tensor, rule: CustomRule) -> Gradients:
        return tuple(map(ops.alias, operands[: rule.results]))

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return range(len(plan.specs))

    def _apply(
        self, rule: CustomRule, operands: Sequence[Tensor], asked: Sequence[object], vectors: Gradients, forward: bool
    ) -> Gradients:
        end = rule.results + rule.inputs
        results, inputs, extras = operands[: rule.results], operands[rule.results : end], operands[end + rule.closed :]
        if any(asked[end : end + rule.closed]):
            raise _captured(rule.name)
        domain = [x.spec.dense for x in (inputs if rule.forward else results)]

        def linear(*points: Tensor) -> Gradients:
            with Linearity(f"the rule of {rule.name}", points):
                return in_its_mode(points)

        def in_its_mode(vectors: Sequence[Tensor]) -> Gradients:
            check_results(vectors, results := rule.linear(vectors, extras))
            return results

        with Captures() as captures:
            if forward == rule.forward:
                found = in_its_mode(or_zeros(vectors, domain, [True] * len(domain)))
            else:
                found = _pruned(partial(transposed, linear, domain, vectors))
        if current() is not EAGER and (rule.leaked or captures.leaked):
            behind = [*inputs, *present(vectors)] if captures.leaked else inputs
            found = [None if x is None else opaque_to_derivatives(x, *behind, name=rule.name) for x in found]
        return found

    def vjp(self, needed: Mask, g: Gradients, out: object, *operands: Tensor, rule: CustomRule) -> Gradients:
        found = [*[None] * rule.results, *self._apply(rule, operands, needed, g, forward=False)]
        return [found[i] if wanted else None for i, wanted in enumerate(needed)]

    def jvp(self, tangents: Gradients, out: object, *operands: Tensor, rule: CustomRule) -> Gradients:
        return self._apply(rule, operands, mask_of(tangents), tangents[rule.results : rule.results + rule.inputs], True)

    def batch(self, size: int, batched: Mask, *operands: Tensor, rule: CustomRule) -> Gradients:
        count = rule.results + rule.inputs
        if rule.traced:
            graph, found = rule.traced
            mask = (*[True] * (rule.inputs if rule.forward else rule.results), *batched[count + rule.closed :])
            rule = replace(rule, **_traced_linear(batched_graph(graph, size, mask), found))
        return self(*(with_batch(x, b, size) for x, b in zip(operands[:count], batched)), *operands[count:], rule=rule)


class OpaqueToDerivatives(Op):
    """Hands on operand 0, which depends on the other operands in a way that no recorder saw."""

    aliases = cheap = cannot_fail = confines_nan = True

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return True

    def infer(self, value: Spec, *behind: Spec, name: str) -> Spec:
        return value.dense

    def runner(self, plan: Plan) -> Runner:
        return lambda value, *behind: Tensor(value.payload, value.spec)

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Any:
        return operands[0]

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return ()

    def vjp(self, needed: Mask, g: Any, out: object, *operands: Tensor, **params: Any) -> Gradients:
        if any(needed[1:]):
            raise GradientError(
                f"{params['name']} has no higher derivative, because its rule uses values that left through "
                f"numpy() or item() (asked for at {user_line()})"
            )
        return [g, *[None] * len(needed[1:])]

    def jvp(self, tangents: Gradients, out: object, *operands: Tensor, **params: Any) -> Any:
        return self.vjp(mask_of(tangents), tangents[0], out, *operands, **params)[0]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Any:
        return self(with_batch(operands[0], batched[0], size), *operands[1:], **params)


custom, opaque_to_derivatives = Custom("custom"), OpaqueToDerivatives("opaque_to_derivatives")


def _captured(name: str) -> GradientError:
    return GradientError(
        f"{name} uses a tracked tensor that is not among its positional arguments, so its rule cannot give that "
        f"tensor's gradient. Pass it as an argument, or use nd.stop_gradient on it (at {user_line()})."
    )


def _staged(function: Callable[..., Gradients], specs: Sequence[Spec]) -> tuple[Staged, Mask]:
    found: list[Mask] = []

    def without_gaps(*vectors: Tensor) -> list[Tensor]:
        results = function(*vectors)
        found.append(mask_of(results))
        return present(results)

    staged = stage([without_gaps], specs, pure=[without_gaps])
    if staged.written:
        raise GradientError("a traced derivative rule cannot assign Variables or draw random numbers")
    return staged, found[-1]


def _pruned(function: Callable[[], Gradients]) -> Gradients:
    """In a trace, leave out the ops that the results do not need. Eagerly all run, since a rule may need values."""
    if current().tracer is None:
        return function()
    staged, found = _staged(function, [])
    return spread(found, staged.graph.replay(staged.operands([])))


def attach(
    owner: Function, rule: CustomRule, results: Sequence[Tensor], inputs: Sequence[Tensor], captures: Captures
) -> Sequence[Tensor]:
    recorder = current()
    if recorder is EAGER:
        return [ops.alias(x) for x in results]
    captures.note(results)
    for x in inputs:
        captures.captured.pop(x.serial, None)
    closed = [*captures.captured.values(), *(value_of(x) for x in captures.variables.values())]
    if any(recorder.tracks(x) for x in captures.captured.values()):
        raise _captured(rule.name)
    rule = replace(rule, closed=len(closed), leaked=captures.leaked)
    extras: list[Tensor] = []
    if recorder.tracer:  # the graph may be differentiated after this trace ends, so the rule has to become part of it
        rule, extras = _traced(owner, rule, [x.spec.dense for x in (inputs if rule.forward else results)])
    elif captures.reads:
        rule = replace(rule, linear=partial(_as_recorded, rule.linear, captures.reads))
    return custom(*results, *inputs, *closed, *extras, rule=rule)


def _as_recorded(linear: Function, reads: Sequence[tuple[Variable, Tensor]], *arguments: Sequence[Tensor]) -> Gradients:
    """Run a rule on the values of Variables that its body saw, whatever has been assigned since."""
    with Substitution(reads):
        return linear(*arguments)


def _traced(owner: Function, rule: CustomRule, specs: Sequence[Spec]) -> tuple[CustomRule, list[Tensor]]:
    active = _tracing_rules.get()
    token = _tracing_rules.set((*active, owner))
    try:
        if active.count(owner) >= MAX_SELF_REFERENCE:
            raise GradientError(
                f"when traced, {rule.name} has derivatives up to order {MAX_SELF_REFERENCE}, as its rule calls it"
            )
        staged, found = _staged(lambda *vectors: rule.linear(vectors, ()), specs)
    except Exception as error:  # an error only if somebody asks for the derivative
        failure = error

        def fail(*_: object) -> Gradients:
            raise failure

        return replace(rule, linear=fail), []
    finally:
        _tracing_rules.reset(token)
    return replace(rule, **_traced_linear(staged.graph, found)), staged.operands([])
