"""The cubic spline through points."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple, Self

from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, move_axis
from nbdiff.linalg.structured import solve_banded
from nbdiff.ops.arguments import doubled, one_axis, tensor
from nbdiff.ops.assembly import pad
from nbdiff.ops.calculus import cumulative_sum, diff
from nbdiff.ops.creation import arange, asarray, zeros
from nbdiff.ops.searching import searchsorted
from nbdiff.ops.shapes import concatenate, moveaxis, stack

End = str | tuple[int, TensorLike]
_NAMED: dict[str, End] = {"clamped": (1, 0.0), "natural": (2, 0.0), "not-a-knot": "not-a-knot"}


class _Equation(NamedTuple):
    """For the slopes at an end and at its neighbour."""

    own: TensorLike
    other: TensorLike
    right: Tensor


def _at_end(end: End, steps: Tensor, chords: Tensor, sign: int, is_parabola: bool) -> _Equation:
    """The steps and the slopes of the chords are counted from that end. `sign` is the direction into the spline."""
    if isinstance(end, str) and end not in _NAMED:
        raise ValueError(f'an end of a spline is one of {list(_NAMED)} or (order, value), or both are "periodic"')
    if not isinstance(end := _NAMED[end] if isinstance(end, str) else end, str):
        order, value = end[0], broadcast(tensor(end[1]).ravel(), chords.shape[1:])
        if order not in (1, 2):
            raise ValueError(f"the derivative at an end of a spline must have order 1 or 2, not {order}")
        return (
            _Equation(1.0, 0.0, value)
            if order == 1
            else _Equation(2.0, 1.0, 3 * chords[0] - sign * value * steps[0] / 2)
        )
    if len(steps) == 1:
        return _Equation(1.0, 0.0, chords[0])
    if is_parabola:
        return _Equation(1.0, 1.0, 2 * chords[0])
    near, far = steps[0], steps[1]
    return _Equation(far, near + far, ((3 * near + 2 * far) * far * chords[0] + near**2 * chords[1]) / (near + far))


def _slopes(steps: Tensor, chords: Tensor, ends: tuple[End, End]) -> Tensor:
    is_parabola = len(steps) == 2 and all(isinstance(end, str) and end == "not-a-knot" for end in ends)
    first, last = (_at_end(end, steps[::way], chords[::way], way, is_parabola) for end, way in zip(ends, (1, -1)))
    before, after = steps[:-1], steps[1:]
    diagonals = (
        [[0.0, first.other], before],
        [[first.own], 2 * (before + after), [last.own]],
        [after, [last.other, 0.0]],
    )
    inner = 3 * (after[:, None] * chords[:-1] + before[:, None] * chords[1:])
    right = concatenate([first.right[None], inner, last.right[None]])
    return solve_banded((1, 1), stack([concatenate(parts) for parts in diagonals]), right)


def _periodic_slopes(steps: Tensor, chords: Tensor) -> Tensor:
    """The slopes are linear in the one at both ends. That is chosen so that the curvatures there agree."""
    level = _slopes(steps, chords, ((1, 0.0), (1, 0.0)))
    tilt = _slopes(steps, zeros((len(steps), 1)), ((1, 1.0), (1, 1.0)))
    jump = lambda slopes: steps[0] * (slopes[-2] + 2 * slopes[-1]) + steps[-1] * (2 * slopes[0] + slopes[1])
    return level + tilt * ((3 * (steps[0] * chords[-1] + steps[-1] * chords[0]) - jump(level)) / jump(tilt))


class CubicSpline:
    """The curve through `(x, y)` that is cubic between the points and has two continuous derivatives.

    `bc_type` is "not-a-knot", "natural", "clamped", "periodic", or a pair of names or of `(order, value)`.
    As in SciPy, `c[k, i]` is the coefficient of `(t - x[i])**(3 - k)`.
    """

    def __init__(
        self,
        x: TensorLike,
        y: TensorLike,
        axis: int = 0,
        bc_type: str | tuple[End, End] = "not-a-knot",
        extrapolate: bool | str | None = None,
    ) -> None:
        x, y = cast(tensor(x), FLOAT64), asarray(y, doubled(y))
        self.axis = one_axis(axis, y.ndim)
        if x.ndim != 1 or len(x) < 2 or len(x) != y.shape[self.axis]:
            raise ValueError(f"a spline needs 2 or more points, each with a value, not shapes {x.shape} and {y.shape}")
        self.x, y = required(x, (diff(x) > 0).all(), "`x` must increase strictly"), move_axis(y, self.axis, 0)
        values, steps = y.reshape(len(x), math.prod(y.shape[1:])), diff(self.x)
        ends = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
        is_periodic = all(isinstance(end, str) and end == "periodic" for end in ends)
        if is_periodic:
            is_closed = (abs(values[0] - values[-1]) <= 1e-15 * (1 + abs(values[-1]))).all()
            steps = required(steps, is_closed, "a periodic spline needs equal values at both ends")
        widths = steps[:, None]
        chords = diff(values, axis=0) / widths
        slopes = _periodic_slopes(steps, chords) if is_periodic else _slopes(steps, chords, ends)
        bend = (slopes[:-1] + slopes[1:] - 2 * chords) / widths
        rows = bend / widths, (chords - slopes[:-1]) / widths - bend, slopes[:-1], values[:-1]
        self.c = stack(rows).reshape(4, len(steps), *y.shape[1:])
        self.extrapolate = ("periodic" if is_periodic else True) if extrapolate is None else extrapolate

    def __call__(self, x: TensorLike, nu: int = 0, extrapolate: bool | str | None = None) -> Tensor:
        """The values at some points, or those of derivative `nu`."""
        x, knots, c = cast(tensor(x), FLOAT64), self.x, self.derivative(nu).c
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        piece = (searchsorted(knots, x, "right") - 1).clip(0, len(knots) - 2)
        offset = x - knots[piece]
        offset = offset if extrapolate else ops.where((x < knots[0]) | (x > knots[-1]), math.nan, offset)
        result = _horner(c.take(piece, 1), offset)
        return moveaxis(result, range(x.ndim), range(self.axis, self.axis + x.ndim))

    def _with(self, c: Tensor) -> Self:
        other = copy.copy(self)
        other.c = c
        return other

    def _powers(self) -> Tensor:
        return (len(self.c) - 1 - arange(len(self.c))).reshape(-1, *[1] * (self.c.ndim - 1))

    def derivative(self, nu: int = 1) -> Self:
        """The spline's derivative, which is called in the same way."""
        if nu <= 0:
            return self.antiderivative(-nu) if nu else self
        return self._with((self.c * self._powers())[: max(1, len(self.c) - 1)]).derivative(nu - 1)

    def antiderivative(self, nu: int = 1) -> Self:
        """The integral from the first point. That of a periodic spline is not extended beyond the points."""
        if nu <= 0:
            return self.derivative(-nu)
        c = self.c / (self._powers() + 1)
        areas = _horner(pad(c, {0: (0, 1)}), diff(self.x))
        other = self._with(concatenate([c, cumulative_sum(areas, axis=0, include_initial=True)[None, :-1]]))
        other.extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return other.antiderivative(nu - 1)

    def integrate(self, a: TensorLike, b: TensorLike, extrapolate: bool | str | None = None) -> Tensor:
        """The integral between two points."""
        extrapolate, integral = self.extrapolate if extrapolate is None else extrapolate, self.antiderivative()
        found = integral(b, extrapolate=extrapolate) - integral(a, extrapolate=extrapolate)
        if extrapolate != "periodic":
            return found
        first, last = self.x[0], self.x[-1]
        return found + ((b - first) // (last - first) - (a - first) // (last - first)) * integral(last)


def _horner(coefficients: Tensor, offset: Tensor) -> Tensor:
    offset = offset[(..., *[None] * (coefficients.ndim - 1 - offset.ndim))]
    result = ops.where(ops.isnan(offset), math.nan, coefficients[0])
    for row in coefficients[1:]:
        result = result * offset + row
    return result
