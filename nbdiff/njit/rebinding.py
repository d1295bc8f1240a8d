"""Finds names that start as a constant array and are rebound later, as in `y = y0`, then `y = y + dt * f(y)`.

Numba gives such a name one type, so the constant must become an array of traced numbers from the start.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence

Convert = Callable[[ast.expr], ast.expr]


def loosen_rebound(definition: ast.FunctionDef, convert: Convert) -> None:
    """Wrap in `convert` each value that gets a name which a later loop or branch rebinds."""
    parameters = {parameter.arg for parameter in definition.args.args}
    for name in sorted(parameters & _rebound(definition.body) - _compared_with_none(definition)):
        again = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
        definition.body.insert(0, ast.copy_location(again, definition))
    for block in list(_blocks(definition)):
        for position, statement in enumerate(block):
            if isinstance(statement, ast.Assign):
                names = _rebound(block[position + 1 :])
                statement.value = _converted(statement.targets[0], statement.value, names, convert)


def _blocks(definition: ast.FunctionDef) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(definition):
        if isinstance(node, ast.stmt):
            yield from (getattr(node, "body", []), getattr(node, "orelse", []))


def _rebound(statements: Sequence[ast.stmt]) -> set[str]:
    compound = [statement for statement in statements if isinstance(statement, ast.For | ast.While | ast.If)]
    assignments = [node for statement in compound for node in ast.walk(statement) if isinstance(node, ast.Assign)]
    targets = [node for assignment in assignments for node in ast.walk(assignment) if isinstance(node, ast.Name)]
    return {target.id for target in targets if isinstance(target.ctx, ast.Store)}


def _compared_with_none(definition: ast.FunctionDef) -> set[str]:
    """Numba drops the dead branch of `if x is None` only while `x` is the argument itself."""
    tests = [node for node in ast.walk(definition) if isinstance(node, ast.Compare)]
    return {x.left.id for x in tests if isinstance(x.left, ast.Name) and isinstance(x.ops[0], ast.Is | ast.IsNot)}


def _converted(target: ast.expr, value: ast.expr, names: set[str], convert: Convert) -> ast.expr:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        value.elts = [_converted(*pair, names, convert) for pair in zip(target.elts, value.elts)]
        return value
    is_rebound = isinstance(target, ast.Name) and target.id in names
    is_existing = isinstance(value, ast.Name | ast.Subscript | ast.Attribute)
    return ast.copy_location(convert(value), value) if is_rebound and is_existing else value
