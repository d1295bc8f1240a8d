"""A NumPy memory handler that recycles large buffers, so that a new result takes no page faults.

NumPy calls it with the GIL held, and only for the arrays that our entry point allocates.
"""

import ctypes
import mmap

from nbdiff.runtime import abi, native
from nbdiff.runtime.ir import Function, Unit, Value
from nbdiff.tuning import HUGE_PAGE_BYTES, MAX_FREE_BUFFERS, MAX_FREE_BYTES, MAX_SPARE_BYTES

ALIGNMENT = 64

# The free list is a stack of free buffers. Two words before each buffer hold its allocation and its size.
# One large workspace waits apart, for any program that it is large enough for.
DRAIN, SPARE, COUNT, BYTES, BUFFERS = range(5)
ALLOCATION, SIZE = -1, -2


def _write_remove(module: Unit) -> None:
    f = module.define("remove", "ptr", "i64")
    free_list = f.symbol("free_list")
    buffer, count = f.field(free_list, BUFFERS + f.arguments[0], "ptr"), f.field(free_list, COUNT) - 1
    with f.count(f.arguments[0], count) as slot:
        f.store(f.field(free_list, BUFFERS + slot + 1), f.at(free_list, BUFFERS + slot))
    f.store(count, f.at(free_list, COUNT))
    f.store(f.field(free_list, BYTES) - f.field(buffer, SIZE), f.at(free_list, BYTES))
    f.ret(buffer)


def _release(f: Function, buffer: Value) -> None:
    f.call("free", "void", f.field(buffer, ALLOCATION, "ptr"))


def _release_spare(f: Function) -> None:
    with f.when((spare := f.field(f.symbol("free_list"), SPARE, "ptr")) != 0):
        _release(f, spare)
        f.store(0, f.at(f.symbol("free_list"), SPARE))


def _write_workspaces(module: Unit) -> None:
    f = module.define("take_workspace", "ptr", "ptr", "i64", public=True)
    spare, size = f.field(f.symbol("free_list"), SPARE, "ptr"), f.arguments[1]
    with f.when((spare != 0) & (size >= HUGE_PAGE_BYTES)):
        with f.when(f.field(spare, SIZE) >= size):
            f.store(0, f.at(f.symbol("free_list"), SPARE))
            f.ret(spare)
        _release_spare(f)
    f.ret(f.call("take", "ptr", *f.arguments))

    f = module.define("give_back_workspace", "void", "ptr", "ptr", "i64", public=True)
    place, size = f.at(f.symbol("free_list"), SPARE), f.field(f.arguments[1], SIZE)
    with f.when((f.load(place) == 0) & (size >= HUGE_PAGE_BYTES) & (size <= MAX_SPARE_BYTES)):
        f.store(f.arguments[1], place)
        f.ret()
    f.call("give_back", "void", *f.arguments)


def _write_take(module: Unit) -> None:
    f = module.define("take", "ptr", "ptr", "i64", public=True)
    free_list, size = f.symbol("free_list"), f.arguments[1]
    count = f.field(free_list, COUNT)
    with f.count(0, count) as age:  # the newest is the likeliest to be in the CPU's cache
        slot = count - 1 - age
        with f.when(f.field(f.field(free_list, BUFFERS + slot, "ptr"), SIZE) == size):
            f.ret(f.call("remove", "ptr", slot))
    attempt = f.cell(0, "ptr")
    with f.forever() as continue_if:  # where memory is short, the free buffers go back to the system
        attempt.set(f.call("malloc", "ptr", size + 2 * ALIGNMENT))
        continue_if((attempt.get() == 0) & (f.field(free_list, COUNT) > 0))
        _release(f, f.call("remove", "ptr", 0))
    with f.when(attempt.get() == 0):
        _release_spare(f)
        with f.when(f.field(free_list, DRAIN) != 0):
            f.call(f.field(free_list, DRAIN, "ptr"), "void")
        attempt.set(f.call("malloc", "ptr", size + 2 * ALIGNMENT))
    allocation = attempt.get()
    with f.when(allocation == 0):
        f.ret(allocation)
    if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy does: they take far fewer faults, and misses of the TLB
        with f.when(size >= HUGE_PAGE_BYTES):
            start = f.convert("ptrtoint", allocation, "i64") & -mmap.PAGESIZE
            f.call("madvise", "i32", start, size, f.constant(mmap.MADV_HUGEPAGE, "i32"))
    buffer = f.at(allocation, 2 * ALIGNMENT - (f.convert("ptrtoint", allocation, "i64") & ALIGNMENT - 1), "i8")
    f.store(allocation, f.at(buffer, ALLOCATION))
    f.store(size, f.at(buffer, SIZE))
    f.ret(buffer)


def _write_take_zeroed(module: Unit) -> None:
    """The handler's `calloc`. We never ask for zeros, but code that the garbage collector runs meanwhile may."""
    f = module.define("take_zeroed", "ptr", "ptr", "i64", "i64", public=True)
    size = f.arguments[1] * f.arguments[2]
    buffer = f.call("take", "ptr", f.arguments[0], size)
    with f.when(buffer != 0):
        f.call("memset", "ptr", buffer, f.constant(0, "i32"), size)
    f.ret(buffer)


def _write_give_back(module: Unit) -> None:
    f = module.define("give_back", "void", "ptr", "ptr", "i64", public=True)
    free_list, buffer = f.symbol("free_list"), f.arguments[1]
    size = f.field(buffer, SIZE)
    with f.when(size > MAX_FREE_BYTES):
        _release(f, buffer)
        f.ret()
    with f.forever() as continue_if:
        continue_if(
            (f.field(free_list, COUNT) == MAX_FREE_BUFFERS) | (f.field(free_list, BYTES) + size > MAX_FREE_BYTES)
        )
        _release(f, f.call("remove", "ptr", 0))
    f.store(buffer, f.at(free_list, BUFFERS + f.field(free_list, COUNT)))
    f.store(f.field(free_list, COUNT) + 1, f.at(free_list, COUNT))
    f.store(f.field(free_list, BYTES) + size, f.at(free_list, BYTES))


def _write() -> Unit:
    module = Unit()
    module.reserve("free_list", 8 * (BUFFERS + MAX_FREE_BUFFERS))
    _write_remove(module)
    _write_take(module)
    _write_take_zeroed(module)
    _write_give_back(module)
    _write_workspaces(module)
    module.define("refuse", "ptr", public=True).ret(0)
    return module


@native.once
def _library() -> native.Library:
    exports = "take take_zeroed take_workspace give_back give_back_workspace refuse free_list".split()
    return native.library(native.Source("buffers", _write), exports, {})


def when_memory_is_short(drain: int) -> None:
    """Name a native function that frees another pool."""
    ctypes.c_void_p.from_address(_library()["free_list"] + 8 * DRAIN).value = drain


@native.once
def handler(of_workspaces: bool) -> object:
    """The capsule that `PyDataMem_SetHandler` takes."""
    library, suffix = _library(), "_workspace" * of_workspaces
    record = abi.MemoryHandler(
        b"nbdiff",
        abi.HANDLER_VERSION,
        None,
        library["take" + suffix],
        library["take_zeroed"],
        library["refuse"],
        library["give_back" + suffix],
    )
    native.keep_forever((record, abi.HANDLER_NAME))  # a capsule only points to its name
    new_capsule = abi.python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new_capsule(ctypes.addressof(record), abi.HANDLER_NAME, None)
