"""The memory in which the adjoint of `@njit` code keeps values between its two sweeps.

A tape hands out memory from large blocks, and gives it back all at once, or back to a mark. The blocks then wait in a
pool, because touching a new page costs more than the sweep that fills it. A tape also holds references to arrays.
Blocks and references are nodes of one list.
"""

import ctypes

from nbdiff.core.forks import in_each_child
from nbdiff.runtime import buffers, native
from nbdiff.runtime.ir import Function, Int, Unit, Value
from nbdiff.tuning import (
    MAX_RECORD_BUDGET,
    MIN_RECORD_BUDGET,
    SMALLEST_TAPE_BLOCK,
    SNAPSHOTS_PER_BUDGET,
    TAPE_POOL_BYTES,
)

# The words of a tape. STACK_FLOOR is the lowest address that recursion may reach, and a mark copies the others.
TOP, LIMIT, LAST, USED, STACK_FLOOR = range(5)
WORDS, MARK_WORDS = 5, 4
PREVIOUS, RELEASE, OWNER = range(3)  # of a node. A block has no `RELEASE`, and its size class in place of an owner.
NODE_BYTES = 64
LOCK, POOLED, FREE = range(3)  # of the pool, which has a list of free blocks for each power of two
_LARGEST = 1 << 60


def _set(f: Function, record: Value, word: Int, value: Int) -> None:
    f.store(value, f.at(record, word))


def _pointer(f: Function, address: Int) -> Value:
    return f.convert("inttoptr", f.coerce(address), "ptr")


def _lock(f: Function) -> Value:
    pool = f.symbol("tape_pool")
    with f.forever() as continue_if:
        continue_if(f.emit(f"atomicrmw xchg {f.at(pool, LOCK)}, i64 1 acquire", "i64") != 0)
    return pool


def _unlock(f: Function, pool: Value) -> None:
    f.emit(f"atomicrmw xchg {f.at(pool, LOCK)}, i64 0 release", "i64")


def _push(f: Function, tape: Value, address: Value, release: Int, owner: Int) -> None:
    node = _pointer(f, address)
    for word, value in (PREVIOUS, f.field(tape, LAST)), (RELEASE, release), (OWNER, owner):
        _set(f, node, word, value)
    _set(f, tape, LAST, address)


def _write_drain(unit: Unit) -> None:
    """Give the pool's blocks back to the system."""
    f = unit.define("drain", "void", public=True)
    pool = _lock(f)
    with f.count(0, 64) as power, f.forever() as continue_if:
        block = f.field(pool, FREE + power, "ptr")
        continue_if(block != 0)
        _set(f, pool, FREE + power, f.field(block, PREVIOUS))
        f.call("free", "void", block)
    _set(f, pool, POOLED, 0)
    _unlock(f, pool)
    f.ret()


def _write_reserve(unit: Unit) -> None:
    """`(tape, bytes) -> address`, or 0 if there is no memory."""
    f = unit.define("reserve", "i64", "ptr", "i64", public=True)
    tape, wanted = f.arguments
    with f.when(f.compare("ugt", wanted, _LARGEST), rarely=True):
        f.ret(0)
    size = (wanted + 15) & -16
    with f.when(f.field(tape, LIMIT) - f.field(tape, TOP) <= size, rarely=True):
        power = f.cell(SMALLEST_TAPE_BLOCK.bit_length() - 1)
        with f.forever() as continue_if:
            continue_if(f.binary("shl", f.constant(1), power.get()) < size + 2 * NODE_BYTES)
            power.set(power.get() + 1)
        capacity, pool = f.binary("shl", f.constant(1), power.get()), _lock(f)
        block = f.cell(f.field(pool, FREE + power.get()))
        with f.when(block.get() != 0):
            _set(f, pool, FREE + power.get(), f.field(_pointer(f, block.get()), PREVIOUS))
            _set(f, pool, POOLED, f.field(pool, POOLED) - capacity)
        _unlock(f, pool)
        with f.when(block.get() == 0):
            block.set(f.convert("ptrtoint", f.call("malloc", "ptr", capacity), "i64"))
        with f.when(block.get() == 0):
            f.call("drain", "void")
            block.set(f.convert("ptrtoint", f.call("malloc", "ptr", capacity), "i64"))
        with f.when(block.get() == 0):
            f.ret(0)
        _push(f, tape, block.get(), 0, power.get())
        _set(f, tape, TOP, block.get() + NODE_BYTES)
        _set(f, tape, LIMIT, block.get() + capacity)
    address = f.field(tape, TOP)
    _set(f, tape, TOP, address + size)
    _set(f, tape, USED, f.field(tape, USED) + size)
    f.ret(address)


def _write_hold(unit: Unit) -> None:
    """`(tape, release, owner, bytes) -> 0 if there is no memory`. In the end the tape calls `release(owner)`."""
    f = unit.define("hold", "i64", "ptr", "i64", "i64", "i64", public=True)
    tape, release, owner, size = f.arguments
    address = f.call("reserve", "i64", tape, 24)
    with f.when(address != 0):
        _push(f, tape, address, release, owner)
        _set(f, tape, USED, f.field(tape, USED) + size)
    f.ret(address)


def _write_marks(unit: Unit) -> None:
    f = unit.define("mark", "i64", "ptr", public=True)
    (tape,) = f.arguments
    state = [f.field(tape, word) for word in range(MARK_WORDS)]
    address = f.call("reserve", "i64", tape, 8 * len(state))
    with f.when(address != 0):
        for word, value in enumerate(state):
            _set(f, _pointer(f, address), word, value)
    f.ret(address)

    f = unit.define("is_full", "i64", "ptr", "i64", public=True)
    before = f.field(_pointer(f, f.arguments[1]), USED)
    budget = f.min(f.max(SNAPSHOTS_PER_BUDGET * before, MIN_RECORD_BUDGET), MAX_RECORD_BUDGET)
    budget = f.max(budget, 2 * before)  # so that the snapshots and one record both grow as a square root
    f.ret(f.convert("zext", f.field(f.arguments[0], USED) - before > budget, "i64"))


def _write_reset(unit: Unit) -> None:
    """`(tape, mark)`, where a mark of 0 is the beginning."""
    f = unit.define("reset", "i64", "ptr", "i64", public=True)
    tape, mark = f.arguments
    source = f.select(mark == 0, f.zeros(), _pointer(f, mark))
    state = [f.field(source, word) for word in range(MARK_WORDS)]
    with f.forever() as continue_if:
        address = f.field(tape, LAST)
        continue_if(address != state[LAST])
        node = _pointer(f, address)
        _set(f, tape, LAST, f.field(node, PREVIOUS))
        with f.when(f.field(node, RELEASE) != 0) as otherwise:
            f.call(f.field(node, RELEASE, "ptr"), "void", f.field(node, OWNER, "ptr"))
            otherwise()
            power = f.field(node, OWNER)
            pool = _lock(f)
            pooled = f.field(pool, POOLED) + f.binary("shl", f.constant(1), power)
            with f.when(pooled <= TAPE_POOL_BYTES):
                _set(f, node, PREVIOUS, f.field(pool, FREE + power))
                _set(f, pool, FREE + power, address)
                _set(f, pool, POOLED, pooled)
            _unlock(f, pool)
            with f.when(pooled > TAPE_POOL_BYTES):
                f.call("free", "void", node)
    for word, value in enumerate(state):
        _set(f, tape, word, value)
    f.ret(0)


def _write_adopt(unit: Unit) -> None:
    """`(tape, a task's tape)`, which takes over all that the other holds."""
    f = unit.define("adopt", "i64", "ptr", "ptr", public=True)
    tape, other = f.arguments
    link = f.cell(f.at(other, LAST))
    with f.forever() as continue_if:
        continue_if(f.load(link.get()) != 0)
        link.set(f.load(link.get(), "ptr"))
    f.store(f.field(tape, LAST), link.get())
    _set(f, tape, LAST, f.field(other, LAST))
    _set(f, tape, USED, f.field(tape, USED) + f.field(other, USED))
    f.ret(0)


def _write() -> Unit:
    unit = Unit()
    unit.reserve("tape_pool", 8 * (FREE + 64))
    for write in _write_drain, _write_reserve, _write_hold, _write_marks, _write_reset, _write_adopt:
        write(unit)
    return unit


@native.once
def _library() -> native.Library:
    library = native.library(
        native.Source("tape", _write), "drain reserve hold mark is_full reset adopt tape_pool".split(), {}
    )
    buffers.when_memory_is_short(library["drain"])

    def empty_pool() -> None:  # another thread may have had its lock
        ctypes.memset(library["tape_pool"], 0, 8 * (FREE + 64))

    in_each_child(empty_pool)
    return library


def address(name: str) -> int:
    return _library()[name]
