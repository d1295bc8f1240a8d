"""Cuts loops and products into chunks, and runs neighbours chunk by chunk where each chunk needs only its own rows.

Chunks depend on shapes alone, so results are the same for every number of threads.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nbdiff.compiler.cpu.gemm import panel_width
from nbdiff.compiler.cpu.packing import Packer, has_room_to_pack, is_compact
from nbdiff.compiler.expr import Access, Affine, Buffer, Expressions, along, combination
from nbdiff.compiler.steps import (
    Band,
    KernelCall,
    Loop,
    Packing,
    Product,
    Repeat,
    Step,
    Strided,
    Transposition,
    Write,
    storages,
)
from nbdiff.tuning import (
    CHUNK_BYTES,
    CHUNK_WORK,
    HANDOVER_WORK,
    KERNEL_WORK,
    LINE_ELEMENTS,
    MAX_CHUNKS,
    MIN_UNITS,
    NARROW_PRODUCT,
    OWN_KERNEL_WORK,
    PARALLEL_WORK,
    PRODUCT_COLUMNS,
    PRODUCT_OVERHEAD,
    PRODUCT_ROWS,
    REDUCED_ROWS,
    SCRATCH_BYTES,
    STRIP_ROWS,
    TILE_ROWS,
    VECTOR_SPAN,
    WIDE_BYTES,
    WIDE_COLUMNS,
)


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_below(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def work(step: Step) -> int:
    if isinstance(step, Loop):
        width = max([4, *(write.value.dtype.itemsize for write in step.statements if not write.reduction)])
        return step.size * (step.length + 2) * max([width, *(load.dtype.itemsize for load in step.loads)]) // 16
    if isinstance(step, Product):
        _, n, k = step.extents
        columns = max(n, NARROW_PRODUCT) if n > 1 else 2  # a vector's work is in its loads
        return math.prod(step.out.shape[:-1]) * columns * (k + PRODUCT_OVERHEAD) * step.out.dtype.itemsize // 16
    if isinstance(step, Packing | Transposition):
        return step.writes[0].nbytes // 2
    if isinstance(step, KernelCall):  # a guess, since we cannot see inside
        elements = sum(math.prod(view.shape) for view in (*step.inputs, *step.outputs))
        return KERNEL_WORK * math.prod(step.batch) + elements * (KERNEL_WORK if step.op.foreign else OWN_KERNEL_WORK)
    if isinstance(step, Band):
        return sum(map(work, step.steps))
    inner = sum(work(part) for block in step.blocks for part in block)
    return inner * (PARALLEL_WORK if step.count is None else step.count) if isinstance(step, Repeat) else inner


class _Sliced:
    """A step seen along its leading axis."""

    def __init__(self, step: Loop | Product) -> None:
        self.step, self.work = step, work(step)
        self.written = {buffer.storage for buffer in step.writes}
        self.local: dict[Buffer, bool] = {}  # whether each share of the rows stays in the same share of the buffer
        self.least, self.multiple = 1, 1  # what a chunk's number of rows should be
        if isinstance(step, Loop):
            self._of_loop(step)
        else:
            self._of_product(step)

    def _note(self, buffer: Buffer, offset: int, strides: Sequence[int], extents: Sequence[int]) -> None:
        reach = [stride * (extent - 1) for stride, extent in zip(strides[1:], extents[1:])]
        low, high = offset + sum(x for x in reach if x < 0), offset + sum(x for x in reach if x > 0)
        local = bool(strides) and strides[0] * extents[0] == buffer.size and 0 <= low and high < strides[0]
        self.local[buffer.storage] = self.local.get(buffer.storage, True) and local

    def _of_loop(self, loop: Loop) -> None:
        extents = [extent for _, extent in loop.axes]
        self.count = extents[0] if extents else 1
        for access in loop.accesses:
            strides = [] if access.lookups else [access.affine.stride(axis) for axis, _ in loop.axes]
            self._note(access.buffer, access.affine.offset, strides, extents)
        if len(extents) == 1 or loop.vector_axis == 0:
            self.multiple = VECTOR_SPAN
        for write in loop.statements if extents else ():
            shared = not write.target.affine.stride(loop.axes[0][0])
            if shared and (write.accumulates or write.target.lookups):
                self.count = 1  # two chunks could write the same element
            elif write.reduction and not write.accumulates and (shared or not _in_registers(loop, write)):
                self.local[write.target.buffer.storage] = False  # it is finished after the band
                self.least = max(self.least, REDUCED_ROWS if shared and write.target.affine.strides else 1)

    def _of_product(self, product: Product) -> None:
        batch = product.out.shape[:-2]
        self.count = math.prod(batch) if batch else product.out.shape[0]
        for view in product.views:
            is_windows = view is product.left and bool(product.nests or product.narrow)
            is_shared = is_windows or (view is product.right and not batch)
            self._note(view.buffer, view.offset, *_leading(view, is_shared))
        if not batch:
            self.least, self.multiple = TILE_ROWS if product.narrow else PRODUCT_ROWS, TILE_ROWS


def _leading(view: Strided, shared: bool) -> tuple[Sequence[int], Sequence[int]]:
    """Strides and extents, with the batch axes as one. No strides if they are not evenly spaced."""
    if shared or len(view.shape) <= 3:
        return () if shared else view.strides, view.shape
    batch = [(extent, stride) for extent, stride in zip(view.shape[:-2], view.strides) if extent > 1] or [(1, 0)]
    even = all(outer == extent * stride for (_, outer), (extent, stride) in itertools.pairwise(batch))
    return ((batch[-1][1], *view.strides[-2:]) if even else ()), (math.prod(view.shape[:-2]), *view.shape[-2:])


def _in_registers(loop: Loop, write: Write) -> bool:
    """Whether the reduced axes are the innermost ones."""
    kept = [bool(write.target.affine.stride(axis)) for axis, _ in loop.axes]
    return kept == sorted(kept, reverse=True)


class _Run:
    """Consecutive steps that can share chunks."""

    def __init__(self, rows: _Sliced) -> None:
        self.members, self.units = [rows], rows.count
        self.local, self.written = dict(rows.local), set(rows.written)
        self.handed = 0  # the bytes that it passes to or from runs of one chunk

    @property
    def work(self) -> int:
        return sum(rows.work for rows in self.members)

    def add(self, rows: _Sliced) -> bool:
        units = math.gcd(self.units, rows.count)
        if units < MIN_UNITS or self.members[-1].step.fallible or _by_columns(rows) or _by_columns(self.members[0]):
            return False
        shared = rows.local.keys() & self.local.keys()
        if not all(rows.local[x] and self.local[x] for x in shared if x in rows.written or x in self.written):
            return False
        if not any(rows.local[x] and self.local[x] for x in shared):
            return False
        self.members.append(rows)
        self.units = units
        self.written |= rows.written
        self.local.update({buffer: local and self.local.get(buffer, True) for buffer, local in rows.local.items()})
        return True

    def units_per_chunk(self) -> int:
        if (total := self.work) < PARALLEL_WORK + HANDOVER_WORK * self.handed:
            return self.units
        streamed = sum(buffer.nbytes for buffer, local in self.local.items() if local) if len(self.members) > 1 else 0
        least, multiple = 1, 1
        for rows in self.members:
            per_unit = rows.count // self.units
            least = max(least, _ceiling(rows.least, per_unit))
            if rows.multiple == VECTOR_SPAN or len(self.members) == 1:
                multiple = math.lcm(multiple, rows.multiple // math.gcd(rows.multiple, per_unit))
        return _span(self.units, total, streamed, least, multiple)


def _note_handovers(runs: Sequence[_Run]) -> None:
    """A small array that one thread works on is in that core's cache, and sharing out its rows would move them."""
    alone = [run for run in runs if run.work < PARALLEL_WORK]
    touched, written = {x for run in alone for x in run.local}, {x for run in alone for x in run.written}
    for run in runs:
        handed = (run.written & touched) | (run.local.keys() & written)
        run.handed = sum(x.nbytes for x in handed if x.nbytes <= CHUNK_BYTES)


def _span(units: int, total: int, streamed: int, least: int, multiple: int) -> int:
    chunks = max(min(total // CHUNK_WORK, MAX_CHUNKS), streamed // CHUNK_BYTES)
    chunks = _power_of_two_below(
        max(2, min(chunks, units // least))
    )  # shares are even for the usual numbers of threads
    size = _ceiling(units, chunks)
    return size if multiple > size else _ceiling(size, multiple) * multiple


def loop_span(loop: Loop, rows: int, total: int) -> int:
    """The rows in each chunk of a lone loop without reductions, if it had so many and so much work."""
    return _span(rows, total, 0, 1, VECTOR_SPAN if len(loop.axes) == 1 else 1)


def _by_columns(rows: _Sliced) -> bool:
    """Whether a product's right operand is so large that each thread should pack only its own part."""
    step = rows.step
    if not isinstance(step, Product) or len(step.out.shape) > 2 or step.narrow:
        return False
    m, n, k = step.extents
    is_costly = not is_compact(step.right) and not has_room_to_pack(step) and 4 * n >= min(m, 16 * PRODUCT_COLUMNS)
    is_wide = n >= max(m, MIN_UNITS * WIDE_COLUMNS) and n * k * step.out.dtype.itemsize >= WIDE_BYTES
    return n >= 2 * PRODUCT_COLUMNS and (m < 2 * PRODUCT_ROWS or is_costly or is_wide)


def strips(step: Transposition) -> int:
    return math.prod(step.out.shape[:-2]) * _ceiling(step.out.shape[-2], STRIP_ROWS)


def _in_shares(copy: Packing | Transposition) -> Band:
    extent, multiple = (
        (copy.right.shape[1], panel_width(copy.right.dtype)) if isinstance(copy, Packing) else (strips(copy), 1)
    )
    span = multiple * _ceiling(extent, multiple * max(1, min(work(copy) // CHUNK_WORK, MAX_CHUNKS)))
    band = Band([copy], span and _ceiling(extent, span), [span])
    band.source = copy.source
    return band


def form_bands(block: Sequence[Step], specialised: bool, exprs: Expressions) -> list[Step]:
    return _banded(block, Packer(specialised), exprs)


def _banded(block: Sequence[Step], packer: Packer, exprs: Expressions) -> list[Step]:
    parts: list[Step | _Run] = []
    for step in block:
        for inner in step.blocks:
            inside = Packer(True, step if isinstance(step, Repeat) else None)
            inner[:] = _banded(inner, inside, exprs)
            parts += map(_in_shares, inside.ahead_of_loop)
        if isinstance(step, KernelCall) and step.chunks == 1 and work(step) >= PARALLEL_WORK:
            step.chunks = max(1, min(math.prod(step.batch), work(step) // CHUNK_WORK, MAX_CHUNKS))
        if not isinstance(step, Loop | Product):
            parts.append(_in_shares(step) if isinstance(step, Transposition) else step)
            continue
        rows = _Sliced(step)
        if not (packer.specialised and parts and isinstance(parts[-1], _Run) and parts[-1].add(rows)):
            parts.append(_Run(rows))
    if packer.specialised:
        _note_handovers([part for part in parts if isinstance(part, _Run)])
    steps: list[Step] = []
    for part in parts:
        steps += _bands(part, packer, exprs) if isinstance(part, _Run) else [part]
    return steps


def _bands(run: _Run, packer: Packer, exprs: Expressions) -> list[Step]:
    """A run's band, between the steps that pack its operands and that start and finish its reductions."""
    first, specialised = run.members[0], packer.specialised
    before: list[Step] = []
    after: list[Loop] = []
    if isinstance(first.step, Product) and _by_columns(first) and first.work >= PARALLEL_WORK:
        product, columns = packer.packed(first.step, shared=False), first.step.out.shape[1]
        most = min(columns // PRODUCT_COLUMNS, max(MIN_UNITS, columns // WIDE_COLUMNS))
        chunks = _power_of_two_below(min(first.work // CHUNK_WORK, most, MAX_CHUNKS))
        multiple = panel_width(product.out.dtype) if product.panels and product.panels.size else LINE_ELEMENTS
        span = _ceiling(columns, chunks * multiple) * multiple
        band = Band([product], _ceiling(columns, span), [span], by_columns=True)
    else:
        size = run.units_per_chunk()
        band = Band([], _ceiling(run.units, size), [])
        for rows in run.members:
            step = rows.step
            if isinstance(step, Loop):
                statements = [_staged(step, w, band.chunks, specialised, exprs, before, after) for w in step.statements]
                step, axes = replace(step, statements=statements), step.axes
                step.axes = axes  # the spans were cut along these
            else:
                step = packer.packed(step, shared=band.chunks > 2)
            band.steps.append(step)
            band.spans.append(size * rows.count // run.units if rows.count > 1 else 0)
        if band.chunks > 1:
            band.scratch = {
                x: x.size // run.units * size for x, local in run.local.items() if local and x in run.written
            }
    bands = [*map(_in_shares, packer.take()), *_banded(before, packer, exprs), band, *map(_alone, after)]
    source = max(run.members, key=lambda rows: rows.work).step.source
    for each in bands:
        each.source = source
    return bands


def _alone(loop: Loop) -> Band:
    run = _Run(_Sliced(loop))
    size = run.units_per_chunk()
    return Band([loop], _ceiling(run.units, size), [size])


def _staged(
    loop: Loop, write: Write, chunks: int, specialised: bool, exprs: Expressions, before: list[Step], after: list[Loop]
) -> Write:
    """Send a reduction through wide partial results, unless each total can go from registers to its place."""
    if not write.reduction or write.accumulates:
        return write
    target, dtype = write.target, write.value.dtype
    split = chunks > 1 and not target.affine.stride(loop.axes[0][0])
    direct = specialised and _in_registers(loop, write)
    if direct and not split:
        return write
    size, count = target.buffer.size, chunks if split else 1
    pitch = size if direct or not split else _ceiling(size, LINE_ELEMENTS) * LINE_ELEMENTS
    partials = Buffer(dtype, pitch * count)
    if not direct:
        start = Write(Access(partials, along(0)), exprs.constant(write.reduction.identity(dtype), dtype))
        before.append(Loop((partials.size,), [start], loop.labels))
    term = exprs.load(Access(partials, combination(0, [(along(0), 1), (along(1), pitch)])))
    finish = Loop(
        (size, count), [Write(Access(target.buffer, along(0)), term, write.reduction)], loop.labels, vector_axis=0
    )
    if specialised and size == 1:
        term = exprs.load(Access(partials, combination(0, [(along(0), pitch)])))
        finish = Loop((count,), [Write(Access(target.buffer, Affine()), term, write.reduction)], loop.labels)
    after.append(finish)
    return write._replace(target=target._replace(buffer=partials), accumulates=not direct, chunk_stride=pitch * split)


def keep_scratch(block: Sequence[Step], outside: set[Buffer], is_allowed: bool) -> None:
    """Keep as per-chunk scratch only the buffers that nothing outside their band touches."""
    users = Counter(buffer for step in block for buffer in storages(step))
    for step in block:
        for inner in step.blocks:
            keep_scratch(inner, storages(step) | {row.buffer for row in step.rows}, is_allowed)
        if isinstance(step, Band):
            private = [buffer for buffer in step.scratch if is_allowed and users[buffer] == 1 and buffer not in outside]
            candidates, step.scratch, total = step.scratch, {}, 0
            for buffer in sorted(private, key=lambda buffer: buffer.number):
                if (total := total + candidates[buffer] * buffer.dtype.itemsize) <= SCRATCH_BYTES:
                    step.scratch[buffer] = candidates[buffer]
