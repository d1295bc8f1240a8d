"""Calling a module with other values in place of its Variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nbdiff.core.aliasing import viewed_variable
from nbdiff.core.errors import name_of, warn
from nbdiff.core.op import ops
from nbdiff.core.recorder import Recorder
from nbdiff.core.tensor import Tensor, TensorLike, snapshot
from nbdiff.core.variable import Variable, assignable
from nbdiff.nn.module import named_variables
from nbdiff.transforms.structures import flatten


class _Substitution(Recorder):
    """Answers the reads and takes the writes of some Variables. The module itself is never changed."""

    def __init__(self, values: dict[Variable, Tensor]) -> None:
        self.values, self.assigned = values, set[Variable]()
        # An update in place goes by whether anything else holds the Variable's array, and would overwrite the value.
        self._held = [snapshot(x) for x, value in values.items() if value is not x]

    def read(self, variable: Variable) -> Tensor:
        value = self.values.get(variable, variable)
        return self.parent.read(value) if isinstance(value, Variable) else snapshot(value)

    def write(self, variable: Variable, value: Tensor) -> Tensor:
        if isinstance(target := self.values.get(variable, variable), Variable):
            return self.parent.write(target, value)
        self.values[variable] = ops.stop_gradient(value)
        self.assigned.add(variable)
        return self.values[variable]


def _stand_in(path: str, variable: Variable, given: TensorLike) -> Tensor:
    is_alike = isinstance(given, Variable) and given.dtype == variable.dtype
    value = given if isinstance(given, Variable) and is_alike else assignable(variable, given)
    if value.shape != variable.shape:
        raise ValueError(f"{path!r} has shape {variable.shape}, but was given a value of shape {value.shape}")
    return value


def _by_value(result: object) -> object:
    """A Variable in the result, or a view of one, would show the module's own value afterwards."""
    leaves, structure = flatten(result)
    is_live = [isinstance(x, Variable) or viewed_variable(x) is not None for x in leaves]
    if not any(is_live):
        return result
    return structure.unflatten([ops.alias(x) if live else x for x, live in zip(leaves, is_live)])


def functional_call(
    module: Callable[..., Any],
    variables: Mapping[str, TensorLike],
    /,
    *args: Any,
    return_variables: bool = False,
    **kwargs: Any,
) -> Any:
    """`module(*args, **kwargs)`, with these values in place of its Variables of those paths. A method works too.

    The other Variables are read and assigned as usual. With `return_variables`, the result is paired with `variables`
    as the call has left them, which gives new running statistics.
    """
    if not isinstance(variables, Mapping):
        raise TypeError(f"`variables` maps paths to arrays, as named_variables() does, and is no {name_of(variables)}")
    named = named_variables(module)
    if unknown := [path for path in variables if path not in named]:
        raise ValueError(f"{name_of(module)} has no Variable at {unknown[:5]}. Its first are {list(named)[:5]}.")
    with _Substitution({named[path]: _stand_in(path, named[path], x) for path, x in variables.items()}) as substitution:
        result = _by_value(module(*args, **kwargs))
        if return_variables:
            return result, {path: ops.alias(named[path]) for path in variables}
    if lost := [path for path in variables if named[path] in substitution.assigned]:
        warn(f"functional_call drops what was assigned to {lost}. Leave those out, or pass return_variables=True.")
    return result
