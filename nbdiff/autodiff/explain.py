"""Why a gradient is None."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from nbdiff.autodiff.recording import Recording
from nbdiff.core.graph import Graph
from nbdiff.core.op import Mask, Plan, ops
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable

CONNECTED = ""
ASSIGNED = "the path from the source goes through an assignment to a Variable, which stops gradients"
EXITED = "a value computed from the source left through numpy() or item(), and what came back is a constant"


def cuts(tape: Recording, sources: Iterable[int]) -> dict[int, str]:
    """For each value that derives from the sources, what cuts its derivative off, if anything does."""
    reasons = dict.fromkeys(sources, CONNECTED)
    stored: dict[int, list[int]] = {}
    for value, variable in tape.assignments:
        stored.setdefault(value, []).append(variable)

    def note(serial: int, reason: str) -> None:
        if reasons.setdefault(serial, reason) == reason:
            for variable in stored.pop(serial, ()):
                note(variable, reason or ASSIGNED)

    for serial in list(reasons):
        note(serial, CONNECTED)
    for pullback, serials in zip(tape.pullbacks, tape.serials):
        plan, count = pullback.plan, len(pullback.tracked)
        met = [(reasons[serial], passes) for serial, passes in zip(serials, pullback.tracked) if serial in reasons]
        for position, (serial, flows) in enumerate(zip(serials[count:], pullback.flows)) if met else ():
            if (CONNECTED, True) in met and flows:
                note(serial, CONNECTED)
            elif earlier := next((reason for reason, _ in met if reason), None):
                note(serial, earlier)
            else:
                note(serial, _ends_at(plan, position, pullback.tracked))
    return reasons


def _ends_at(plan: Plan, position: int, tracked: Mask) -> str:
    """Why one result of an op has no derivative."""
    op, spec = plan.op, plan.results[position]
    if not spec.has_derivative:
        return (
            f"the path from the source goes through the {spec.dtype} result of {op.name}, "
            "and integer and bool values have no gradient"
        )
    if (graph := plan.params.get("graph")) is not None:
        path = Graph(graph.inputs, [graph.outputs[position]])
        reached = path.reached_from(compress(graph.inputs, tracked))
        if any(node.op is ops.reassigned and node.inputs[0] in reached for node in path.nodes):
            return ASSIGNED
    return f"the path from the source ends at {op.name}, which {op.cut_reason}"


def cause(tape: Recording, targets: Sequence[Tensor], sources: Iterable[int]) -> str | None:
    """What cuts the targets off from the sources, or None if the tape saw no path at all."""
    reasons = cuts(tape, sources)
    found = [reasons[x.serial] for x in targets if x.serial in reasons]
    if found:
        return min(found, key=bool)
    return EXITED if any(reasons.get(serial) == CONNECTED for serial in tape.exits) else None


def explain(tape: Recording, targets: Sequence[Tensor], source: Tensor) -> str:
    if not source.spec.has_derivative:
        return f"The source has dtype {source.dtype}, and integer and bool values have no gradient."
    if not any(target.spec.has_derivative for target in targets):
        return "The target has an integer or bool dtype, so it has no gradient."
    if not tape.serials_of(source):
        if not isinstance(source, Variable):
            return "The source is not watched. Call tape.watch on it before it is used."
        if id(source) not in tape.watched and not (source.trainable and tape.watches_reads):
            why = "the tape has watch_accessed_variables=False" if source.trainable else "it is not trainable"
            return f"The source is not watched, because {why}. Call tape.watch on it before it is used."
        return (
            "The source was not read while the tape was recording: "
            "the target was computed outside the tape, or does not depend on it."
        )
    reason = cause(tape, targets, tape.serials_of(source))
    if reason is None:
        return (
            "No recorded op leads from the source to the target: "
            "it does not depend on the source, or a step was computed outside the tape."
        )
    return (
        f"There is no gradient: {reason}."
        if reason
        else "The target is connected to the source, so the gradient is not None."
    )
