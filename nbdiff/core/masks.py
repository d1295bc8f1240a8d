"""Flat lists of values: their parts, their gaps, and the masks that say where those are."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from nbdiff.core.op import Mask

T = TypeVar("T")


def mask_of(values: Sequence[object]) -> Mask:
    return tuple(value is not None for value in values)


def present(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def spread(mask: Iterable[object], values: Iterable[T]) -> list[T | None]:
    """The inverse of `itertools.compress`, with None in the gaps."""
    remaining = iter(values)
    return [next(remaining) if wanted else None for wanted in mask]


def split(values: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive parts of the given lengths, and then the rest."""
    bounds = [0, *itertools.accumulate(counts), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]
