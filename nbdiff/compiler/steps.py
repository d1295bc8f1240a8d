"""The steps of a program: what runs, on which buffers, and in which chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdiff.compiler.expr import Access, Affine, Buffer, Expr, Load, Ramp, Site, Within, combination, walk
from nbdiff.core.lazy import cached_property
from nbdiff.core.protocols import KernelOp, Nest, ReductionOp, Sweep
from nbdiff.core.spec import DType, Shape, dense_strides
from nbdiff.tuning import LOOKUP_COST


class Strided(NamedTuple):
    """An array that is in memory."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and not self.offset and self.buffer.size == math.prod(self.shape)

    def mapped(self, shape: Shape, positions: Sequence[Affine]) -> Strided:
        """A view in which axis `i` of this one is at `positions[i]`, a function of the new axes."""
        affine = combination(self.offset, zip(positions, self.strides))
        strides = tuple(affine.stride(axis) if extent != 1 else 0 for axis, extent in enumerate(shape))
        return Strided(self.buffer, shape, strides, affine.offset)

    # As a source of elements, beside `Lazy`

    @property
    def inputs(self) -> set[Strided]:
        return {self}

    @property
    def cost(self) -> int:
        return 0

    @property
    def irregular(self) -> bool:
        return False


def whole(buffer: Buffer, shape: Shape) -> Strided:
    return Strided(buffer, shape, dense_strides(shape))


class Write(NamedTuple):
    """What a loop does with a value at each point."""

    target: Access
    value: Expr
    reduction: ReductionOp | None = None  # the op that combines values with the same target
    accumulates: bool = False  # whether the target's present content takes part
    chunk_stride: int = 0  # for partial results, the distance from one chunk's target to the next


class Step:
    fallible = False
    source: str | None = None  # the user's line
    rows: Sequence[MovingRow] = ()  # buffers that exist only inside it

    @cached_property
    def starts_from(self) -> dict[Buffer, Buffer]:
        """Buffers that the step updates, each with the one whose content it must hold beforehand."""
        return {}

    @property
    def reads(self) -> set[Buffer]:
        raise NotImplementedError

    @property
    def writes(self) -> list[Buffer]:
        raise NotImplementedError

    @property
    def needs(self) -> set[Buffer]:
        """What must be written before the step runs."""
        return self.reads | set(self.starts_from.values())

    @property
    def blocks(self) -> list[list[Step]]:
        return []


@dataclass(eq=False)
class Loop(Step):
    """Writes that share an iteration space."""

    shape: Shape
    statements: list[Write]
    labels: list[str] = field(default_factory=list)
    forwarded: dict[Expr, Expr] = field(default_factory=dict)  # loads of what this very loop computes
    vector_axis: int = -1

    @cached_property
    def exprs(self) -> list[Expr]:
        roots = [x for write in self.statements for x in (write.value, *(x for x, _ in write.target.lookups))]
        return list(walk(roots, self.forwarded))

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.exprs if isinstance(expr, Load)]

    @property
    def accesses(self) -> list[Access]:
        return [load.access for load in self.loads] + [write.target for write in self.statements]

    @property
    def affines(self) -> list[Affine]:
        conditions = [x.affine for x in self.exprs if isinstance(x, Within | Ramp)]
        return [access.affine for access in self.accesses] + conditions

    @cached_property
    def reads(self) -> set[Buffer]:
        return {load.access.buffer for load in self.loads}

    @property
    def writes(self) -> list[Buffer]:
        return [write.target.buffer for write in self.statements]

    @cached_property
    def fallible(self) -> bool:
        return any(expr.can_fail for expr in self.exprs)

    @cached_property
    def length(self) -> int:
        """Roughly, the instructions in the body. What is the same for all elements is computed ahead of it."""
        varying: set[Expr] = set(self.forwarded)
        for x in self.exprs:
            moves = x.access.affine.strides if isinstance(x, Load) else isinstance(x, Ramp | Within)
            if moves or not self.shape or not varying.isdisjoint(x.args):
                varying.add(x)
        stores = sum(LOOKUP_COST if write.target.lookups else 1 for write in self.statements)
        return stores + sum(x.cost for x in self.exprs if x in varying)

    @cached_property
    def axes(self) -> list[tuple[int, int]]:
        """(axis, extent) of the nest, with neighbours merged wherever every address allows it."""
        merged: list[tuple[int, int]] = []
        affines = set(self.affines)
        for axis, extent in enumerate(self.shape):
            joins = merged and self.vector_axis == -1
            if joins and all(affine.stride(merged[-1][0]) == extent * affine.stride(axis) for affine in affines):
                extent *= merged.pop()[1]
            merged.append((axis, extent))
        return merged

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Narrow(NamedTuple):
    """The parameters of a `NarrowOp`."""

    sweeps: tuple[Sweep, Sweep]
    group: int
    apart: bool


@dataclass(eq=False)
class Product(Step):
    """A batch of matrix products. The three views have the same leading axes.

    The `nests` of a `NestedProductOp` take the place of the left view's last strides, and so does `narrow`.
    """

    left: Strided
    right: Strided
    out: Strided
    nests: tuple[Nest, Nest] | None = None
    narrow: Narrow | None = None
    panels: Buffer | None = None  # unless it is empty, the right operand as a `Packing` wrote it
    labels = ("matmul",)

    @property
    def reads(self) -> set[Buffer]:
        return {self.left.buffer, self.right.buffer, self.panels or self.right.buffer}

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def views(self) -> tuple[Strided, Strided, Strided]:
        return self.left, self.right, self.out

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.out.shape[-2], self.out.shape[-1], self.left.shape[-1]


@dataclass(eq=False)
class Packing(Step):
    """Copies the right operand of a product into the order in which the product reads it."""

    right: Strided
    panels: Buffer
    labels = ("pack",)

    @property
    def reads(self) -> set[Buffer]:
        return {self.right.buffer}

    @property
    def writes(self) -> list[Buffer]:
        return [self.panels]


@dataclass(eq=False)
class Transposition(Step):
    """Copies a batch of matrices whose columns are contiguous into ones whose rows are."""

    view: Strided
    out: Strided
    labels = ("transpose",)

    @property
    def reads(self) -> set[Buffer]:
        return {self.view.buffer}

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]


@dataclass(eq=False)
class KernelCall(Step):
    """A Numba array kernel, called once for each position in `batch`."""

    op: KernelOp
    address: int
    batch: Shape
    inputs: list[Strided]
    outputs: list[Strided]
    integers: Sequence[int]
    site: Site
    chunks: int = 1
    fallible = True

    @property
    def labels(self) -> list[str]:
        return [self.op.name]

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.inputs}

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]


@dataclass(eq=False)
class History(Step):
    """Pushes buffers on a stack that grows as needed, or pops them and says in `flag` whether there were any."""

    stack: object
    buffers: list[Buffer]
    flag: Buffer | None = None
    fallible = True

    @property
    def reads(self) -> set[Buffer]:
        return set() if self.flag else set(self.buffers)

    @property
    def writes(self) -> list[Buffer]:
        return [*self.buffers, self.flag] if self.flag else []


class MovingRow(NamedTuple):
    """A buffer that is, in each iteration of a `Repeat`, one row of another."""

    buffer: Buffer
    parent: Buffer
    offset: int
    stride: int


@dataclass(eq=False)
class Region(Step):
    """A step with steps inside."""

    inputs: set[Buffer]
    outputs: list[Buffer]

    @property
    def reads(self) -> set[Buffer]:
        return self.inputs

    @property
    def writes(self) -> list[Buffer]:
        return self.outputs

    @property
    def fallible(self) -> bool:  # type: ignore[override]
        return any(step.fallible for block in self.blocks for step in block)


@dataclass(eq=False)
class Branch(Region):
    flag: Strided
    then: list[Step]
    otherwise: list[Step]

    @property
    def blocks(self) -> list[list[Step]]:
        return [self.then, self.otherwise]


@dataclass(eq=False)
class Repeat(Region):
    """Runs `body` a fixed number of times or, without one, for as long as `test` sets `flag`."""

    body: list[Step]
    count: int | None = None
    rows: Sequence[MovingRow] = ()
    test: list[Step] = field(default_factory=list)
    flag: Buffer | None = None
    fallible = True  # Ctrl-C can stop it

    @property
    def blocks(self) -> list[list[Step]]:
        return [self.test, self.body]


Shared = Loop | Product | Packing | Transposition  # the steps that can be cut into chunks


@dataclass(eq=False)
class Band(Step):
    """Loops and products that run chunk by chunk: each chunk goes through all of them while it is in cache.

    `spans` gives each step's share of its leading axis per chunk. The thread pool runs the chunks.
    """

    steps: list[Shared]
    chunks: int
    spans: list[int]
    by_columns: bool = False  # a lone product may be cut the other way
    scratch: dict[Buffer, int] = field(default_factory=dict)  # buffers that exist one chunk at a time, with that size

    @property
    def labels(self) -> list[str]:
        return [label for step in self.steps for label in step.labels]

    @property
    def reads(self) -> set[Buffer]:
        return {buffer for step in self.steps for buffer in step.reads}

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in step.writes]

    @property
    def fallible(self) -> bool:  # type: ignore[override]
        return any(step.fallible for step in self.steps)


def storages(step: Step) -> set[Buffer]:
    """The memory that a step touches."""
    return {buffer.storage for buffer in (*step.writes, *step.reads)}


def all_steps(block: Sequence[Step]) -> Iterator[Step]:
    for step in block:
        yield step
        for inner in step.blocks:
            yield from all_steps(inner)
