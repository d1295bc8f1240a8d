"""Writes a described program as LLVM modules.

Each distinct loop is a function, so compile time stays linear. In a long program it is also a module, which is compiled
beside the others and cached by itself. The *glue* that calls them is another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import cast

from nbdiff.compiler.cpu.code import (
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
    RepeatCode,
    StepCode,
    TimedCode,
    TranspositionCode,
)
from nbdiff.compiler.cpu.emit_batches import write_kernel_calls, write_packing, write_product, write_transposition
from nbdiff.compiler.cpu.emit_loop import Frame, LoopWriter
from nbdiff.runtime import native
from nbdiff.runtime.cache import digest
from nbdiff.runtime.entry import INTERRUPTED, OUT_OF_MEMORY
from nbdiff.runtime.ir import Int, Unit, Value
from nbdiff.runtime.native import Source
from nbdiff.tuning import INLINE_SIZE, POLL_NANOSECONDS, SEPARATE_PARTS


def _write_part(module: Unit, name: str, code: PartCode, buffers: int, public: bool) -> Unit:
    parameters = "ptr", "ptr", "i64", *["ptr noalias" if isinstance(code, LoopCode) else "ptr"] * buffers
    f = module.define(name, "void", *parameters, attributes="noinline", public=public)
    frame, pointers = Frame(f, *f.arguments[:3]), f.arguments[3:]
    if isinstance(code, LoopCode):
        LoopWriter(frame, code, pointers).write()
    elif isinstance(code, PackingCode):
        write_packing(frame, code, pointers)
    elif isinstance(code, TranspositionCode):
        write_transposition(frame, code, pointers)
    else:
        write_product(frame, code, pointers)
    return module


def _part_alone(name: str, code: PartCode, buffers: int) -> Unit:
    return _write_part(Unit(), name, code, buffers, True)


@lru_cache(512)
def _name(code: PartCode) -> str:
    return f"part_{digest(code)}"


def _is_inline(code: PartCode) -> bool:
    extents = [axis.extent for axis in code.axes] if isinstance(code, LoopCode) else [INLINE_SIZE + 1]
    return math.prod(x if isinstance(x, int) else INLINE_SIZE + 1 for x in extents) <= INLINE_SIZE


class _GlueWriter:
    def __init__(self, code: BlockCode, has_iterations: bool) -> None:
        self.module, self.has_iterations = Unit(), has_iterations
        self.f = f = self.module.define("program", "void", "ptr", "ptr", "ptr", "ptr", public=True)
        self.table, shape_table, self.workspace, status = f.arguments
        self.frame = Frame(f, shape_table, status, 0)
        self.parts: dict[str, tuple[PartCode, int]] = {}  # each with its number of buffers
        self.weighty: set[str] = set()  # the parts that are not slight wherever they run
        self.tasks: dict[Hashable, str] = {}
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
            self.pointers[location] = f.allocate(f"[{max(8, cast(int, location.nbytes))} x i8]")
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
        self.parts[name := _name(code)] = code, len(pointers)
        frame.f.call(name, "void", frame.shape_table, frame.status, frame.chunk, *pointers)

    def _band(self, band: BandCode) -> None:
        f = self.f
        self.weighty.update(_name(part.code) for part in band.parts if not part.is_slight)
        if band.chunks == 1:
            for code, locations, first_slot, _ in band.parts:
                frame, pointers = self.frame.from_slot(first_slot), list(map(self._pointer, locations))
                if self.has_iterations and isinstance(code, LoopCode) and _is_inline(code):
                    LoopWriter(frame, code, pointers).write()
                else:
                    self._run_part(frame, code, pointers)
        else:
            self._share_band(band)
        if band.fallible:
            self._stop_if(f.load(self.frame.status) != 0)

    def _share_band(self, band: BandCode) -> None:
        """Bands that differ only in where their buffers are, as a model's layers do, have one task."""
        places = list(dict.fromkeys(location for part in band.parts for location in part.locations))
        shared, first = [x for x in places if x.kind != "scratch"], band.parts[0].first_slot
        sizes = [x.nbytes if x.kind == "scratch" else None for x in places]
        key = *sizes, *((_name(x.code), x.first_slot - first, *map(places.index, x.locations)) for x in band.parts)
        if key not in self.tasks:
            frame, given = self._new_task(len(shared))
            f, pointers, self.tasks[key] = frame.f, dict(zip(shared, given)), frame.f.name
            for x in (x for x in places if x.kind == "scratch"):  # shifted, so that this chunk's share lands on it
                nbytes = frame.number(x.nbytes)
                pointers[x] = f.at(f.allocate("i8", nbytes), frame.chunk * nbytes * -1, "i8")
            for code, locations, first_slot, _ in band.parts:
                self._run_part(frame.from_slot(first_slot - first), code, [pointers[x] for x in locations])
        self._in_parallel(self.tasks[key], self.frame.from_slot(first), band.chunks, list(map(self._pointer, shared)))

    def _new_task(self, buffers: int) -> tuple[Frame, list[Value]]:
        """The frame in which to write a task for the pool, and the pointers as it sees them."""
        task = self.module.define(f"task{len(self.module.functions)}", "void", "ptr", "i64")
        shape_table, status, *given = (task.field(task.arguments[0], i, "ptr") for i in range(buffers + 2))
        return Frame(task, shape_table, status, task.arguments[1]), given

    def _in_parallel(self, task: str, frame: Frame, chunks: Number, pointers: Sequence[Value]) -> None:
        context = self.f.record([frame.shape_table, frame.status, *pointers])
        self.f.call("parallel", "void", self.f.symbol(task), context, self.frame.number(chunks))

    def _kernel(self, code: KernelCode) -> None:
        pointers = [self._pointer(array.location) for array in code.arrays]
        if code.chunks == 1:
            write_kernel_calls(self.frame, code, pointers)
        else:
            frame, given = self._new_task(len(pointers))
            write_kernel_calls(frame, code, given)
            self._in_parallel(frame.f.name, self.frame, code.chunks, pointers)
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


def program_objects(code: BlockCode, has_iterations: bool, is_heavy: bool) -> list[bytes]:
    """The object code of `program`. If its steps are heavy, the glue is hardly worth optimising."""
    glue = _GlueWriter(code, has_iterations)
    key = str(glue.module)  # which names the parts by their digests
    if len(glue.parts) >= SEPARATE_PARTS:
        parts = [
            Source(name, partial(_part_alone, name, *x), name not in glue.weighty) for name, x in glue.parts.items()
        ]
        return native.objects([Source(key, lambda: key, is_heavy and not has_iterations), *parts])

    def whole() -> Unit:
        for name, part in glue.parts.items():
            _write_part(glue.module, name, *part, False)
        return glue.module

    return native.objects([Source(key, whole)])
