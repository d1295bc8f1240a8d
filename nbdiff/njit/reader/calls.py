"""Whether a call is inlined, written out in loops, or left to Numba."""

from __future__ import annotations

import operator

import numpy as np
from numba import types
from numba.types import Type

from nbdiff.njit.ir import operations
from nbdiff.njit.ir.builder import constant
from nbdiff.njit.ir.statements import Role
from nbdiff.njit.ir.values import INEXACT, Value, is_scalar, tuple_value
from nbdiff.njit.reader import arrays, iteration, numpy_calls, scalars, vocabulary
from nbdiff.njit.reader.conversions import definite, literal
from nbdiff.njit.reader.numpy_calls import references
from nbdiff.njit.reader.sites import Site
from nbdiff.njit.reader.typed import Callee, is_the_users, overload_of
from nbdiff.runtime import abi


def of_dispatcher(site: Site, callee: Type, signature: abi.Signature) -> Value:
    owner = (callee.dispatcher_type if isinstance(callee, types.RecursiveCall) else callee).dispatcher
    if (owner.py_func.__module__ or "").startswith("nbdiff.kernels"):
        return site.leave(Role.CONSTANT, site.args[-1].leaves)  # a stand-in has asked it for positions
    if abi.is_opaque(owner, signature):
        return site.leave(Role.UNKNOWN, references([*site.args, *site.keywords.values()]), has_effects=True)
    declared = signature.return_type if abi.declared_signatures(owner) else None
    return _inline(site, Callee(owner.py_func, signature.args, declared, owner))


def _inline(site: Site, callee: Callee) -> Value:
    args = abi.fold_arguments(
        abi.pysignature(callee.function),
        list(site.args),
        dict(site.keywords),
        lambda _, __, x: x,
        lambda _, __, default: literal(site.b, operations.type_of(default), default),
        lambda _, __, rest: tuple_value(rest),
    )
    return site.inline(callee, args)


def of_builtin(site: Site, callee: Type, signature: abi.Signature) -> Value:
    b, function, args = site.b, site.function, site.args
    if function is len and (count := iteration.length(b, definite(b, args[0]))):
        return Value.of(count)
    if function is tuple and args and isinstance(args[0].type, types.BaseTuple):
        return args[0]
    if function is slice and not references(args):
        return b.compute(
            operations.call(slice, [x.type for x in args]),
            [t for x in args for t in x.leaves],
            (slice, *(x.type for x in args)),
        )
    if function == "item" and arrays.is_array(args[0].type) and len(args) == 1:
        shape = b.shape(args[0].temp)
        b.require(b.apply(operator.eq, b.size(shape), constant(1)), ValueError, "item() needs an array of size 1")
        return Value.of(b.load(args[0].temp, [constant(0)] * len(shape)))
    if function in ("item", "conjugate") and isinstance(args[0].type, INEXACT):
        return args[0] if function == "item" else Value.of(scalars.apply(site, np.conjugate, args[0].temp))
    if function in (min, max) and len(args) == 1 and isinstance(args[0].type, types.BaseTuple):
        site.args = args[0].items
    if vocabulary.is_standard(function) and all(isinstance(x.type, types.Optional) or is_scalar(x.type) for x in args):
        site.args = [definite(b, x) for x in site.args] if vocabulary.is_scalar_function(function) else site.args
    return scalars.elementwise(site) or numpy_calls.list_operation(site) or of_library(site, callee, signature)


def of_library(site: Site, callee: Type | None, signature: abi.Signature) -> Value:
    """A call that is left to Numba, unless it is the user's own code or needs a derivative."""
    function, draws = site.function, site.draws
    pysig = getattr(signature, "pysig", None)
    parameters = list(pysig.parameters.values()) if pysig else []
    if isinstance(callee, types.BoundFunction) and pysig:  # whose signature may leave out the receiver
        parameters = parameters[:1] * (len(parameters) < len(signature.args) + 1) + parameters
    if stream := vocabulary.stream_of(function):
        if getattr(function, "__name__", "") == "seed" and site.b.is_outermost:
            draws.seeded.add(stream)
        elif stream not in draws.seeded and not draws.unseeded:
            draws.unseeded = site.origin._replace(what=f"a random draw without a call of `{stream}.seed` before it")
    is_method = isinstance(function, str) and isinstance(
        site.args[0].type, types.Array | types.Number | types.UnicodeType
    )
    is_known = bool(stream) or is_method or vocabulary.is_standard(function)
    source = overload_of(callee, signature) if callee else None
    if site.is_active and is_known and (found := numpy_calls.expand(site, parameters)):
        return found
    if source and (site.is_active or source.is_the_users or (not is_known and references(site.args))):
        if not (isinstance(function, str) and not is_method and not source.is_the_users):
            return _inline(site, source)
    if is_known:
        return numpy_calls.leave(site, [parameter.name for parameter in parameters])
    is_theirs = is_the_users(function) and not isinstance(function, str)
    role = Role.ESCAPE if is_theirs else Role.UNKNOWN
    return site.leave(role, references([*site.args, *site.keywords.values()]), has_effects=is_theirs)
