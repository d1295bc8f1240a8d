"""Copies an `@njit` function and those that it calls, so that all of them are compiled with our options.

A copy takes the trail as its first argument, and checks bounds. The user's module is left alone.
"""

from __future__ import annotations

import ast
import builtins
import copy
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.extending import is_jitted

from nbdiff.njit import library, values
from nbdiff.njit.generated import name_for
from nbdiff.njit.source import Source, source_of
from nbdiff.njit.values import unsupported
from nbdiff.njit.vocabulary import SEEDS, STAND_INS, is_complex, stream_of

TRAIL, ITSELF = "nbdiff_trail_", "nbdiff_itself_"
UNKNOWN = object()


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def has_effects(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


class Copier(ast.NodeTransformer):
    """By itself it gives the copy of order 0, which computes values alone."""

    def __init__(
        self, source: Source, order: int, callers: tuple[Source, ...] = (), seeded: frozenset[str] = frozenset()
    ) -> None:
        self.source, self.order, self.callers = source, order, callers
        self.seeded = seeded  # the random streams that have been seeded on every path to here
        self.namespace = dict(source.globals)
        self.locals = {*source.code.co_varnames, *source.code.co_cellvars}

    def copy(self) -> Any:
        source, key = self.source, (self.order, self.seeded)
        if key in source.copies:
            return source.copies[key]
        if source in self.callers:
            raise unsupported("functions that call each other in a circle", source.place)
        if is_complex(source.defaults):
            raise unsupported("complex numbers", source.place)
        definition = copy.deepcopy(source.definition)
        self._check_flat_indices(definition)
        definition.args.args.insert(0, ast.arg(TRAIL))
        definition.body = [*self._declared_arguments(), *self.body(definition)]
        function = FunctionType(source.compile(definition), self.namespace, argdefs=source.defaults)
        source.copies[key] = self.namespace[ITSELF] = values.native_only(function)
        return source.copies[key]

    def body(self, definition: ast.FunctionDef) -> list[ast.stmt]:
        statements = []
        for statement in definition.body:
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
                if (function := self.resolve(statement.value.func)) in SEEDS:
                    self.seeded |= {stream_of(function)}
            visited = self.visit(statement)
            statements += visited if isinstance(visited, list) else [visited]
        return statements

    # Building blocks

    def name(self, thing: Any) -> ast.expr:
        return load(name_for(thing, self.namespace))

    def call(self, function: Any, *args: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.expr:
        return ast.Call(self.name(function), list(args), list(keywords))

    def resolve(self, node: ast.AST) -> Any:
        """The object that a global name, or a module's attribute, stands for."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            return self.namespace.get(node.id, getattr(builtins, node.id, UNKNOWN))
        if isinstance(node, ast.Attribute) and isinstance(owner := self.resolve(node.value), ModuleType):
            return getattr(owner, node.attr, UNKNOWN)
        return UNKNOWN

    def visit(self, node: Any) -> Any:
        found = node.value if isinstance(node, ast.Constant) else self.resolve(node)
        self.admit(found, node)
        result = self._copy_of(found) if self._is_copied(found) else super().visit(node)
        return ast.copy_location(result, node) if hasattr(result, "_attributes") else result

    def admit(self, found: Any, node: ast.AST) -> None:
        if is_complex(found):
            raise unsupported("complex numbers", self.source.place_of(node))
        if (stream := stream_of(found)) and stream not in self.seeded:
            raise unsupported(
                f"random draws, which the derivative's own run would not repeat (pass them in as an argument, "
                f"or start the function with `{stream}.seed(...)`)",
                self.source.place_of(node),
            )

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.locals.update(part.id for part in ast.walk(node.target) if isinstance(part, ast.Name))
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return node

    def _check_flat_indices(self, definition: ast.FunctionDef) -> None:
        """Numba checks no bounds in `a.flat[i]`, so index `a` itself. Otherwise `flat` may only be iterated over."""
        for parent in ast.walk(definition):
            for node in ast.iter_child_nodes(parent):
                if not (isinstance(node, ast.Attribute) and node.attr == "flat"):
                    continue
                if isinstance(parent, ast.Subscript) and not has_effects(node):
                    index = self.call(values.unraveled, copy.deepcopy(node.value), parent.slice)
                    parent.value, parent.slice = node.value, ast.fix_missing_locations(ast.copy_location(index, node))
                elif not self._iterates(parent):
                    raise unsupported("this use of `.flat` (use `.ravel()`)", self.source.place_of(node))

    def _iterates(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return self.resolve(node.func) in (enumerate, zip)
        return isinstance(node, ast.For | ast.comprehension)

    # Calls of other `@njit` functions

    def _is_copied(self, function: Any) -> bool:
        in_library = isinstance(function, FunctionType) and function.__module__ == library.__name__
        return in_library or is_jitted(function)

    def _copy_of(self, function: Any) -> ast.expr:
        callee = source_of(function)
        if callee is self.source:
            return load(ITSELF)
        return self.name(type(self)(callee, self.order, (*self.callers, self.source), self.seeded).copy())

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_local = isinstance(node.func, ast.Name) and node.func.id in self.locals
        if not (is_local or self._is_copied(self.resolve(node.func))):
            return self.other_call(node)
        self.generic_visit(node)
        callee = self.call(values.copy_only(self.source.place_of(node)), node.func) if is_local else node.func
        return ast.Call(callee, [load(TRAIL), *node.args], node.keywords)

    def other_call(self, node: ast.Call) -> ast.expr:
        function = self.resolve(node.func)
        self.generic_visit(node)
        # Numba would let these two write to a read-only array.
        if function is np.fill_diagonal and node.args:
            node.args[0] = self.call(values.mutable, node.args[0])
        if function is UNKNOWN and isinstance(node.func, ast.Attribute) and node.func.attr == "sort":
            node.func.value = self.call(values.mutable, node.func.value)
        return self.call(STAND_INS[function], *node.args, keywords=node.keywords) if function in STAND_INS else node

    # The conversions that explicit signatures ask for

    def _declared_arguments(self) -> list[ast.stmt]:
        kinds = zip(*(signature.args for signature in self.source.signatures))
        return [
            ast.Assign([ast.Name(name, ast.Store())], self.call(convert, load(name)))
            for name, convert in zip(self.source.parameters, map(_conversion, kinds))
            if convert
        ]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        convert = _conversion([signature.return_type for signature in self.source.signatures])
        return ast.Return(self.call(convert, node.value)) if convert and node.value else node


def _conversion(kinds: Sequence[Any]) -> Any:
    """To the widest of the scalar types that a function's signatures give one value, if they are of one family."""
    for family in types.Float, types.Integer, types.Boolean:
        if kinds and all(isinstance(kind, family) for kind in kinds):
            return values.conversion_to(max(kinds, key=lambda kind: getattr(kind, "bitwidth", 1)))
    return None
