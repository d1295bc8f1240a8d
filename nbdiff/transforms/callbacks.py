"""The ways out of compiled code: calling Python, printing, and asserting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.errors import name_of
from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import BOOL, Spec, make_spec, supported
from nbdiff.core.tensor import Tensor, TensorLike, operand, to_array
from nbdiff.core.variable import Variable
from nbdiff.kernels.on_demand.callback import call_python
from nbdiff.kernels.toolkit.rule_helpers import cast
from nbdiff.transforms.control_flow.functions import cond
from nbdiff.transforms.structures import flatten
from nbdiff.transforms.wrappers import Function


def _taken_apart(tree: object) -> tuple[list[Tensor], Callable[[Sequence[np.ndarray]], Any]]:
    """The tensors in a tree, and a function that builds it again with arrays in their place."""
    leaves, structure = flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors = [operand(leaves[i]) for i in places]
    others, is_weak = [None if isinstance(x, Tensor) else x for x in leaves], [x.spec.weak for x in tensors]

    def rebuilt(arrays: Sequence[np.ndarray]) -> Any:
        filled = list(others)
        for place, array, weak in zip(places, arrays, is_weak):
            filled[place] = array.item() if weak else array[()]
        return structure.unflatten(filled)

    return tensors, rebuilt


def _spec_like(leaf: Any) -> Spec:
    like = leaf if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else np.asarray(leaf)
    return make_spec(tuple(like.shape), supported(like.dtype))


def pure_callback(f: Function, result_like: Any, *args: Any) -> Any:
    """`f(*args)` on NumPy arrays, even from compiled code. The results have the shapes and dtypes of `result_like`.

    A call may be left out or repeated. `vmap` calls `f` for each example. For derivatives, wrap this in
    `custom_gradient` or `custom_jvp`.
    """
    (like, layout), (tensors, rebuilt), name = flatten(result_like), _taken_apart(args), name_of(f)
    specs = list(map(_spec_like, like))

    def on_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
        returned = f(*rebuilt(arrays))
        try:
            results = list(map(to_array, layout.flatten_up_to(returned)))
        except ValueError as error:
            raise TypeError(f"{name} must return the structure of result_like: {error}") from None
        for x, spec in zip(results, specs):
            if x.shape != spec.shape or not np.can_cast(x.dtype, spec.dtype, "same_kind"):
                raise TypeError(f"{name} returned {x.dtype}{list(x.shape)} where result_like has {spec}")
        return results

    return layout.unflatten(call_python(f"pure_callback({name})", on_arrays, specs, *tensors))


def _in_order(effect: Callable[[Tensor], Tensor]) -> None:
    """Run a function from a token to the next one. A trace threads the token as it does any Variable."""
    if (tracer := current().tracer) is None:
        effect(operand(np.int64(0)))
        return
    if tracer.outside.effects is None:
        with under(EAGER):
            tracer.outside.effects = Variable(0, trainable=False)
    tracer.outside.effects.assign(effect(operand(tracer.outside.effects)))


def debug_print(format: str, *args: Any, **kwargs: Any) -> None:
    """Print `format.format(*args, **kwargs)` with the values of tensors, each time that the code runs."""
    tensors, rebuilt = _taken_apart((args, kwargs))

    def show(token: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        positional, named = rebuilt(arrays)
        print(format.format(*positional, **named), flush=True)
        return [token]

    _in_order(lambda token: call_python("debug_print", show, [token.spec], token, *tensors)[0])


def debug_assert(condition: TensorLike, message: str) -> None:
    """Raise `AssertionError(message)` unless every element of the condition holds, each time that the code runs."""
    holds = cast(operand(condition), BOOL).all()

    def fail(token: np.ndarray) -> list[np.ndarray]:
        raise AssertionError(message)

    _in_order(lambda token: cond(holds, ops.alias, lambda x: call_python("debug_assert", fail, [x.spec], x)[0], token))
