"""The way from Python into a compiled program: one native function, shared by all programs.

A program is `void program(buffers, shape_table, workspace, status)`. The entry fills the table of buffers from the
arguments and from new results, calls the program, and wraps the results as Tensors.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor, serials
from nbdiff.runtime import abi, buffers, native
from nbdiff.runtime.ir import Function, Int, Unit, Value
from nbdiff.tuning import RECYCLED_BYTES, STACK_BYTES

# Status codes. A positive one is the number of the site that failed.
INTERRUPTED, OUT_OF_MEMORY, BAD_ARGUMENT = -1, -2, -3

# Words of a call record. The specs of the arguments, the picks and the results follow the header.
PROGRAM, SHAPE_TABLE, ARGUMENTS, VARIABLES, RESULTS, PICKS, SINGLE, RELEASES_GIL, ON_FAILURE, WORKSPACE, HEADER = range(
    11
)
DTYPE, NDIM, SHAPE, SPEC, NBYTES, RESULT_WORDS = range(6)


def _shared(f: Function, reference: Value) -> Value:
    f.call("Py_IncRef", "void", reference)
    return reference


def _write_new_array(module: Unit) -> None:
    f = module.define("new_array", "ptr", "ptr", "ptr")
    result, null, previous = f.arguments[0], f.constant(0, "ptr"), f.cell(0, "ptr")
    with f.when(f.field(result, NBYTES) >= RECYCLED_BYTES):
        previous.set(f.call("set_handler", "ptr", f.arguments[1]))
    dtype, ndim = _shared(f, f.field(result, DTYPE, "ptr")), f.convert("trunc", f.field(result, NDIM), "i32")
    layout = f.field(result, SHAPE, "ptr"), null, null, f.constant(0, "i32"), null
    array = f.call("new_from_descr", "ptr", f.external("ndarray"), dtype, ndim, *layout)
    with f.when(previous.get() != 0):
        f.call("Py_DecRef", "void", f.call("set_handler", "ptr", previous.get()))
        f.call("Py_DecRef", "void", previous.get())
    f.ret(array)


def _write_new_tensor(module: Unit) -> None:
    f = module.define("new_tensor", "ptr", "ptr")
    array = f.call("new_array", "ptr", f.arguments[0], f.external("recycler"))
    with f.when(array == 0, rarely=True):
        f.ret(0)
    tensor = f.call("PyType_GenericAlloc", "ptr", f.external("Tensor"), 0)
    with f.when(tensor == 0, rarely=True):
        f.call("Py_DecRef", "void", array)
        f.ret(0)
    f.store(array, f.at(tensor, abi.slot(Tensor, "payload")))
    f.store(_shared(f, f.field(f.arguments[0], SPEC, "ptr")), f.at(tensor, abi.slot(Tensor, "spec")))
    f.store(f.call("PyIter_Next", "ptr", f.external("serials")), f.at(tensor, abi.slot(Tensor, "serial")))
    f.store(_shared(f, f.external("none")), f.at(tensor, abi.slot(Tensor, "_links")))
    f.ret(tensor)


def _write_array_of(module: Unit) -> None:
    """The ndarray or float behind an argument, or null. A Tensor's spec is checked; the caller vouches for others."""
    f = module.define("array_of", "ptr", "ptr", "ptr")
    argument, spec = f.arguments
    cls = f.field(argument, abi.TYPE, "ptr")
    with f.when((cls == f.external("ndarray")) | (cls == f.external("float"))):
        f.ret(argument)
    with f.when(cls != f.external("Tensor")):
        with f.when(f.call("PyType_IsSubtype", "i32", cls, f.external("Tensor")) == 0):
            f.ret(0)
        f.call("Py_DecRef", "void", f.call("PyObject_GetAttr", "ptr", argument, f.external("data_name")))  # refreshes
    with f.when(f.field(argument, abi.slot(Tensor, "spec"), "ptr") != spec, rarely=True):
        f.ret(0)
    data = f.field(argument, abi.slot(Tensor, "payload"), "ptr")
    f.ret(f.select(f.field(data, abi.TYPE, "ptr") == f.external("ndarray"), data, 0))


def _write_enter(module: Unit) -> None:
    f = module.define("enter", "ptr", "ptr", "ptr", "i64", public=True)
    owner, arguments, given = f.arguments
    record = f.field(f.field(owner, abi.TUPLE_ITEMS, "ptr"), abi.ARRAY_DATA, "ptr")
    inputs, variables, outputs, picks = (f.field(record, word) for word in (ARGUMENTS, VARIABLES, RESULTS, PICKS))
    results = f.at(record, HEADER + inputs + picks)
    table, held = f.allocate("ptr", inputs + outputs + 1), f.allocate("ptr", inputs + outputs + 1)
    status, count, answer, finish = f.record([0, 0]), f.cell(0), f.cell(0, "ptr"), f.fresh()

    def hold(reference: Value) -> None:
        with f.when(reference == 0, rarely=True):
            f.jump(finish)
        f.store(reference, f.at(held, count.get()))
        count.set(count.get() + 1)

    def fail_if(condition: Value, site: Int, detail: Int) -> None:
        with f.when(condition, rarely=True):
            numbers = [f.call("PyLong_FromLongLong", "ptr", number) for number in (site, detail)]
            f.call("PyObject_Vectorcall", "ptr", f.field(record, ON_FAILURE, "ptr"), f.record(numbers), 2, 0)
            for number in numbers:
                f.call("Py_DecRef", "void", number)
            f.jump(finish)

    fail_if(given != inputs, BAD_ARGUMENT, -1)
    with f.count(0, inputs) as i:
        array = f.call("array_of", "ptr", f.field(arguments, i, "ptr"), f.field(record, HEADER + i, "ptr"))
        fail_if(array == 0, BAD_ARGUMENT, i)
        with f.when(i < variables):
            fail_if(abi.is_shared(f, array), BAD_ARGUMENT, i)
        hold(_shared(f, array))  # another thread may rebind the Tensor while the GIL is released
        is_float = f.field(array, abi.TYPE, "ptr") == f.external("float")
        f.store(f.select(is_float, f.at(array, abi.FLOAT_VALUE), f.field(array, abi.ARRAY_DATA, "ptr")), f.at(table, i))
    with f.count(0, outputs) as i:
        tensor = f.call("new_tensor", "ptr", f.at(results, i * RESULT_WORDS))
        hold(tensor)
        f.store(f.field(f.field(tensor, abi.slot(Tensor, "payload"), "ptr"), abi.ARRAY_DATA), f.at(table, inputs + i))
    size = f.field(record, WORKSPACE)
    workspace = f.cell(f.allocate("i8", f.select(size > STACK_BYTES, 0, size)))
    with f.when(size > STACK_BYTES):
        array = f.call("new_array", "ptr", f.at(results, outputs * RESULT_WORDS), f.external("workspace_recycler"))
        hold(array)
        workspace.set(f.field(array, abi.ARRAY_DATA, "ptr"))

    thread = f.cell(0, "ptr")
    with f.when(f.field(record, RELEASES_GIL) != 0):
        thread.set(f.call("PyEval_SaveThread", "ptr"))
    f.call(f.field(record, PROGRAM, "ptr"), "void", table, f.field(record, SHAPE_TABLE, "ptr"), workspace.get(), status)
    with f.when(thread.get() != 0):
        f.call("PyEval_RestoreThread", "void", thread.get())
    with f.when(f.field(status, 0) == INTERRUPTED, rarely=True):  # the signal handler's exception is already set
        f.jump(finish)
    fail_if(f.field(status, 0) != 0, f.field(status, 0), f.field(status, 1))
    with f.count(0, variables) as i:
        serial = f.at(f.field(arguments, i, "ptr"), abi.slot(Tensor, "serial"))
        old = f.load(serial, "ptr")
        f.store(f.call("PyIter_Next", "ptr", f.external("serials")), serial)
        f.call("Py_DecRef", "void", old)

    def pick(position: Int) -> Value:
        index = f.field(record, HEADER + inputs + position)
        source = f.select(index < inputs, arguments, held)
        chosen = f.cell(f.external("none"))
        with f.when(index >= 0):
            chosen.set(f.field(source, index, "ptr"))
        return _shared(f, chosen.get())

    with f.when(f.field(record, SINGLE) != 0) as otherwise:
        answer.set(pick(0))
        otherwise()
        answer.set(f.call("PyTuple_New", "ptr", picks))
        with f.when(answer.get() != 0), f.count(0, picks) as i:
            f.store(pick(i), f.at(answer.get(), abi.TUPLE_ITEMS + i))
    f.place(finish)
    with f.count(0, count.get()) as i:
        f.call("Py_DecRef", "void", f.field(held, i, "ptr"))
    f.ret(answer.get())


def _write_poll(module: Unit) -> None:
    """Run Python's signal handlers from inside a long loop. Nonzero if one raised."""
    f = module.define("poll", "i32", public=True)
    state = f.call("PyGILState_Ensure", "i32")
    raised = f.call("PyErr_CheckSignals", "i32")
    f.call("PyGILState_Release", "void", state)
    f.ret(raised)
    module.define("do_nothing", "i32", public=True).ret(0)


def _write_clock(module: Unit) -> None:
    f = module.define("clock_ns", "i64", public=True)
    if os.name == "nt":  # whose C library does not export `timespec_get`
        f.call("GetSystemTimePreciseAsFileTime", "void", time := f.record([0]))
        f.ret(f.load(time) * 100)  # this wraps around, which leaves differences right
    else:
        time, utc = f.record([0, 0]), f.constant(1, "i32")
        f.call("timespec_get", "i32", time, utc)
        f.ret(f.field(time, 0) * 10**9 + f.field(time, 1))


def _write() -> Unit:
    module = Unit()
    for write in (_write_new_array, _write_new_tensor, _write_array_of, _write_enter, _write_poll, _write_clock):
        write(module)
    return module


class _Runtime(NamedTuple):
    library: native.Library
    method: abi.MethodDefinition  # of `enter`


@native.once
def _runtime() -> _Runtime:
    objects: dict[str, object] = {
        "Tensor": Tensor,
        "ndarray": np.ndarray,
        "float": float,
        "none": None,
        "serials": serials,
    }
    objects |= {"recycler": buffers.handler(False), "workspace_recycler": buffers.handler(True), "data_name": "payload"}
    native.keep_forever(objects)
    imports = {name: id(thing) for name, thing in objects.items()}
    imports |= {name: abi.numpy_api(name) for name in ("new_from_descr", "set_handler")}
    library = native.library(
        native.Source(("entry", Tensor.__slots__), _write), ["enter", "poll", "do_nothing", "clock_ns"], imports
    )
    return _Runtime(library, abi.MethodDefinition(b"compiled_program", library["enter"], abi.FAST_CALL, None))


_new_function = abi.python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def address(name: str) -> int:
    return _runtime().library[name]


def bind(
    library: native.Library,
    *,
    results: Sequence[Spec],
    returns: Sequence[int | None] | int,
    shape_table: Sequence[int] = (),
    arguments: Sequence[Spec] = (),
    variables: int = 0,
    workspace: int = 0,
    releases_gil: bool = False,
    on_failure: Callable[[int, int], NoReturn] | None = None,
) -> Callable[..., Any]:
    """A builtin function that runs `library["program"]`.

    `returns` picks what it returns out of `(*arguments, *results)`: one value, or a tuple of them.
    The first `variables` arguments are Variables that the program overwrites.
    """
    picks = [returns] if isinstance(returns, int) else [-1 if index is None else index for index in returns]
    allocated = [*results, make_spec((workspace,), np.dtype("u1"))]
    words = np.array([*shape_table, *(extent for spec in allocated for extent in spec.shape), 0], np.int64)
    place = words.__array_interface__["data"][0]
    record = [library["program"], place, len(arguments), variables, len(results), len(picks), isinstance(returns, int)]
    record += [releases_gil, id(on_failure), workspace, *map(id, arguments), *picks]
    place += 8 * len(shape_table)
    for spec in allocated:
        record += [id(spec.dtype), spec.ndim, place, id(spec), spec.nbytes]
        place += 8 * spec.ndim
    owner = np.array(record, np.int64), library, words, tuple(arguments), allocated, on_failure
    return _new_function(ctypes.addressof(_runtime().method), owner, None)


@lru_cache(1024)
def allocator(spec: Spec) -> Callable[[], Tensor]:
    """A function that gives a new Tensor to fill. Unlike NumPy's, a large one takes no page faults."""
    return bind(native.Library(program=address("do_nothing")), results=[spec], returns=0)
