"""The programs of single ops. Most new shapes get theirs from a template, and go through no pass.

A template is the op's generic program for operands whose extents are small primes. Every number in its table is then
a product of extents, and factorising the number shows of which. That holds for the three families that it serves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from nbdiff.compiler.cpu.bands import loop_span, work
from nbdiff.compiler.cpu.code import BandCode, LoopCode, Slot
from nbdiff.compiler.cpu.describe import has_short_rows
from nbdiff.compiler.executable import GUARDED, Program
from nbdiff.compiler.steps import Band, Loop, Product, Shared
from nbdiff.core.op import Op, Plan
from nbdiff.core.protocols import ElementwiseOp, MatmulOp, ReductionOp
from nbdiff.core.spec import DType, Shape, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.tuning import MANY_ROWS, PARALLEL_WORK, SHORT_ROW

_PRIMES = 3, 5, 7, 11, 13
Pattern = tuple[tuple[Shape, DType, bool], ...]  # the operands' specs, with a prime for each distinct extent above 1


def compile_plan(plan: Plan) -> Callable[..., Any]:
    """The eager kernel of one op."""
    run = (_from_template(plan) or _program(plan)).function(range(len(plan.results)) if plan.op.multiple else 0)
    return (lambda *operands: Tensor(run(*operands).payload, plan.results[0])) if plan.in_place else run


def _program(plan: Plan) -> Program:
    graph = trace(lambda *operands: plan.unpack(plan.op(*operands, **plan.params)), plan.specs)
    return Program(graph, plan.specs, updates=int(plan.in_place), specialised=plan.op.specialised)


def _from_template(plan: Plan) -> Program | None:
    extents = dict.fromkeys(extent for spec in plan.specs for extent in spec.shape if extent != 1)
    if not 0 < len(extents) <= len(_PRIMES) or 0 in extents or GUARDED or plan.in_place:
        return None
    if not (isinstance(plan.op, ElementwiseOp | ReductionOp | MatmulOp) and all(x.contiguous for x in plan.specs)):
        return None
    primes = {1: 1, **dict(zip(extents, _PRIMES))}
    pattern = tuple((tuple(map(primes.__getitem__, x.shape)), x.dtype, x.weak) for x in plan.specs)
    return _template(plan.op, pattern, *plan.params.items()).resized(plan, list(extents))


@lru_cache(1024)
def _template(op: Op, pattern: Pattern, *params: tuple[str, Hashable]) -> _Template:
    return _Template(
        Plan(op, tuple(make_spec(shape, dtype, None, weak) for shape, dtype, weak in pattern), dict(params))
    )


class _Template:
    def __init__(self, plan: Plan) -> None:
        self.program = program = _program(plan)
        steps, temporaries = program.schedule.steps, list(program.schedule.workspace.offsets)
        self.parts = [part for band in steps if isinstance(band, Band) and band.chunks for part in band.steps]
        loops = [part for part in self.parts if isinstance(part, Loop)]
        is_whole = all(isinstance(step, Band) and step.chunks <= 1 for step in steps)
        self.is_usable = is_whole and len(temporaries) <= 1 and not any(map(has_short_rows, loops))
        if not self.is_usable:
            return
        self.volumes = list(map(_volume, self.parts))
        self.works = [work(part) / volume for part, volume in zip(self.parts, self.volumes)]
        self.temporaries = [(buffer.size, buffer.dtype.itemsize) for buffer in temporaries]
        self.rows = [(loop.axes[-1][1], loop.size) for loop in loops if len(loop.axes) > 1]
        numbers = {*program.image.shape_table, *self.volumes, *(n for n, _ in (*self.temporaries, *self.rows))}
        self.factors = {number: _factors(number) for number in numbers - {0}}

    def resized(self, plan: Plan, extents: Sequence[int]) -> Program | None:
        """None where the passes would do more than to change the numbers."""
        if not self.is_usable:
            return None
        actual = {0: 0, **{n: math.prod([extents[i] for i in factors]) for n, factors in self.factors.items()}}
        if any(actual[row] <= SHORT_ROW and actual[size] >= MANY_ROWS * actual[row] for row, size in self.rows):
            return None
        table = [actual[number] for number in self.program.image.shape_table]
        total = int(sum([each * actual[volume] for each, volume in zip(self.works, self.volumes)]))
        if total >= PARALLEL_WORK and not self._cut(table, total):
            return None
        workspace = sum([actual[size] * itemsize for size, itemsize in self.temporaries])
        return self.program.resized(plan.specs, plan.results, table, workspace, total)

    def _cut(self, table: list[int], total: int) -> bool:
        """Cut a lone loop into chunks. A reduction would need more partial results, and a product its packing."""
        loop, band = self.parts[0], self.program.code[0]
        if len(self.parts) > 1 or not isinstance(loop, Loop) or any(write.reduction for write in loop.statements):
            return False
        assert isinstance(band, BandCode)
        code = band.parts[0].code
        assert isinstance(code, LoopCode)
        chunks, extent, step, span = (
            x.position for x in (band.chunks, *code.axes[-len(loop.axes)]) if isinstance(x, Slot)
        )
        table[step] = table[span] = loop_span(loop, table[extent], total)
        table[chunks] = -(-table[extent] // table[span])
        return True


def _volume(step: Shared) -> int:
    assert isinstance(step, Loop | Product)
    return step.size if isinstance(step, Loop) else math.prod(step.out.shape) * step.extents[2]


def _factors(number: int) -> list[int]:
    """The positions of its prime factors among `_PRIMES`."""
    for position, prime in enumerate(_PRIMES):
        if number % prime == 0:
            return [position, *_factors(number // prime)]
    assert number == 1, "a number in a template is no product of extents"
    return []
