"""Functions of scalars, alone and mapped over arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from functools import partial, reduce

import numpy as np
from numba import types

from nbdiff.core.op import ops
from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import Builder, constant
from nbdiff.njit.ir.statements import Role, Rule, Temp
from nbdiff.njit.ir.values import Value, is_scalar
from nbdiff.njit.reader import arrays, vocabulary
from nbdiff.njit.reader.conversions import foreign
from nbdiff.njit.reader.sites import Site
from nbdiff.njit.reader.typed import Callee
from nbdiff.runtime.abi import DUFunc, as_dtype

MAX_UNROLLED_POWER = 64
_DIVISIONS = operator.truediv, operator.floordiv, operator.mod


def apply(site: Site, function: Hashable, *args: Temp) -> Temp:
    b, kinds = site.b, tuple(x.type for x in args)
    if isinstance(function, DUFunc):
        return _vectorized(site, function, args)
    if function in (min, max) and len(args) > 2:
        return reduce(partial(apply, site, function), args)
    if site.checks_division and function in _DIVISIONS:
        b.require(b.apply(operator.ne, args[1], constant(0)), ZeroDivisionError, "division by zero")
    result = operations.resolved(function, kinds)[1].return_type
    if function is np.sign and isinstance(result, types.Complex):  # whose meaning differs between Numba's versions
        return foreign(b, operations.call(function, kinds), [*map(Value.of, args)], Role.FRESH, site.origin).temp
    if isinstance(result, types.Integer | types.Boolean) or function in vocabulary.STEPS:
        return b.apply(function, *args)
    if function is operator.pow and isinstance(result, types.Float) and _is_small_integer(args[1]):
        return _power(site, b.cast(args[0], result), args[1])
    if not (rule := vocabulary.scalar_rule(function, len(args))):
        return foreign(b, operations.call(function, kinds), [*map(Value.of, args)], Role.FRESH, site.origin).temp
    is_cheap = getattr(rule.function, "cheap", function in (min, max))
    return b.apply(function, *args, rule=rule, cheap=is_cheap, fast=site.is_fast)


def part(b: Builder, z: Temp, name: str) -> Temp:
    op = getattr(ops, name)
    return b.compute(operations.kernel(op.kernel, [z.type], z.type.underlying_float), [z], name, Rule(op)).temp


def _is_small_integer(x: Temp) -> bool:
    return isinstance(x.type, types.Integer) and isinstance(x.constant, int) and abs(x.constant) <= MAX_UNROLLED_POWER


def _power(site: Site, x: Temp, exponent: Temp) -> Temp:
    """Numba multiplies such a power out, and so does its rule."""
    assert isinstance(exponent.constant, int)
    operation = operations.static_power(x.type, exponent.constant)
    rule = Rule(ops.constant_power, (("exponent", float(exponent.constant)),))
    return site.b.compute(operation, [x], (math.pow, exponent.constant), rule, 0 <= exponent.constant <= 4).temp


def _vectorized(site: Site, function: DUFunc, args: Sequence[Temp]) -> Temp:
    """A call of a `@vectorize` function, for the types of the loop that Numba picks."""
    kinds = tuple(x.type for x in args)
    operations.resolved(function, kinds)  # which compiles a loop for them, if it may
    signature, _ = function.find_ewise_function(kinds)
    values = [Value.of(site.b.cast(x, kind)) for x, kind in zip(args, signature.args)]
    return site.inline(Callee(function._dispatcher.py_func, signature.args, signature.return_type), values).temp


def where(site: Site, condition: Temp, x: Temp, y: Temp) -> Temp:
    b, kind = site.b, site.result.dtype
    return b.select(b.cast(condition, types.boolean), b.cast(x, kind), b.cast(y, kind))


def elementwise(site: Site) -> Value | None:
    """An operator, a ufunc or a function of `math` on numbers and arrays of them. None for any other call."""
    b, function, args = site.b, site.function, [*site.args, *site.keywords.values()]
    if set(site.keywords) - {"out"} or not all(arrays.is_array(x.type) or is_scalar(x.type) for x in args) or not args:
        return None
    temps, plain = [x.temp for x in args], vocabulary.IN_PLACE.get(function, function)
    if function is np.where and len(args) == 3:
        return Value.of(arrays.mapped(b, site.result, partial(where, site), temps))
    if not (vocabulary.is_scalar_function(plain) or isinstance(plain, DUFunc)) or plain is operator.matmul:
        return None
    if not any(arrays.is_array(x.type) for x in temps):
        return Value.of(apply(site, plain, *temps)) if is_scalar(site.result) else None
    is_ufunc = isinstance(plain, np.ufunc | DUFunc)
    if not (is_ufunc or plain is abs or plain.__module__ == "_operator") or getattr(plain, "nout", 1) > 1:
        return None
    site.checks_division = False  # arrays follow NumPy's rules
    if plain is not function and arrays.is_array(temps[0].type):
        arrays.update(b, temps[0], partial(apply, site, _as_ufunc(plain, temps)), temps)
        return args[0]
    if isinstance(plain, np.ufunc | DUFunc) and len(args) > plain.nin:
        arrays.update(b, temps[-1], partial(apply, site, plain), temps[:-1])
        return args[-1]
    if arrays.is_array(site.result):
        return Value.of(arrays.mapped(b, site.result, partial(apply, site, plain), temps))
    is_cells = is_scalar(site.result) and is_ufunc  # Numba gives a scalar for arrays without axes
    return Value.of(apply(site, plain, *(arrays.element(b, x, [], []) for x in temps))) if is_cells else None


def _as_ufunc(function: Hashable, operands: Sequence[Temp]) -> Hashable:
    """On bools, `+` and `*` would count."""
    are_flags = all(as_dtype(getattr(x.type, "dtype", x.type)).kind == "b" for x in operands)
    logical: dict[Hashable, Hashable] = {operator.add: np.add, operator.mul: np.multiply}
    return logical.get(function, function) if are_flags else function
