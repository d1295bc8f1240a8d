"""Innermost loops, written so that LLVM can vectorise them.

An index that moves in equal steps is checked at its two ends, before the loop. If such a check fails, a second copy
of the loop runs, which checks every access.

Those checks also show whether iterations touch each other's elements. If they do not, we tell LLVM so.

The reverse of a stencil adds to several neighbours in one row, which no vectoriser takes. So all but one of those
terms go to buffers, a strip at a time, and each buffer is then added in a loop of its own. A term for a fixed place is
summed first.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from llvmlite import ir
from numba import types

from nbdiff.njit.emit.functions import WORD, Writer
from nbdiff.njit.ir.statements import (
    Allocate,
    Compute,
    For,
    Foreign,
    Load,
    OnTape,
    Statement,
    Store,
    Temp,
    cells_entering,
    cells_set,
    is_pure,
    walk,
)
from nbdiff.runtime.abi import cgutils
from nbdiff.tuning import DEFERRED_STRIP

_SAFE = 1 << 31  # the product of a count and a step below this does not wrap
Hint = tuple[object, ...]  # the name of a property of a loop in LLVM, and its values


class _Line(NamedTuple):
    """`start + step * the loop's index`."""

    start: ir.Value
    step: ir.Value | None = None


@contextmanager
def counting(
    builder: ir.IRBuilder, count: ir.Value, backwards: bool = False, hints: Sequence[Hint] = ()
) -> Iterator[ir.Value]:
    body, after = builder.append_basic_block(), builder.append_basic_block()
    first, before = builder.sub(count, WORD(1)) if backwards else WORD(0), builder.block
    builder.cbranch(builder.icmp_signed(">", count, WORD(0)), body, after)
    builder.position_at_end(body)
    index = builder.phi(WORD)
    index.add_incoming(first, before)
    yield index
    index.add_incoming(following := builder.add(index, WORD(-1 if backwards else 1), flags=["nsw"]), builder.block)
    goes_on = builder.icmp_signed(">", index, WORD(0)) if backwards else builder.icmp_signed("<", following, count)
    jump = builder.cbranch(goes_on, body, after)
    if hints:
        module = builder.module
        node = ir.MDValue(module, [], str(len(module.metadata)))
        node.operands = (node, *(module.add_metadata([f"llvm.loop.{name}", *rest]) for name, *rest in hints))
        jump.set_metadata("llvm.loop", node)
    builder.position_at_end(after)


def _place(access: Load | Store) -> tuple[Temp, ...]:
    return access.args[0], *access.index


class InnermostLoop:
    def __init__(self, writer: Writer, loop: For) -> None:
        self.w, self.builder, self.loop = writer, writer.builder, loop
        self.count = writer.value(loop.args[0])
        self.makers = {out: statement for statement in walk(loop.body) for out in statement.outs}
        self.body: list[Statement] = []
        self.lines: dict[Load | Store, list[_Line]] = {}
        self.conditions: list[ir.Value] = []
        self._known: dict[Temp, _Line | None] = {loop.index: _Line(WORD(0), WORD(1))}
        self._index: ir.Value = None

    def write(self) -> None:
        builder = self.builder
        with builder.if_then(builder.icmp_signed(">", self.count, WORD(0))), self.w.scope():
            self._hoist()
            for access in walk(self.body):
                if isinstance(access, Load | Store) and access.args[0] not in self.makers:
                    self._bound(access)
            if not self.lines:
                return self._plain(self._hints())
            deferred = self._deferrable()
            is_independent = self._require_independence(deferred)
            self.conditions.append(builder.icmp_signed("<", self.count, WORD(_SAFE)))
            with builder.if_else(reduce(builder.and_, self.conditions), likely=True) as (fast, slow):
                with fast:
                    self.w.addresses |= {access: partial(self._address, access) for access in self.lines}
                    self.w.access_group = self.w.unit.distinct_node() if is_independent else None
                    self._deferring(deferred) if deferred else self._plain(self._hints())
                    self.w.access_group = None
                    for access in self.lines:
                        del self.w.addresses[access]
                with slow:
                    self._plain([("disable_nonforced",)])
        return None

    def _hoist(self) -> None:
        for statement in self.loop.body:
            if is_pure(statement) and not any(x in self.makers or x is self.loop.index for x in statement.args):
                self.w.write(statement)
                for out in statement.outs:
                    del self.makers[out]
            else:
                self.body.append(statement)

    def _hints(self) -> list[Hint]:
        """Many such loops are short, and unrolling would leave most of their iterations to the scalar remainder."""
        carries = set(cells_entering(self.body)).intersection(cells_set(self.body))
        hints: list[Hint] = [("unroll.runtime.disable",), ("interleave.count", cgutils.int32_t(2 if carries else 1))]
        return hints + [("parallel_accesses", self.w.access_group)] * bool(self.w.access_group)

    def _plain(self, hints: Sequence[Hint]) -> None:
        with counting(self.builder, self.count, self.loop.backwards, hints) as index:
            self.w.values[self.loop.index] = self._index = index
            self.w.block(self.body)

    # Bounds

    def _line(self, x: Temp) -> _Line | None:
        if x not in self._known:
            self._known[x] = self._derive(self.makers[x]) if x in self.makers else _Line(self.w.value(x))
        return self._known[x]

    def _derive(self, maker: Statement) -> _Line | None:
        builder, operators = self.builder, (operator.add, operator.sub, operator.mul, "spread")
        if (
            not isinstance(maker, Compute)
            or maker.operator not in operators
            or any(x.type != types.intp for x in maker.args)
        ):
            return None
        a, b = map(self._line, maker.args)
        if a is None or b is None:
            return None
        if maker.operator == "spread":  # along an axis that is broadcast, this leaves the bounds
            return a
        if maker.operator is operator.mul:
            a, b = (b, a) if b.step else (a, b)
            return None if b.step else _Line(builder.mul(a.start, b.start), a.step and builder.mul(a.step, b.start))
        combine = builder.add if maker.operator is operator.add else builder.sub
        return _Line(combine(a.start, b.start), (a.step or b.step) and combine(a.step or WORD(0), b.step or WORD(0)))

    def _bound(self, access: Load | Store) -> None:
        builder, lines = self.builder, [line for x in access.index if (line := self._line(x))]
        if len(lines) != len(access.index):
            return
        self.lines[access] = []
        for (start, step), extent in zip(lines, self.w.extents(access.args[0])):
            self.lines[access].append(line := _Line(start if step else self.w.wrapped(start, extent), step))
            self.conditions.append(builder.icmp_unsigned("<", line.start, extent))
            if step:
                self.conditions.append(builder.icmp_unsigned("<", builder.add(step, WORD(_SAFE)), WORD(2 * _SAFE)))
                last = builder.add(start, builder.mul(step, builder.sub(self.count, WORD(1))))
                self.conditions.append(builder.icmp_unsigned("<", last, extent))

    def _address(self, access: Load | Store, index: ir.Value | None = None) -> ir.Value:
        builder, index = self.builder, index or self._index
        at = [
            builder.add(x.start, builder.mul(x.step, index), flags=["nsw"]) if x.step else x.start
            for x in self.lines[access]
        ]
        return self.w.element(access.args[0], at)

    # Deferred additions

    def _moves(self, access: Load | Store) -> bool:
        return any(line.step for line in self.lines[access])

    def _row(self, access: Load | Store) -> tuple[Temp | None, ...]:
        return access.args[0], *(None if line.step else x for x, line in zip(access.index, self.lines[access]))

    def _neighbours(self, access: Load | Store) -> list[Load | Store]:
        """The accesses that may touch the same array."""
        group = self.w.unit.memory.group
        return [x for x in walk(self.body) if isinstance(x, Load | Store) and group(x.args[0]) is group(access.args[0])]

    def _deferrable(self) -> list[Store]:
        """The additions that should wait, and the conditions under which nothing in the loop would notice."""
        if any(isinstance(x, Foreign) and not x.is_view for x in walk(self.body)):
            return []
        deferred, residents = [], dict[Hashable, tuple[Temp, ...]]()
        for x in self.body:
            if isinstance(x, Store) and x.adds and x in self.lines:
                others = {_place(y): y for y in self._neighbours(x) if not (isinstance(y, Store) and y.adds)}
                can_wait = _place(x) not in others and all(y in self.lines for y in others.values())
                if can_wait and not (self._moves(x) and residents.setdefault(self._row(x), _place(x)) == _place(x)):
                    deferred.append(x)
                    self.conditions += [self._apart(x, y) for y in others.values()]
        return deferred

    def _require_independence(self, deferred: Sequence[Store]) -> bool:
        """Add the conditions under which no iteration touches what another writes, if that is likely."""
        statements = [x for x in walk(self.body) if x not in deferred]
        if any(isinstance(x, Foreign | Allocate | OnTape) for x in statements):
            return False
        writes = {_place(x): x for x in statements if isinstance(x, Store)}
        pairs: dict[Hashable, tuple[Store, Load | Store]] = {}
        for x in writes.values():
            others = [y for y in self._neighbours(x) if y not in deferred]
            if not all(y in self.lines for y in others) or not self._moves(x):
                return False
            pairs |= {frozenset([_place(x), _place(y)]): (x, y) for y in others if _place(y) != _place(x)}
        if any(x.args[0] is y.args[0] and not self._fixed_axes(x, y) for x, y in pairs.values()):
            return False
        self.conditions += [self._apart(x, y) for x, y in pairs.values()]
        is_single = self.builder.icmp_signed("==", self.count, WORD(1))
        self.conditions += [
            self.builder.or_(is_single, self.builder.icmp_unsigned("!=", *self._span(x))) for x in writes.values()
        ]
        return True

    def _fixed_axes(self, x: Load | Store, y: Load | Store) -> list[tuple[_Line, _Line]]:
        """Those along which two accesses to one array stay put, at positions that may differ."""
        axes = zip(x.index, y.index, self.lines[x], self.lines[y])
        return [(a, b) for i, j, a, b in axes if i is not j and not a.step and not b.step]

    def _apart(self, x: Load | Store, y: Load | Store) -> ir.Value:
        builder, (low, high), (other_low, other_high) = self.builder, self._span(x), self._span(y)
        reasons = [builder.icmp_unsigned("<", high, other_low), builder.icmp_unsigned("<", other_high, low)]
        if x.args[0] is y.args[0] and x.args[0].type.layout != "A":
            reasons += [builder.icmp_signed("!=", a.start, b.start) for a, b in self._fixed_axes(x, y)]
        return reduce(builder.or_, reasons)

    def _span(self, access: Load | Store) -> tuple[ir.Value, ir.Value]:
        builder = self.builder
        array, first = access.args[0], builder.ptrtoint(self.w.field(access.args[0], "data"), WORD)
        distance = WORD(0)
        for line, stride in zip(
            self.lines[access], cgutils.unpack_tuple(builder, self.w.field(array, "strides"), array.type.ndim)
        ):
            first = builder.add(first, builder.mul(line.start, stride))
            distance = builder.add(distance, builder.mul(line.step or WORD(0), stride))
        last = builder.add(first, builder.mul(distance, builder.sub(self.count, WORD(1))))
        rises = builder.icmp_unsigned("<", first, last)
        return builder.select(rises, first, last), builder.select(rises, last, first)

    def _deferring(self, deferred: Sequence[Store]) -> None:
        w, builder, backwards = self.w, self.builder, self.loop.backwards
        kinds = {x: x.args[0].type.dtype for x in deferred}
        buffers = {
            x: cgutils.alloca_once(builder, w.context.get_value_type(kinds[x]), DEFERRED_STRIP)
            for x in deferred
            if self._moves(x)
        }
        totals = {
            x: cgutils.alloca_once_value(builder, w.context.get_constant(kinds[x], 0))
            for x in deferred
            if x not in buffers
        }

        def strip(start: ir.Value, length: ir.Value) -> None:
            with counting(builder, length, backwards, self._hints()) as step, w.scope():
                w.values[self.loop.index] = self._index = builder.add(start, step, flags=["nsw"])
                for x in self.body:
                    if isinstance(x, Store) and x in buffers:
                        w.in_loop(builder.store(w.value(x.args[-1]), builder.gep(buffers[x], [step], inbounds=True)))
                    elif isinstance(x, Store) and x in totals:
                        builder.store(w.add(kinds[x], builder.load(totals[x]), w.value(x.args[-1])), totals[x])
                    else:
                        w.write(x)
            for x, buffer in buffers.items():
                with counting(
                    builder, length, hints=[("unroll.runtime.disable",), ("interleave.count", cgutils.int32_t(2))]
                ) as step:
                    term = builder.load(builder.gep(buffer, [step], inbounds=True))
                    w.store(
                        self._address(x, builder.add(start, step, flags=["nsw"])), kinds[x], x.args[0], term, adds=True
                    )

        if buffers:
            width = WORD(DEFERRED_STRIP)
            with counting(
                builder, builder.udiv(builder.add(self.count, WORD(DEFERRED_STRIP - 1)), width), backwards
            ) as k:
                rest = builder.sub(self.count, start := builder.mul(k, width))
                strip(start, builder.select(builder.icmp_signed("<", rest, width), rest, width))
        else:
            strip(WORD(0), self.count)
        for x, total in totals.items():
            w.store(self._address(x, WORD(0)), kinds[x], x.args[0], builder.load(total), adds=True)
