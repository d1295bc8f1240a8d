"""`r_` and `c_`, which join the arrays in their brackets."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.tensor import Tensor, TensorLike, operand
from nbdiff.kernels.toolkit.rule_helpers import common_dtype
from nbdiff.ops.creation import arange, array, linspace
from nbdiff.ops.shapes import concatenate, moveaxis


class _Layout(NamedTuple):
    axis: int
    ndmin: int = 1
    first: int = -1  # where the axes of an array with fewer start, or if negative, end


def _spanned(entry: slice | TensorLike) -> Tensor:
    if not isinstance(entry, slice):
        return operand(entry)
    start, step = 0 if entry.start is None else entry.start, 1 if entry.step is None else entry.step
    if isinstance(step, complex | np.complexfloating):
        return linspace(start, entry.stop, int(abs(complex(step))))
    return arange(start, entry.stop, step)


class Joiner:
    """As in NumPy, a slice stands for a range, and a leading string for "axis, ndmin, first axis"."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout

    def __getitem__(self, key: object) -> Tensor:
        entries: list[Any] = list(key) if isinstance(key, tuple) else [key]
        given = [int(word) for word in entries.pop(0).split(",")] if isinstance(entries[0], str) else []
        axis, ndmin, first = *given, *self._layout[len(given) :]
        parts, padded = list(map(_spanned, entries)), []
        for x in parts:
            start = first if first >= 0 else ndmin - x.ndim + first + 1
            wide = array(x, ndmin=max(ndmin, 1))
            padded.append(moveaxis(wide, range(-x.ndim, 0), range(start, start + x.ndim)) if x.ndim < ndmin else wide)
        return concatenate(padded, axis, dtype=common_dtype(*(x.spec for x in parts)))


r_, c_ = Joiner(_Layout(0)), Joiner(_Layout(-1, 2, 0))
