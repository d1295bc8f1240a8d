"""A NumPy memory handler that recycles large buffers, so that a new result takes no page faults.

NumPy calls it with the GIL held, and only for the arrays that our entry point allocates.
"""

import ctypes
from typing import Any

from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Module, Value

LARGE_BYTES = 32 << 10
SLOTS, MAX_KEPT_BYTES = 256, 256 << 20
ALIGNMENT = 64

# The shelf is a stack of free buffers. Two words before each buffer hold its allocation and its size.
COUNT, BYTES, BUFFERS = 0, 1, 2
ALLOCATION, SIZE = -1, -2


def _write_remove(module: Module) -> None:
    f = module.define("remove", "ptr", "i64")
    shelf = f.symbol("shelf")
    buffer, count = f.field(shelf, BUFFERS + f.arguments[0], "ptr"), f.field(shelf, COUNT) - 1
    with f.count(f.arguments[0], count) as slot:
        f.store(f.field(shelf, BUFFERS + slot + 1), f.at(shelf, BUFFERS + slot))
    f.store(count, f.at(shelf, COUNT))
    f.store(f.field(shelf, BYTES) - f.field(buffer, SIZE), f.at(shelf, BYTES))
    f.leave(buffer)


def _release(f: Function, buffer: Value) -> None:
    f.call("free", "void", f.field(buffer, ALLOCATION, "ptr"))


def _write_take(module: Module) -> None:
    f = module.define("take", "ptr", "ptr", "i64", public=True)
    shelf, size = f.symbol("shelf"), f.arguments[1]
    count = f.field(shelf, COUNT)
    with f.count(0, count) as age:  # the newest is the likeliest to be in the CPU's cache
        slot = count - 1 - age
        with f.when(f.field(f.field(shelf, BUFFERS + slot, "ptr"), SIZE) == size):
            f.leave(f.call("remove", "ptr", slot))
    allocation = f.call("malloc", "ptr", size + 2 * ALIGNMENT)
    with f.when(allocation == 0):
        f.leave(allocation)
    buffer = f.at(allocation, 2 * ALIGNMENT - (f.convert("ptrtoint", allocation, "i64") & ALIGNMENT - 1), "i8")
    f.store(allocation, f.at(buffer, ALLOCATION))
    f.store(size, f.at(buffer, SIZE))
    f.leave(buffer)


def _write_give_back(module: Module) -> None:
    f = module.define("give_back", "void", "ptr", "ptr", "i64", public=True)
    shelf, buffer = f.symbol("shelf"), f.arguments[1]
    size = f.field(buffer, SIZE)
    with f.when(size > MAX_KEPT_BYTES):
        _release(f, buffer)
        f.leave()
    with f.forever() as go_on_if:
        go_on_if((f.field(shelf, COUNT) == SLOTS) | (f.field(shelf, BYTES) + size > MAX_KEPT_BYTES))
        _release(f, f.call("remove", "ptr", 0))
    f.store(buffer, f.at(shelf, BUFFERS + f.field(shelf, COUNT)))
    f.store(f.field(shelf, COUNT) + 1, f.at(shelf, COUNT))
    f.store(f.field(shelf, BYTES) + size, f.at(shelf, BYTES))


def _write() -> Module:
    module = Module()
    module.reserve("shelf", 8 * (BUFFERS + SLOTS))
    _write_remove(module)
    _write_take(module)
    _write_give_back(module)
    module.define("refuse", "ptr", public=True).leave(0)
    return module


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *((name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")),
    )


@native.once
def handler() -> Any:
    """The capsule that `PyDataMem_SetHandler` takes."""
    library = native.library("buffers", _write, ["take", "give_back", "refuse"], {})
    record = _Handler(b"nbdiff", 1, None, library["take"], library["refuse"], library["refuse"], library["give_back"])
    name, pointer = b"mem_handler", ctypes.c_void_p
    native.keep_forever((library, record, name))
    new_capsule = native.python_api("PyCapsule_New", ctypes.py_object, pointer, ctypes.c_char_p, pointer)
    return new_capsule(ctypes.addressof(record), name, None)
