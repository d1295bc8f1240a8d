"""A program as plain nested tuples: all that the emitter sees, and so all that the cache key needs.

In a specialised program every extent, stride and offset is an int. In a generic one it is a `Slot` in a table that is
passed at run time, so one piece of code serves every shape.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from nbdiff.compiler.cpu.widen import ScalarCode
from nbdiff.core.spec import DType


class Slot(NamedTuple):
    position: int


Number = int | Slot


class Address(NamedTuple):
    pointer: int
    offset: Number
    strides: tuple[Number, ...]
    lookups: tuple[tuple[int, Number], ...] = ()


class Instruction(NamedTuple):
    """An `Expr`, with earlier instructions for arguments."""

    kind: str
    dtype: DType
    args: tuple[int, ...]
    detail: Any


class Output(NamedTuple):
    address: Address
    dtype: DType
    value: int
    combine: ScalarCode | None
    identity: Any
    accumulates: bool
    chunk_stride: Number


class Axis(NamedTuple):
    """Chunk `c` covers `span` positions from `c * step`, up to `extent`."""

    extent: Number
    step: Number
    span: Number


class LoopCode(NamedTuple):
    axes: tuple[Axis, ...]
    vector_axis: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]


class ProductCode(NamedTuple):
    dtype: DType
    batch: tuple[Number, ...]
    axes: tuple[Axis, ...]  # the whole batch, rows, columns
    depth: Number
    views: tuple[Address, ...]  # left, right, out


class Home(NamedTuple):
    """Where a buffer is: an `argument`, in the `workspace`, a `local`, a `row` or a band's `scratch`."""

    kind: str
    key: Number
    nbytes: int = 0


class BandCode(NamedTuple):
    chunks: Number
    parts: tuple[tuple[LoopCode | ProductCode, tuple[Home, ...]], ...]
    fallible: bool


class KernelCode(NamedTuple):
    symbol: str
    batch: tuple[Number, ...]
    arrays: tuple[tuple[Home, int, Address, tuple[Number, ...]], ...]  # with item size and core shape
    integers: tuple[Number, ...]
    chunks: Number
    site: int


class BranchCode(NamedTuple):
    flag: Home
    offset: Number
    then: tuple[Any, ...]
    otherwise: tuple[Any, ...]


class RepeatCode(NamedTuple):
    rounds: int | None
    rows: tuple[tuple[Home, Home, Number, Number], ...]  # row, parent, first byte, bytes per round
    test: tuple[Any, ...]
    flag: Home | None
    body: tuple[Any, ...]
    look_every: int  # rounds between two looks at the clock, for Ctrl-C


class HistoryCode(NamedTuple):
    stack: int
    buffers: tuple[tuple[Home, int], ...]
    flag: Home | None


class TimedCode(NamedTuple):
    code: Any
    counters: Home
    position: int
