"""Vector loads, stores and casts for any stride, whether it is known now or only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Int, Value, element_type, mangled
from nbdiff.tuning import CLOSE_STRIDE


class Lanes(NamedTuple):
    width: int
    used: Value | None = None  # how many are in use, where that is known only at run time
    inside: bool = False  # whether all lie inside every window along their axis

    def mask(self, f: Function) -> Value | None:
        if self.used is None:
            return None
        return f.vector(range(self.width)) < f.convert("trunc", self.used, "i32")


def cast(f: Function, value: Value, source: DType, target: DType) -> Value:
    element, floats = element_type(target), (source.kind == "f", target.kind == "f")
    if value.element == element:
        return value
    if target.kind == "b":
        return f.compare("une" if floats[0] else "ne", value, 0)
    if all(floats):
        return f.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", value, element)
    if floats[1]:
        return f.convert("sitofp" if source.kind == "i" else "uitofp", value, element)
    if floats[0]:  # out of range is unspecified, as in NumPy, but must not be LLVM's poison
        wide = f.convert("fptoui" if target.itemsize == 8 and target.kind == "u" else "fptosi", value, "i64")
        value = f.emit(f"freeze {wide}", "i64", value.lanes)
        return value if element == "i64" else f.convert("trunc", value, element)
    if source.kind != "b" and target.itemsize < source.itemsize:
        return f.convert("trunc", value, element)
    return f.convert("sext" if source.kind == "i" else "zext", value, element)


def _both(a: Value | None, b: Value | None) -> Value | None:
    return a if b is None else b if a is None else a & b


def _spread(f: Function, pointer: Value, stride: Int, element: str, width: int) -> Value:
    return f.at(pointer, f.binary("mul", f.vector(range(width), "i64"), stride), element)


def _strided_copy(f: Function, element: str, *arguments: Int) -> None:
    """(target, its stride, source, its stride, count), out of line so that generic loops stay short."""
    name = f"strided_copy.{mangled(element)}"
    if name not in f.module.functions:
        g = f.module.define(name, "void", "ptr", "i64", "ptr", "i64", "i64", attributes="noinline")
        target, target_stride, source, source_stride, count = g.arguments
        with g.count(0, count) as i:
            g.store(g.load(g.at(source, i * source_stride, element), element), g.at(target, i * target_stride, element))
    f.call(name, "void", *arguments)


def copy_ragged(
    f: Function, target: Value, source: Value, count: Value, element: str, width: int, adding: Value | bool = False
) -> None:
    """Copy or add fewer than `width` elements, in one piece for each bit of the count. Masked stores are slower."""
    for piece in (1 << bit for bit in reversed(range((width - 1).bit_length()))):
        with f.when((count & piece) != 0):
            start = count & -2 * piece
            place, value = f.at(target, start, element), f.cell(f.load(f.at(source, start, element), element, piece))
            if adding is not False:
                with f.when(adding):
                    value.set(f.binary("fadd", f.load(place, element, piece), value.get()))
            f.store(value.get(), place)


def prefetch(f: Function, pointer: Value) -> None:
    """Fetch a line into the cache. Any address will do, as nothing is read from it."""
    f.call("llvm.prefetch.p0", "void", pointer, *(f.constant(hint, "i32") for hint in (0, 3, 1)))


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    size, half = len(rows), len(rows) // 2
    for _ in range(size.bit_length() - 1):
        orders = [[start + i // 2 + size * (i % 2) for i in range(size)] for start in (0, half)]
        rows = [f.shuffle(rows[i], rows[i + half], order) for i in range(half) for order in orders]
    return rows


def _gather(f: Function, pointers: Value, element: str, mask: Value | None) -> Value:
    """One element from each of a vector of addresses."""
    if native.target().has_fast_gather:
        return f.load(pointers, element, mask=mask)
    pointers = pointers if mask is None else f.select(mask, pointers, f.zeros())
    return _one_by_one(f, [f.lane(pointers, lane) for lane in range(pointers.lanes)], element)


def _one_by_one(f: Function, places: Sequence[Value], element: str) -> Value:
    result = f.constant(0, element, len(places))
    for lane, place in enumerate(places):
        result = f.emit(f"insertelement {result}, {f.load(place, element)}, i32 {lane}", element, len(places))
    return result


def _spaced(f: Function, pointer: Value, stride: int, element: str, width: int) -> Value:
    """Elements that lie close together are picked out of the whole stretch that they span."""
    if not 0 < abs(stride) <= CLOSE_STRIDE:
        return _one_by_one(f, [f.at(pointer, lane * stride, element) for lane in range(width)], element)
    lowest = min(0, (width - 1) * stride)
    stretch = f.load(f.at(pointer, lowest, element), element, (width - 1) * abs(stride) + 1)
    return f.shuffle(stretch, stretch, [lane * stride - lowest for lane in range(width)])


def load_vector(f: Function, pointer: Value, stride: Int, element: str, lanes: Lanes, guard: Value | None) -> Value:
    width = lanes.width
    if pointer.lanes:
        return _gather(f, pointer, element, _both(lanes.mask(f), guard))
    if isinstance(stride, int) and stride == 1 and lanes.used is None:
        if guard is not None and not guard.lanes:  # all lanes or none: read something harmless instead
            pointer, guard = f.select(guard, pointer, f.zeros()), None
        return f.load(pointer, element, width, guard)
    if guard is not None or (isinstance(stride, int) and stride != 1):
        mask = _both(lanes.mask(f), guard)
        if mask is None and isinstance(stride, int):
            return _spaced(f, pointer, stride, element, width)
        if isinstance(stride, int) and stride == 1:
            return f.load(pointer, element, width, mask)
        return _gather(f, _spread(f, pointer, stride, element, width), element, mask)
    result = f.cell(0, element, width)
    with f.when(stride == 1) as otherwise:
        with f.when(lanes.used != width, rarely=True) as whole:
            result.set(f.load(pointer, element, width, lanes.mask(f)))
            whole()
            result.set(f.load(pointer, element, width))
        if isinstance(stride, Value):
            otherwise()
            with f.when(stride != 0, rarely=True) as repeated:
                staging = f.cell(0, element, width)
                _strided_copy(
                    f, element, staging.address, 1, pointer, stride, width if lanes.used is None else lanes.used
                )
                result.set(staging.get())
                repeated()
                result.set(f.load(pointer, element))
    return result.get()


def store_vector(f: Function, pointer: Value, stride: Int, value: Value, lanes: Lanes) -> None:
    if isinstance(stride, int) and stride != 1:
        return f.store(value, _spread(f, pointer, stride, value.element, lanes.width), lanes.mask(f))
    if lanes.used is None:
        return f.store(value, pointer)
    with f.when((lanes.used != lanes.width) | (stride != 1), rarely=True) as otherwise:
        staged = f.cell(value).address
        with f.when(stride == 1) as spaced:
            copy_ragged(f, pointer, staged, lanes.used, value.element, lanes.width)
            spaced()
            _strided_copy(f, value.element, pointer, stride, staged, 1, lanes.used)
        otherwise()
        f.store(value, pointer)
    return None


# Complex elements that follow each other, so that each part has stride 2, move as one vector of twice the width.


def _doubled(lanes: Lanes) -> Lanes:
    return Lanes(2 * lanes.width, None if lanes.used is None else lanes.used * 2)


def load_part(f: Function, pointer: Value, stride: Int, element: str, lanes: Lanes, part: int) -> Value:
    def together() -> Value:
        both = load_vector(f, f.at(pointer, -part, element), 1, element, _doubled(lanes), None)
        return f.shuffle(both, both, range(part, both.lanes, 2))

    if pointer.lanes or isinstance(stride, int):
        return (
            together() if not pointer.lanes and stride == 2 else load_vector(f, pointer, stride, element, lanes, None)
        )
    result = f.cell(0, element, lanes.width)
    with f.when(stride == 2) as otherwise:
        result.set(together())
        otherwise()
        result.set(load_vector(f, pointer, stride, element, lanes, None))
    return result.get()


def store_pairs(f: Function, pointer: Value, stride: Int, re: Value, im: Value, lanes: Lanes) -> None:
    def together() -> None:
        both = f.shuffle(re, im, [i // 2 + i % 2 * lanes.width for i in range(2 * lanes.width)])
        store_vector(f, pointer, 1, both, _doubled(lanes))

    def apart() -> None:
        for part, value in enumerate([re, im]):
            store_vector(f, f.at(pointer, part, re.element), stride, value, lanes)

    if isinstance(stride, int):
        return together() if stride == 2 else apart()
    with f.when(stride == 2) as otherwise:
        together()
        otherwise()
        apart()
    return None
