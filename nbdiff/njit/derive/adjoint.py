"""Reverse mode: a forward sweep that keeps what the rules will need, and then the statements in reverse.

The cotangent of a scalar is in a cell, and that of an array in its shadow. In a shadow list, each float has a box on
the tape, so that its cotangent finds its way back however the list is rearranged.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from numba import types

from nbdiff.njit.derive import array_rules, scalar_rules
from nbdiff.njit.derive.activity import Activity
from nbdiff.njit.derive.checkpoints import (
    Iteration,
    LongLoop,
    as_while,
    checkpointed,
    long_loops,
    on_tape,
)
from nbdiff.njit.derive.records import Chain, Sweeps, connect, new_record, reserve
from nbdiff.njit.derive.shadows import Shadows
from nbdiff.njit.derive.undo import undone
from nbdiff.njit.ir.builder import ZERO, Builder, constant
from nbdiff.njit.ir.memory import Name, base_of, reachable
from nbdiff.njit.ir.statements import (
    Allocate,
    Block,
    Call,
    Cell,
    Compute,
    For,
    Foreign,
    Function,
    Get,
    If,
    Keep,
    Load,
    Loop,
    Record,
    Role,
    Set,
    Statement,
    Store,
    Temp,
    Temps,
    While,
    cells_entering,
    cells_set,
    free_temps,
    functions_of,
    has_loops,
    is_pure,
    walk,
)  # fmt: skip
from nbdiff.njit.ir.values import is_reference


class _Adjoint:
    def __init__(self, main: Function, is_active: Activity) -> None:
        self.is_active, self.memory = is_active, is_active.memory
        self.shadow = Shadows(is_active, lambda kind: types.Array(kind, 0, "C"))
        self._cotangents: dict[Name, Cell] = {}
        self._functions: dict[Function, tuple[Function, Function]] = {}
        statements = is_active.statements
        bases = {x.outs[0]: [base_of(x)] for x in statements if isinstance(x, Foreign) and x.is_view}
        movers = [
            x for x in statements if isinstance(x, Set | Call) or (isinstance(x, Foreign) and x.role is Role.MOVE)
        ]
        results = [y for function in functions_of(main) for y in function.results]
        self._escaping = reachable([*results, *(arg for x in movers for arg in x.args)], bases)
        self._undone = undone(main, self.memory)
        self._long = long_loops(main.body, self.memory, self._undone)
        self._late: set[Temp] = set()  # shadows that only the reverse sweep sees, and so may allocate

    def is_scalar(self, name: Name) -> bool:
        return self.is_active(name) and not is_reference(name.type)

    def cotangent(self, name: Name) -> Cell:
        return self._cotangents.setdefault(name, Cell(name.type))

    def _add(self, r: Builder, name: Name, g: Temp | None) -> None:
        if g and self.is_scalar(name):
            r.set(self.cotangent(name), g, adds=True)

    def _can_repeat(self, statement: Statement) -> bool:
        if isinstance(statement, Load) and statement in self.memory.first_time:
            return statement in self._undone or self.memory.is_stable(statement.args[0], statement)
        if isinstance(statement, Allocate):
            return statement.outs[0] in self._late
        return statement.is_cheap if isinstance(statement, Compute) else is_pure(statement)

    def sweeps(self, block: Block, record: Record) -> Sweeps:
        """`record` is that of the innermost loop."""
        f, reverses = Builder(), []
        for statement in block:
            self._statement(f, r := Builder(), statement, record)
            reverses.append(r.block)
        scalars = [out for statement in block for out in statement.outs if self.is_scalar(out)]
        cleared: Block = [Set((constant(0, x.type),), (), self.cotangent(x)) for x in scalars]
        return Sweeps(f.block, cleared + [x for reverse in reversed(reverses) for x in reverse])

    def block(self, block: Block, record: Record) -> Sweeps:
        return connect(self.sweeps(block, record), record, self._can_repeat)

    def _statement(self, f: Builder, r: Builder, statement: Statement, record: Record) -> None:
        if isinstance(statement, If):
            arms = [self.block(arm, record) for arm in statement.blocks]
            f.add(statement.with_blocks(*(arm.forward for arm in arms)))
            r.add(*[statement.with_blocks(*(arm.reverse for arm in arms))] * any(arm.reverse for arm in arms))
        elif isinstance(statement, Loop):
            forward, reverse = self._long_loop(statement, record) if statement in self._long else self._loop(statement)
            f.add(*forward)
            r.add(*reverse)
        elif isinstance(statement, Call):
            self._call(f, r, statement)
        elif isinstance(statement, Foreign) and self.shadow.is_active_move(statement):
            self._move(f, r, statement)
        else:
            self._simple(f, r, statement)

    def _simple(self, f: Builder, r: Builder, statement: Statement) -> None:
        is_active, shadow, args, outs = self.is_active, self.shadow, statement.args, statement.outs
        if (
            isinstance(statement, Foreign)
            and statement.rule
            and any(map(is_active, outs))
            and any(map(is_active, args))
        ):
            operands = tuple(x if self.memory.is_stable(x, statement) else f.copy(x, on_tape=True) for x in args)
            given = [
                (shadow(y) if shadow.has_one(y) else r.get(self.cotangent(y))) if is_active(y) else None for y in outs
            ]
            for x, g in zip(args, array_rules.pull(r, statement.rule, operands, tuple(map(is_active, args)), given)):
                if g:
                    r.assign(shadow(x), g, adds=True)
        if isinstance(statement, Store) and statement in self._undone:
            r.store(args[0], statement.index, f.load(args[0], statement.index))
        f.add(statement)
        shadow.mirror(f, statement)
        self._late.update(shadow(y) for y in outs if shadow.has_one(y) and y not in self._escaping)
        if isinstance(statement, Compute) and any(map(is_active, outs)):
            for x, g in zip(
                args, scalar_rules.pull(r, statement, tuple(map(is_active, args)), r.get(self.cotangent(outs[0])))
            ):
                self._add(r, x, g)
        elif isinstance(statement, Load) and is_active(outs[0]):
            r.store(shadow(args[0]), statement.index, r.get(self.cotangent(outs[0])), adds=True)
        elif isinstance(statement, Store) and is_active(args[0]):
            self._add(r, args[-1], r.load(shadow(args[0]), statement.index))
            if not statement.adds:
                r.store(shadow(args[0]), statement.index, constant(0))
        elif isinstance(statement, Get) and self.is_scalar(outs[0]):
            self._add(r, statement.cell, r.get(self.cotangent(outs[0])))
        elif isinstance(statement, Set) and self.is_scalar(statement.cell):
            self._add(r, args[0], r.get(cell := self.cotangent(statement.cell)))
            if not statement.adds:
                r.set(cell, constant(0, cell.type))

    def _move(self, f: Builder, r: Builder, statement: Foreign) -> None:
        def box(x: Temp) -> Temp:
            box = f.allocate(self.shadow.type_of(x.type), [], zeroed=True, on_tape=True)
            self._add(r, x, r.load(box, []) if self.is_scalar(x) else None)
            return box

        f.add(statement)
        for out in filter(self.is_scalar, statement.outs):
            r.store(self.shadow(out), [], r.get(self.cotangent(out)), adds=True)
        self.shadow.move(f, statement, box)

    # Loops

    def _loop(self, loop: Loop) -> Sweeps:
        if isinstance(loop, While):
            body, again, chain, reverse = self._iteration(loop)
            if not reverse:
                return Sweeps([replace(loop, body=self.block(loop.body, new_record()).forward)], [])
            leave, resume = chain.bookmark()
            forward = [Set((ZERO,), (), chain.last), While((), (), body, again), *leave]
            return Sweeps(forward, [*resume, chain.unwind(reverse)])
        assert isinstance(loop, For)
        if loop.parallel and (replayed := self._replayed(loop)):
            return replayed
        forward, reverse = self.block(loop.body, record := new_record(loop.args[0], loop.index))
        back = self._unless_zero(replace(loop, body=reverse, backwards=True)) if reverse else []
        return Sweeps([*reserve(record), replace(loop, body=forward)], back)

    def _iteration(self, loop: While) -> Iteration:
        chain, b = Chain(), Builder()
        forward, reverse = self.block(loop.body, chain.record)
        chain.extend(b)
        return Iteration([*b.block, *forward], loop.again, chain, reverse)

    def _unless_zero(self, loop: For) -> Block:
        """Skip a reversed loop whose cotangents are all zero. Our rules then add zero, even at an infinite slope."""
        statements = list(walk(loop.body))
        readers = [x for x in statements if isinstance(x, Foreign | Load | Call) and not is_pure(x)]
        # Memory that the function itself does not know may hold cotangents.
        has_sources = any(is_reference(y.type) and not self.memory.roots[y] for x in readers for y in x.args)
        if has_sources or has_loops(loop.body) or any(isinstance(x, Store) and not x.adds for x in statements):
            return [loop]
        read = {x.cell for x in statements if isinstance(x, Get)}
        if not (seeds := [cell for cell in cells_entering(loop.body) if cell in read]):
            return [loop]
        b = Builder()
        b.branch(
            reduce(b.either, [b.apply(operator.ne, b.get(x), constant(0, x.type)) for x in seeds]), lambda: b.add(loop)
        )
        return b.block

    def _long_loop(self, loop: Loop, record: Record) -> Sweeps:
        plain, long = self._loop(loop), self._long[loop]
        if not any(isinstance(x, Keep) for x in walk(plain.forward)):
            return plain
        if isinstance(loop, While):
            return self._checkpointed(loop, long)
        assert isinstance(loop, For)
        b = Builder()
        runs = b.apply(operator.gt, loop.args[0], ZERO)
        forward, reverse = connect(self._checkpointed(as_while(b, loop), long), record, self._can_repeat)
        return Sweeps([*b.block, If((runs,), (), forward, [])], [If((runs,), (), reverse, [])])

    def _checkpointed(self, loop: While, long: LongLoop) -> Sweeps:
        shadows = [self.shadow.cell(cell) for cell in cells_set(loop.body) if self.shadow.has_one(cell)]
        return checkpointed(self._iteration(loop), long, shadows)

    def _replayed(self, loop: For) -> Sweeps | None:
        """A parallel loop keeps nothing if its inputs last: each iteration is run again just before its reverse."""
        statements, memory = list(walk(loop.body)), self.memory
        local = {out for statement in statements for out in statement.outs}
        readers = [x for x in statements if isinstance(x, Load | Foreign | Call) and not is_pure(x)]
        if not all(memory.is_stable(y, x) or memory.roots[y] <= local for x in readers for y in x.args):
            return None

        def private(block: Block) -> Block:
            is_outside = lambda roots: roots and local.isdisjoint(roots)  # the adjoint's own copies have no roots
            shared = lambda x: (
                (isinstance(x, Set) and x.adds) or (isinstance(x, Store) and is_outside(memory.roots[x.args[0]]))
            )
            return [x.with_blocks(*map(private, x.blocks)) for x in block if not shared(x)]

        forward, reverse = self.sweeps(loop.body, record := new_record())
        b = Builder()
        mark = on_tape(b, "mark", result=types.intp) if any(isinstance(x, Keep) for x in walk(forward)) else None
        b.add(*reserve(record), *private(forward), *reverse)
        if mark:
            on_tape(b, "reset", mark)
        return Sweeps([loop], [replace(loop, body=b.block)] if reverse else [])

    # Recursion

    def _with_shadows(self, values: Temps, like: Temps) -> Temps:
        return *values, *(self.shadow(x) for x, model in zip(values, like) if self.shadow.has_one(model))

    def _call(self, f: Builder, r: Builder, call: Call) -> None:
        old, address = call.function, Temp(types.intp)
        if not any(map(self.is_active, (*old.parameters, *old.results))):
            return f.add(call)
        forward, reverse = self._function(old)
        args = self._with_shadows(call.args, old.parameters)
        f.add(Call(args, (*self._with_shadows(call.outs, old.results), address), forward))
        given = [
            r.get(self.cotangent(y)) if self.is_scalar(y) else constant(0, y.type)
            for y, model in zip(call.outs, old.results)
            if self.is_scalar(model)
        ]
        scalars = [x for x, model in zip(call.args, old.parameters) if self.is_scalar(model)]
        r.add(Call((*args, address, *given), found := tuple(Temp(x.type) for x in scalars), reverse))
        for x, g in zip(scalars, found):
            self._add(r, x, g)
        return None

    def _function(self, old: Function) -> tuple[Function, Function]:
        """The forward one also gives the address of its record, which the reverse one takes before the cotangents."""
        if old not in self._functions:
            parameters, record = self._with_shadows(old.parameters, old.parameters), new_record()
            results = list(filter(self.is_scalar, old.results))
            given = [Temp(y.type) for y in results]
            self._functions[old] = forward, reverse = (
                Function(parameters),
                Function((*parameters, record.address, *given)),
            )
            sweeps, r = self.sweeps(old.body, record), Builder()
            cleared = sum(self.is_scalar(out) for statement in old.body for out in statement.outs)
            r.add(*sweeps.reverse[:cleared])
            for y, g in zip(results, given):
                self._add(r, y, g)
            r.add(*sweeps.reverse[cleared:])
            reverse.results = tuple(r.get(self.cotangent(x)) for x in old.parameters if self.is_scalar(x))
            body, reverse.body = connect(Sweeps(sweeps.forward, r.block), record, self._can_repeat)
            forward.body = [*reserve(record), *body]
            forward.results = *self._with_shadows(old.results, old.results), record.address if record.temps else ZERO
        return self._functions[old]


def adjoint(main: Function, inputs: Sequence[Temp], outputs: Sequence[Temp]) -> tuple[Function, Temps, Temps]:
    """A function that also fills the inputs' gradients from the outputs' cotangents, and those two kinds of arrays."""
    is_active = Activity(main, inputs, outputs)
    transform, b = _Adjoint(main, is_active), Builder()
    gradients, cotangents = tuple(map(transform.shadow, inputs)), tuple(Temp(y.type) for y in outputs)
    for gradient in gradients:
        b.assign(gradient, constant(0))
    for y, cotangent in zip(outputs, cotangents):
        transform.shadow.temps[y] = b.copy(cotangent)  # the reverse of a store clears it
    for array in free_temps(main.body):
        if is_active(array) and array not in (*inputs, *outputs):
            transform.shadow.zeros(b, array)
    forward, reverse = transform.sweeps(main.body, record := new_record())
    b.add(*reserve(record), *forward, *reverse)
    return Function((*main.parameters, *cotangents, *gradients), b.block), cotangents, gradients
