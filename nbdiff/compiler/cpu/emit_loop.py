"""Writes a loop nest as vector instructions.

One axis runs a vector at a time. A value is computed in the outermost loop that fixes it, and stays scalar unless it
varies along that axis. A reduction stays in registers across the innermost axes that it reduces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nbdiff.compiler.cpu.code import Address, Axis, Instruction, LoopCode, Number, Output, Slot, parsed
from nbdiff.compiler.cpu.vectors import Lanes, cast, load_part, load_vector, store_pairs, store_vector
from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Cell, Function, Int, Value, element_type, stored_type
from nbdiff.tuning import FEW_IN_FLIGHT, LONG_CHAIN, LONG_KERNEL, LONG_LOOP, MANY_IN_FLIGHT


class Frame(NamedTuple):
    """What a piece of code is given besides its buffers."""

    f: Function
    shape_table: Value
    status: Value
    chunk: Int

    def number(self, number: Number) -> Int:
        return self.f.field(self.shape_table, number.position) if isinstance(number, Slot) else number

    def from_slot(self, first: int) -> Frame:
        return self._replace(shape_table=self.f.at(self.shape_table, first))

    def bounds(self, axis: Axis) -> tuple[Int, Int]:
        extent, step, span = map(self.number, axis)
        start = self.chunk * step
        even = type(extent) is int and extent % span == 0
        return start, start + span if even else self.f.min(start + span, extent)

    def fail(self, site: Int, detail: Int = 0) -> None:
        self.f.store(detail, self.f.at(self.status, 1))
        self.f.store(site, self.status)


class LoopWriter:
    def __init__(self, frame: Frame, code: LoopCode, pointers: Sequence[Value]) -> None:
        self.frame, self.f, self.code, self.pointers = frame, frame.f, code, pointers
        self.rank, self.vector_axis = len(code.axes), code.vector_axis
        self.depends: list[set[int]] = []
        for instruction in code.instructions:
            own = self._axes_of(instruction.address)
            self.depends.append(own.union(*(self.depends[arg] for arg in instruction.args)))
        self.values: dict[int, Value] = {}
        self.position: list[Int] = [0] * self.rank
        self.totals: dict[int, Cell] = {}
        self.shape_table: dict[Number, Int] = {}
        self.width = self._width()

    def write(self) -> None:
        for slot in _slots(self.code):  # loaded once, ahead of the loops
            self.shape_table[slot] = self.frame.number(slot)
        self.ranges = [self.frame.bounds(axis) for axis in self.code.axes]
        self._level(0, None)

    def _number(self, number: Number) -> Int:
        return self.shape_table[number] if isinstance(number, Slot) else number

    def _axes_of(self, address: Address) -> set[int]:
        moving = {axis for axis, stride in enumerate(address.strides) if stride != 0}
        return moving.union(*(self.depends[position] for position, _ in address.lookups))

    def _width(self) -> int:
        if not self.rank:
            return 0
        varying = [x for x, axes in zip(self.code.instructions, self.depends) if self.vector_axis in axes]
        dtypes = [x.dtype for x in varying] or [output.dtype for output in self.code.outputs]
        size = min([dtype.itemsize for dtype in dtypes if dtype.kind == "f"] or [max(4, *(x.itemsize for x in dtypes))])
        longest = max((len(x.kernel.instructions) for x in varying if x.kernel), default=0)
        length = sum(len(x.kernel.instructions) if x.kernel else 1 for x in varying)
        in_flight = FEW_IN_FLIGHT
        elements = math.prod(x.extent if isinstance(x.extent, int) else LONG_LOOP for x in self.code.axes)
        if longest > LONG_KERNEL and length >= LONG_CHAIN and elements >= LONG_LOOP:
            in_flight = MANY_IN_FLIGHT
        width, extent = native.target().vector_bytes // size * in_flight, self.code.axes[self.vector_axis].extent
        whole = isinstance(extent, int) and self.code.axes[self.vector_axis].step == 0
        return extent if whole and extent < 2 * width else width  # type: ignore[return-value,operator]

    # The nest

    def _run_start(self, output: Output) -> int:
        """The depth from which the output's address stands still."""
        if self._maybe_still(output):
            return self.rank - 1
        return max(self._axes_of(output.address), default=-1) + 1

    def _maybe_still(self, output: Output) -> bool:
        """Whether only the run-time stride tells if the vector axis is reduced."""
        address = output.address
        moved = any(self.vector_axis in self.depends[position] for position, _ in address.lookups)
        return output.accumulates and self.rank > 0 and isinstance(address.strides[-1], Slot) and not moved

    def _level(self, depth: int, lanes: Lanes | None) -> None:
        for i, instruction in enumerate(self.code.instructions):
            if max(self.depends[i], default=-1) == depth - 1:
                self.values[i] = self._evaluate(instruction, lanes if self.vector_axis in self.depends[i] else None)
        if depth == self.rank:
            for i, output in enumerate(self.code.outputs):
                self._put(i, output, lanes)
            return
        reducing = [(i, x) for i, x in enumerate(self.code.outputs) if x.combine and self._run_start(x) == depth]
        for i, output in reducing:
            self.totals[i] = self.f.cell(self._identity(output, lanes.width if lanes else self.width))
        if depth == self.vector_axis:
            self._vector_loop(depth)
        else:
            with self.f.count(*self.ranges[depth]) as self.position[depth]:
                self._level(depth + 1, lanes)
        self.position[depth] = 0
        for i, output in reducing:
            total = self.totals.pop(i).get()
            with self.f.when(self._is_still(output)):
                self._store(output, total if lanes else self._across(output, total), lanes)

    def _is_still(self, output: Output) -> Value | bool:
        return self._number(output.address.strides[-1]) == 0 if self._maybe_still(output) else True

    def _vector_loop(self, depth: int) -> None:
        f, axis, width, (start, stop) = self.f, self.code.axes[depth], self.width, self.ranges[depth]
        if isinstance(axis.extent, Slot) or axis.step % width:  # type: ignore[operator]
            with f.count(start, stop, width) as self.position[depth]:
                self._level(depth + 1, Lanes(width, f.min(stop - self.position[depth], width)))
            return
        tail = axis.extent % width
        if axis.extent >= width:
            with f.count(start, f.min(stop, axis.extent - tail) if tail else stop, width) as self.position[depth]:
                self._whole_vector(depth, Lanes(width))
        if tail:
            self.position[depth] = axis.extent - tail
            with f.when(stop == axis.extent):
                self._level(depth + 1, Lanes(tail))

    def _whole_vector(self, depth: int, lanes: Lanes) -> None:
        """Masks are slow, so where a vector lies inside every window, a second copy of the body does without them."""
        inside: Value | bool = True
        windows = [x for x in self.code.instructions if x.opcode == "Within" and x.address.strides[depth] == 1]
        for window in windows if depth == self.rank - 1 else ():
            first = self.f.coerce(self._offset(window.address))
            inside = (first >= 0) & (first + lanes.width <= self._number(window.extent)) & inside
        if inside is True:
            return self._level(depth + 1, lanes)
        with self.f.when(~inside, rarely=True) as otherwise:
            self._level(depth + 1, lanes)
            otherwise()
            self._level(depth + 1, lanes._replace(inside=True))
        return None

    # Values

    def _offset(self, address: Address) -> Int:
        """The affine part, at the first lane."""
        return sum(
            (self.position[axis] * self._number(x) for axis, x in enumerate(address.strides) if x != 0),
            self._number(address.offset),
        )

    def _locate(self, address: Address, dtype: DType, extra: Int = 0) -> tuple[Value, Int]:
        """The first lane's pointer and the step to the next, or a vector of pointers."""
        f, element, offset = self.f, stored_type(element_type(dtype)), self._offset(address) + extra
        stride = self._number(address.strides[self.vector_axis]) if self.rank else 0
        for position, step in address.lookups:
            offset = offset + self.values[position] * self._number(step)
            if lanes := self.values[position].lanes:  # a step of 0 folds away, yet the lanes must stay apart
                offset = f.coerce(offset, "i64", lanes)
        if isinstance(offset, Value) and offset.lanes:
            offset = offset + f.vector(range(offset.lanes), "i64") * stride
        if address.part is not None:
            offset, stride = offset * 2 + address.part, stride * 2
        return f.at(self.pointers[address.pointer], offset, element), stride

    def _ramp(self, address: Address, lanes: Lanes | None) -> Value:
        first = self.f.coerce(self._offset(address))
        if not lanes:
            return first
        return first + self.f.vector(range(lanes.width), "i64") * self._number(address.strides[self.vector_axis])

    def _evaluate(self, x: Instruction, lanes: Lanes | None) -> Value:
        f, args = self.f, [self.values[arg] for arg in x.args]
        match x.opcode:
            case "Constant":
                return f.constant(x.value, element_type(x.dtype))
            case "Given" if isinstance(x.extent, Slot):
                return f.field(self.frame.shape_table, x.extent.position, element_type(x.dtype))
            case "Load":
                guard = args[-1] if len(args) > len(x.address.lookups) else None
                return self._load(x.address, x.dtype, lanes, guard)
            case "Apply" if x.kernel and x.short_cut:
                result = f.cell(quick := x.short_cut.write(f, args))
                with f.when(f.compare("uno", quick, quick), rarely=True):
                    result.set(x.kernel.write(f, args))
                return result.get()
            case "Apply" if x.kernel:
                return x.kernel.write(f, args)
            case "Cast":
                return cast(f, args[0], self.code.instructions[x.args[0]].dtype, x.dtype)
            case "Ramp":
                return self._ramp(x.address, lanes)
            case "Within":
                return self._within(x.address, self._number(x.extent), lanes)
            case "CheckedIndex":
                return self._checked(args[0], self.code.instructions[x.args[0]].dtype, x.extent, x.site, lanes)
            case "Require":
                with f.when(f.any(self._active(~args[1], lanes)), rarely=True):
                    self.frame.fail(x.site)
                return args[0]
            case "Select":
                return f.select(*args)
            case "Both":
                return args[0] & args[1]
        raise NotImplementedError(x.opcode)

    def _active(self, condition: Value, lanes: Lanes | None) -> Value:
        mask = lanes and lanes.mask(self.f)
        return condition if mask is None else condition & mask

    def _load(self, address: Address, dtype: DType, lanes: Lanes | None, guard: Value | None) -> Value:
        f, element, (pointer, stride) = self.f, element_type(dtype), self._locate(address, dtype)
        if lanes and address.part is not None and guard is None:
            return load_part(f, pointer, stride, element, lanes, address.part)
        if lanes:
            return f.from_stored(load_vector(f, pointer, stride, stored_type(element), lanes, guard), element)
        if guard is not None:
            pointer = f.select(guard, pointer, self.frame.status)  # any readable word will do
        return f.from_stored(f.load(pointer, stored_type(element)), element)

    def _within(self, address: Address, extent: Int, lanes: Lanes | None) -> Value:
        f = self.f
        if not lanes or address.strides[self.vector_axis] != 1:
            return f.compare("ult", self._ramp(address, lanes), extent)
        if lanes.inside:
            return f.constant(True, "i1")
        first, lane = self._offset(address), f.vector(range(lanes.width))  # narrow lanes compare faster
        low, high = (
            f.convert("trunc", f.coerce(f.min(f.max(x, 0), lanes.width)), "i32") for x in (0 - first, extent - first)
        )
        return (lane >= low) & (lane < high)

    def _checked(self, index: Value, dtype: DType, extent: Number, site: int, lanes: Lanes | None) -> Value:
        f, size = self.f, self._number(extent)
        if index.element != "i64":
            index = f.convert("sext" if dtype.kind == "i" else "zext", index, "i64")
        position = f.cell(index)
        with f.when(f.any(f.compare("uge", index, size)), rarely=True):  # negative ones too
            counted = f.select(index < 0, index + size, index) if dtype.kind == "i" else index
            wrong = self._active(outside := f.compare("uge", counted, size), lanes)
            with f.when(f.any(wrong), rarely=True), f.count(0, max(1, wrong.lanes)) as i, f.when(f.lane(wrong, i)):
                self.frame.fail(site, f.lane(index, i))
            position.set(f.select(outside, 0, counted))
        return position.get()

    # Outputs

    def _identity(self, output: Output, width: int) -> Value:
        dtype = self.code.instructions[output.value].dtype
        return self.f.constant(parsed(output.identity, dtype), element_type(dtype), width)

    def _padded(self, output: Output, value: Value, width: int) -> Value:
        if value.lanes == width:
            return value
        return self.f.shuffle(value, self._identity(output, value.lanes), [min(i, value.lanes) for i in range(width)])

    def _across(self, output: Output, value: Value) -> Value:
        """Combine the lanes, pairwise."""
        f, combine = self.f, output.combine
        assert combine is not None
        pieces, start = [], 0
        for bit in reversed(range(value.lanes.bit_length())):
            if value.lanes >> bit & 1:
                pieces.append(f.shuffle(value, value, range(start, start + (1 << bit))))
                start += 1 << bit
        total = pieces.pop(0)
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine.write(f, [f.shuffle(total, total, range(start, start + half)) for start in (0, half)])
            if pieces and pieces[0].lanes == half:
                total = combine.write(f, [total, pieces.pop(0)])
        return f.lane(total, 0)

    def _put(self, i: int, output: Output, lanes: Lanes | None) -> None:
        f, value = self.f, self.values[output.value]
        value = f.coerce(value, value.element, lanes.width if lanes else 0)
        if i not in self.totals:
            return self._store(output, value, lanes)
        assert lanes is not None and output.combine is not None
        with f.when(self._is_still(output)) as otherwise:
            total, mask = self.totals[i], lanes.mask(f)
            term = value if mask is None else f.select(mask, value, self._identity(output, lanes.width))
            total.set(output.combine.write(f, [total.get(), self._padded(output, term, total.lanes)]))
            if self._maybe_still(output):
                otherwise()
                self._store(output, value, lanes)
        return None

    def _store(self, output: Output, value: Value, lanes: Lanes | None) -> None:
        f, element = self.f, element_type(output.dtype)
        value = cast(f, value, self.code.instructions[output.value].dtype, output.dtype)
        own_part = self.frame.chunk * self._number(output.chunk_stride)
        pointer, stride = self._locate(output.address, output.dtype, own_part)

        def combined(old: Value, new: Value) -> Value:
            assert output.combine is not None
            return output.combine.write(f, [f.from_stored(old, element), new])

        def store_one(place: Value, new: Value) -> None:
            f.store(
                f.to_stored(combined(f.load(place, stored_type(element)), new) if output.accumulates else new), place
            )

        if output.imaginary is not None:
            imaginary = f.coerce(self.values[output.imaginary], element, value.lanes)
            if lanes and not pointer.lanes:
                return store_pairs(f, pointer, stride, value, imaginary, lanes)
            self._store(output._replace(address=output.address._replace(part=1), imaginary=None), imaginary, lanes)
        if not lanes:
            store_one(pointer, value)
        elif pointer.lanes:  # lane by lane, since two may have the same address
            for lane in range(lanes.width):
                with f.when(True if lanes.used is None else lane < lanes.used):
                    store_one(f.lane(pointer, lane), f.lane(value, lane))
        else:
            if output.accumulates:
                value = combined(load_vector(f, pointer, stride, stored_type(element), lanes, None), value)
            store_vector(f, pointer, stride, f.to_stored(value), lanes)
        return None


def _slots(code: object) -> list[Slot]:
    if isinstance(code, Slot):
        return [code]
    return [slot for part in code for slot in _slots(part)] if isinstance(code, tuple) else []
