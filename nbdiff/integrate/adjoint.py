"""The gradient of a solution, from the adjoint ODE.

That runs backwards along the solution's polynomials, with steps and error control of its own. Differentiating the
solution's steps instead would be wrong where those are long and the derivative moves, as at an equilibrium.

Only the latest steps are held. Earlier ones are taken again from a stack of checkpoints, each half as far from the end
as the one below, so the memory is fixed and the time grows as n log n.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from nbdiff.autodiff.derived import or_zeros, pull_back
from nbdiff.core.op import Mask, ops
from nbdiff.core.spec import FLOAT64, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.integrate.jumps import jumps_within
from nbdiff.integrate.method import Arrays, Field, Piece, polynomial
from nbdiff.integrate.problem import Operands, Problem
from nbdiff.integrate.stepping import FINE, JUMPED, advanced, checked, first_length, started
from nbdiff.kernels.toolkit.rule_helpers import cast, zeros
from nbdiff.ops.shapes import stack
from nbdiff.transforms.control_flow.functions import while_loop
from nbdiff.tuning import ODE_CHECKPOINTS, RECORDED_STEP_BYTES, RECORDED_STEPS


class _Adjoint(NamedTuple):
    t: Tensor
    arrays: Arrays  # the cotangent of the rows, and the gradients so far
    length: Tensor
    output: Tensor  # the last one whose cotangent has not been added
    status: Tensor


class _Record(NamedTuple):
    """The latest steps, in a ring."""

    ends: Tensor
    coefficients: Tensor
    steps: Tensor  # so far


class _Round(NamedTuple):
    state: _Adjoint
    record: _Record
    marks: Tensor  # for each checkpoint: its time, the length of its next step, and the number of steps before it
    rows: Tensor  # the solution there
    top: Tensor
    remaining: Tensor  # about how many steps are yet to be reversed, or 0 before they have been counted


def _as_reals(x: Tensor) -> Tensor:
    return cast(stack([x.real, x.imag]) if x.spec.is_complex else x, FLOAT64)


class _Reversal:
    def __init__(self, problem: Problem, given: Operands, cotangents: Tensor, needed: Mask) -> None:
        self.problem, self.given, self.cotangents, self.needed = problem, given, cotangents, needed
        self.field, self.method = problem.field_of(given), problem.method
        self.forwards = ops.where(given.times[-1] < given.t0, -1.0, 1.0)
        # The error that `atol` allows in the loss is allowed in its change, when an input changes by its own size.
        in_loss = (abs(cotangents) * given.atol).max()
        self.atol = [
            in_loss / ops.maximum(abs(_as_reals(x)), 1) for x in (given.y0, *compress(given.parameters, needed))
        ]
        row_bytes = (self.method.degree + 1) * given.y0.spec.nbytes
        self.capacity = int(np.clip(RECORDED_STEP_BYTES // row_bytes, *RECORDED_STEPS))

    def _field(self, piece: Piece, origin: Tensor) -> Field:
        """Its time counts from `origin`, which leaves the digits for a stiff transient late in a long run."""
        problem, parameters, h = self.problem, self.given.parameters, piece.end - piece.start
        rows_at = lambda s: polynomial(piece.coefficients, (origin - piece.start + s) / h)

        def slope(s: Tensor, cotangent: Tensor) -> Arrays:
            inputs, chosen = [rows_at(s), *parameters], (True, *self.needed)
            _, found = pull_back(lambda x: problem.slope.replay([origin + s, *x]), inputs, chosen, [-cotangent])
            return list(map(_as_reals, or_zeros(found, [x.spec for x in inputs], chosen)))

        jacobian = lambda s, _: problem.jacobian(origin + s, rows_at(s)[0], parameters, adjoint=True)
        return Field(slope, jacobian, self.field.rtol, self.atol, problem.eps)

    def _with_outputs(self, state: _Adjoint) -> _Adjoint:
        """Add the cotangents of the outputs at the present time."""
        is_due = lambda x: (x[1] >= 0) & (self.forwards * (self.given.times[x[1]] - state.t) >= 0)
        total, output = while_loop(
            is_due, lambda x: (x[0] + self.cotangents[x[1]], x[1] - 1), (state.arrays[0], state.output)
        )
        return state._replace(arrays=[total, *state.arrays[1:]], output=output)

    def _back_through(self, record: _Record, state: _Adjoint, count: Tensor) -> _Adjoint:
        """Through the last `count` recorded steps, in stretches that end at each step's start and at each output."""

        def stretch(both: tuple[_Adjoint, Tensor]) -> tuple[_Adjoint, Tensor]:
            state, index = self._with_outputs(both[0]), both[1]
            ends, coefficients = (x[index % self.capacity] for x in record[:2])
            piece, output = Piece(ends[0], ends[1], coefficients), self.given.times[state.output]
            stop = ops.where((state.output >= 0) & (self.forwards * (output - piece.start) > 0), output, piece.start)
            field = self._field(piece, state.t)
            start = started(field, self.method, state.t * 0, state.arrays, state.length)
            end, _ = advanced(field, self.method, self.given.limits, start, stop - state.t, None)
            status = ops.where(jumps_within(self.problem, self.given.parameters, piece), JUMPED, end.status)
            return _Adjoint(stop, end.arrays, end.length, state.output, status), index - (stop == piece.start)

        goes_on = lambda both: (both[1] >= record.steps - count) & (both[0].status == FINE)
        return while_loop(goes_on, stretch, (state, record.steps - 1))[0]

    def _recorded(self, record: _Record, piece: Piece, is_good: Tensor) -> _Record:
        """A rejected step is overwritten by the next."""
        ends, coefficients = record.ends.copy(), record.coefficients.copy()
        place = record.steps % self.capacity
        ends[place], coefficients[place] = stack([piece.start, piece.end]), stack(piece.coefficients)
        return _Record(ends, coefficients, record.steps + is_good)

    def run(self) -> list[Tensor]:
        given, capacity = self.given, self.capacity

        def one_round(values: _Round) -> _Round:
            """From the top checkpoint, go half way and push another, or go all the way and reverse what is held."""
            state, record, marks, rows, top, remaining = values
            t, length, before = marks[top]
            halves = (remaining - before > capacity) & (top < ODE_CHECKPOINTS - 1)
            most = ops.where(halves, (remaining - before) / 2, np.inf)
            start, record = started(self.field, self.method, t, [rows[top]], length), record._replace(steps=top * 0)
            end, record = advanced(
                self.field, self.method, given.limits, start, state.t, record, self._recorded, lambda x: x.steps < most
            )
            arrived, above = end.t == state.t, ops.minimum(top + 1, ODE_CHECKPOINTS - 1)
            held = ops.where(arrived, ops.minimum(record.steps, capacity), 0)
            state = self._back_through(record, state._replace(status=end.status), held)
            marks[ops.where(arrived, -1, above)] = stack([end.t, end.length, before + record.steps])
            rows[ops.where(arrived, -1, above)] = end.arrays[0]
            top = ops.where(arrived, top - (held == record.steps), above)
            return _Round(state, record, marks, rows, top, ops.where(arrived, before + record.steps - held, remaining))

        blank = lambda *shape: zeros(make_spec(shape, FLOAT64)).copy()
        zero, length = cast(blank(), np.dtype(int)), first_length(self.field, self.method, given)
        marks, rows = blank(ODE_CHECKPOINTS + 1, 3), blank(ODE_CHECKPOINTS + 1, *given.y0.shape)  # the last is a spare
        marks[0], rows[0] = stack([given.t0, length, blank()]), given.y0
        record = _Record(blank(capacity, 2), blank(capacity, self.method.degree + 1, *given.y0.shape), zero)
        arrays, span = [blank(*x.shape) for x in self.atol], abs(given.times[-1] - given.t0)
        state = _Adjoint(given.times[-1], arrays, span, zero + len(given.times) - 1, zero)
        goes_on = lambda values: (values.top >= 0) & (values.state.status == FINE)
        state = self._with_outputs(
            while_loop(goes_on, one_round, _Round(state, record, marks, rows, zero, blank())).state
        )
        return [checked(x, state.status) for x in state.arrays]


def gradients(problem: Problem, given: Operands, cotangents: Tensor, needed: Mask) -> Sequence[Tensor]:
    """By `y0` and the needed parameters."""
    found = zip(_Reversal(problem, given, cotangents, needed).run(), [given.y0, *compress(given.parameters, needed)])
    return [cast(ops.pair(*g) if x.spec.is_complex else g, x.dtype) for g, x in found]
