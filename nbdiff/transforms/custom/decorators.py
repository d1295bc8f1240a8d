"""`custom_gradient` and `custom_jvp`, which call a user's function and check what its rule returns."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any

import optree

from nbdiff.autodiff.derived import renamed
from nbdiff.core.errors import GradientError, name_of, signature_of
from nbdiff.core.op import Gradients, ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, operand, snapshot, value_of
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.transforms.custom.op import Captures, CustomRule, attach
from nbdiff.transforms.structures import flatten
from nbdiff.transforms.trees import is_array, own_handle
from nbdiff.transforms.wrappers import Function


def _checked(name: str, tree: Any, structure: Any, values: Sequence[Tensor], role: str) -> Gradients:
    """A rule's answer, with one entry for each of the values."""
    try:
        leaves = _leaves_like(structure, tree)
    except (ValueError, TypeError):
        raise GradientError(
            f"the rule of {name} must return {len(values)} {role}s, in the structure {structure}, but it returned "
            f"{optree.tree_structure(tree)}"
        ) from None
    found = [None if leaf is None or not x.spec.has_derivative else operand(leaf) for leaf, x in zip(leaves, values)]
    for vector, x in zip(found, values):
        if vector is None:
            continue
        if vector.shape != x.shape or not (vector.dtype == x.dtype or vector.spec.weak or x.spec.weak):
            raise GradientError(f"the rule of {name} returned a {vector.spec} {role} for a {x.spec} tensor")
    return [None if vector is None else cast(vector, x.dtype) for vector, x in zip(found, values)]


def _leaves_like(structure: Any, tree: Any) -> list[Any]:
    """The leaves of a tree in which lists may stand for tuples, and None for a whole part."""
    if tree is None or structure.is_leaf():
        if tree is not None and not is_array(tree):
            raise TypeError
        return [tree] * structure.num_leaves
    parts = list(tree) if isinstance(tree, list | tuple) else structure.one_level().flatten_up_to(tree)
    return [leaf for child, part in zip(structure.children(), parts, strict=True) for leaf in _leaves_like(child, part)]


def _instance(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments in two parts: a method's `self`, if there is one, and those that are differentiated."""
    is_method = bool(args) and optree.tree_is_leaf(args[0]) and not is_array(args[0])
    return (args[:1], args[1:]) if is_method else ((), args)


def _run_body(body: Function, args: Any, kwargs: Any) -> tuple[Any, list[Tensor], Any, Captures]:
    leaves, structure = flatten(args)
    inputs = [renamed(operand(leaf)) for leaf in leaves]
    with Captures() as captures:
        result = body(*structure.unflatten([snapshot(x) for x in inputs]), **kwargs)
    return result, inputs, structure, captures


def _results(tree: Any) -> tuple[list[Tensor], Any]:
    leaves, layout = flatten(tree)
    return [own_handle(leaf) for leaf in leaves], layout


def custom_gradient(f: Function) -> Function:
    """Decorate a function that returns `(result, rule)`, where `rule(upstream)` gives its arguments' gradients.

    Positional arguments arrive as Tensors; keyword arguments and a method's `self` are not differentiated. A tuple of
    results gives the rule one upstream gradient each. If `f` reads trainable Variables, the rule also takes
    `variables=`, and returns `(gradients of the arguments, gradients of the variables)`.
    """
    name = name_of(f)

    @functools.wraps(f, updated=())
    def decorated(*args: Any, **kwargs: Any) -> Any:
        instance, args = _instance(args)
        returned, inputs, structure, captures = _run_body(functools.partial(f, *instance), args, kwargs)
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{name} has a custom gradient, so it must return a pair (result, rule)")
        (results, layout), user_rule = _results(returned[0]), returned[1]
        variables = [x for x in captures.variables.values() if x.trainable] if _takes_variables(user_rule) else []
        if not variables and any(x.trainable and current().tracks(value_of(x)) for x in captures.variables.values()):
            raise _needs_variables(name)
        values: Any = [value_of(captures.variables.pop(id(variable))) for variable in variables]

        def linear(cotangents: Sequence[Tensor], extras: Any) -> Gradients:
            upstream = layout.unflatten([ops.alias(g) for g in cotangents])
            upstream = upstream if isinstance(upstream, tuple | list) else (upstream,)
            if not variables:
                return of_arguments(user_rule(*upstream, **_no_variables(user_rule)))
            answer = user_rule(*upstream, variables=list(variables))
            if not (isinstance(answer, tuple | list) and len(answer) == 2):
                raise _needs_variables(name)
            return [
                *of_arguments(answer[0]),
                *_checked(name, answer[1], optree.tree_structure(values), values, "variable gradient"),
            ]

        def of_arguments(answer: Any) -> Gradients:
            if len(args) == 1 and not _is_singleton(answer, structure.child(0)):
                answer = (answer,)
            return _checked(name, answer, structure, inputs, "gradient")

        rule = CustomRule(name, linear, forward=False, results=len(results), inputs=len(inputs) + len(values))
        return layout.unflatten(attach(f, rule, results, [*inputs, *values], captures))

    return decorated


def _is_singleton(answer: Any, argument: Any) -> bool:
    """Whether a rule wrapped the gradient of its only argument in a list."""
    if not (isinstance(answer, tuple | list) and len(answer) == 1):
        return False
    try:
        _leaves_like(argument, answer[0])
    except (ValueError, TypeError):
        return False
    return True


def _takes_variables(rule: Function) -> bool:
    return any(p.name == "variables" or p.kind is p.VAR_KEYWORD for p in signature_of(rule).parameters.values())


def _no_variables(rule: Function) -> dict[str, Any]:
    parameter = signature_of(rule).parameters.get("variables")
    return {"variables": []} if parameter and parameter.default is parameter.empty else {}


def _needs_variables(name: str) -> GradientError:
    return GradientError(
        f"{name} reads trainable Variables, so its rule must take `variables=` and return a pair: "
        "the gradients of the arguments, and a list of those of the variables"
    )


class custom_jvp:
    """Decorate a function, then give its rule to `defjvp`: `rule(primals, tangents) -> (result, tangent)`.

    The rule must be linear in the tangents. Reverse mode uses its transpose.
    """

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._rule = f, None

    def defjvp(self, rule: Any) -> Any:
        """Set the rule, and return it, so that this works as a decorator."""
        self._rule = rule
        return rule

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = name_of(self._f)
        instance, args = _instance(args)
        returned, inputs, structure, captures = _run_body(functools.partial(self._f, *instance), args, kwargs)
        results, layout = _results(returned)

        def linear(tangents: Sequence[Tensor], extras: Any) -> Gradients:
            if self._rule is None:
                raise GradientError(f"{name} has no rule yet. Give it one with @{name}.defjvp.")
            primals = structure.unflatten([snapshot(x) for x in inputs])
            given = [ops.weaken(t) if x.spec.weak else ops.alias(t) for t, x in zip(tangents, inputs)]
            answer = self._rule(*instance, primals, structure.unflatten(given), **kwargs)
            if not (isinstance(answer, tuple | list) and len(answer) == 2):
                raise GradientError(f"the rule of {name} must return a pair (result, tangent)")
            return _checked(name, answer[1], layout, results, "tangent")

        rule = CustomRule(name, linear, forward=True, results=len(results), inputs=len(inputs))
        return layout.unflatten(attach(self._f, rule, results, inputs, captures))
