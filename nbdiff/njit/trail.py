"""The trail: a native tape of statements, and the sweeps along it.

A traced number is a complex128 whose real part is the value, and whose imaginary part holds the bits of its place on
the trail, or 0 for a constant. So Numba's own indexing, slicing and unification with floats work on traced numbers.

An entry is `count, places of the inputs, partials, slots, count`. At second order the Hessian follows the partials,
and there are three slots for the sweeps to work in, not one. A place is the offset of the slots, in 4-byte units.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.kernels.arithmetic import chain
from nbdiff.runtime import native

native_only = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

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


@intrinsic
def traced(_: Any, value: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = context.make_complex(builder, types.complex128)
        number.real, number.imag = args[0], builder.bitcast(args[1], ir.DoubleType())
        return number._getvalue()

    return types.complex128(types.float64, types.int64), generate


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


@inlined
def _append(trail: int, count: int, numbers: int, slots: int) -> tuple[int, int]:
    """Add an entry with empty slots. Returns the address of its inputs' places, and its own place."""
    top = _word(trail + TOP)
    following = top + 8 + 4 * count + 8 * (numbers + slots)
    if following > _word(trail + CAPACITY):
        _grow(trail, following)
    memory, own = _word(trail + MEMORY), following - 4 - 8 * slots
    _set_word(trail + TOP, following)
    _set_unit(memory + top, count)
    for slot in range(slots):
        _set_real(memory + own + 8 * slot, 0.0)
    _set_unit(memory + following - 4, count)
    return memory + top + 4, own >> 2


@inlined
def record(trail: int, value: float, places: Any, numbers: Any, slots: int) -> complex:
    """A statement's result, from its inputs' places and its partial derivatives."""
    any_traced = 0
    for i in range(len(places)):
        any_traced |= places[i]
    if not any_traced:
        return traced(value, 0)
    address, place = _append(trail, len(places), len(numbers), slots)
    for i in range(len(places)):
        _set_unit(address + 4 * i, places[i])
    for i in range(len(numbers)):
        _set_real(address + 4 * len(places) + 8 * i, numbers[i])
    return traced(value, place)


@native_only
def inputs(trail: int, values: np.ndarray, slots: int) -> np.ndarray:
    numbers = np.empty(values.size, np.complex128)
    for i in range(values.size):
        numbers[i] = traced(values[i], _append(trail, 0, 0, slots)[1])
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


@native_only
def reverse(trail: int) -> None:
    """Carry cotangents back, at first order."""
    memory = _word(trail + MEMORY)
    entry = memory + _word(trail + TOP)
    while entry > memory + START:
        count, cotangent = np.int64(_unit(entry - 4)), _real(entry - 12)
        entry -= 16 + 12 * count
        if cotangent != 0:
            partials = entry + 4 + 4 * count
            i = 0
            while i != count:  # a `for` would be unrolled and vectorised, which costs more than it saves here
                _add_to(memory + 4 * _unit(entry + 4 + 4 * i), _times(cotangent, _real(partials + 8 * i)))
                i += 1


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
