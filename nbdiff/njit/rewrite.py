"""Rewrites an `@njit` function into a copy that works on traced numbers.

Control flow, indexing and assignment stay as they are. Arithmetic is cut out into expressions, new float arrays are
made able to hold traced numbers, and every call is either one that we know, or is refused traced arguments.
"""

from __future__ import annotations

import ast
import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nbdiff.njit import library, values
from nbdiff.njit.copier import TRAIL, UNKNOWN, Copier, has_effects, load
from nbdiff.njit.expressions import Apply, Leaf, Number, Term, expression
from nbdiff.njit.generated import define, name_for, numbered
from nbdiff.njit.rebinding import loosen_rebound
from nbdiff.njit.source import Source, source_of
from nbdiff.njit.values import by_type, constant_only, is_traced, unsupported
from nbdiff.njit.vocabulary import (
    ATTRIBUTES_OF_STORAGE,
    COPIES,
    FLOAT_TYPES,
    METHODS,
    MOVING_METHODS,
    OF_THE_VALUE,
    OPERATORS,
    STAND_INS,
    VIEWING_METHODS,
    VIEWS,
    has_output,
    scalar_op,
)


class _Leaves:
    """The operands of one expression. Equal ones are read once, unless a call between them might write."""

    def __init__(self) -> None:
        self.nodes: list[ast.expr] = []
        self._positions: dict[str, int] = {}

    def add(self, node: ast.expr) -> Leaf:
        position = self._positions.setdefault(ast.dump(node), len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
        if has_effects(node):
            self._positions.clear()
        return Leaf(position)


def _number(node: ast.expr) -> Number | None:
    sign = ""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        sign, node = "-", node.operand
    value: Any = node.value if isinstance(node, ast.Constant) else None
    return Number(sign + repr(value)) if type(value) in (int, float) and value < math.inf else None


class _Rewriter(Copier):
    def body(self, definition: ast.FunctionDef) -> list[ast.stmt]:
        loosen_rebound(definition, lambda node: self.call(values.loosened, node))
        return super().body(definition)

    def _with_trail(self, function: Any, *args: ast.expr) -> ast.expr:
        return self.call(function, load(TRAIL), *map(self.visit, args))

    def _writable(self, node: ast.expr) -> ast.expr:
        return self.call(values.writable, node)

    def _constant(self, node: ast.expr, what: str) -> ast.expr:
        """An expression that must hold nothing traced."""
        if isinstance(node, ast.Starred):
            return ast.Starred(self._constant(node.value, what), node.ctx)
        if isinstance(node, ast.Constant) or self.resolve(node) is not UNKNOWN:
            return self.visit(node)
        return self.call(constant_only(what, self.source.place_of(node)), self.visit(node))

    def _value(self, node: ast.expr) -> ast.expr:
        """An expression of which only the value counts."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(ast.BoolOp(node.op, list(map(self._value, node.values))), node)
        is_plain = isinstance(node, ast.Constant | ast.Compare) or getattr(node, "attr", "") == "ndim"
        return self.visit(node) if is_plain else self.call(values.value, self.visit(node))

    def _index(self, node: Any) -> Any:
        """An integer expression, whose arithmetic can stay as it is."""
        is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
        if is_negation or not isinstance(node, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.Slice):
            return self.visit(node) if isinstance(node, ast.expr) else node
        for name, part in ast.iter_fields(node):
            setattr(node, name, list(map(self._index, part)) if isinstance(part, list) else self._index(part))
        return node

    # Arithmetic

    def _term(self, node: ast.expr, leaves: _Leaves) -> Term:
        if number := _number(node):
            return number
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in OPERATORS:
            args = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            return Apply(*OPERATORS[type(node.op)], tuple(self._term(arg, leaves) for arg in args))
        if isinstance(node, ast.Call) and (op := self._op_of(node)):
            return Apply(op, self.resolve(node.func), tuple(self._term(arg, leaves) for arg in node.args))
        return leaves.add(node)

    def _op_of(self, node: ast.Call) -> str | None:
        if node.keywords or any(isinstance(arg, ast.Starred) for arg in node.args):
            return None
        return scalar_op(self.resolve(node.func), len(node.args))

    def _expression(self, node: ast.expr) -> ast.expr:
        term = self._term(node, leaves := _Leaves())
        return self._with_trail(expression(term, self.order), *leaves.nodes) if leaves.nodes else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.MatMult):
            return self._with_trail(_from_library(np.dot, 2, self.order), node.left, node.right)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List):
            return ast.BinOp(self._literal_rows(node.left), node.op, self.visit(node.right))
        return self._expression(node) if type(node.op) in OPERATORS else self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return self._expression(node) if type(node.op) in OPERATORS else ast.UnaryOp(node.op, self._value(node.operand))

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        target = self._evaluated_once(node.target, statements)
        old = copy.deepcopy(target)
        old.ctx = ast.Load()
        new = self.visit(ast.copy_location(ast.BinOp(old, node.op, node.value), node))
        if isinstance(target, ast.Name):
            new = self.call(values.assigned, load(target.id), new)
        statements.append(ast.Assign([self.visit(target)], new))
        return [ast.copy_location(statement, node) for statement in statements]

    def _evaluated_once(self, node: Any, statements: list[ast.stmt]) -> Any:
        """The expression with each call in it replaced by a name, which a new statement assigns."""
        if not isinstance(node, ast.AST) or not has_effects(node):
            return node
        if isinstance(node, ast.Subscript | ast.Tuple | ast.Slice):
            for field, part in ast.iter_fields(node):
                if isinstance(part, list):
                    setattr(node, field, [self._evaluated_once(item, statements) for item in part])
                else:
                    setattr(node, field, self._evaluated_once(part, statements))
            return node
        self.locals.add(name := name_for(None, self.namespace))
        statements.append(ast.Assign([ast.Name(name, ast.Store())], self.visit(node)))
        return ast.copy_location(load(name), node)

    # Places where only the value counts

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return self.generic_visit(node)
        return ast.Compare(self._value(node.left), node.ops, list(map(self._value, node.comparators)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return ast.BoolOp(node.op, [self._constant(x, "`and` or `or` that picks a number") for x in node.values])

    def visit_If(self, node: Any) -> Any:
        test, node.test = self._value(node.test), ast.Constant(True)
        self.generic_visit(node)
        node.test = test
        return node

    visit_While = visit_IfExp = visit_Assert = visit_If

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        tests, node.ifs = node.ifs, []
        super().visit_comprehension(node)
        node.ifs = list(map(self._value, tests))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return ast.Subscript(self.visit(node.value), self._index(node.slice), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in ATTRIBUTES_OF_STORAGE and self.resolve(node) is UNKNOWN:
            return ast.Attribute(self._constant(node.value, f"`.{node.attr}`"), node.attr, node.ctx)
        return self.generic_visit(node)

    # Calls

    def other_call(self, node: ast.Call) -> ast.expr:
        if self._op_of(node):
            return self._expression(node)
        function, args, keywords = self.resolve(node.func), node.args, node.keywords
        if function is UNKNOWN and isinstance(node.func, ast.Attribute):
            if node.func.attr not in METHODS:
                return self._method(node, node.func)
            function, args = METHODS[node.func.attr], [node.func.value, *args]
        else:
            self.admit(function, node)
        function = STAND_INS.get(function, function)
        if has_output(function, len(args), [keyword.arg for keyword in keywords]):
            what = f"`{ast.unparse(node.func)}` with an output argument (assign its result to `out[:]`)"
            raise unsupported(what, self.source.place_of(node))
        if function is range:
            return self.call(range, *map(self._index, args))
        if function is np.real and self.source.function.__module__ == library.__name__:
            return self._value(args[0])
        if function in OF_THE_VALUE:
            given = [ast.keyword(keyword.arg, self._value(keyword.value)) for keyword in keywords]
            return self._writable(self.call(function, *map(self._value, args), keywords=given))
        if function in FLOAT_TYPES and len(args) == 1:
            return self.call(values.as_float, self.visit(args[0]))
        if function in library.LOOPS and _fits(library.LOOPS[function], args, keywords):
            operands = [*args, *(keyword.value for keyword in keywords)]
            return self._with_trail(_from_library(function, len(operands), self.order), *operands)
        if function in VIEWS or function in COPIES or (isinstance(function, type) and issubclass(function, tuple)):
            return self._moving(function, args, keywords)
        return self._on_constants(function, args, node)

    def _on_constants(self, function: Any, args: Sequence[ast.expr], node: ast.Call) -> ast.expr:
        name = f"`{ast.unparse(node.func)}`"
        what = f"{name} of a value that depends on the arguments, or of an array made in the function"
        keywords = [ast.keyword(keyword.arg, self._constant(keyword.value, what)) for keyword in node.keywords]
        callee = self.visit(node.func) if function is UNKNOWN else self.name(function)
        call = ast.Call(callee, [self._constant(arg, what) for arg in args], keywords)
        # What it returns would be taken for traced numbers if it were complex.
        return self._writable(
            self.call(constant_only(f"the complex result of {name}", self.source.place_of(node)), call)
        )

    def _is_float_type(self, node: ast.expr) -> bool:
        return any(self.resolve(node) is kind for kind in FLOAT_TYPES)

    def _literal_rows(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.List | ast.Tuple):
            return type(node)([self._literal_rows(item) for item in node.elts], ast.Load())
        return self.call(values.as_traced, self.visit(node))

    def _moving(self, function: Any, args: Sequence[ast.expr], keywords: Sequence[ast.keyword]) -> ast.expr:
        """A function that only views or moves elements. Where it is asked for floats, it gives traced numbers."""

        def argument(arg: ast.expr) -> ast.expr:
            if self._is_float_type(arg):
                return self.name(np.complex128)
            is_literal = function in (np.array, np.asarray) and isinstance(arg, ast.List | ast.Tuple)
            return self._literal_rows(arg) if is_literal else self.visit(arg)

        given = list(map(argument, args))
        if function in (np.zeros, np.ones) and len(args) == 1 and not keywords:
            return self.call(function, *given, self.name(np.complex128))
        if function is np.full_like:
            given[0] = self._writable(given[0])
        named = [ast.keyword(keyword.arg, argument(keyword.value)) for keyword in keywords]
        call = self.call(function, *given, keywords=named)
        return self._writable(call) if function in COPIES else call

    def _method(self, node: ast.Call, method: ast.Attribute) -> ast.expr:
        owner, name = method.value, method.attr

        def called(owner: ast.expr, args: list[ast.expr]) -> ast.expr:
            keywords = [ast.keyword(keyword.arg, self.visit(keyword.value)) for keyword in node.keywords]
            return ast.Call(ast.Attribute(owner, name, ast.Load()), args, keywords)

        if name == "astype" and len(node.args) == 1:
            if self._is_float_type(node.args[0]):
                return self.call(values.as_float, self.visit(owner))
            return self.call(values.as_type, self.visit(owner), self.visit(node.args[0]))
        if name in VIEWING_METHODS or name in MOVING_METHODS:
            call = called(self.visit(owner), list(map(self.visit, node.args)))
            return call if name in VIEWING_METHODS else self._writable(call)
        what = f"the method `{name}`"
        return self._writable(called(self._constant(owner, what), [self._constant(arg, what) for arg in node.args]))


def _fits(loop: Callable[..., Any], args: Sequence[Any], keywords: Sequence[ast.keyword]) -> bool:
    """Whether a call gives a library function just its leading arguments, in order."""
    names = list(inspect.signature(loop).parameters)
    required = len(names) - len(loop.__defaults__ or ())
    in_order = all(keyword.arg == name for keyword, name in zip(keywords, names[len(args) :]))
    return in_order and required <= len(args) + len(keywords) <= len(names)


@cache
def _from_library(function: Any, count: int, order: int) -> Any:
    """`function(trail, *arguments)`: Numba's own for constants, and our loops otherwise."""
    parameters = ["trail", *numbered("x", count)]
    arguments = ", ".join(parameters[1:])

    def implementation(kinds: Sequence[Any]) -> Any:
        if any(map(is_traced, kinds)):
            loop = rewritten(source_of(library.LOOPS[function]), order)
            return define(parameters, [f"return loop(trail, {arguments})"], loop=loop)
        return define(parameters, [f"return writable(own({arguments}))"], own=function, writable=values.writable)

    return by_type(define(parameters, [f"return implementation([{arguments}])"], implementation=implementation))


def rewritten(source: Source, order: int) -> Any:
    """The copy of a function that records derivatives up to `order`."""
    return (_Rewriter if order else Copier)(source, order).copy()
