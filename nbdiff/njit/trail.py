"""The trail: a native tape of statements, and the sweeps along it.

A traced number is a complex128 whose real part is the value, and whose imaginary part holds the bits of its place on
the trail, or 0 for a constant. So Numba's own indexing, slicing and unification with floats work on traced numbers.

An entry is `count, places of the inputs, partials, slots, count`. At second order the Hessian follows the partials,
and there are three slots for the sweeps to work in, not one. A place is the offset of the slots, in 4-byte units.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbdiff.kernels.arithmetic import chain
from nbdiff.njit.values import inlined, native_only
from nbdiff.runtime import native

MEMORY, TOP, CAPACITY, HEADER_BYTES = 0, 8, 16, 24  # a trail is the address of this header
START = 24  # the slots before it belong to all constants
MAX_BYTES, MAX_KEPT_BYTES = 4 << 32, 256 << 20

_realloc = types.ExternalFunction("realloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_chain = chain.forward
_spare = np.zeros(1, np.int64)  # the last trail, kept so that the next takes no page faults
native.keep_forever(_spare)


def _accessors(kind: Any) -> tuple[Any, Any]:
    def place(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(kind).as_pointer())

    def read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(place(context, builder, args[0]), align=4)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], place(context, builder, args[0]), align=4)

    return (
        intrinsic(lambda _, address: (kind(types.int64), read)),
        intrinsic(lambda _, address, value: (types.void(types.int64, kind), write)),
    )


_word, _set_word = _accessors(types.int64)
_unit, _set_unit = _accessors(types.uint32)
_real, _set_real = _accessors(types.float64)


@intrinsic
def _swap_spare(_: Any, trail: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = context.add_dynamic_addr(builder, _spare.ctypes.data, "spare trail")
        return builder.atomic_rmw("xchg", builder.bitcast(address, ir.IntType(64).as_pointer()), args[0], "seq_cst")

    return types.int64(types.int64), generate


@intrinsic
def place_of(_: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.extract_value(args[0], 1), ir.IntType(64))

    return types.int64(types.complex128), generate


@native_only
def _grow(trail: int, size: int) -> None:
    capacity = min(2 * size + 65536, MAX_BYTES)
    memory = _realloc(_word(trail + MEMORY), capacity) if size <= capacity else 0
    if not memory:
        _free(_word(trail + MEMORY))
        _free(trail)
        raise MemoryError("the record of an @njit function's steps, which its derivative needs, does not fit in memory")
    _set_word(trail + MEMORY, memory)
    _set_word(trail + CAPACITY, capacity)


@native_only
def begin() -> int:
    trail = _swap_spare(0)
    if not trail:
        trail = _realloc(0, HEADER_BYTES)
        _set_word(trail + MEMORY, 0)
        _grow(trail, START)
    _set_word(trail + TOP, START)
    for offset in range(0, START, 8):
        _set_real(_word(trail + MEMORY) + offset, 0.0)
    return trail


@native_only
def end(trail: int) -> None:
    if _word(trail + CAPACITY) <= MAX_KEPT_BYTES:
        trail = _swap_spare(trail)
    if trail:
        _free(_word(trail + MEMORY))
        _free(trail)


def _append(context: Any, builder: Any, trail: Any, places: Sequence[Any], numbers: Sequence[Any], slots: int) -> Any:
    """Emit the code that adds an entry with empty slots, and gives its place."""
    word, unit = ir.IntType(64), ir.IntType(32)

    def at(address: Any, offset: int, kind: Any) -> Any:
        return builder.inttoptr(builder.add(address, word(offset)), kind.as_pointer())

    count = unit(len(places))
    fields = [count, *(builder.trunc(x, unit) for x in places), *numbers, *[ir.DoubleType()(0)] * slots, count]
    *offsets, size = accumulate((4 if field.type == unit else 8 for field in fields), initial=0)
    top = builder.load(at(trail, TOP, word))
    following = builder.add(top, word(size))
    with cgutils.if_unlikely(builder, builder.icmp_signed(">", following, builder.load(at(trail, CAPACITY, word)))):
        signature = types.none(types.int64, types.int64)
        context.get_function(types.Dispatcher(_grow), signature)(builder, [trail, following])
    entry = builder.add(builder.load(at(trail, MEMORY, word)), top)
    builder.store(following, at(trail, TOP, word))
    for field, offset in zip(fields, offsets):
        builder.store(field, at(entry, offset, field.type), align=4)
    return builder.lshr(builder.add(top, word(offsets[-1] - 8 * slots)), word(2))


def _recorder(slots: int) -> Any:
    def define(typing: Any, trail: Any, value: Any, inputs: Any, numbers: Any) -> Any:
        typing.resolve_function_type(types.Dispatcher(_grow), (types.int64, types.int64), {})
        return types.complex128(types.int64, types.float64, inputs, numbers), generate

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (trail, value), (inputs, numbers) = args[:2], (cgutils.unpack_tuple(builder, x) for x in args[2:])
        places = [builder.bitcast(builder.extract_value(x, 1), ir.IntType(64)) for x in inputs]
        place = cgutils.alloca_once_value(builder, ir.IntType(64)(0))
        with builder.if_then(cgutils.is_true(builder, reduce(builder.or_, places)) if places else cgutils.true_bit):
            builder.store(_append(context, builder, trail, places, numbers, slots), place)
        result = context.make_complex(builder, types.complex128)
        result.real, result.imag = value, builder.bitcast(builder.load(place), ir.DoubleType())
        return result._getvalue()

    return intrinsic(define)


# By order: `record(trail, value, inputs, partial derivatives)` gives a statement's result as a traced number.
RECORDERS = {1: _recorder(slots=1), 2: _recorder(slots=3)}
_record_first, _record_second = RECORDERS.values()


@native_only
def inputs(trail: int, values: np.ndarray, order: int) -> np.ndarray:
    numbers = np.empty(values.size, np.complex128)
    for i in range(values.size):
        numbers[i] = _record_first(trail, values[i], (), ()) if order == 1 else _record_second(trail, values[i], (), ())
    return numbers


@native_only
def seed(trail: int, numbers: np.ndarray, slot: int, vector: np.ndarray) -> None:
    for i in range(numbers.size):
        if place_of(numbers[i]):
            address = _word(trail + MEMORY) + 4 * place_of(numbers[i]) + 8 * slot
            _set_real(address, _real(address) + vector[i])


@native_only
def harvest(trail: int, numbers: np.ndarray, slot: int, vector: np.ndarray) -> None:
    for i in range(numbers.size):
        vector[i] = _real(_word(trail + MEMORY) + 4 * place_of(numbers[i]) + 8 * slot) if place_of(numbers[i]) else 0.0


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
    memory, top = _word(trail + MEMORY), _word(trail + TOP)
    entry = memory + START
    while entry < memory + top:
        count = np.int64(_unit(entry))
        partials, total = entry + 4 + 4 * count, 0.0
        for i in range(count):
            total += _times(_real(partials + 8 * i), _real(memory + 4 * _unit(entry + 4 + 4 * i) + 8 * slot))
        own = partials + 8 * count * (1 if order == 1 else count + 1)
        _add_to(own + 8 * slot, total)
        entry = own + (12 if order == 1 else 28)


@inlined
def _hand_back(memory: int, entry: int, count: int) -> int:
    cotangent = _real(entry - 12)
    entry -= 16 + 12 * count
    if cotangent != 0:
        for i in range(count):
            partial = _real(entry + 4 + 4 * count + 8 * i)
            _add_to(memory + 4 * _unit(entry + 4 + 4 * i), _times(cotangent, partial))
    return entry


@native_only
def reverse(trail: int) -> None:
    """Carry cotangents back, at first order."""
    memory = _word(trail + MEMORY)
    entry = memory + _word(trail + TOP)
    while entry > memory + START:
        count = np.int64(_unit(entry - 4))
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
    row, total = entry + 4 + 12 * count + 8 * count * i, 0.0
    for j in range(count):
        total += _times(_real(row + 8 * j), _real(memory + 4 * _unit(entry + 4 + 4 * j)))
    return total


@native_only
def reverse_of_forward(trail: int) -> None:
    """Given tangents in slot 0, carry cotangents back in slot 1, and their tangents in slot 2."""
    memory = _word(trail + MEMORY)
    entry = memory + _word(trail + TOP)
    while entry > memory + START:
        count, cotangent, change = np.int64(_unit(entry - 4)), _real(entry - 20), _real(entry - 12)
        entry -= 32 + count * (12 + 8 * count)
        for i in range(count):
            slots, partial = memory + 4 * _unit(entry + 4 + 4 * i), _real(entry + 4 + 4 * count + 8 * i)
            _add_to(slots + 8, _times(cotangent, partial))
            _add_to(slots + 16, _times(change, partial) + _times(cotangent, _curvature(memory, entry, count, i)))


@native_only
def forward_of_forward(trail: int) -> None:
    """Given tangents in slots 0 and 1, carry the second derivative along both in slot 2."""
    memory, top = _word(trail + MEMORY), _word(trail + TOP)
    entry = memory + START
    while entry < memory + top:
        count, total = np.int64(_unit(entry)), 0.0
        for i in range(count):
            slots, partial = memory + 4 * _unit(entry + 4 + 4 * i), _real(entry + 4 + 4 * count + 8 * i)
            total += _times(partial, _real(slots + 16)) + _times(_real(slots + 8), _curvature(memory, entry, count, i))
        entry += 32 + count * (12 + 8 * count)
        _set_real(entry - 12, total)
