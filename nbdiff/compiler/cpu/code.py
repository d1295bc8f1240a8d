"""A program as plain nested tuples: all that the emitter sees, and so all that the cache key needs.

In a specialised program every extent, stride and offset is an int. In a generic one it is a `Slot` in the shape table,
which is passed at run time, so one piece of code serves every shape.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from nbdiff.compiler.cpu.widen import ScalarCode
from nbdiff.core.spec import DType


class Slot(NamedTuple):
    position: int


Number = int | Slot


def parsed(text: str, dtype: DType) -> float:
    return float(text) if dtype.kind == "f" else text == "True" if dtype.kind == "b" else int(text)


class Address(NamedTuple):
    pointer: int
    offset: Number
    strides: tuple[Number, ...]
    lookups: tuple[tuple[int, Number], ...] = ()
    part: int | None = None  # of complex elements, which the other numbers count whole


class Instruction(NamedTuple):
    """An `Expr` of the class named `opcode`, with earlier instructions for arguments. It sets the fields it needs.

    "Given" is a constant whose bits are in the slot `extent`.
    """

    opcode: str
    dtype: DType
    args: tuple[int, ...]
    constant: str = ""  # as text, so that -0.0 differs from 0.0, and NaN equals NaN
    address: Address = Address(0, 0, ())  # of a load, or the function of the position in a `Ramp` or `Within`
    extent: Number = 0
    site: int = 0
    kernel: ScalarCode | None = None
    short_cut: ScalarCode | None = None  # tried first, after which the kernel runs only on a NaN

    @property
    def value(self) -> float:
        return parsed(self.constant, self.dtype)


class Output(NamedTuple):
    """A `Write`."""

    address: Address
    dtype: DType
    value: int
    combine: ScalarCode | None
    identity: str
    accumulates: bool
    chunk_stride: Number
    imaginary: int | None = None  # a second value, which is stored beside the first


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
    nests: tuple[Number, ...]  # as the routine takes them
    routine: str
    is_packed: Number  # whether a fourth buffer holds the right operand in panels


class PackingCode(NamedTuple):
    dtype: DType
    columns: Axis
    depth: Number
    right: Address


class TranspositionCode(NamedTuple):
    itemsize: int
    shape: tuple[Number, ...]
    strips: Axis  # of rows, counted through the whole batch
    views: tuple[Address, ...]  # the source and the target


PartCode = LoopCode | ProductCode | PackingCode | TranspositionCode


class Location(NamedTuple):
    """Where a buffer is."""

    kind: Literal["argument", "workspace", "local", "row", "scratch"]
    key: Number
    nbytes: Number = 0  # a slot counts from the band's first


class Part(NamedTuple):
    code: PartCode
    locations: tuple[Location, ...]
    first_slot: int  # from which its own slots count
    is_slight: bool  # whether it takes so little of the program's time that slow code will do


class BandCode(NamedTuple):
    chunks: Number
    parts: tuple[Part, ...]
    fallible: bool


class KernelArray(NamedTuple):
    location: Location
    itemsize: int
    address: Address  # of its part for each position in the batch
    core_shape: tuple[Number, ...]


class KernelCode(NamedTuple):
    symbol: str
    batch: tuple[Number, ...]
    arrays: tuple[KernelArray, ...]
    integers: tuple[Number, ...]
    chunks: Number
    site: int


class BranchCode(NamedTuple):
    flag: Location
    offset: Number
    then: BlockCode
    otherwise: BlockCode


class RowCode(NamedTuple):
    row: Location
    parent: Location
    first_byte: int
    bytes_per_iteration: int


class RepeatCode(NamedTuple):
    iterations: int | None
    rows: tuple[RowCode, ...]
    test: BlockCode
    flag: Location | None
    body: BlockCode
    look_every: int  # iterations between two looks at the clock, for Ctrl-C


class HistoryCode(NamedTuple):
    stack: int
    buffers: tuple[tuple[Location, int], ...]  # each with its size in bytes
    flag: Location | None


class TimedCode(NamedTuple):
    code: StepCode
    counters: Location
    position: int


StepCode = BandCode | KernelCode | BranchCode | RepeatCode | HistoryCode | TimedCode
BlockCode = tuple[StepCode, ...]
