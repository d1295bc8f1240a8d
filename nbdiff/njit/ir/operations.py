"""The operations that statements are made of. Nearly all are Numba's own code for a function and its types."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache

from llvmlite import ir
from numba import types
from numba.types import Type

from nbdiff.njit.ir.statements import Lowering, Operation
from nbdiff.runtime.abi import (
    BaseContext,
    Dispatcher,
    Signature,
    cgutils,
    compile_inline,
    cpu_target,
    fold_arguments,
    get_array_memory_extents,
)

_INSTRUCTIONS: dict[Hashable, str] = {
    operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv",
}  # fmt: skip
FAST = "reassoc", "nsz", "arcp", "contract"  # `fastmath`, but for its licence to ignore NaN and infinity


@cache
def resolved(function: Hashable, kinds: tuple[Type, ...]) -> tuple[Type, Signature]:
    """What Numba would call for these arguments. A string names a method of the first."""
    context = cpu_target.typing_context
    if isinstance(function, str):
        callee = context.resolve_getattr(kinds[0], function)
        return callee, context.resolve_function_type(callee, kinds[1:], {})
    callee = context.resolve_value_type(function)
    if (signature := context.resolve_function_type(callee, kinds, {})) is None:
        raise TypeError(f"Numba has no {function} for {kinds}")
    return callee, signature


def call(function: Hashable, kinds: Sequence[Type]) -> Operation:
    """It looks the function up again as it is lowered, so a copy with other types works too."""

    def lower(context: BaseContext, builder: ir.IRBuilder, given: Signature, args: Sequence[ir.Value]) -> ir.Value:
        callee, signature = resolved(function, given.args)
        entries, wanted = list(zip(args, given.args)), signature.args
        receiver = [context.cast(builder, *entries.pop(0), signature.recvr)] if isinstance(function, str) else []

        def rest(k: int, _: object, items: Sequence[tuple[ir.Value, Type]]) -> ir.Value:
            return context.make_tuple(
                builder, wanted[k], [context.cast(builder, *x, t) for x, t in zip(items, wanted[k])]
            )

        one: Callable[..., ir.Value] = lambda k, _, entry: context.cast(builder, *entry, wanted[k])
        default: Callable[..., ir.Value] = lambda k, _, value: context.get_constant_generic(builder, wanted[k], value)
        if signature.pysig:
            values = fold_arguments(signature.pysig, entries, {}, one, default, rest)
        else:
            values = [one(k, None, entry) for k, entry in enumerate(entries)]
        return context.get_function(callee, signature)(builder, [*receiver, *values])

    return Operation(lower, tuple(kinds), resolved(function, tuple(kinds))[1].return_type)


def arithmetic(function: Hashable, signature: Signature, flags: Sequence[str]) -> Operation:
    kind = signature.return_type
    if function in _INSTRUCTIONS and isinstance(kind, types.Float) and signature.args == (kind, kind):
        lower: Lowering = lambda _, builder, __, args: getattr(builder, _INSTRUCTIONS[function])(*args, flags=flags)
        return Operation(lower, signature.args, kind)
    return call(function, signature.args)


def kernel(function: Dispatcher, kinds: Sequence[Type], result: Type) -> Operation:
    """A scalar kernel of the registry."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        compiled = compile_inline(function.py_func, signature.args, result)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, args)

    return Operation(lower, tuple(kinds), result)


def cast(source: Type, target: Type) -> Operation:
    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        result = context.cast(builder, args[0], source, target)
        context.nrt.incref(builder, target, result)
        return result

    return Operation(lower, (source,), target)


def constant(kind: Type, value: object) -> Operation:
    def lower(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        result = context.get_constant_generic(builder, kind, value)
        context.nrt.incref(builder, kind, result)
        return result

    return Operation(lower, (), kind)


def first(*kinds: Type) -> Operation:
    return Operation(lambda _, __, ___, args: args[0], kinds, kinds[0])


def select(kind: Type) -> Operation:
    return Operation(lambda _, builder, __, args: builder.select(*args), (types.boolean, kind, kind), kind)


def extent(kind: Type, axis: int) -> Operation:
    lower: Lowering = lambda context, builder, _, args: builder.extract_value(
        context.make_array(kind)(context, builder, args[0]).shape, axis
    )
    return Operation(lower, (kind,), types.intp)


def _spread(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
    index, count = args
    return builder.select(builder.icmp_signed("==", count, count.type(1)), count.type(0), index)


SPREAD = Operation(_spread, (types.intp, types.intp), types.intp)  # an index along an axis that may be broadcast


def overlap(a: Type, b: Type) -> Operation:
    """Whether the stretches of memory that two arrays span have a byte in common."""

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        def span(kind: Type, value: ir.Value) -> tuple[ir.Value, ir.Value]:
            array = context.make_array(kind)(context, builder, value)
            shape, strides = (
                [builder.extract_value(x, k) for k in range(kind.ndim)] for x in (array.shape, array.strides)
            )
            return get_array_memory_extents(context, builder, kind, array, shape, strides, array.data)

        (low, high), (other_low, other_high) = map(span, (a, b), args)
        return builder.and_(builder.icmp_unsigned("<", low, other_high), builder.icmp_unsigned("<", other_low, high))

    return Operation(lower, (a, b), types.boolean)


def build_list(kinds: Sequence[Type], result: Type) -> Operation:
    lower: Callable[..., ir.Value] = lambda context, builder, given, args: context.build_list(
        builder, given.return_type, args
    )
    return Operation(lower, tuple(kinds), result)


def type_of(value: object) -> Type:
    return cpu_target.typing_context.resolve_value_type(value)


def static_power(kind: Type, exponent: int) -> Operation:
    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        product = one = context.get_constant(kind, 1)
        square = args[0]
        for bit in reversed(f"{abs(exponent):b}"):
            product, square = builder.fmul(product, square) if bit == "1" else product, builder.fmul(square, square)
        return builder.fdiv(one, product) if exponent < 0 else product

    return Operation(lower, (kind,), kind)


def element_view(kind: Type, index: Type) -> Operation:
    """An array without axes, at an index that is known to be in range."""
    result = kind.copy(ndim=0, layout="C")

    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        array, view = context.make_array(kind)(context, builder, args[0]), context.make_array(result)(context, builder)
        data = cgutils.get_item_pointer(
            context, builder, kind, array, cgutils.unpack_tuple(builder, args[1], kind.ndim)
        )
        context.populate_array(view, data=data, shape=[], strides=[], itemsize=array.itemsize, meminfo=array.meminfo)
        context.nrt.incref(builder, result, view._getvalue())
        return view._getvalue()

    return Operation(lower, (kind, index), result)


def is_contiguous(kind: Type, layout: str) -> Operation:
    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        array, holds = context.make_array(kind)(context, builder, args[0]), cgutils.true_bit
        step = array.itemsize
        for axis in range(kind.ndim)[:: -1 if layout == "C" else 1]:
            count, stride = (builder.extract_value(x, axis) for x in (array.shape, array.strides))
            fits = builder.or_(builder.icmp_signed("==", stride, step), builder.icmp_signed("<=", count, count.type(1)))
            holds, step = builder.and_(holds, fits), builder.mul(step, count)
        return holds

    return Operation(lower, (kind,), types.boolean)


def same_bits(kind: Type) -> Operation:
    def lower(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]) -> ir.Value:
        bits = ir.IntType(8 * context.get_abi_sizeof(context.get_data_type(kind)))
        cells = [cgutils.alloca_once_value(builder, context.get_value_as_data(builder, kind, x)) for x in args]
        return builder.icmp_unsigned(
            "==", *(builder.load(builder.bitcast(x, bits.as_pointer()), align=1) for x in cells)
        )

    return Operation(lower, (kind, kind), types.boolean)
