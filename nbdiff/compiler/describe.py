"""A program as plain nested tuples: all that the emitter sees, and so all that the cache key needs.

In a specialised program every extent, stride and offset is an int. In a generic one it is a `Slot` in a table that is
passed at run time, so one piece of code serves every shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbdiff.compiler.bands import work
from nbdiff.compiler.expr import Access, Affine, Buffer, Expr, Site
from nbdiff.compiler.memory import Workspace
from nbdiff.compiler.numba_bridge import scalar_code
from nbdiff.compiler.steps import Band, Branch, History, KernelCall, Loop, Product, Repeat, Step, View, Write
from nbdiff.compiler.widen import ScalarCode
from nbdiff.core.spec import DType

GENERIC_RANK = 3  # generic loops are padded to this, so that most ranks share their code
POLL_WORK = 100_000_000  # between two looks at Ctrl-C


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
    axes: tuple[Axis, Axis, Axis]  # the whole batch, rows, columns
    depth: Number
    views: tuple[Address, Address, Address]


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
    poll_every: int


class HistoryCode(NamedTuple):
    stack: int
    buffers: tuple[tuple[Home, int], ...]
    flag: Home | None


class Timed(NamedTuple):
    code: Any
    counters: Home
    position: int


class Description:
    def __init__(
        self,
        steps: Sequence[Step],
        arguments: Sequence[Buffer],
        workspace: Workspace,
        specialised: bool,
        counters: int | None,
    ) -> None:
        self.numbers: list[int] = []
        self.sites: dict[Site, int] = {}
        self.imports: dict[str, int] = {}
        self.labels: list[str] = []  # of the timed steps
        self._specialised, self._workspace = specialised, workspace
        self._homes = {buffer: Home("argument", position) for position, buffer in enumerate(arguments)}
        self._counters = None if counters is None else Home("argument", counters)
        self._stacks: dict[object, int] = {}
        self.code = self._block(steps)

    def _number(self, value: int) -> Number:
        if self._specialised:
            return value
        self.numbers.append(value)
        return Slot(len(self.numbers) - 1)

    def _all(self, values: Sequence[int]) -> tuple[Number, ...]:
        return tuple(map(self._number, values))

    def _site(self, site: Site) -> int:
        return self.sites.setdefault(site, len(self.sites) + 1)

    def _home(self, buffer: Buffer) -> Home:
        buffer = buffer.storage
        if buffer not in self._homes:
            offset = self._workspace.offsets.get(buffer)
            local = Home("local", len(self._homes), buffer.nbytes)
            self._homes[buffer] = local if offset is None else Home("workspace", self._number(offset))
        return self._homes[buffer]

    def _scalar(self, op: Any, dtypes: Sequence[DType], result: DType) -> ScalarCode:
        code = scalar_code(op.forward, tuple(dtypes), result)
        self.imports.update(code.imports)
        return code

    def _block(self, steps: Sequence[Step]) -> tuple[Any, ...]:
        return tuple(self._timed(step, getattr(self, f"_{type(step).__name__.lower()}")(step)) for step in steps)

    def _timed(self, step: Step, code: Any) -> Any:
        if self._counters is None or not isinstance(step, Band | KernelCall):
            return code
        parts = step.steps if isinstance(step, Band) else [step]
        names = [
            x.labels if isinstance(x, Loop) else ["matmul" if isinstance(x, Product) else x.op.name] for x in parts
        ]
        self.labels.append("+".join(dict.fromkeys(name for group in names for name in group)))
        return Timed(code, self._counters, len(self.labels) - 1)

    def _band(self, band: Band) -> BandCode:
        for buffer, size in band.scratch.items():
            self._homes[buffer] = Home("scratch", len(self._homes), size * buffer.dtype.itemsize)
        parts = []
        for step, span in zip(band.steps, band.spans):
            pointers: dict[Buffer, int] = {}
            span = span if band.chunks > 1 else 0
            if isinstance(step, Loop):
                code: Any = _LoopDescriber(self, step, pointers).describe(span)
            else:
                code = self._product(step, span, band.by_columns, pointers)
            parts.append((code, tuple(map(self._home, pointers))))
        return BandCode(self._number(band.chunks), tuple(parts), band.fallible)

    def _axis(self, extent: int, span: int) -> Axis:
        return Axis(*self._all([extent, span, span or extent]))

    def _view(self, view: View, pointer: int, padding: int = 0) -> Address:
        return Address(pointer, self._number(view.offset), self._all((0,) * padding + view.strides))

    def _product(self, product: Product, span: int, by_columns: bool, pointers: dict[Buffer, int]) -> ProductCode:
        (m, n, k), batch, count = product.extents, product.out.shape[:-2], 1
        padding = 0 if self._specialised else max(0, GENERIC_RANK - len(batch))
        for extent in batch:
            count *= extent
        cut = 0 if batch else 2 if by_columns else 1
        axes: Any = tuple(self._axis(extent, span * (i == cut)) for i, extent in enumerate((count, m, n)))
        views: Any = []
        for view in product.left, product.right, product.out:
            pointer = pointers.setdefault(view.buffer.storage, len(pointers))
            views.append(self._view(view, pointer, padding))
            if not self._specialised and len(pointers) < len(views):  # `a @ a` shares the code of `a @ b`
                pointers[_second_name(view.buffer)] = len(pointers)
                views[-1] = views[-1]._replace(pointer=len(pointers) - 1)
        return ProductCode(product.out.dtype, self._all((1,) * padding + batch), axes, self._number(k), tuple(views))

    def _kernelcall(self, call: KernelCall) -> KernelCode:
        symbol, rank = f"array_kernel{len(self.imports)}", len(call.batch)
        self.imports[symbol] = call.address
        arrays = tuple(
            (
                self._home(view.buffer),
                view.dtype.itemsize,
                self._view(view._replace(strides=view.strides[:rank]), 0),
                self._all(view.shape[rank:]),
            )
            for view in (*call.inputs, *call.outputs)
        )
        chunks = self._number(call.chunks) if rank else 1
        return KernelCode(
            symbol, self._all(call.batch), arrays, self._all(call.integers), chunks, self._site(call.site)
        )

    def _branch(self, branch: Branch) -> BranchCode:
        flag = self._home(branch.flag.buffer), self._number(branch.flag.offset)
        return BranchCode(*flag, self._block(branch.then), self._block(branch.otherwise))

    def _repeat(self, repeat: Repeat) -> RepeatCode:
        rows = []
        for row in repeat.rows:
            self._homes[row.buffer], size = Home("row", len(self._homes)), row.buffer.dtype.itemsize
            rows.append((self._homes[row.buffer], self._home(row.parent), row.offset * size, row.stride * size))
        round_work = 20 + sum(work(step) for block in repeat.blocks for step in block)
        flag, poll_every = self._home(repeat.flag) if repeat.flag else None, 1 << (POLL_WORK // round_work).bit_length()
        return RepeatCode(
            repeat.count, tuple(rows), self._block(repeat.test), flag, self._block(repeat.body), poll_every
        )

    def _history(self, history: History) -> HistoryCode:
        buffers = tuple((self._home(buffer), buffer.nbytes) for buffer in history.buffers)
        stack = self._stacks.setdefault(history.stack, len(self._stacks))
        return HistoryCode(stack, buffers, self._home(history.flag) if history.flag else None)


def _second_name(buffer: Buffer) -> Buffer:
    other = Buffer(buffer.dtype, buffer.size)
    other.merged_into = buffer
    return other


class _LoopDescriber:
    def __init__(self, program: Description, loop: Loop, pointers: dict[Buffer, int]) -> None:
        self.program, self.loop, self.pointers = program, loop, pointers
        self.generic = not program._specialised
        padded = self.generic and loop.vector_axis == -1 and not all(x.buffer.is_scalar for x in loop.accesses)
        self.padding = max(0, GENERIC_RANK - len(loop.axes)) if padded else 0
        self.positions: dict[Expr, int] = {}

    def describe(self, span: int) -> LoopCode:
        loop, program = self.loop, self.program
        axes = [program._axis(1, 0) for _ in range(self.padding)]
        axes += [program._axis(extent, span * (i == 0)) for i, (_, extent) in enumerate(loop.axes)]
        indices = {x for expr in loop.exprs if expr.kind == "position" for x in expr.args}
        indices |= {x for access in loop.accesses for x, _ in access.lookups}
        instructions = []
        for expr in loop.exprs:
            args = tuple(map(self._position, expr.args))
            instructions.append(Instruction(expr.kind, expr.dtype, args, self._detail(expr, expr in indices)))
            self.positions[expr] = len(self.positions)
        outputs = tuple(map(self._output, loop.statements))
        return LoopCode(tuple(axes), loop.vector_axis % max(1, len(axes)), tuple(instructions), outputs)

    def _position(self, expr: Expr) -> int:
        while expr in self.loop.forwarded:
            expr = self.loop.forwarded[expr]
        return self.positions[expr]

    def _strides(self, affine: Affine, keep_zeros: bool) -> tuple[Number, ...]:
        strides = [0] * self.padding + [affine.stride(axis) for axis, _ in self.loop.axes]
        last = len(strides) - 1
        return tuple(
            0 if keep_zeros and i == last and not x else self.program._number(x) for i, x in enumerate(strides)
        )

    def _address(self, access: Access, keep_zeros: bool) -> Address:
        """With `keep_zeros`, even generic code knows whether the address moves along the innermost axis."""
        pointer, number = self.pointers.setdefault(access.buffer.storage, len(self.pointers)), self.program._number
        lookups = tuple((self._position(x), number(stride)) for x, stride in access.lookups)
        strides = self._strides(access.affine, keep_zeros)
        if access.buffer.is_scalar:
            strides = (0,) * len(strides)
        return Address(pointer, number(access.affine.offset), strides, lookups)

    def _detail(self, expr: Expr, is_index: bool) -> Any:
        program, detail = self.program, expr.detail
        if expr.kind == "load":
            return self._address(detail, is_index)
        if expr.kind == "index":
            return Address(0, program._number(detail.offset), self._strides(detail, False))
        if expr.kind == "within":
            return Address(0, program._number(detail[0].offset), self._strides(detail[0], False)), program._number(
                detail[1]
            )
        if expr.kind == "call":
            return program._scalar(detail, [arg.dtype for arg in expr.args], expr.dtype)
        if expr.kind == "position":
            return program._number(detail[0]), program._site(detail[1])
        return program._site(detail) if expr.kind == "require" else repr(detail) if expr.kind == "constant" else None

    def _output(self, write: Write) -> Output:
        op, dtype = write.reduction, write.value.dtype
        combine = op and self.program._scalar(op, [dtype, dtype], dtype)
        address = self._address(write.target, bool(op) and not write.accumulates)
        identity, chunk_stride = op and repr(op.identity(dtype)), self.program._number(write.chunk_stride)
        value = self._position(write.value)
        return Output(address, write.target.buffer.dtype, value, combine, identity, write.accumulates, chunk_stride)
