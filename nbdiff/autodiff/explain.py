"""Why a gradient is None."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from nbdiff.core.tensor import Tensor

if TYPE_CHECKING:
    from nbdiff.autodiff.tape import GradientTape

CONNECTED = ""
ASSIGNED = "the path from the source goes through an assignment to a Variable, which stops gradients"
EXITED = "a value computed from the source left through numpy() or item(), and what came back is a constant"


def cuts(tape: GradientTape, sources: Iterable[int]) -> dict[int, str]:
    """For each value that derives from the sources, what cuts its derivative off, if anything does."""
    reasons = dict.fromkeys(sources, CONNECTED)
    stored: dict[int, list[int]] = {}
    for value, variable in tape._assignments:
        stored.setdefault(value, []).append(variable)

    def note(serial: int, reason: str) -> None:
        if reasons.setdefault(serial, reason) == reason:
            for variable in stored.pop(serial, ()):
                note(variable, reason or ASSIGNED)

    for serial in list(reasons):
        note(serial, CONNECTED)
    for pullback, serials, _ in tape._entries:
        plan, count = pullback.plan, len(pullback.tracked)
        met = [(reasons[serial], passes) for serial, passes in zip(serials, pullback.tracked) if serial in reasons]
        for serial, spec, flows in zip(serials[count:], plan.results, pullback.flows) if met else ():
            if (CONNECTED, True) in met and flows:
                note(serial, CONNECTED)
            elif earlier := next((reason for reason, _ in met if reason), None):
                note(serial, earlier)
            elif spec.floating:
                note(serial, f"the path from the source ends at {plan.op.name}, which {plan.op.severs}")
            else:
                note(
                    serial,
                    f"the path from the source goes through the {spec.dtype} result of {plan.op.name}, "
                    "and integer and bool values have no gradient",
                )
    return reasons


def cause(tape: GradientTape, targets: Sequence[Tensor], sources: Iterable[int]) -> str | None:
    """What cuts the targets off from the sources, or None if the tape saw no path at all."""
    reasons = cuts(tape, sources)
    found = [reasons[x._serial] for x in targets if x._serial in reasons]
    if found:
        return min(found, key=bool)
    return EXITED if any(reasons.get(serial) == CONNECTED for serial in tape._exits) else None


def explain(tape: GradientTape, targets: Sequence[Tensor], source: Tensor) -> str:
    if not source._spec.floating:
        return f"The source has dtype {source.dtype}, and integer and bool values have no gradient."
    if not any(target._spec.floating for target in targets):
        return "The target has an integer or bool dtype, so it has no gradient."
    if not tape._serials(source):
        if not source._is_variable:
            return "The source is not watched. Call tape.watch on it before it is used."
        if id(source) not in tape._watched and not (source.trainable and tape._watches_accessed):
            why = "the tape has watch_accessed_variables=False" if source.trainable else "it is not trainable"
            return f"The source is not watched, because {why}. Call tape.watch on it before it is used."
        return (
            "The source was not read while the tape was recording: "
            "the target was computed outside the tape, or does not depend on it."
        )
    reason = cause(tape, targets, tape._serials(source))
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
