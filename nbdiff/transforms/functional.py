"""Derivatives of functions. They return zeros, never None, and work on handles of their own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

from nbdiff.autodiff import explain
from nbdiff.autodiff.recording import Recording
from nbdiff.autodiff.tangents import Tangents
from nbdiff.core.errors import name_of, warn
from nbdiff.core.foreign import warn_of_lost_meaning
from nbdiff.core.op import Gradients
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor, snapshot
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import conj, unit, zeros
from nbdiff.ops.creation import asarray
from nbdiff.transforms import jacobians
from nbdiff.transforms.structures import LEAF, flatten, tree_map
from nbdiff.transforms.trees import own_handle, vectors_for
from nbdiff.transforms.wrappers import Function, as_function, transform

Argnums = int | Sequence[int]


def _own(leaf: Any) -> Tensor:
    """An argument to differentiate by. A Variable is taken by reference."""
    if type(leaf) is Tensor and current() is EAGER:
        value = Tensor(leaf.payload, leaf.spec)
    elif hasattr(leaf, "trainable_variables"):
        raise TypeError("to differentiate by a module, pass its trainable_variables or use nd.implicit_value_and_grad")
    else:
        warn_of_lost_meaning(leaf)
        value = leaf if isinstance(leaf, Variable) else asarray(leaf)
    if not value.spec.has_derivative:
        raise TypeError(f"cannot differentiate by an argument of dtype {value.dtype}. Pass floats, such as 2.0 for 2.")
    return value


def _owned(tree: Any) -> tuple[list[Tensor], Any]:
    if isinstance(tree, Tensor):
        return [_own(tree)], LEAF
    leaves, structure = flatten(tree)
    return [_own(leaf) for leaf in leaves], structure


def _of_chosen(f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any) -> tuple[Function, Any]:
    """`f` as a function of one tree that holds the chosen arguments, and that tree."""
    if argnums == 0 and args:
        return lambda chosen: f(chosen, *args[1:], **kwargs), args[0]
    is_single = isinstance(argnums, Integral)
    positions: Any = [argnums] if is_single else argnums
    if len({i % len(args) for i in positions if -len(args) <= i < len(args)}) < len(positions):
        raise TypeError(f"argnums={argnums} does not fit the {len(args)} positional arguments given to {name_of(f)}")

    def of_chosen(chosen: Any) -> Any:
        given = list(args)
        for position, value in zip(positions, [chosen] if is_single else chosen):
            given[position] = value
        return f(*given, **kwargs)

    return of_chosen, args[positions[0]] if is_single else tuple(args[i] for i in positions)


def _split_aux(f: Function, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux=True, {name_of(f)} must return a pair (value, aux)")
    return result if has_aux else (result, None)


def _scalar(f: Function, value: Any, holomorphic: bool = False) -> Tensor:
    if value is None or isinstance(value, (tuple, list, dict)):
        raise TypeError(
            f"{name_of(f)} must return a scalar, not {type(value).__name__}. For extra results, use has_aux=True."
        )
    value = own_handle(value)
    if value.spec.shape or not value.spec.has_derivative:
        raise TypeError(
            f"{name_of(f)} must return a floating-point scalar, not {value.spec}. Sum it, or use nd.jacobian."
        )
    if value.spec.is_complex and not holomorphic:
        raise TypeError(f"{name_of(f)} returns a complex number. Return a real loss, or pass holomorphic=True.")
    return value


def _with_zeros(
    f: Function, tape: Recording, targets: Sequence[Tensor], sources: Sequence[Tensor], found: Gradients
) -> list[Tensor]:
    if (tape.exits or tape.assignments) and all(g is None for g in found):
        reason = explain.cause(tape, targets, [serial for source in sources for serial in tape.serials_of(source)])
        if reason in (explain.ASSIGNED, explain.EXITED):
            warn(f"the derivative of {name_of(f)} is zero, because {reason}")
    return [zeros(x.spec) if g is None else g for x, g in zip(sources, found)]


def _gradients(f: Function, tape: Recording, value: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    tape.begin_answer(sources)
    found = tape.backward([value], [unit(value.spec)], sources, release=True, sparse=True)
    return _with_zeros(f, tape, [value], sources, found)


def _check_holomorphic(f: Function, values: Sequence[Tensor]) -> None:
    if not all(x.spec.is_complex for x in values):
        raise TypeError(f"with holomorphic=True, the arguments and results of {name_of(f)} must be complex")


def _value_and_grad(
    f: Function, argnums: Argnums, has_aux: bool, holomorphic: bool, /, *args: Any, **kwargs: Any
) -> Any:
    of_chosen, chosen = _of_chosen(f, argnums, args, kwargs)
    sources, structure = _owned(chosen)
    with Recording(sources) as tape:
        value, aux = _split_aux(f, of_chosen(structure.unflatten(sources)), has_aux)
        value = _scalar(f, value, holomorphic)
    gradients = _gradients(f, tape, value, sources)
    if holomorphic:
        _check_holomorphic(f, [*sources, value])
        gradients = [conj(asarray(g)) for g in gradients]
    return (value, aux) if has_aux else value, structure.unflatten(gradients)


@transform
def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """A function that returns `(f(...), gradient)`, or `((value, aux), gradient)` with `has_aux`."""
    return partial(_value_and_grad, f, argnums, has_aux, holomorphic)


@transform
def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """A function that returns the gradient of the scalar `f(...)`, or `(gradient, aux)` with `has_aux`.

    By a complex argument, that is `df/dre + 1j * df/dim`. With `holomorphic`, `f` is complex and it is `df/dz`.
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = _value_and_grad(f, argnums, has_aux, holomorphic, *args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


@transform
def implicit_value_and_grad(f: Function) -> Function:
    """A function that returns `f(...)` and a `(gradient, variable)` pair for each trainable Variable that it read."""

    def both(*args: Any, **kwargs: Any) -> Any:
        with Recording(watches_reads=True) as tape:
            value = _scalar(f, f(*args, **kwargs))
        variables = tape.variables()
        return value, list(zip(_gradients(f, tape, value, variables), variables))

    return both


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`(f(*primals), pullback)`, and `aux` with `has_aux`. `pullback(cotangent)` gives one gradient per primal."""
    sources, structure = _owned(primals)
    with Recording(sources, persistent=True) as tape:
        result, aux = _split_aux(f, as_function(f)(*structure.unflatten(sources)), has_aux)
        leaves, layout = flatten(result := tree_map(asarray, result))
        targets = [snapshot(leaf) for leaf in leaves]

    def pullback(cotangent: Any) -> Any:
        seeds = vectors_for(layout, cotangent, [x.spec for x in targets], "cotangent")
        tape.begin_answer(sources)
        return structure.unflatten(_with_zeros(f, tape, targets, sources, tape.backward(targets, seeds, sources)))

    return (result, pullback, aux) if has_aux else (result, pullback)


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`(f(*primals), tangent)`, and `aux` with `has_aux`: the derivative along `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes its primals and tangents as tuples, with one entry per argument")
    sources, structure = _owned(tuple(primals))
    vectors = vectors_for(structure, tuple(tangents), [x.spec for x in sources], "tangent")
    with Tangents(sources, vectors) as carried:
        result, aux = _split_aux(f, as_function(f)(*structure.unflatten(sources)), has_aux)
        outs, layout = flatten(result := tree_map(own_handle, result))
    found = [carried.of(out) for out in outs]
    if carried.cut and all(t is None for t in found):
        warn(f"the derivative of {name_of(f)} is zero, because {carried.cut}")
    tangent = layout.unflatten([zeros(out.spec) if t is None else t for out, t in zip(outs, found)])
    return (result, tangent, aux) if has_aux else (result, tangent)


@transform
def hvp(f: Function) -> Function:
    """A function `(x, v, *args)` that multiplies the Hessian of `f` at `x` by `v`, in forward over reverse mode."""
    gradient = grad(f)
    return lambda x, v, *args, **kwargs: jvp(lambda x: gradient(x, *args, **kwargs), (x,), (v,))[1]


@transform
def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """A function that returns, for each result and argument, a block of shape `result.shape + argument.shape`.

    It works in reverse mode if the results have fewer elements than the arguments, and otherwise in forward mode.
    A block whose result and argument are both complex needs `holomorphic`.
    """

    def blocks(*args: Any, **kwargs: Any) -> Any:
        of_chosen, chosen = _of_chosen(f, argnums, args, kwargs)
        result, pullback, *aux = vjp(of_chosen, chosen, has_aux=has_aux)
        (outs, layout), (sources, structure) = flatten(result), _owned(chosen)
        if holomorphic:
            _check_holomorphic(f, [*sources, *outs])

        def pull(seeds: Gradients) -> Gradients:
            return flatten(pullback(layout.unflatten(seeds)))[0]

        table = jacobians.table(pull, outs, sources, wants_zeros=True, holomorphic=holomorphic)
        found = layout.unflatten([structure.unflatten(row) for row in table])
        return (found, *aux) if has_aux else found

    return blocks


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False) -> Function:
    """A function that returns the second derivatives of `f`."""
    return jacobian(jacobian(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
