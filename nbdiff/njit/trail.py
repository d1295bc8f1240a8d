"""The trail: a native tape of statements, and the sweeps along it.

A traced number is a complex128 whose real part is the value, and whose imaginary part holds the bits of its place on
the trail, or 0 for a constant. So Numba's own indexing, slicing and unification with floats work on traced numbers.

An entry is `count, places of the inputs, partials, slots, count`. At second order the Hessian follows the partials,
and there are three slots for the sweeps to work in, not one. A place is the offset of the slots, in units.
`_layout` gives the offsets.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.kernels.arithmetic import chain
from nbdiff.njit.values import inlined, native_only
from nbdiff.runtime import abi, native
from nbdiff.runtime.abi import BaseContext, Signature, TypingContext, cgutils

MEMORY, TOP, CAPACITY, HEADER_BYTES = 0, 8, 16, 24  # a trail is the address of this header
UNIT, REAL = 4, 8  # the bytes of a count or a place, and of a partial derivative or a slot
SLOTS = 0, 1, 3  # how many, by order
SLOT_1, SLOT_2 = REAL, 2 * REAL  # their offsets from slot 0
START = REAL * max(SLOTS)  # the slots before it belong to all constants
MAX_BYTES, MAX_KEPT_BYTES = UNIT << 32, 256 << 20

_realloc = types.ExternalFunction("realloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_chain = chain.kernel
_spare = np.zeros(1, np.int64)  # the last trail, kept so that the next takes no page faults
native.keep_forever(_spare)

# Each thread notes its open trail. An exception skips `end`, and the thread's next call then takes that trail over.
_OPEN = abi.python_api("PyThread_tss_alloc", ctypes.c_int64)()
ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(_OPEN))
_of_thread = types.ExternalFunction("PyThread_tss_get", types.int64(types.int64))
_set_of_thread = types.ExternalFunction("PyThread_tss_set", types.int32(types.int64, types.int64))


def _accessors(kind: Any) -> tuple[Any, Any]:
    def place(context: BaseContext, builder: ir.IRBuilder, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(kind).as_pointer())

    def read(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.load(place(context, builder, args[0]), align=UNIT)

    def write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        builder.store(args[1], place(context, builder, args[0]), align=UNIT)

    return (
        intrinsic(lambda _, address: (kind(types.int64), read)),
        intrinsic(lambda _, address, value: (types.void(types.int64, kind), write)),
    )


_word, _set_word = _accessors(types.int64)
_unit, _ = _accessors(types.uint32)
_real, _set_real = _accessors(types.float64)


@intrinsic
def _swap_spare(_: TypingContext, trail: Any) -> Any:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        address = context.add_dynamic_addr(builder, _spare.ctypes.data, "spare trail")
        return builder.atomic_rmw("xchg", builder.bitcast(address, ir.IntType(64).as_pointer()), args[0], "seq_cst")

    return types.int64(types.int64), generate


@intrinsic
def place_of(_: TypingContext, number: Any) -> Any:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(builder.extract_value(args[0], 1), ir.IntType(64))

    return types.int64(types.complex128), generate


@native_only
def _grow(trail: int, size: int) -> None:
    capacity = min(2 * size + 65536, MAX_BYTES)
    memory = _realloc(_word(trail + MEMORY), capacity) if size <= capacity else 0
    if not memory:
        _set_of_thread(_OPEN, 0)
        _free(_word(trail + MEMORY))
        _free(trail)
        raise MemoryError("the record of an @njit function's steps, which its derivative needs, does not fit in memory")
    _set_word(trail + MEMORY, memory)
    _set_word(trail + CAPACITY, capacity)


@native_only
def begin() -> int:
    trail = _of_thread(_OPEN) or _swap_spare(0)
    if not trail:
        trail = _realloc(0, HEADER_BYTES)
        _set_word(trail + MEMORY, 0)
        _grow(trail, START)
    _set_of_thread(_OPEN, trail)
    _set_word(trail + TOP, START)
    for offset in range(0, START, REAL):
        _set_real(_word(trail + MEMORY) + offset, 0.0)
    return trail


@native_only
def end(trail: int) -> None:
    _set_of_thread(_OPEN, 0)
    if _word(trail + CAPACITY) <= MAX_KEPT_BYTES:
        trail = _swap_spare(trail)
    if trail:
        _free(_word(trail + MEMORY))
        _free(trail)


@inlined
def _layout(count: int, order: int) -> tuple[int, int, int, int]:
    """The offsets of an entry's partials, Hessian and slots, and its size."""
    partials = UNIT + UNIT * count
    hessian = partials + REAL * count
    slots = hessian + REAL * count * count * (order - 1)
    return partials, hessian, slots, slots + REAL * SLOTS[order] + UNIT


@inlined
def _input(memory: int, entry: int, i: int) -> int:
    """The address of the slots of an entry's input."""
    return memory + UNIT * _unit(entry + UNIT + UNIT * i)


def _append(
    context: BaseContext, builder: ir.IRBuilder, trail: Any, places: Sequence[Any], numbers: Sequence[Any], order: int
) -> Any:
    """Emit the code that adds an entry with empty slots, and gives its place."""
    word, unit = ir.IntType(64), ir.IntType(8 * UNIT)

    def at(address: Any, offset: int, kind: Any) -> Any:
        return builder.inttoptr(builder.add(address, word(offset)), kind.as_pointer())

    partials, _, slots, size = _layout.py_func(len(places), order)
    top = builder.load(at(trail, TOP, word))
    following = builder.add(top, word(size))
    with cgutils.if_unlikely(builder, builder.icmp_signed(">", following, builder.load(at(trail, CAPACITY, word)))):
        signature = types.none(types.int64, types.int64)
        context.get_function(types.Dispatcher(_grow), signature)(builder, [trail, following])
    entry = builder.add(builder.load(at(trail, MEMORY, word)), top)
    builder.store(following, at(trail, TOP, word))
    units = [unit(len(places)), *(builder.trunc(place, unit) for place in places)]
    reals = [*numbers, *[ir.DoubleType()(0)] * SLOTS[order]]
    fields = [*zip(range(0, size, UNIT), units), *zip(range(partials, size, REAL), reals), (size - UNIT, units[0])]
    for offset, field in fields:
        builder.store(field, at(entry, offset, field.type), align=UNIT)
    return builder.udiv(builder.add(top, word(slots)), word(UNIT))


def _recorder(order: int) -> Any:
    def define(typing: TypingContext, trail: Any, value: Any, inputs: Any, numbers: Any) -> Any:
        typing.resolve_function_type(types.Dispatcher(_grow), (types.int64, types.int64), {})
        return types.complex128(types.int64, types.float64, inputs, numbers), generate

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        (trail, value), (inputs, numbers) = args[:2], (cgutils.unpack_tuple(builder, x) for x in args[2:])
        places = [builder.bitcast(builder.extract_value(x, 1), ir.IntType(64)) for x in inputs]
        place = cgutils.alloca_once_value(builder, ir.IntType(64)(0))
        with builder.if_then(cgutils.is_true(builder, reduce(builder.or_, places)) if places else cgutils.true_bit):
            builder.store(_append(context, builder, trail, places, numbers, order), place)
        result = context.make_complex(builder, types.complex128)
        result.real, result.imag = value, builder.bitcast(builder.load(place), ir.DoubleType())
        return result._getvalue()

    return intrinsic(define)


# By order: `record(trail, value, inputs, partial derivatives)` gives a statement's result as a traced number.
RECORDERS = {order: _recorder(order) for order in (1, 2)}
_record_first, _record_second = RECORDERS.values()


@native_only
def inputs(trail: int, values: np.ndarray, order: int) -> np.ndarray:
    numbers = np.empty(values.size, np.complex128)
    for i in range(values.size):
        numbers[i] = _record_first(trail, values[i], (), ()) if order == 1 else _record_second(trail, values[i], (), ())
    return numbers


@native_only
def seed(trail: int, numbers: np.ndarray, slot: int, vector: np.ndarray) -> None:
    first = _word(trail + MEMORY) + REAL * slot
    for i in range(numbers.size):
        place = place_of(numbers[i])
        if place:
            _add_to(first + UNIT * place, vector[i])


@native_only
def harvest(trail: int, numbers: np.ndarray, slot: int, vector: np.ndarray) -> None:
    first = _word(trail + MEMORY) + REAL * slot
    for i in range(numbers.size):
        place = place_of(numbers[i])
        vector[i] = _real(first + UNIT * place) if place else 0.0


@inlined
def _times(a: float, b: float) -> float:
    product = a * b
    return product if product == product else _chain(a, b)


@inlined
def _add_to(address: int, amount: float) -> None:
    _set_real(address, _real(address) + amount)


@native_only
def forward(trail: int, slot: int, order: int) -> None:
    """Carry tangents along in one slot."""
    memory = _word(trail + MEMORY)
    entry, top = memory + START, memory + _word(trail + TOP)
    while entry < top:
        count, total = np.int64(_unit(entry)), 0.0
        partials, _, slots, size = _layout(count, order)
        for i in range(count):
            total += _times(_real(entry + partials + REAL * i), _real(_input(memory, entry, i) + REAL * slot))
        _add_to(entry + slots + REAL * slot, total)
        entry += size


@inlined
def _hand_back(memory: int, following: int, count: int) -> int:
    """Pass on the cotangent of the entry that ends at `following`, and return where it starts."""
    partials, _, slots, size = _layout(count, 1)
    entry = following - size
    cotangent = _real(entry + slots)
    if cotangent != 0:
        for i in range(count):
            _add_to(_input(memory, entry, i), _times(cotangent, _real(entry + partials + REAL * i)))
    return entry


@native_only
def reverse(trail: int) -> None:
    """Carry cotangents back, at first order."""
    memory = _word(trail + MEMORY)
    entry = memory + _word(trail + TOP)
    while entry > memory + START:
        count = np.int64(_unit(entry - UNIT))
        if count == 1:  # with a constant count, the next entry's address does not wait for this load
            entry = _hand_back(memory, entry, 1)
        elif count == 2:
            entry = _hand_back(memory, entry, 2)
        elif count == 3:
            entry = _hand_back(memory, entry, 3)
        else:
            entry = _hand_back(memory, entry, count)


@inlined
def _curvature(memory: int, entry: int, count: int, i: int) -> float:
    """Row `i` of an entry's Hessian, times the tangents in slot 0."""
    _, hessian, _, _ = _layout(count, 2)
    row, total = entry + hessian + REAL * count * i, 0.0
    for j in range(count):
        total += _times(_real(row + REAL * j), _real(_input(memory, entry, j)))
    return total


@native_only
def reverse_of_forward(trail: int) -> None:
    """Given tangents in slot 0, carry cotangents back in slot 1, and their tangents in slot 2."""
    memory = _word(trail + MEMORY)
    entry = memory + _word(trail + TOP)
    while entry > memory + START:
        count = np.int64(_unit(entry - UNIT))
        partials, _, slots, size = _layout(count, 2)
        entry -= size
        cotangent, change = _real(entry + slots + SLOT_1), _real(entry + slots + SLOT_2)
        for i in range(count):
            target, partial = _input(memory, entry, i), _real(entry + partials + REAL * i)
            _add_to(target + SLOT_1, _times(cotangent, partial))
            _add_to(target + SLOT_2, _times(change, partial) + _times(cotangent, _curvature(memory, entry, count, i)))


@native_only
def forward_of_forward(trail: int) -> None:
    """Given tangents in slots 0 and 1, carry the second derivative along both in slot 2."""
    memory = _word(trail + MEMORY)
    entry, top = memory + START, memory + _word(trail + TOP)
    while entry < top:
        count, total = np.int64(_unit(entry)), 0.0
        partials, _, slots, size = _layout(count, 2)
        for i in range(count):
            source, partial = _input(memory, entry, i), _real(entry + partials + REAL * i)
            tangent, second = _real(source + SLOT_1), _real(source + SLOT_2)
            total += _times(partial, second) + _times(tangent, _curvature(memory, entry, count, i))
        _set_real(entry + slots + SLOT_2, total)
        entry += size
