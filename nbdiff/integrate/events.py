"""The moment at which a terminal event ends the integration."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nbdiff.core.graph import Graph
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.implicit.functions import as_root
from nbdiff.integrate.method import Piece
from nbdiff.integrate.ops import solve
from nbdiff.integrate.problem import Operands, Problem
from nbdiff.integrate.stepping import FINE, advanced, checked, first_length, started
from nbdiff.ops.shapes import stack
from nbdiff.optimize.bracket import narrowed
from nbdiff.transforms.closures import closure, detached
from nbdiff.transforms.control_flow.functions import cond
from nbdiff.transforms.control_flow.regions import call
from nbdiff.transforms.wrappers import Function


class Event(NamedTuple):
    graph: Graph  # takes what the problem's `base` does
    direction: int
    occurrence: int  # the one that is terminal

    @staticmethod
    def of(function: Function, graph: Graph) -> Event:
        occurrence = operator.index(getattr(function, "terminal", 0) or 0)
        if occurrence < 1:
            raise ValueError("solve_ivp takes terminal events only. Set `event.terminal = True`, or to a count.")
        return Event(graph, int(np.sign(getattr(function, "direction", 0))), occurrence)

    def value(self, t: Tensor, rows: Tensor, given: Operands) -> Tensor:
        return self.graph.replay([t, rows[0], *given.parameters])[0]


class _Watch(NamedTuple):
    values: list[Tensor]
    counts: list[Tensor]
    t: Tensor
    which: Tensor  # -1 until one has happened


def _first(problem: Problem, events: Sequence[Event], *operands: Tensor) -> list[Tensor]:
    given = Operands.of(operands)
    field, method = problem.field_of(given), problem.method

    def watched(watch: _Watch, piece: Piece) -> _Watch:
        values, counts, t, which = [], [], watch.t, watch.which
        for i, (event, before, count) in enumerate(zip(events, watch.values, watch.counts)):
            along = lambda t, event=event: event.value(t, piece.at(t), given)
            values.append(after := along(piece.end))
            rises, falls = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
            counts.append(count + (rises if event.direction > 0 else falls if event.direction < 0 else rises | falls))
            ends = counts[-1] >= event.occurrence
            when = cond(
                ends, lambda *x, f=along: narrowed(f, *x)[0], lambda *x: x[1], piece.start, piece.end, before, after
            )
            is_first = ends & ((which < 0) | (abs(when - piece.start) < abs(t - piece.start)))
            t, which = ops.where(is_first, when, t), ops.where(is_first, i, which)
        return _Watch(values, counts, t, which)

    def note(watch: _Watch, piece: Piece, is_good: Tensor) -> _Watch:
        return cond(is_good, lambda: watched(watch, piece), lambda: watch)

    start = started(field, method, given.t0, [given.y0], first_length(field, method, given))
    values = [event.value(given.t0, given.y0, given) for event in events]
    watch = _Watch(values, [start.tries] * len(events), given.times[-1], start.tries - 1)
    end, watch = advanced(field, method, given.limits, start, given.times[-1], watch, note, lambda x: x.which < 0)
    return [checked(watch.t, ops.where(watch.which < 0, end.status, FINE)), watch.which]


def first_event(problem: Problem, events: tuple[Event, ...], given: Operands) -> tuple[Tensor, Tensor]:
    """Its time and its number, or the last time and -1. The time is differentiable, as a root of its function."""
    operands = list(map(detached, given.flat()))
    specs = [x.spec.traced for x in operands]
    graph = problem.slope.memo((problem, events, *specs), lambda: trace(partial(_first, problem, events), specs))
    t, which = call(*operands, graph=graph)

    def residual(t: Tensor) -> list[Tensor]:
        (ys,) = solve(*given._replace(times=t).flat(), problem=problem)
        return [stack([*(event.value(t[0], ys[0], given) for event in events), t[0] - given.times[-1]])[which][None]]

    return as_root(t[None], closure(residual, t[None]))[0], which
