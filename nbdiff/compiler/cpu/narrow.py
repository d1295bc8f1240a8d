"""Convolution in *narrow* groups, which fit in a vector. A depthwise one has groups of one channel.

A matrix product for each group would leave its vectors empty, so here they run along all the channels. A tile of the
result stays in registers while the taps pass. A tap outside the image reads zeros instead, so nothing is padded.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbdiff.core.protocols import Sweep
from nbdiff.core.spec import DType
from nbdiff.runtime import native
from nbdiff.runtime.ir import Function, Int, Unit, Value, element_type, mangled
from nbdiff.tuning import NARROW_POSITIONS, NARROW_STRIP, NARROW_VECTORS

_Place = tuple[int, int]  # in a tile: a position, and the first channel of a vector


def words(sweeps: Sequence[Sweep]) -> list[int]:
    """What the routine takes in place of a matrix product's nests."""
    return [word for sweep in sweeps for word in (*sweep, *sweep.steps, sweep.parts)]


class _Axis(NamedTuple):
    """A `Sweep` at run time."""

    extent: Value
    positions: Value
    size: Value
    stride: Value
    dilation: Value
    padding: Value
    spread: Value
    part: Value
    tap_step: Value
    pixel_step: Value
    parts: Value

    def reach(self, f: Function, position: Value, part: Value) -> tuple[Value, Value, Value]:
        """Of a position's taps in a part: the first that falls on a whole pixel, how many do, and that pixel."""
        tap, stop = f.cell(part * self.part), f.min((part + 1) * self.part, self.size)
        place = lambda: position * self.stride + tap.get() * self.dilation - self.padding
        pixel, count = f.cell(place()), f.cell(stop - tap.get())
        with f.when(self.spread != 1):
            with f.forever() as continue_if:
                continue_if((tap.get() < stop) & (place() % self.spread != 0))
                tap.set(tap.get() + 1)
            pixel.set(place() // self.spread)
            count.set(_ceiling(stop - tap.get(), self.tap_step))
        return tap.get(), count.get(), pixel.get()


class _Strip(NamedTuple):
    """Positions along a row that have the same taps. Places and steps count elements."""

    rows: Value  # of taps
    first_row: Value
    row_step: Value
    height: Value
    columns: Value  # of taps
    first_column: Value  # that the first position meets
    column_step: Value
    width: Value
    weight_row: Value
    weight_column: Value
    position_step: Value
    out_step: Value
    channels: Value


class _Narrow:
    """For a `NarrowOp` with so many channels in each `group`, which it sums unless it keeps them `apart`."""

    def __init__(self, dtype: DType, group: int, apart: bool) -> None:
        self.module, self.element, self.group, self.apart = Unit(), element_type(dtype), group, apart
        self.lanes = native.target().vector_bytes // dtype.itemsize
        self.widths = [n * self.lanes for n in (1, 2, NARROW_VECTORS) if n == 1 or n * group <= NARROW_VECTORS]
        self.filters = [range(group)[k : k + NARROW_VECTORS] for k in range(0, group, NARROW_VECTORS)]  # of each tile
        for width in self.widths:
            self._write_strip(width)
        self._write_routine()

    def _at(self, f: Function, pointer: Value, index: Int) -> Value:
        return f.at(pointer, index, self.element)

    def _write_strip(self, width: int) -> None:
        """The positions from `start` to `stop`, for so many channels."""
        parameters = "ptr noalias", "i64", "i64", "ptr", "ptr", "ptr noalias"
        f = self.module.define(f"strip{width}", "void", *parameters, attributes="noinline")
        record, start, stop, image, kernel, out = f.arguments
        strip, done = _Strip(*(f.field(record, i) for i in range(len(_Strip._fields)))), f.cell(start)
        for positions in range(NARROW_POSITIONS, 0, -1):
            with f.forever() as continue_if:
                continue_if((first := done.get()) + positions <= stop)
                places = list(itertools.product(range(positions), range(0, width, self.lanes)))
                tiles = [self._tile(f, strip, image, kernel, first, places, some) for some in self.filters]
                for i, j in places:
                    totals = [total for tile in tiles for total in tile[i, j]]
                    for k, total in enumerate(totals if self.apart else [_summed_in_groups(f, totals)]):
                        f.store(total, self._at(f, out, (first + i) * strip.out_step + k * strip.channels + j))
                done.set(first + positions)
                continue_if(positions == NARROW_POSITIONS)

    def _tile(
        self,
        f: Function,
        strip: _Strip,
        image: Value,
        kernel: Value,
        first: Value,
        places: list[_Place],
        filters: range,
    ) -> dict[_Place, list[Value]]:
        """For each place, the sums of its channels with some filters of their groups."""
        element, lanes, (positions, starts) = self.element, self.lanes, map(dict.fromkeys, zip(*places))
        totals = {place: {k: f.cell(0, element, lanes) for k in filters} for place in places}
        load = lambda pointer, j: f.load(self._at(f, pointer, j), element, lanes)
        fused, left = f"llvm.fmuladd.{mangled(element, lanes)}", strip.first_column + first * strip.position_step

        def weight(tap: Value, j: int, k: int) -> Value:
            if not self.apart:
                return load(tap, k * strip.channels + j)
            if self.group == lanes:  # a load does this for nothing
                return f.coerce(f.load(self._at(f, tap, j + k), element), element, lanes)
            return f.shuffle(whole := load(tap, j), whole, [lane & -self.group | k for lane in range(lanes)])

        with f.count(0, strip.rows) as a:
            row = strip.first_row + a * strip.row_step
            pixels, taps = self._at(f, image, row), self._at(f, kernel, a * strip.weight_row)
            with f.when(f.compare("ult", row, strip.height)), f.count(0, strip.columns) as b:
                columns = (left + b * strip.column_step + i * strip.position_step for i in positions)
                found = [f.select(f.compare("ult", x, strip.width), self._at(f, pixels, x), f.zeros()) for x in columns]
                for j, k in itertools.product(starts, filters):
                    factor = weight(self._at(f, taps, b * strip.weight_column), j, k)
                    for i, pixel in enumerate(found):
                        total = totals[i, j][k]
                        total.set(f.call(fused, element, load(pixel, j), factor, total.get(), lanes=lanes))
        return {place: [total.get() for total in totals[place].values()] for place in places}

    def _write_routine(self) -> None:
        parameters = "i64", "i64", "i64", "ptr", "ptr", "i64", "ptr", "i64", "i64", "i1", "ptr", "i64"
        f = self.module.define("narrow", "void", *parameters, public=True)
        m, n, _, images, record, top, kernels, next_kernel, _, _, out, _ = f.arguments
        fields = len(_Axis._fields)
        down, across = (_Axis(*(f.field(record, first + i) for i in range(fields))) for first in (0, fields))
        channels, tap = (n // self.group,) * 2 if self.apart else (n, n * self.group)
        width, taps, done = across.extent * channels, across.size * tap, f.cell(0)
        with f.forever() as continue_if:  # a row of positions at a time
            line, first = _divmod(top + done.get(), across.positions)
            part, i = _divmod(line, down.positions)
            band, part_across = _divmod(part, across.parts)
            example, part_down = _divmod(band, down.parts)
            image = self._at(f, images, example * down.extent * width)
            run = f.min(across.positions - first, m - done.get())
            a, rows, row = down.reach(f, i, part_down)
            with f.count(0, f.min(across.spread, run)) as phase:
                b, columns, column = across.reach(f, first + phase, part_across)
                strip = _Strip(
                    *(rows, row * width, down.pixel_step * width, down.extent * width),
                    *(columns, column * channels, across.pixel_step * channels, width),
                    *(down.tap_step * taps, across.tap_step * tap),
                    *(across.stride * channels, across.spread * n, channels),
                )
                kernel = self._at(f, kernels, example * next_kernel + a * taps + b * tap)
                target = self._at(f, out, (done.get() + phase) * n)
                self._run(f, strip, _ceiling(run - phase, across.spread), image, kernel, target)
            done.set(done.get() + run)
            continue_if(done.get() < m)

    def _run(self, f: Function, strip: _Strip, positions: Value, *pointers: Value) -> None:
        """Masks are slow on some cores, so the last vector of channels overlaps the one before."""
        record = f.record(strip)
        with f.count(0, positions, NARROW_STRIP) as start:
            stop, done = f.min(start + NARROW_STRIP, positions), f.cell(0)
            with f.forever() as continue_if:
                routine, width = f.symbol(f"strip{self.lanes}"), f.constant(self.lanes)
                for wider in self.widths[1:]:
                    fits = done.get() + wider <= strip.channels
                    routine, width = f.select(fits, f.symbol(f"strip{wider}"), routine), f.select(fits, wider, width)
                first = f.min(done.get(), strip.channels - width)
                f.call(routine, "void", record, start, stop, *(self._at(f, x, first) for x in pointers))
                done.set(done.get() + width)
                continue_if(done.get() < strip.channels)


def _summed_in_groups(f: Function, vectors: list[Value]) -> Value:
    """Lane `k` of each group gets the sum of that group's lanes in vector `k`."""
    lanes = vectors[0].lanes
    while half := len(vectors) // 2:
        own = [lane + lanes * bool(lane & half) for lane in range(lanes)]
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [f.binary("fadd", f.shuffle(*x, own), f.shuffle(*x, [i ^ half for i in own])) for x in pairs]
    return vectors[0]


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    return a // b, a % b


def _ceiling(a: Value, b: Value) -> Value:
    return (a + b - 1) // b


@native.once
def library(dtype: DType, group: int, apart: int) -> native.Library:
    """Its routine takes the arguments of `gemm`, with `words` for `nests`, and the kernels' distance for `b_row`."""
    source = native.Source(("narrow", dtype, group, apart), lambda: _Narrow(dtype, group, bool(apart)).module)
    return native.library(source, ["narrow"], {})
