"""From steps to their code: buffers get locations, and a generic program's numbers move to a table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nbdiff.compiler.cpu import gemm, narrow
from nbdiff.compiler.cpu.bands import strips, work
from nbdiff.compiler.cpu.code import (
    Address,
    Axis,
    BandCode,
    BlockCode,
    BranchCode,
    HistoryCode,
    Instruction,
    KernelArray,
    KernelCode,
    Location,
    LoopCode,
    Number,
    Output,
    PackingCode,
    Part,
    PartCode,
    ProductCode,
    RepeatCode,
    RowCode,
    Slot,
    StepCode,
    TimedCode,
    TranspositionCode,
)
from nbdiff.compiler.cpu.front_end import scalar_code
from nbdiff.compiler.cpu.loosen import loosened
from nbdiff.compiler.cpu.routines import routine_address, routine_name
from nbdiff.compiler.cpu.widen import ScalarCode
from nbdiff.compiler.expr import (
    Access,
    Affine,
    Apply,
    Buffer,
    CheckedIndex,
    Constant,
    Expr,
    Load,
    Pair,
    Ramp,
    Require,
    Site,
    Within,
)
from nbdiff.compiler.memory import Workspace
from nbdiff.compiler.steps import (
    Band,
    Branch,
    History,
    KernelCall,
    Loop,
    Packing,
    Product,
    Repeat,
    Shared,
    Step,
    Strided,
    Transposition,
    Write,
    all_steps,
)
from nbdiff.core.spec import DType, real_dtype
from nbdiff.runtime.abi import Dispatcher
from nbdiff.tuning import (
    GENERIC_RANK,
    ITERATION_WORK,
    KERNEL_WORK,
    MANY_ACCESSES,
    MANY_ROWS,
    SHORT_ROW,
    SLIGHT_SHARE,
    WORK_PER_LOOK,
)


class Description:
    def __init__(
        self,
        steps: Sequence[Step],
        arguments: Sequence[Buffer],
        workspace: Workspace,
        specialised: bool,
        counters: int | None,
        loose: bool = False,
    ) -> None:
        self._loose = loose
        self.shape_table: list[int] = []
        self.sites: dict[Site, int] = {}
        self.imports: dict[str, int] = {}
        self.timed: list[Band | KernelCall] = []
        self._specialised, self._workspace = specialised, workspace
        self._locations = {buffer: Location("argument", position) for position, buffer in enumerate(arguments)}
        self._counters = None if counters is None else Location("argument", counters)
        self._stacks: dict[object, int] = {}
        self._repeats = any(isinstance(step, Repeat) for step in all_steps(steps))
        self._slight_work = _slight_work(steps) if specialised and not (loose or self._repeats) else 0
        self.code = self._block(steps)

    def _slot(self, value: int, first: int = 0) -> Slot:
        self.shape_table.append(value)
        return Slot(len(self.shape_table) - 1 - first)

    def _number(self, value: int) -> Number:
        return value if self._specialised else self._slot(value)

    def _for_glue(self, value: int, first: int = 0) -> Number:
        """A number that only the calls of the parts need. In the table, it lets another shape reuse those calls."""
        return self._slot(value, first) if self._loose and not self._repeats else self._number(value)

    def _all(self, values: Sequence[int]) -> tuple[Number, ...]:
        return tuple(values if self._specialised else map(self._slot, values))

    def _site(self, site: Site) -> int:
        return self.sites.setdefault(site, len(self.sites) + 1)

    def _location(self, buffer: Buffer) -> Location:
        buffer = buffer.storage
        if buffer not in self._locations:
            offset = self._workspace.offsets.get(buffer)
            local = Location("local", len(self._locations), buffer.nbytes)
            self._locations[buffer] = local if offset is None else Location("workspace", self._for_glue(offset))
        return self._locations[buffer]

    def _scalar(self, kernel: Dispatcher, dtypes: Sequence[DType], result: DType) -> ScalarCode:
        code = scalar_code(kernel, tuple(dtypes), result)
        self.imports.update(code.imports)
        return code

    def _import(self, routine: str) -> None:
        self.imports[routine] = routine_address(routine)

    def _block(self, steps: Sequence[Step]) -> BlockCode:
        describers: dict[type, Callable[..., StepCode]] = {
            Band: self._band,
            KernelCall: self._kernel,
            Branch: self._branch,
            Repeat: self._repeat,
            History: self._history,
        }
        return tuple(self._timed(step, describers[type(step)](step)) for step in steps)

    def _timed(self, step: Step, code: StepCode) -> StepCode:
        if self._counters is None or not isinstance(step, Band | KernelCall):
            return code
        self.timed.append(step)
        return TimedCode(code, self._counters, len(self.timed) - 1)

    def _band(self, band: Band) -> BandCode:
        described, first = [], len(self.shape_table)
        for step, span in zip(band.steps, band.spans):
            span = span if band.chunks > 1 else 0
            if isinstance(step, Loop):
                describer = _LoopDescriber(self, step)
                code: PartCode = describer.describe(span)
                buffers = list(describer.pointers)
            elif isinstance(step, Transposition):
                code, buffers = self._transposition(step, span), [step.view.buffer, step.out.buffer]
            elif isinstance(step, Packing):
                code, buffers = self._packing(step, span), [step.right.buffer, step.panels]
            else:
                code, buffers = self._product(step, span, band.by_columns), [view.buffer for view in step.views]
                buffers.append(step.panels or step.right.buffer)
            first_slot = len(self.shape_table) * self._loose
            if self._loose:
                code, numbers = loosened(code, self._repeats)
                self.shape_table += numbers
            is_slight = self._slight_work > 0 and _own_work(step) < self._slight_work
            described.append((code, buffers, (first_slot, is_slight)))
        for buffer, size in band.scratch.items():
            nbytes = self._for_glue(size * buffer.dtype.itemsize, first)
            self._locations[buffer] = Location("scratch", len(self._locations), nbytes)
        parts = tuple(Part(code, tuple(map(self._location, buffers)), *rest) for code, buffers, rest in described)
        chunks = self._for_glue(band.chunks) if band.chunks > 1 else self._number(band.chunks)  # one needs no pool
        return BandCode(chunks, parts, band.fallible)

    def _axis(self, extent: int, span: int) -> Axis:
        return Axis(*self._all([extent, span, span or extent]))

    def _view(self, view: Strided, pointer: int, padding: int = 0) -> Address:
        return Address(pointer, self._number(view.offset), self._all((0,) * padding + view.strides))

    def _product(self, product: Product, span: int, by_columns: bool) -> ProductCode:
        (m, n, k), batch = product.extents, product.out.shape[:-2]
        padding = 0 if self._specialised else max(0, GENERIC_RANK - len(batch))
        cut = 0 if batch else 2 if by_columns else 1
        axes = tuple(self._axis(extent, span * (i == cut)) for i, extent in enumerate((math.prod(batch), m, n)))
        views = tuple(self._view(view, pointer, padding) for pointer, view in enumerate(product.views))
        dtype, is_packed = product.out.dtype, self._number(int(bool(product.panels and product.panels.size)))
        if product.narrow:
            sweeps, group, apart = product.narrow
            routine, words = routine_name("narrow", dtype, group, apart and group > 1), narrow.words(sweeps)
        else:
            nests = product.nests or [[pair] for pair in zip((m, k), product.left.strides[-2:])]
            routine, words = routine_name("gemm", dtype), gemm.words(nests)
        self._import(routine)
        extents = self._all((1,) * padding + batch), axes, self._number(k)
        return ProductCode(dtype, *extents, views, self._all(words), routine, is_packed)

    def _packing(self, packing: Packing, span: int) -> PackingCode:
        (k, n), dtype = packing.right.shape, packing.right.dtype
        self._import(routine_name("pack", dtype))
        return PackingCode(dtype, self._axis(n, span), self._number(k), self._view(packing.right, 0))

    def _transposition(self, step: Transposition, span: int) -> TranspositionCode:
        views = self._view(step.view, 0), self._view(step.out, 1)
        return TranspositionCode(
            step.out.dtype.itemsize, self._all(step.out.shape), self._axis(strips(step), span), views
        )

    def _kernel(self, call: KernelCall) -> KernelCode:
        symbol, rank = f"array_kernel{len(self.imports)}", len(call.batch)
        self.imports[symbol] = call.address
        arrays = tuple(
            KernelArray(
                self._location(view.buffer),
                view.dtype.itemsize,
                self._view(view._replace(strides=view.strides[:rank]), 0),
                self._all(view.shape[rank:]),
            )
            for view in (*call.inputs, *call.outputs)
        )
        chunks = self._number(call.chunks) if rank else 1
        batch, integers = self._all(call.batch), self._all(call.integers)
        return KernelCode(symbol, batch, arrays, integers, chunks, self._site(call.site))

    def _branch(self, branch: Branch) -> BranchCode:
        flag = self._location(branch.flag.buffer), self._number(branch.flag.offset)
        return BranchCode(*flag, self._block(branch.then), self._block(branch.otherwise))

    def _repeat(self, repeat: Repeat) -> RepeatCode:
        rows = []
        for row in repeat.rows:
            self._locations[row.buffer], size = Location("row", len(self._locations)), row.buffer.dtype.itemsize
            rows.append(
                RowCode(self._locations[row.buffer], self._location(row.parent), row.offset * size, row.stride * size)
            )
        steps = [*repeat.test, *repeat.body]
        is_opaque = any(isinstance(step, KernelCall) for step in all_steps(steps))  # an iteration may take any time
        look_every = 1 if is_opaque else 1 << (WORK_PER_LOOK // (ITERATION_WORK + sum(map(work, steps)))).bit_length()
        test, flag = self._block(repeat.test), self._location(repeat.flag) if repeat.flag else None
        return RepeatCode(repeat.count, tuple(rows), test, flag, self._block(repeat.body), look_every)

    def _history(self, history: History) -> HistoryCode:
        buffers = tuple((self._location(buffer), buffer.nbytes) for buffer in history.buffers)
        stack = self._stacks.setdefault(history.stack, len(self._stacks))
        return HistoryCode(stack, buffers, self._location(history.flag) if history.flag else None)


def _slight_work(steps: Sequence[Step]) -> int:
    """Only bands count, as a branch may not run and a kernel's work is a guess."""
    return sum(work(step) for step in steps if isinstance(step, Band)) // (SLIGHT_SHARE * max(1, len(steps)))


def _own_work(step: Shared) -> int:
    """Without what the product's routines do."""
    if isinstance(step, Loop | Transposition):
        return work(step)
    return KERNEL_WORK * (math.prod(step.out.shape[:-2]) if isinstance(step, Product) else 1)


def has_short_rows(loop: Loop) -> bool:
    if loop.vector_axis != -1 or len(loop.axes) < 2:
        return False
    axis, extent = loop.axes[-1]
    is_dense = all(affine.stride(axis) in (0, 1) for affine in loop.affines)
    return is_dense and extent <= SHORT_ROW and loop.size >= MANY_ROWS * extent


class _LoopDescriber:
    def __init__(self, program: Description, loop: Loop) -> None:
        self.program, self.loop = program, loop
        generic = not program._specialised
        padded = generic and loop.vector_axis == -1 and not all(x.buffer.is_scalar for x in loop.accesses)
        self.padding = max(0, GENERIC_RANK - len(loop.axes)) if padded else 0
        self.short_rows = generic and has_short_rows(loop)
        self.has_many_accesses = generic and sum(not x.buffer.is_scalar for x in loop.accesses) >= MANY_ACCESSES
        self.pointers: dict[Buffer, int] = {}
        self.positions: dict[Expr, int] = {}

    def describe(self, span: int) -> LoopCode:
        loop, program = self.loop, self.program
        axes = [program._axis(1, 0) for _ in range(self.padding)]
        axes += [program._axis(extent, span * (i == 0)) for i, (_, extent) in enumerate(loop.axes)]
        if self.short_rows:
            _, length = loop.axes[-1]
            axes[-1] = Axis(length, 0, length)
        indices = {x for expr in loop.exprs if isinstance(expr, CheckedIndex) for x in expr.args}
        indices |= {x for access in loop.accesses for x, _ in access.lookups}
        instructions = []
        for expr in (x for x in loop.exprs if not isinstance(x, Pair)):
            instructions.append(self._instruction(expr, expr in indices))
            self.positions[expr] = len(self.positions)
        outputs = tuple(output for write in loop.statements for output in self._outputs(write))
        return LoopCode(tuple(axes), loop.vector_axis % max(1, len(axes)), tuple(instructions), outputs)

    def _position(self, expr: Expr) -> int:
        while expr in self.loop.forwarded:
            expr = self.loop.forwarded[expr]
        return self.positions[expr]

    def _strides(self, affine: Affine, keep_zeros: bool) -> tuple[Number, ...]:
        strides = [0] * self.padding + [affine.stride(axis) for axis, _ in self.loop.axes]
        is_plain = self.has_many_accesses and strides[-1:] in ([0], [1])
        if strides and (self.short_rows or is_plain or (keep_zeros and not strides[-1])):
            return *self.program._all(strides[:-1]), strides[-1]
        return self.program._all(strides)

    def _address(self, access: Access, keep_zeros: bool, part: int | None = None) -> Address:
        """With `keep_zeros`, even generic code knows whether the address moves along the innermost axis."""
        pointer, number = self.pointers.setdefault(access.buffer.storage, len(self.pointers)), self.program._number
        lookups = tuple((self._position(x), number(stride)) for x, stride in access.lookups)
        strides = self._strides(access.affine, keep_zeros)
        if access.buffer.is_scalar:
            strides = (0,) * len(strides)
        return Address(pointer, number(access.affine.offset), strides, lookups, part)

    def _ramp(self, affine: Affine) -> Address:
        return Address(0, self.program._number(affine.offset), self._strides(affine, False))

    def _instruction(self, expr: Expr, is_index: bool) -> Instruction:
        program, head = self.program, (type(expr).__name__, expr.dtype, tuple(map(self._position, expr.args)))
        match expr:
            case Apply():
                dtypes = tuple([arg.dtype for arg in expr.args])
                # The branch pays where each scalar waits for the last, round after round. A vector's mask is free.
                pays = expr.short_cut and program._repeats and not self.loop.axes
                short_cut = program._scalar(expr.short_cut, dtypes, expr.dtype) if pays else None
                return Instruction(*head, kernel=program._scalar(expr.kernel, dtypes, expr.dtype), short_cut=short_cut)
            case Load():
                return Instruction(*head, address=self._address(expr.access, is_index, expr.part))
            case Constant():
                return Instruction(*head, constant=repr(expr.value))
            case Ramp():
                return Instruction(*head, address=self._ramp(expr.affine))
            case Within():
                return Instruction(*head, address=self._ramp(expr.affine), extent=program._number(expr.extent))
            case CheckedIndex():
                return Instruction(*head, extent=program._number(expr.extent), site=program._site(expr.site))
            case Require():
                return Instruction(*head, site=program._site(expr.site))
        return Instruction(*head)

    def _outputs(self, write: Write) -> list[Output]:
        if not isinstance(write.value, Pair):
            return [self._output(write)]
        parts = [self._output(write._replace(value=x)) for x in write.value.args]
        re, im = (x._replace(address=x.address._replace(part=i)) for i, x in enumerate(parts))
        return [re, im] if write.reduction else [re._replace(imaginary=im.value)]

    def _output(self, write: Write) -> Output:
        op, dtype = write.reduction, write.value.dtype
        combine = self.program._scalar(op.kernel, [dtype, dtype], dtype) if op else None
        address = self._address(write.target, bool(op) and not write.accumulates)
        identity, chunk_stride = repr(op.identity(dtype)) if op else "", self.program._number(write.chunk_stride)
        value = self._position(write.value)
        return Output(
            address, real_dtype(write.target.buffer.dtype), value, combine, identity, write.accumulates, chunk_stride
        )
