"""One parameter's update, from clipping to weight decay, as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nbdiff.core.masks import split
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, DType
from nbdiff.core.tensor import Tensor, value_of
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.optim.gradients import SparseGradient, over_norm, scaled
from nbdiff.transforms.update import InPlace

STEP = "step"  # the name of the count of updates, in a rule's keywords and in a variable's state


class Recipe(NamedTuple):
    """All that selects an update's kernel. The numbers are inputs, so changing one compiles nothing."""

    rule: Callable[..., Sequence[Tensor]]
    state: tuple[str, ...]  # the slots, and then STEP if the rule takes it
    numbers: tuple[str, ...]
    flags: tuple[tuple[str, Hashable], ...]
    clips: str  # "value", "norm" or ""
    skips: bool  # whether the kernel keeps the old values in a step that is not finite, as a trace cannot return early


class Shared(NamedTuple):
    """What all the weights of one step are updated with."""

    limit: Tensor  # that gradients are clipped to
    is_finite: Tensor
    learning_rate: Tensor


def _clipped(gradient: Tensor, dtype: DType, clips: str, limit: Tensor, sums: Sequence[Tensor]) -> Tensor:
    """The gradient as the rule gets it, in the weight's dtype."""
    if clips == "norm":
        gradient = scaled(cast(gradient, FLOAT64), ops.minimum(over_norm(limit, *sums), 1))
    gradient = cast(gradient, dtype)
    return ops.minimum(ops.maximum(gradient, -limit), limit) if clips == "value" else gradient


def _run_rule(
    rule: Callable[..., Any], gradient: Tensor, slots: dict[str, Tensor], keywords: dict[str, Any]
) -> Sequence[Tensor]:
    """The amount to subtract, and then the new slots."""
    results = rule(gradient, *slots.values(), **keywords)
    results = [results] if isinstance(results, Tensor) else results  # unpacking a tensor would give its rows
    if len(results) != 1 + len(slots) or any(x.shape != gradient.shape for x in results[1:]):
        raise ValueError(
            f"an optimizer's `rule` must return the amount to subtract, and then the slots {list(slots)}, "
            f"each of the gradient's shape {gradient.shape}"
        )
    return results


@InPlace
def update(*inputs: Tensor, recipe: Recipe) -> Sequence[Tensor]:
    """The new weight and state. It takes those, the weight's own inputs, a `Shared`, and the recipe's numbers.

    Its own are the gradient, the weight decay and, to clip by a norm, the two `squares`.
    """
    own_count = 4 if recipe.clips == "norm" else 2
    (weight,), slots, own, common, numbers = split(inputs, 1, len(recipe.state), own_count, len(Shared._fields))
    state, (gradient, decay, *sums), shared = dict(zip(recipe.state, slots)), own, Shared(*common)
    rate = ops.weaken(cast(shared.learning_rate, FLOAT64))
    keywords = dict(zip(recipe.numbers, numbers), **dict(recipe.flags), learning_rate=rate)

    old = weight, *state.values()
    count = [state.pop(STEP) + 1] if STEP in state else []
    if count:
        keywords[STEP] = ops.weaken(count[0])

    def step(weight: Tensor, gradient: Tensor, *slots: Tensor) -> list[Tensor]:
        gradient = _clipped(gradient, weight.dtype, recipe.clips, shared.limit, sums)
        move, *moved = _run_rule(recipe.rule, gradient, dict(zip(state, slots)), keywords)
        return [weight * (1 - rate * decay) - move, *moved]

    arrays = weight, gradient, *state.values()
    if weight.spec.is_complex:  # as in PyTorch, its two parts are two weights
        updated = list(map(ops.pair, *(step(*(getattr(x, part) for x in arrays)) for part in ("real", "imag"))))
    else:
        updated = step(*arrays)
    new = [cast(after, before.dtype) for after, before in zip((*updated, *count), old)]
    return [ops.where(shared.is_finite, after, before) for after, before in zip(new, old)] if recipe.skips else new


def new_rows(
    rows: SparseGradient, arrays: Sequence[Tensor], inputs: Sequence[Tensor], recipe: Recipe
) -> Sequence[Tensor]:
    """The `update` of only the rows that a sparse gradient names. `inputs` are those after the gradient."""
    old = [rows.read(x) if x.ndim else value_of(x) for x in arrays]
    return update((), (*old, rows.values(), *inputs), recipe=recipe)


def prepare_rows(
    rows: SparseGradient, variables: Sequence[Variable], inputs: Sequence[Tensor], recipe: Recipe
) -> list[Callable[[], object]]:
    """The writes of `new_rows`."""
    new = new_rows(rows, variables, inputs, recipe)
    return [partial(rows.write, x, value) if x.ndim else partial(x.assign, value) for x, value in zip(variables, new)]


@InPlace
def are_finite(ordinary: Tensor, huge: Tensor) -> Sequence[Tensor]:
    """Of gradients, given their `squares`."""
    return [ops.isfinite(ordinary + huge)]


@InPlace
def advance(iterations: Tensor, skipped: Tensor, is_finite: Tensor) -> Sequence[Tensor]:
    """Count a step as taken or as skipped."""
    return iterations + is_finite, skipped + ~is_finite
