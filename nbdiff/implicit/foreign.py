"""Running a user's solver, which nobody differentiates: traced if it can be, and otherwise as plain Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import numba
import numpy as np

from nbdiff.core.errors import name_of
from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor, from_array, operand
from nbdiff.implicit.layout import Layout
from nbdiff.kernels.on_demand.callback import call_python
from nbdiff.transforms.closures import Closure, closure, detached
from nbdiff.transforms.structures import flatten, tree_map
from nbdiff.transforms.wrappers import Function

_evaluate: ContextVar[Function] = ContextVar("nbdiff_function_for_numba")
_MAX_DEPTH = 3  # of functions that functions capture


def solved(solve: Function, f: Closure, start: Tensor, layout: Layout) -> Tensor:
    """`solve(f, start)`, where both become trees. The result has no derivative."""
    role = f"the result of {name_of(solve)}"
    try:
        traced = closure(layout.on_vectors(partial(solve, layout.on_trees(f)), role), start)
    except Exception:  # a fault of the solver's own comes up again when it runs
        return _in_python(solve, f, start, layout, role)
    return ops.stop_gradient(traced.graph.replay(list(map(detached, [start, *traced.parameters])))[0])


def _plain(x: Tensor) -> Any:
    return np.array(x)[()]


def _in_python(solve: Function, f: Closure, start: Tensor, layout: Layout, role: str) -> Tensor:
    captured: list[Tensor] = []
    _with_tensors(solve, lambda x: captured.append(operand(x)))
    graph, specs = f.graph, [x.spec for x in f.parameters]

    def run(vector: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        parameters = [Tensor(x, spec) if spec.weak else from_array(x) for x, spec in zip(arrays, specs)]
        on_trees, values = layout.on_trees(Closure(graph, parameters)), iter(arrays[len(specs) :])
        plain, first = lambda x: tree_map(_plain, on_trees(x)), tree_map(_plain, layout.tree(from_array(vector)))
        token = _evaluate.set(plain)
        try:
            function = _for_numba(numba.typeof(first)) if hasattr(solve, "py_func") else plain
            return [layout.flat(_with_tensors(solve, lambda _: next(values)[()])(function, first), role).payload]
        finally:
            _evaluate.reset(token)

    operands = map(ops.stop_gradient, [start, *f.parameters, *captured])
    return call_python(name_of(solve), run, [start.spec.dense], *operands)[0]


def _with_tensors(value: Any, replace: Callable[[Tensor], object], depth: int = _MAX_DEPTH) -> Any:
    """A copy of a function with something else for each tensor that it captures. What holds none stays as it is."""
    if isinstance(value, Tensor):
        return replace(value)
    if not depth:
        return value
    parts, rebuild = _parts(value)
    changed = [_with_tensors(x, replace, depth - callable(value)) for x in parts]
    return value if all(new is old for new, old in zip(changed, parts)) else rebuild(changed)


def _parts(value: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords], lambda x: partial(x[0], *x[1], **x[2])
    if type(value) is FunctionType:
        with suppress(ValueError):  # a cell is still empty
            parts = [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
            return parts, partial(_function_like, value)
    leaves, structure = flatten(value)
    return [] if structure.is_leaf() else leaves, structure.unflatten


def _function_like(old: FunctionType, parts: list[Any]) -> FunctionType:
    cells = tuple(
        cell if content is cell.cell_contents else CellType(content)
        for cell, content in zip(old.__closure__ or (), parts[1:])
    )
    new = FunctionType(old.__code__, old.__globals__, old.__name__, parts[0], cells)
    new.__kwdefaults__ = old.__kwdefaults__
    return new


def _evaluated(x: object) -> object:
    return _evaluate.get()(x)


@cache
def _for_numba(kind: numba.types.Type) -> Function:
    """A function that an `@njit` solver can call. There is one for each type, so that the solver compiles once."""

    @numba.njit
    def function(x: Any) -> Any:
        with numba.objmode(y=kind):
            y = _evaluated(x)
        return y

    return function
