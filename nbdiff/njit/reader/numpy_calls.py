"""Calls of NumPy's and Python's own functions. Numba runs them until a derivative turns out to pass through."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np
from numba import types

from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import ONE, ZERO, array_like, constant
from nbdiff.njit.ir.statements import Role, Temp, Temps
from nbdiff.njit.ir.values import Value, holds_floats, is_reference, is_scalar, leaf_types, tuple_value
from nbdiff.njit.reader import arrays, iteration, library, subscripts, vocabulary
from nbdiff.njit.reader.conversions import convert, foreign, invoke, literal
from nbdiff.njit.reader.sites import Site
from nbdiff.njit.reader.typed import Callee


def references(values: Sequence[Value]) -> Temps:
    return tuple(leaf for x in values for leaf in x.leaves if is_reference(leaf.type))


def _is_view(site: Site) -> bool:
    if not (site.args and isinstance(kind := site.args[0].type, types.Array) and isinstance(site.result, types.Array)):
        return False
    layouts: dict[Hashable, str] = {np.asarray: "CFA", np.ravel: "C", np.ascontiguousarray: "C", np.asfortranarray: "F"}
    fits = site.function in vocabulary.VIEWS or (kind.ndim > 0 and kind.layout in layouts.get(site.function, ""))
    return fits and kind.dtype == site.result.dtype


def leave(site: Site, parameters: Sequence[str]) -> Value:
    """Let Numba make the call, and say what it may do to its arguments."""
    function, given = site.function, dict(zip(parameters, site.args)) | dict(site.keywords)
    everything = references([*site.args, *site.keywords.values()])
    if _is_view(site) or (function == "view" and site.result.dtype == site.args[0].type.dtype):
        return site.leave(Role.REPEAT if function in vocabulary.REPEATING_VIEWS else Role.VIEW)
    if function == "view":
        return site.leave(Role.ESCAPE)
    if function in vocabulary.WRITERS or function in ("fill", "sort", "itemset"):
        return site.leave(Role.UNKNOWN, everything[:1], bool(vocabulary.stream_of(function)))
    if out := references([given.get("out", Value(types.none))]) or everything[2:] * (function is np.dot):
        return site.leave(Role.UNKNOWN, out)
    if isinstance(function, np.ufunc) and len(site.args) > function.nin:
        return site.leave(Role.UNKNOWN, references(site.args[function.nin :]))
    if function is np.nan_to_num and "copy" in given:
        return site.leave(Role.UNKNOWN, everything)
    if vocabulary.stream_of(function):
        return site.leave(Role.FRESH, has_effects=True)
    if function in (np.imag, np.angle) and isinstance(getattr(kind := site.args[0].type, "dtype", kind), types.Float):
        return site.leave(Role.CONSTANT)
    if function in vocabulary.BLANKS | vocabulary.STEPS:
        return site.leave(Role.BLANK if function in vocabulary.BLANKS else Role.CONSTANT)
    held = [kind for kind in leaf_types(site.result) if is_reference(kind)]
    makes_arrays = vocabulary.is_numpys(function) or function in ("astype", "flatten", operator.matmul)
    is_new = makes_arrays and all(isinstance(kind, types.Array) for kind in held)
    if held and (not is_new or function in vocabulary.VIEWS | vocabulary.VIEWS_OR_COPIES):
        return site.leave(Role.UNKNOWN, everything if function is next else ())
    return site.leave(
        Role.FRESH, rule=None if site.keywords else vocabulary.array_rule(function, [x.type for x in site.args])
    )


def expand(site: Site, parameters: Sequence[inspect.Parameter]) -> Value | None:
    """Write a call out so that it can be differentiated. None if we have nothing better than Numba's own code."""
    function = site.function
    if function in vocabulary.MOVERS:
        return _moved(site, parameters)
    if function in _WRITTEN_OUT and (result := _WRITTEN_OUT[function](site)) is not None:
        return result
    if function in library.SLOPES:
        return _stand_in(site, library.SLOPES[function], lambda: [site.leave(Role.CONSTANT)])
    return _stand_in(site, library.STAND_INS[function], list) if function in library.STAND_INS else None


def _stand_in(site: Site, function: Callable[..., object], leading: Callable[[], list[Value]]) -> Value | None:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*leading(), *site.args, **site.keywords)
    except TypeError:
        return None
    bound.apply_defaults()
    args = [x if isinstance(x, Value) else literal(site.b, operations.type_of(x), x) for x in bound.arguments.values()]
    result = site.inline(Callee(function, tuple(types.unliteral(x.type) for x in args)), args)
    if isinstance(kind := site.result, types.Array) and isinstance(result.type, types.Array):
        if kind.dtype != result.type.dtype or kind.layout not in ("A", result.type.layout):
            return Value.of(site.b.copy(result.temp, array_like(kind)))
    return result


def _moved(site: Site, parameters: Sequence[inspect.Parameter]) -> Value | None:
    """Numba moves the elements' numbers, which tells us where each element goes."""
    b, args = site.b, list(site.args)
    for parameter in parameters[len(args) :] if site.keywords else ():
        args.append(
            site.keywords.get(parameter.name) or literal(b, operations.type_of(parameter.default), parameter.default)
        )
    if (site.keywords and not parameters) or not arrays.is_array(site.result):
        return None
    sources: list[Temp] = []
    firsts = [ONE]

    def number(x: Value, holds_arrays: bool) -> Value:
        if holds_arrays and isinstance(x.type, types.BaseTuple):
            return tuple_value([number(item, False) for item in x.items])
        sources.append(source := subscripts.as_array(b, x, site.result.dtype))
        firsts.append(b.plus(firsts[-1], b.size(arrays.shape_of(b, source))))
        return Value.of(
            b.cast(firsts[-2], types.float64) if is_scalar(x.type) else arrays.numbered(b, source, firsts[-2])
        )

    for position in vocabulary.MOVERS[site.function]:
        args[position] = number(args[position], any(map(arrays.is_array, leaf_types(args[position].type))))
    numbers = invoke(b, site.function, args, Role.CONSTANT).temp
    return Value.of(arrays.gather(b, site.result, numbers, sources, firsts))


def _copy(site: Site) -> Value:
    """In the dtype, layout and rank of the result."""
    b, kind = site.b, array_like(site.result)
    source = subscripts.as_array(b, site.args[0], kind.dtype)
    shape = arrays.shape_of(b, source)
    if kind.ndim == len(shape) and arrays.is_array(source.type):
        return Value.of(b.copy(source, kind))
    result = b.allocate(kind, [ONE] * (kind.ndim - 1) + [b.size(shape)] if kind.ndim else [])
    with b.loops(shape) as index:
        place = [ZERO] * (kind.ndim - 1) + [arrays.ravel(b, index, shape)] if kind.ndim else []
        b.store(result, place, arrays.element(b, source, index, shape))
    return Value.of(result)


def _contiguous(site: Site) -> Value:
    """`np.ascontiguousarray`, which looks at the strides before it copies."""
    b, x = site.b, site.args[0]
    if not arrays.is_array(x.type) or x.type.layout != "A" or x.type.dtype != site.result.dtype:
        return _copy(site)
    result = b.cell(constant(0, site.result))
    is_dense = b.compute(operations.is_contiguous(x.type, site.result.layout), x.leaves, site.function).temp
    b.branch(is_dense, lambda: b.set(result, x.temp), lambda: b.set(result, _copy(site).temp))
    return Value.of(b.get(result))


def _full(site: Site) -> Value | None:
    if not (value := site.argument(1, "fill_value")):
        return None
    result = site.leave(Role.CONSTANT)
    arrays.assign(site.b, result.temp, value.temp, is_new=True)
    return result


def _fill(site: Site) -> Value:
    arrays.assign(site.b, site.args[0].temp, site.args[1].temp)
    return Value(types.none)


def _sum(site: Site) -> Value | None:
    b, x, axis = site.b, site.args[0], site.argument(1, "axis")
    if not arrays.is_array(x.type):
        return None
    shape, dtype = b.shape(x.temp), getattr(site.result, "dtype", site.result)
    rule = vocabulary.scalar_rule(operator.add, 2)
    add: Callable[[Temp, Sequence[Temp]], Temp] = lambda total, index: b.apply(
        operator.add, total, b.cast(b.load(x.temp, index), dtype), rule=rule, fast=True
    )
    if is_scalar(site.result):
        total = b.cell(constant(0, dtype))
        with b.loops(shape, x.type.layout) as index:
            b.set(total, add(b.get(total), index))
        return Value.of(b.get(total))
    if not axis or not isinstance(axis.type, types.Integer):
        return None
    chosen, result = b.cast(axis.temp, types.intp), b.cell(constant(0, array_like(site.result)))
    arrays.require_inside(b, chosen, constant(len(shape)))
    for k in range(len(shape)):

        def along(k: int = k) -> None:
            totals = b.allocate(result.type, shape[:k] + shape[k + 1 :], zeroed=True)
            with b.loops(shape) as index:
                b.store(totals, place := index[:k] + index[k + 1 :], add(b.load(totals, place), index))
            b.set(result, totals)

        b.branch(b.either(*(b.apply(operator.eq, chosen, constant(n)) for n in (k, k - len(shape)))), along)
    return Value.of(b.get(result))


def _svd(site: Site) -> Value:
    """Numba's default is the full decomposition, whose extra vectors have no derivative."""
    b, a, full = site.b, site.args[0], site.argument(1, "full_matrices")
    is_full = convert(b, full, types.boolean).temp if full else constant(True, types.boolean)
    is_square = b.apply(operator.eq, *b.shape(a.temp))
    message = "for the derivative of np.linalg.svd of a matrix that is not square, pass full_matrices=False"
    b.branch(is_full, lambda: b.require(is_square, ValueError, message))
    rule = vocabulary.array_rule(library.reduced_svd, [a.type])
    return foreign(b, operations.call(library.reduced_svd, [a.type]), [a], Role.FRESH, rule=rule)


def list_operation(site: Site) -> Value | None:
    """One that moves items. What is not a list is taken apart first, so that only lists have to be mirrored."""
    b, function, args = site.b, site.function, list(site.args)
    is_method = function in vocabulary.LIST_METHODS and isinstance(args[0].type, types.List)
    if not (is_method or (function in vocabulary.LIST_FUNCTIONS and isinstance(site.result, types.List) and args)):
        return None
    kind = args[0].type if is_method else site.result
    if function in (list, "extend") and not isinstance(args[-1].type, types.List):
        if not (holds_floats(kind) and (source := iteration.iterable(b, args[-1]))):
            return None
        target = args[0] if is_method else new_list(site, kind, [])
        with b.loop(source.count()) as i:
            item = convert(b, cast(Value, source.item(i)), kind.dtype)
            invoke(b, "append", [target, item], Role.MOVE, target.leaves)
        return Value(types.none) if is_method else target
    if len({x.type.dtype for x in (*args, Value(kind)) if isinstance(x.type, types.List)}) > 1 and function != "append":
        return None
    if function in ("append", "insert"):
        args[-1] = convert(b, args[-1], kind.dtype)
    writes = (is_method and function != "copy") or function in (operator.iadd, operator.imul)
    return invoke(b, function, args, Role.MOVE, args[0].leaves if writes else ())


def new_list(site: Site, kind: types.List, items: Sequence[Value]) -> Value:
    return foreign(site.b, operations.build_list([kind.dtype] * len(items), kind), items, Role.MOVE)


_WRITTEN_OUT: dict[Hashable, Callable[[Site], Value | None]] = {
    **dict.fromkeys([np.array, np.asarray, np.copy, np.ravel, np.atleast_1d, "astype", "flatten"], _copy),
    np.ascontiguousarray: _contiguous,
    np.asfortranarray: _contiguous,
    np.full: _full,
    np.full_like: _full,
    "fill": _fill,
    np.sum: _sum,
    np.linalg.svd: _svd,
}
