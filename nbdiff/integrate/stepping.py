"""Adaptive steps, and the solution at given times."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from nbdiff.core.errors import ConvergenceError, GradientError
from nbdiff.core.op import ops
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.integrate.jumps import jumps_within
from nbdiff.integrate.method import Arrays, Field, Method, Piece, size_of
from nbdiff.integrate.problem import Operands, Problem
from nbdiff.kernels.on_demand.checks import required
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.ops.elementwise import fmax, fmin
from nbdiff.transforms.control_flow.functions import while_loop

T = TypeVar("T")
FINE, STALLED, TOO_LONG, JUMPED = range(4)
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0  # from one step's length to the next


class Progress(NamedTuple):
    t: Tensor
    arrays: Arrays
    memory: Arrays
    length: Tensor  # of the next step
    may_grow: Tensor  # which it may not just after a rejection
    tries: Tensor
    status: Tensor


def first_length(field: Field, method: Method, given: Operands) -> Tensor:
    """The user's, or the guess of Hairer, Nørsett and Wanner (II.4)."""
    t, y, span = given.t0, given.y0, given.times[-1] - given.t0
    scales, (slope,) = field.scales([y], [y]), field.slope(t, y)
    size, speed = size_of([y], scales), size_of([slope], scales)
    probe = fmin(ops.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), abs(span)) * ops.sign(span)
    bend = size_of([field.slope(t + probe, y + probe * slope)[0] - slope], scales) / abs(probe)
    guess = fmin(100 * abs(probe), (0.01 / fmax(speed, bend)) ** (1 / (method.order + 1)))
    return ops.where(given.limits[1] > 0, given.limits[1], fmax(guess, 1e-12 * abs(t) + 1e-100 * fmin(abs(span), 1)))


def started(field: Field, method: Method, t: Tensor, arrays: Arrays, length: Tensor) -> Progress:
    zero = zeros(make_spec((), np.dtype(int)))
    return Progress(t, arrays, method.start(field, t, arrays), length, zero == 0, zero, zero)


def advanced(
    field: Field,
    method: Method,
    limits: Tensor,
    start: Progress,
    end: Tensor,
    notes: T,
    note: Callable[[T, Piece, Tensor], T] | None = None,
    wants_more: Callable[[T], Tensor | bool] = lambda notes: True,
) -> tuple[Progress, T]:
    """Step up to `end`. `note` sees rejected attempts too, with a flag, since under a `cond` it would copy arrays."""

    def attempt(state: tuple[Progress, T]) -> tuple[Progress, T]:
        now, notes = state
        length = ops.minimum(now.length, limits[2])
        lands = 1.01 * length >= abs(end - now.t)
        t = ops.where(lands, end, now.t + ops.copysign(length, end - now.t))
        h = t - now.t
        step = method.step(field, now.t, ops.where(h == 0, length, h), now.arrays, now.memory, note is not None)
        is_good = (step.error <= 1) & (h != 0) & ops.isfinite(step.arrays[0]).all()
        most = ops.where(is_good, ops.where(now.may_grow, _MOST_FACTOR, 1), _SAFETY)
        following = abs(h) * ops.minimum(fmax(_SAFETY * step.error ** (-1 / (method.order + 1)), _LEAST_FACTOR), most)
        following = ops.where(is_good & lands, ops.maximum(following, length), following)
        if note:
            notes = note(notes, Piece(now.t, t, step.coefficients), is_good)
        kept = lambda new, old: [ops.where(is_good, a, b) for a, b in zip(new, old)]
        status = ops.where(now.tries + 1 >= limits[3], TOO_LONG, FINE)
        status = ops.where(following > 4 * np.finfo(float).eps * abs(now.t) + 1e-300, status, STALLED)
        status = ops.where(is_good & lands, FINE, status)
        arrays, memory = kept(step.arrays, now.arrays), kept(step.memory, now.memory)
        return Progress(ops.where(is_good, t, now.t), arrays, memory, following, is_good, now.tries + 1, status), notes

    def goes_on(state: tuple[Progress, T]) -> Tensor:
        return (state[0].t != end) & (state[0].status == FINE) & wants_more(state[1])

    return while_loop(goes_on, attempt, (start, notes))


def checked(x: Tensor, status: Tensor) -> Tensor:
    stalled = "solve_ivp needs a step too short to represent. The solution may blow up, or its slope may be NaN."
    too_long = 'solve_ivp has reached max_steps. Raise that or, if the problem is stiff, use method="Radau".'
    jumped = (
        "the function given to solve_ivp jumps at a moment that depends on what you differentiate by, and the "
        "derivative would miss how that moment shifts. End the integration there, with an event, and start another."
    )
    x = required(
        required(x, status != STALLED, stalled, ConvergenceError), status != TOO_LONG, too_long, ConvergenceError
    )
    return required(x, status != JUMPED, jumped, GradientError)


def solution(problem: Problem, given: Operands) -> Tensor:
    """The rows at each of the times."""
    field, times, method = problem.field_of(given), given.times, problem.method
    forwards, last = ops.where(times[-1] < given.t0, -1.0, 1.0), len(times) - 1

    def note(notes: tuple[Tensor, Tensor, Tensor], piece: Piece, is_good: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def write(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            ys, k = state
            ys[k] = piece.at(times[k])
            return ys, k + 1

        is_due = lambda state: (
            is_good & (state[1] <= last) & (forwards * (times[ops.minimum(state[1], last)] - piece.end) <= 0)
        )
        ys, written = while_loop(is_due, write, notes[:2])
        return ys, written, notes[2] | (is_good & jumps_within(problem, given.parameters, piece))

    start = started(field, method, given.t0, [given.y0], first_length(field, method, given))
    notes = ops.broadcast_to(given.y0, shape=(len(times), *given.y0.shape)), start.tries, ~start.may_grow
    end, (ys, _, has_jumped) = advanced(field, method, given.limits, start, times[-1], notes, note)
    return checked(ys, ops.where(has_jumped, JUMPED, end.status))
