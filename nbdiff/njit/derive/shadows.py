"""Shadows: the arrays and lists that hold the derivatives of active ones.

Whatever makes a view of an array, or moves it, does the same to its shadow. So aliasing needs no other thought.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from numba import types
from numba.types import Type

from nbdiff.njit.derive.activity import Activity
from nbdiff.njit.ir.builder import Builder, array_like, constant
from nbdiff.njit.ir.statements import Allocate, Cell, Foreign, Get, Role, Set, Statement, Temp
from nbdiff.njit.ir.values import INEXACT, holds_floats, is_reference
from nbdiff.njit.reader.sites import unsupported


class Shadows:
    """`of_item` gives the type that stands, in a shadow list, for a float in the list itself."""

    def __init__(self, is_active: Activity, of_item: Callable[[Type], Type]) -> None:
        self.is_active, self._of_item = is_active, of_item
        self.temps: dict[Temp, Temp] = {}
        self._cells: dict[Cell, Cell] = {}

    def type_of(self, kind: Type) -> Type:
        if isinstance(kind, INEXACT):
            return self._of_item(kind)
        if isinstance(kind, types.BaseTuple):
            return types.BaseTuple.from_types(list(map(self.type_of, kind)), getattr(kind, "instance_class", None))
        return types.List(self.type_of(kind.dtype)) if isinstance(kind, types.List) and holds_floats(kind) else kind

    def __call__(self, x: Temp) -> Temp:
        if x.constant is not None:
            return constant(0, self.type_of(x.type))
        return self.temps.setdefault(x, Temp(self.type_of(x.type)))

    def cell(self, cell: Cell) -> Cell:
        return self._cells.setdefault(cell, Cell(self.type_of(cell.type)))

    def has_one(self, x: Temp | Cell) -> bool:
        return is_reference(x.type) and self.is_active(x)

    def zeros(self, b: Builder, array: Temp) -> None:
        b.add(Allocate(tuple(b.shape(array)), (self(array),), zeroed=True))

    def mirror(self, b: Builder, statement: Statement) -> None:
        """Give a shadow to each active array or list that a statement names, except in a move between lists."""
        if isinstance(statement, Allocate) and self.has_one(statement.outs[0]):
            b.add(Allocate(statement.args, (self(statement.outs[0]),), zeroed=True))
        elif isinstance(statement, Get) and self.has_one(statement.cell):
            b.add(Get((), (self(statement.outs[0]),), self.cell(statement.cell)))
        elif isinstance(statement, Set) and self.has_one(statement.cell):
            b.set(self.cell(statement.cell), self(statement.args[0]))
        elif isinstance(statement, Foreign) and statement.is_view and self.has_one(statement.outs[0]):
            args = tuple(self(x) if self.has_one(x) else x for x in statement.args)
            b.add(replace(statement, args=args, outs=(self(statement.outs[0]),)))
        elif isinstance(statement, Foreign) and statement.role is not Role.MOVE:
            for out in filter(self.has_one, statement.outs):
                if not isinstance(out.type, types.Array):
                    raise unsupported(statement.origin)
                self.temps.setdefault(out, Temp(array_like(out.type)))
                self.zeros(b, out)

    def is_active_move(self, statement: Statement) -> bool:
        is_move = isinstance(statement, Foreign) and statement.role is Role.MOVE
        return is_move and any(map(self.has_one, (*statement.args, *statement.outs)))

    def move(self, b: Builder, statement: Foreign, item: Callable[[Temp], Temp]) -> None:
        """The same move between the shadow lists. `item` gives what stands for each float that goes in."""

        def shadow(x: Temp) -> Temp:
            return item(x) if isinstance(x.type, INEXACT) else self(x) if holds_floats(x.type) else x

        operation = statement.operation
        operation = operation._replace(
            parameters=tuple(map(self.type_of, operation.parameters)), result=self.type_of(operation.result)
        )
        outs = tuple(self(x) if holds_floats(x.type) else Temp(x.type) for x in statement.outs)
        args, writes = tuple(map(shadow, statement.args)), tuple(map(self, statement.writes))
        b.add(replace(statement, args=args, outs=outs, operation=operation, writes=writes))
