"""Forward mode: the function itself, with a tangent beside each active value. It keeps nothing."""

from __future__ import annotations

from collections.abc import Sequence

from numba import types

from nbdiff.njit.derive import array_rules, scalar_rules
from nbdiff.njit.derive.activity import Activity
from nbdiff.njit.derive.shadows import Shadows
from nbdiff.njit.ir.builder import Builder, constant
from nbdiff.njit.ir.statements import (
    Block,
    Call,
    Compute,
    Foreign,
    Function,
    Get,
    Load,
    Loop,
    Set,
    Statement,
    Store,
    Temp,
    Temps,
    free_temps,
)  # fmt: skip
from nbdiff.njit.ir.values import is_reference


class _Tangent:
    def __init__(self, is_active: Activity) -> None:
        self.is_active, self.shadow = is_active, Shadows(is_active, lambda kind: kind)
        self._functions: dict[Function, Function] = {}

    def of(self, x: Temp) -> Temp:
        return self.shadow(x) if self.is_active(x) else constant(0, x.type)

    def _beside(self, values: Temps, like: Temps) -> Temps:
        return *values, *(self.of(x) for x, model in zip(values, like) if self.is_active(model))

    def block(self, b: Builder, block: Block) -> None:
        for statement in block:
            inner = []
            for nested in statement.blocks:
                with b.nested(repeats=isinstance(statement, Loop)) as written:
                    self.block(b, nested)
                inner.append(written)
            if isinstance(statement, Call):
                self._call(b, statement)
            else:
                b.add(statement.with_blocks(*inner))
                self._statement(b, statement)

    def _statement(self, b: Builder, statement: Statement) -> None:
        is_active, shadow, args, outs = self.is_active, self.shadow, statement.args, statement.outs
        tangents = lambda: [self.of(x) if is_active(x) else None for x in args]
        if isinstance(statement, Compute) and any(map(is_active, outs)):
            shadow.temps[outs[0]] = scalar_rules.push(b, statement, tangents()) or constant(0, outs[0].type)
        elif isinstance(statement, Load) and is_active(outs[0]):
            shadow.temps[outs[0]] = b.load(shadow(args[0]), statement.index)
        elif isinstance(statement, Store) and is_active(args[0]):
            b.store(shadow(args[0]), statement.index, self.of(args[-1]), statement.adds)
        elif isinstance(statement, Get) and is_active(outs[0]) and not is_reference(outs[0].type):
            shadow.temps[outs[0]] = b.get(shadow.cell(statement.cell))
        elif isinstance(statement, Set) and is_active(statement.cell) and not is_reference(args[0].type):
            b.set(shadow.cell(statement.cell), self.of(args[0]), statement.adds)
        elif isinstance(statement, Foreign) and statement.rule and any(map(is_active, outs)) and any(tangents()):
            for out, found in zip(outs, array_rules.push(b, statement, tangents(), tuple(map(is_active, outs)))):
                if found:  # the shadow must be laid out as the result is
                    is_array = isinstance(out.type, types.Array)
                    shadow.temps[out] = b.copy(found, out.type) if is_array else b.cast(found, out.type)
        elif isinstance(statement, Foreign) and shadow.is_active_move(statement):
            shadow.move(b, statement, self.of)
        else:
            shadow.mirror(b, statement)

    def _call(self, b: Builder, call: Call) -> None:
        old = call.function
        if old not in self._functions:
            self._functions[old] = new = Function(self._beside(old.parameters, old.parameters))
            self.block(inner := Builder(), old.body)
            new.body, new.results = inner.block, self._beside(old.results, old.results)
        outs = *call.outs, *(self.shadow(y) for y, model in zip(call.outs, old.results) if self.is_active(model))
        b.add(Call(self._beside(call.args, old.parameters), outs, self._functions[old]))
        for y, model in zip(call.outs, old.results):
            if self.is_active(y) and not self.is_active(model):
                self.shadow.temps[y] = constant(0, y.type)


def tangent(main: Function, inputs: Sequence[Temp], outputs: Sequence[Temp]) -> tuple[Function, Temps, Temps]:
    """A function that also fills the outputs' tangents from the inputs', and those two kinds of arrays."""
    is_active = Activity(main, inputs, outputs)
    transform, b = _Tangent(is_active), Builder()
    given, found = (tuple(map(transform.shadow, side)) for side in (inputs, outputs))
    for array in free_temps(main.body):
        if is_active(array) and array not in (*inputs, *outputs):
            transform.shadow.zeros(b, array)
    for array, shadow in zip(outputs, found):
        if not is_active(array):
            b.assign(shadow, constant(0))
    transform.block(b, main.body)
    return Function((*main.parameters, *given, *found), b.block), given, found
