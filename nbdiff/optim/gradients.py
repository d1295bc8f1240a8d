"""Gradients on their way to an update: checked, with repeated rows summed, and measured."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbdiff.autodiff.slices import IndexedSlices
from nbdiff.core.aliasing import consume
from nbdiff.core.errors import GradientError, warn
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT32, FLOAT64
from nbdiff.core.tensor import Tensor, literal, operand
from nbdiff.core.variable import Variable, label_of
from nbdiff.kernels.toolkit.rule_helpers import by_parts, cast, zeros
from nbdiff.transforms.update import InPlace

_HUGE, _SHRINK = 2.0**450, 2.0**-600  # an element above the first is multiplied by the second before it is squared


class SparseGradient:
    """A sparse gradient. `summed` has each row's total at its first occurrence, and zeros at its repeats."""

    def __init__(self, slices: IndexedSlices) -> None:
        self.indices = slices.indices
        self.first, _ = ops.first_occurrence(self.indices, rows=slices.shape[0])
        self.summed = ops.scatter_add(zeros(slices.values.spec), slices.values, self.first, axis=0)

    def values(self) -> Tensor:
        """The total at every occurrence, so that all writes to one row agree."""
        return ops.gather(self.summed, self.first, axis=0)

    def read(self, table: Tensor) -> Tensor:
        return ops.gather(table, self.indices, axis=0)

    def write(self, table: Variable, values: Tensor) -> None:
        table.assign(consume(ops.scatter_set, table, values, self.indices, axis=0))


Pair = tuple[Tensor | SparseGradient, Variable]


def elements(gradient: Tensor | SparseGradient) -> Tensor:
    """An array with the gradient's norm."""
    return gradient.summed if isinstance(gradient, SparseGradient) else gradient


def as_loss_function(loss_fn: Any) -> Callable[[], Tensor]:
    if not callable(loss_fn):
        raise TypeError(f"minimize takes a function that computes the loss, not a {type(loss_fn).__name__}")
    return loss_fn


def as_variables(variables: Any) -> list[Variable]:
    """One Variable, or an iterable or a mapping of them, as a list."""
    if isinstance(variables, Tensor) or not isinstance(variables, Iterable):
        variables = [variables]
    found = list(variables.values() if isinstance(variables, Mapping) else variables)
    for variable in found:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"an optimizer updates Variables, such as a module's `trainable_variables`, "
                f"not a {type(variable).__name__}"
            )
    return found


def warn_of_frozen(variables: Iterable[Variable]) -> None:
    if frozen := [x for x in variables if not x.trainable]:
        others = f" and {len(frozen) - 1} more" * (len(frozen) > 1)
        warn(
            f"minimize updates all that it is given, and that includes {label_of(frozen[0])} of shape "
            f"{frozen[0].shape}{others}, frozen or not trainable. Read `trainable_variables` after you freeze a layer."
        )


def checked(pairs: Iterable[tuple[Any, Variable]]) -> list[Pair]:
    """The pairs that have a gradient. Whatever is wrong with any pair raises here, before an update."""
    found: list[Pair] = []
    seen: set[int] = set()
    for gradient, variable in pairs:
        if not isinstance(variable, Variable):
            raise TypeError(f"expected (gradient, Variable) pairs, but got a {type(variable).__name__} to update")
        if id(variable) in seen:
            raise ValueError(f"{label_of(variable)} is listed twice. List it once, with the sum of its gradients.")
        seen.add(id(variable))
        if type(gradient) is not Tensor or gradient.spec is not variable.spec or not gradient.spec.has_derivative:
            if gradient is None:
                continue
            gradient = converted(gradient, variable, label_of(variable))
        found.append((gradient, variable))
    if not seen:
        raise ValueError("got no variables to update. An iterator such as zip() can be used only once.")
    if not found:
        raise GradientError("every gradient is None. `tape.explain(loss, variable)` says why.")
    return found


def check_shape(gradient: Tensor | IndexedSlices, weight: Tensor, label: str) -> None:
    if gradient.shape != weight.shape:
        raise ValueError(f"a gradient of shape {gradient.shape} does not fit {label} of shape {weight.shape}")


def converted(gradient: Any, weight: Tensor, label: str) -> Tensor | SparseGradient:
    if not weight.spec.has_derivative:
        raise TypeError(f"cannot apply a gradient to {label} of dtype {weight.dtype}")
    if not isinstance(gradient, IndexedSlices):
        gradient = operand(gradient, borrow=True)
    check_shape(gradient, weight, label)
    if gradient.dtype.kind == "c" and not weight.spec.is_complex:
        raise TypeError(f"cannot apply a complex gradient to {label} of dtype {weight.dtype}")
    return SparseGradient(gradient) if isinstance(gradient, IndexedSlices) else gradient


@InPlace
def _add_squares(x: Tensor, ordinary: Tensor, huge: Tensor) -> tuple[Tensor, Tensor]:
    def total(terms: Tensor) -> Tensor:
        return ops.sum(ops.square(terms), axes=tuple(range(x.ndim)), keepdims=False)

    wide = cast(abs(x) if x.spec.is_complex else x, FLOAT64)
    if x.dtype == FLOAT32:  # its squares are far from the limits of float64
        return ordinary + total(wide), huge
    is_huge = ops.absolute(wide) > _HUGE
    return ordinary + total(ops.where(is_huge, 0, wide)), huge + total(ops.where(is_huge, wide, 0) * _SHRINK)


def squares(arrays: Iterable[Tensor]) -> Sequence[Tensor]:
    """The sum of the squares of all elements, in two parts so that it cannot overflow."""
    sums: Sequence[Tensor] = literal(0.0), literal(0.0)
    for array in arrays:
        sums = _add_squares((), (array, *sums))
    return sums


@InPlace
def norm(*values: Tensor) -> Sequence[Tensor]:
    """From the `squares`, which come last."""
    *_, ordinary, huge = values
    return [ops.where(huge > 0, ops.sqrt(huge + ordinary * _SHRINK * _SHRINK) / _SHRINK, ops.sqrt(ordinary + huge))]


def over_norm(length: Tensor, ordinary: Tensor, huge: Tensor) -> Tensor:
    """`length / norm`, given the `squares`."""
    shrunk = length * _SHRINK / ops.sqrt(huge + ordinary * _SHRINK * _SHRINK)
    return ops.where(huge > 0, shrunk, length / ops.sqrt(ordinary))


def scaled(x: Tensor, factor: Tensor) -> Tensor:
    """A product in float64, since the factor may be out of float32's range."""
    return by_parts(lambda part: cast(cast(part, FLOAT64) * factor, part.dtype), x)
