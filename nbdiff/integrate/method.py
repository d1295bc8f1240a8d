"""What a method of integration is given, and what one of its steps gives back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor

# The first array has a row for the solution and one for each of its derivatives, or for their adjoints. The others
# are plain integrals, on which nothing depends.
Arrays = list[Tensor]
ShiftedSolver = Callable[[Tensor], Callable[[Tensor], Tensor]]  # shift -> rows -> solutions by `shift * I - J`


class Field(NamedTuple):
    """An ODE with its tolerances."""

    slope: Callable[[Tensor, Tensor], Arrays]  # from the time and the first array
    jacobian: Callable[[Tensor, Tensor], ShiftedSolver]  # the same, for one row of it
    rtol: Tensor
    atol: Arrays
    eps: float  # the precision in which the user's function computes

    def scales(self, before: Arrays, after: Arrays) -> Arrays:
        """What counts as an error of 1. No element is held to less than the rounding of the largest beside it."""
        sizes = [ops.maximum(abs(a), abs(b)) for a, b in zip(before, after)]
        floors = [self.eps * x.max(-1, keepdims=True) if x.ndim else 0.0 for x in sizes]
        return [atol + self.rtol * x + floor + 1e-300 for atol, x, floor in zip(self.atol, sizes, floors)]


def size_of(errors: Arrays, scales: Arrays) -> Tensor:
    """The root mean square of each row, or array, and then the worst of these."""
    squares = [ops.square(error / scale) for error, scale in zip(errors, scales)]
    return ops.sqrt(reduce(ops.maximum, [squares[0].mean(-1).max(), *(x.mean() for x in squares[1:] if x.size)]))


def combined(weights: Iterable[float], terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, (float(w) * x for w, x in zip(weights, terms) if w))


def polynomial(coefficients: Sequence[Tensor] | Tensor, x: Tensor | float) -> Tensor:
    """They ascend from the constant term."""
    return reduce(lambda total, c: total * x + c, list(coefficients)[::-1])


class Step(NamedTuple):
    arrays: Arrays
    memory: Arrays  # what the next step can use again
    error: Tensor  # the step is good if this is at most 1
    coefficients: Arrays  # of the first array, as a polynomial in the share of the step


class Method(Protocol):
    order: int  # of the error estimate
    degree: int  # of the polynomial

    def start(self, field: Field, t: Tensor, arrays: Arrays) -> Arrays:
        """The memory for a first step."""

    def step(self, field: Field, t: Tensor, h: Tensor, arrays: Arrays, memory: Arrays, interpolates: bool) -> Step:
        """One attempt of length `h`. With `interpolates`, the error estimate must hold inside the step too."""


class Piece(NamedTuple):
    """The solution over one step."""

    start: Tensor
    end: Tensor
    coefficients: Sequence[Tensor] | Tensor

    def at(self, t: Tensor) -> Tensor:
        return polynomial(self.coefficients, (t - self.start) / (self.end - self.start))
