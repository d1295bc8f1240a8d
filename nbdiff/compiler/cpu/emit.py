"""Writes a described program as one LLVM module. Each distinct loop is a function, so compile time stays linear."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from nbdiff.compiler.cpu.code import (
    Address,
    BandCode,
    BlockCode,
    BranchCode,
    HistoryCode,
    KernelCode,
    Location,
    LoopCode,
    Number,
    PackingCode,
    PartCode,
    ProductCode,
    RepeatCode,
    StepCode,
    TimedCode,
)
from nbdiff.compiler.cpu.emit_loop import Frame, LoopWriter
from nbdiff.compiler.cpu.gemm import routine_name
from nbdiff.runtime import abi
from nbdiff.runtime.entry import INTERRUPTED, OUT_OF_MEMORY
from nbdiff.runtime.ir import Int, Unit, Value, element_type
from nbdiff.tuning import INLINE_SIZE, POLL_NANOSECONDS


def _size(frame: Frame, code: LoopCode) -> Int:
    return functools.reduce(operator.mul, [frame.number(axis.extent) for axis in code.axes], 1)


def _batch_offsets(frame: Frame, flat: Int, batch: Sequence[Number], addresses: Sequence[Address]) -> list[Int]:
    """Where each array's part is, for a position in the flattened batch."""
    offsets = [frame.number(address.offset) for address in addresses]
    for axis in reversed(range(len(batch))):
        extent = frame.number(batch[axis])
        position, flat = (flat % extent, flat // extent) if axis else (flat, 0)
        offsets = [offset + position * frame.number(x.strides[axis]) for offset, x in zip(offsets, addresses)]
    return offsets


def _write_product(frame: Frame, code: ProductCode, pointers: Sequence[Value]) -> None:
    f, element = frame.f, element_type(code.dtype)
    batches, (top, bottom), (left, right) = map(frame.bounds, code.axes)
    (b_row, b_column), (c_row, _) = (map(frame.number, view.strides[-2:]) for view in code.views[1:])
    corners, nests = (left * int(code.by_column), left * b_column, top * c_row + left), map(frame.number, code.nests)
    extents, rows = (bottom - top, right - left, frame.number(code.depth)), (f.record(list(nests)), top)
    is_packed = f.coerce(frame.number(code.is_packed) != 0, "i1")
    with f.count(*batches) as flat:
        offsets = _batch_offsets(frame, flat, code.batch, code.views)
        a, b, c = (
            f.at(pointers[x.pointer], offset + corner, element)
            for x, offset, corner in zip(code.views, offsets, corners)
        )
        routine = routine_name("gemm", code.dtype, code.by_column)
        f.call(routine, "void", *extents, a, *rows, b, b_row, b_column, is_packed, c, c_row)


def _write_packing(frame: Frame, code: PackingCode, pointers: Sequence[Value]) -> None:
    f, element, (left, right) = frame.f, element_type(code.dtype), frame.bounds(code.columns)
    (b_row, b_column), depth = map(frame.number, code.right.strides), frame.number(code.depth)
    b = f.at(pointers[0], frame.number(code.right.offset) + left * b_column, element)
    panels = f.at(pointers[1], left * depth, element)
    f.call(routine_name("pack", code.dtype), "void", panels, b, b_row, b_column, depth, right - left)


def _write_kernel_calls(frame: Frame, code: KernelCode, pointers: Sequence[Value]) -> None:
    f, number = frame.f, frame.number
    count, chunks = math.prod(map(number, code.batch)), number(code.chunks)
    with f.count(count * frame.chunk // chunks, count * (frame.chunk + 1) // chunks) as flat:
        arguments, offsets = [], _batch_offsets(frame, flat, code.batch, [array.address for array in code.arrays])
        for pointer, offset, array in zip(pointers, offsets, code.arrays):
            data = f.at(pointer, offset * array.itemsize, "i8")
            arguments += abi.array_arguments(f, data, list(map(number, array.core_shape)), array.itemsize)
        outcome = abi.call_numba(f, code.symbol, *arguments, *map(number, code.integers))
        with f.when(outcome.has_raised, rarely=True):
            frame.fail(code.site, f.load(outcome.exception))


class _ProgramWriter:
    def __init__(self, code: BlockCode, has_iterations: bool) -> None:
        self.module, self.has_iterations = Unit(), has_iterations
        self.f = f = self.module.define("program", "void", "ptr", "ptr", "ptr", "ptr", public=True)
        self.table, shape_table, self.workspace, status = f.arguments
        self.frame = Frame(f, shape_table, status, 0)
        self.functions: dict[PartCode, str] = {}
        self.pointers: dict[Location, Value] = {}
        self.stacks: dict[int, Value] = {}
        self.polled = f.cell(self._now() if has_iterations else 0)
        self.finish, setup, start = f.fresh(), f.fresh(), f.fresh()
        f.jump(setup)
        f.place(start)
        self._block(code)
        f.place(self.finish)
        for stack in self.stacks.values():
            f.call("free", "void", f.field(stack, 0, "ptr"))
        f.ret()
        f.place(setup)  # written last, once the stacks are known
        for stack in self.stacks.values():
            f.store(f.constant(0, "i64", 3), stack)
        f.jump(start)

    def _pointer(self, location: Location) -> Value:
        f = self.f
        if location.kind == "argument":
            return f.field(self.table, self.frame.number(location.key), "ptr")
        if location.kind == "workspace":
            return f.at(self.workspace, self.frame.number(location.key), "i8")
        if location not in self.pointers:
            self.pointers[location] = f.allocate(f"[{max(8, location.nbytes)} x i8]")
        return self.pointers[location]

    def _stop_if(self, condition: Value, site: int | None = None, detail: Int = 0) -> None:
        with self.f.when(condition, rarely=True):
            if site is not None:
                self.frame.fail(site, detail)
            self.f.jump(self.finish)

    def _block(self, codes: Sequence[StepCode]) -> None:
        writers: dict[type, Callable[..., None]] = {
            BandCode: self._band,
            KernelCode: self._kernel,
            BranchCode: self._branch,
            RepeatCode: self._repeat,
            HistoryCode: self._history,
            TimedCode: self._timed,
        }
        for code in codes:
            writers[type(code)](code)

    def _run_part(self, frame: Frame, code: PartCode, pointers: Sequence[Value]) -> None:
        if code not in self.functions:
            name = self.functions[code] = f"part{len(self.functions)}"
            parameters = "ptr", "ptr", "i64", *["ptr noalias" if isinstance(code, LoopCode) else "ptr"] * len(pointers)
            g = self.module.define(name, "void", *parameters, attributes="noinline")
            shape_table, status, chunk, *own = g.arguments
            if isinstance(code, LoopCode):
                LoopWriter(Frame(g, shape_table, status, chunk), code, own).write()
            elif isinstance(code, PackingCode):
                _write_packing(Frame(g, shape_table, status, chunk), code, own)
            else:
                _write_product(Frame(g, shape_table, status, chunk), code, own)
        frame.f.call(self.functions[code], "void", frame.shape_table, frame.status, frame.chunk, *pointers)

    def _band(self, band: BandCode) -> None:
        f = self.f
        if band.chunks == 1:
            for code, locations in band.parts:
                pointers = [self._pointer(location) for location in locations]
                if self.has_iterations and isinstance(code, LoopCode) and _size(self.frame, code) <= INLINE_SIZE:
                    LoopWriter(self.frame, code, pointers).write()
                else:
                    self._run_part(self.frame, code, pointers)
        else:
            shared = list(
                dict.fromkeys(
                    location for _, locations in band.parts for location in locations if location.kind != "scratch"
                )
            )
            frame, given = self._in_parallel(band.chunks, [self._pointer(location) for location in shared])
            self._write_task(frame, band, dict(zip(shared, given)))
        if band.fallible:
            self._stop_if(f.load(self.frame.status) != 0)

    def _in_parallel(self, chunks: Number, pointers: Sequence[Value]) -> tuple[Frame, list[Value]]:
        """Hand a new task to the pool. Returns the frame in which to write it, and the pointers as it sees them."""
        f, task = self.f, self.module.define(f"task{len(self.module.functions)}", "void", "ptr", "i64")
        context = f.record([self.frame.shape_table, self.frame.status, *pointers])
        f.call("parallel", "void", f.symbol(task.name), context, self.frame.number(chunks))
        shape_table, status, *given = (task.field(task.arguments[0], i, "ptr") for i in range(len(pointers) + 2))
        return Frame(task, shape_table, status, task.arguments[1]), given

    def _write_task(self, frame: Frame, band: BandCode, pointers: dict[Location, Value]) -> None:
        f, chunk = frame.f, frame.chunk
        for code, locations in band.parts:
            for location in locations:
                if location not in pointers:  # shifted, so that this chunk's share of the buffer lands on the scratch
                    pointers[location] = f.at(f.allocate(f"[{location.nbytes} x i8]"), chunk * -location.nbytes, "i8")
            self._run_part(frame, code, [pointers[location] for location in locations])

    def _kernel(self, code: KernelCode) -> None:
        pointers = [self._pointer(array.location) for array in code.arrays]
        if code.chunks == 1:
            _write_kernel_calls(self.frame, code, pointers)
        else:
            frame, pointers = self._in_parallel(code.chunks, pointers)
            _write_kernel_calls(frame, code, pointers)
        self._stop_if(self.f.load(self.frame.status) != 0)

    def _branch(self, code: BranchCode) -> None:
        f = self.f
        with f.when(
            f.load(f.at(self._pointer(code.flag), self.frame.number(code.offset), "i8"), "i8") != 0
        ) as otherwise:
            self._block(code.then)
            otherwise()
            self._block(code.otherwise)

    def _repeat(self, code: RepeatCode) -> None:
        f, counter = self.f, self.f.cell(0)
        starts = [f.at(self._pointer(x.parent), x.first_byte, "i8") for x in code.rows]
        with f.forever() as continue_if:
            done = counter.get()
            self._block(code.test)
            if code.iterations is not None:
                continue_if(done < code.iterations)
            if code.flag is not None:
                continue_if(f.load(self._pointer(code.flag), "i8") != 0)
            for x, start in zip(code.rows, starts):
                self.pointers[x.row] = f.at(start, done * x.bytes_per_iteration, "i8")
            self._block(code.body)
            counter.set(done + 1)
            if code.iterations is None or code.iterations >= code.look_every:
                with f.when(((done + 1) & code.look_every - 1) == 0, rarely=code.look_every > 1):
                    self._poll()

    def _now(self) -> Value:
        return self.f.call("clock_ns", "i64")

    def _poll(self) -> None:
        """Let Python handle Ctrl-C. That needs the GIL, so all of a program's loops take turns by one clock."""
        f, now = self.f, self._now()
        with f.when(f.compare("ugt", now - self.polled.get(), POLL_NANOSECONDS), rarely=True):
            self._stop_if(f.call("poll", "i32") != 0, INTERRUPTED)
            self.polled.set(self._now())

    def _history(self, code: HistoryCode) -> None:
        f, size = self.f, max(1, sum(nbytes for _, nbytes in code.buffers))
        if code.stack not in self.stacks:
            self.stacks[code.stack] = f.allocate("[3 x i64]")
        memory, top, capacity = (f.at(self.stacks[code.stack], word) for word in range(3))
        used = f.load(top)

        def transfer(start: Value, pushing: bool) -> None:
            for location, nbytes in code.buffers:
                pair = f.at(f.load(memory, "ptr"), start, "i8"), self._pointer(location)
                f.copy(*(pair if pushing else pair[::-1]), nbytes)
                start = start + nbytes

        if code.flag is None:
            with f.when(used + size > f.load(capacity), rarely=True):
                wanted = 2 * (used + size) + 4096
                grown = f.call("realloc", "ptr", f.load(memory, "ptr"), wanted)
                self._stop_if(grown == 0, OUT_OF_MEMORY)
                f.store(grown, memory)
                f.store(wanted, capacity)
            transfer(used, True)
            f.store(used + size, top)
        else:
            f.store(f.to_stored(used > 0), self._pointer(code.flag))
            with f.when(used > 0):
                transfer(used - size, False)
                f.store(used - size, top)

    def _timed(self, code: TimedCode) -> None:
        f, start = self.f, self._now()
        self._block([code.code])
        for word, amount in enumerate([1, self._now() - start], 2 * code.position):
            counter = f.at(self._pointer(code.counters), word)
            f.store(f.load(counter) + amount, counter)


def write_program(code: BlockCode, has_iterations: bool) -> Unit:
    return _ProgramWriter(code, has_iterations).module
