"""An optimizer as a pure function of its parameters and its state, which can be differentiated and mapped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import optree
from optree import PyTreeSpec

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, INT64, Spec, make_spec
from nbdiff.core.tensor import Tensor, literal, operand
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.ops.creation import asarray
from nbdiff.optim.gradients import SparseGradient, converted, elements, norm, squares
from nbdiff.optim.step import advance, are_finite, new_rows, update
from nbdiff.transforms.structures import ORDERED, SORTED, dotted_paths, flatten

if TYPE_CHECKING:
    from nbdiff.optim.base import Optimizer

Tree = Any


@dataclass(frozen=True)
class Roles:
    """Each parameter's group, and whether it is spared decay. `init` asks the Variables, as later steps get arrays."""

    groups: tuple[int | None, ...]
    excluded: tuple[bool, ...]


for _namespace in SORTED, ORDERED:  # a structure without leaves, so that every transform passes it on as it is
    optree.register_pytree_node(Roles, lambda roles: ((), roles), lambda roles, _: roles, namespace=_namespace)


class State(NamedTuple):
    """Each of the `slots` has the structure of the parameters. `gradient_norm` is None unless the step measures it."""

    iterations: Tensor
    skipped_steps: Tensor
    gradient_norm: Tensor | None
    slots: dict[str, Tree]
    roles: Roles


def _parameters(params: Tree) -> tuple[list[Tensor], PyTreeSpec]:
    leaves, structure = flatten(params)
    if any(hasattr(leaf, "trainable_variables") for leaf in leaves):
        raise TypeError("parameters are arrays, not modules. Pass module.named_variables(trainable_only=True).")
    values = [leaf if isinstance(leaf, Variable) else asarray(leaf) for leaf in leaves]
    for path, value in zip(dotted_paths(structure), values):
        if not value.spec.has_derivative:
            raise TypeError(f"an optimizer cannot update the parameter {path!r}, of dtype {value.dtype}")
    return values, structure


def _zeros(spec: Spec) -> Tensor:
    return asarray(zeros(spec), copy=True)


def init(optimizer: Optimizer, params: Tree) -> State:
    values, structure = _parameters(params)
    specs = [optimizer._state_specs(value) for value in values]
    slots = {name: structure.unflatten([_zeros(x[name]) for x in specs]) for name in optimizer._state_names()}
    optimizer._find_paths(x for x in values if isinstance(x, Variable))
    groups = tuple(optimizer._record(x).group if isinstance(x, Variable) else None for x in values)
    roles = Roles(groups, tuple(isinstance(x, Variable) and optimizer._is_excluded(x) for x in values))
    count, length = make_spec((), INT64), _zeros(make_spec((), FLOAT64)) if optimizer._measures_all() else None
    return State(_zeros(count), _zeros(count), length, slots, roles)


def _leaves(structure: PyTreeSpec, tree: Tree, role: str) -> Sequence[Any]:
    try:
        return structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{role} must have the structure of the parameters: {error}") from None


def step(optimizer: Optimizer, gradients: Tree, state: State, params: Tree) -> tuple[Tree, State]:
    if not isinstance(state, State):
        raise TypeError("the arguments are (gradients, state, params), with the state from optimizer.init(params)")
    (values, structure), recipe = _parameters(params), optimizer._recipe(may_skip=True)
    if set(state.slots) != set(recipe.state):
        raise ValueError(f"this optimizer needs the slots {list(recipe.state)}, but the state has {list(state.slots)}")
    paths, weights = dotted_paths(structure), [operand(x) for x in values]
    columns = [
        weights,
        *([operand(x) for x in _leaves(structure, state.slots[name], "state")] for name in recipe.state),
    ]
    given = enumerate(_leaves(structure, gradients, "gradients"))
    present = {i: converted(g, weights[i], f"the parameter {paths[i]!r}") for i, g in given if g is not None}
    optimizer._warn_of_unmatched(paths)

    sums = squares(map(elements, present.values()) if optimizer._measures_all() else ())
    (is_finite,) = are_finite((), sums) if optimizer.skip_nonfinite else (literal(True),)
    shared = {
        group: optimizer._shared(recipe, optimizer._owner(group)._differentiable_rate(state.iterations), is_finite)
        for group in dict.fromkeys(state.roles.groups)
    }
    for (i, gradient), measure in zip(present.items(), optimizer._measures(present.values(), sums)):
        old, group = [column[i] for column in columns], state.roles.groups[i]
        if [x.shape for x in old[1:]] != [x.shape for x in optimizer._state_specs(old[0]).values()]:
            raise ValueError(f"the state was made for a parameter {paths[i]!r} of another shape than {old[0].shape}")
        is_excluded = state.roles.excluded[i] or optimizer._is_named([paths[i]])
        decay = literal(0.0) if is_excluded else optimizer._decay(group)
        inputs = decay, *measure, *shared[group]
        if isinstance(gradient, SparseGradient):
            parts = zip(old, new_rows(gradient, old, inputs, recipe))
            new: Sequence[Tensor] = [ops.scatter_set(x, y, gradient.indices, axis=0) if x.ndim else y for x, y in parts]
        else:
            new = update((), (*old, gradient, *inputs), recipe=recipe)
        for column, value in zip(columns, new):
            column[i] = value

    params, *slots = (structure.unflatten(list(map(ops.alias, column))) for column in columns)
    iterations, skipped = advance((), (operand(state.iterations), operand(state.skipped_steps), is_finite))
    length = norm((), sums)[0] if optimizer._measures_all() else None
    return params, State(iterations, skipped, length, dict(zip(recipe.state, slots)), state.roles)
