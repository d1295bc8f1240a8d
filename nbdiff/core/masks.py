"""Lists with None in their gaps, and the masks that say where."""

from collections.abc import Iterable, Sequence
from typing import Any

from nbdiff.core.op import Gradients, Mask
from nbdiff.core.tensor import Tensor


def mask_of(values: Sequence[object]) -> Mask:
    return tuple(value is not None for value in values)


def present(values: Gradients) -> list[Tensor]:
    return [value for value in values if value is not None]


def spread(mask: Iterable[object], values: Iterable[Any]) -> list[Any]:
    """The inverse of `itertools.compress`, with None in the gaps."""
    remaining = iter(values)
    return [next(remaining) if wanted else None for wanted in mask]
