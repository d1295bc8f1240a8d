"""One parameter's update, from clipping to weight decay, as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.kernels.families import cast
from nbdiff.optim.gradients import Rows, over_norm, scaled
from nbdiff.transforms.update import InPlace

STEP = "step"  # the name of the count of updates, in a rule's keywords and in a variable's state


class Recipe(NamedTuple):
    """All that selects an update's kernel. The numbers are inputs, so changing one compiles nothing."""

    rule: Callable[..., Sequence[Tensor]]
    state: tuple[str, ...]  # the slots, and then STEP if the rule takes it
    numbers: tuple[str, ...]
    flags: tuple[tuple[str, Any], ...]
    clips: str  # "value", "norm" or ""
    skips: bool  # whether the kernel keeps the old values in a step that is not finite, as a trace cannot return early


@InPlace
def update(weight: Tensor, *rest: Tensor, recipe: Recipe) -> Sequence[Tensor]:
    """Takes `weight, *state, gradient, decay, *squares, limit, is_finite, learning_rate, *numbers`."""
    given = iter(rest)
    state = {name: next(given) for name in recipe.state}
    old = weight, *state.values()
    gradient, decay = next(given), next(given)
    sums = [next(given), next(given)] if recipe.clips == "norm" else []
    limit, is_finite, rate = next(given), next(given), ops.weaken(cast(next(given), FLOAT64))
    if sums:
        gradient = scaled(cast(gradient, FLOAT64), ops.minimum(over_norm(limit, *sums), 1))
    gradient = cast(gradient, weight.dtype)
    if recipe.clips == "value":
        gradient = ops.minimum(ops.maximum(gradient, -limit), limit)
    keywords = dict(zip(recipe.numbers, given), **dict(recipe.flags), learning_rate=rate)
    count = [state.pop(STEP) + 1] if STEP in state else []
    if count:
        keywords[STEP] = ops.weaken(count[0])
    move, *slots = recipe.rule(gradient, *state.values(), **keywords)
    new = [cast(x, y.dtype) for x, y in zip((weight * (1 - rate * decay) - move, *slots, *count), old, strict=True)]
    return [ops.where(is_finite, x, y) for x, y in zip(new, old)] if recipe.skips else new


def update_rows(rows: Rows, variables: Sequence[Variable], inputs: Sequence[Tensor], recipe: Recipe) -> None:
    """`update`, of only the rows that a sparse gradient names. `inputs` are those after the gradient."""
    old = [rows.read(x) if x.ndim else x._read() for x in variables]
    for variable, value in zip(variables, update((), (*old, rows.values(), *inputs), recipe=recipe)):
        if variable.ndim:
            rows.write(variable, value)
        else:
            variable.assign(value)


@InPlace
def advance(iterations: Tensor, skipped: Tensor, ordinary: Tensor, huge: Tensor) -> Sequence[Tensor]:
    """Count a step as taken or as skipped, given the `squares` of its gradients, and say whether it is taken."""
    is_finite = ops.isfinite(ordinary + huge)
    return iterations + is_finite, skipped + ~is_finite, is_finite
