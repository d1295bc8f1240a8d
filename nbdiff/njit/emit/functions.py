"""Statements as LLVM IR, in Numba's data model and with its reference counts."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, singledispatchmethod
from itertools import accumulate
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.types import Type

from nbdiff.njit.ir import statements as s
from nbdiff.njit.ir.memory import Memory, Name
from nbdiff.njit.ir.statements import Cell, Temp
from nbdiff.njit.ir.values import is_scalar, pack, unpack
from nbdiff.runtime import tape
from nbdiff.runtime.abi import BaseContext, Signature, cgutils
from nbdiff.runtime.symbols import emit_call

WORD, BYTE = cgutils.intp_t, cgutils.int8_t
SUM = "reassoc", "nsz"  # cotangents may be added in any order, which lets a loop vectorise

# The odds that a check passes. From 15 to 1, LLVM copies a loop for each pair of its checks, which may never end.
_LIKELY = [14, 1]


class Layout(NamedTuple):
    """Of one row of a record."""

    offsets: dict[Temp, int]
    size: int


class _DistinctNode(ir.MDValue):
    def descr(self, text: list[str]) -> None:
        text.append("distinct !{}\n")


class Unit:
    """The LLVM module of one kernel."""

    def __init__(self, context: BaseContext, memory: Memory) -> None:
        self.context, self.memory, self.module = context, memory, context.create_module("kernel")
        self.functions: dict[s.Function, ir.Function] = {}
        self.size_of = cache(lambda kind: context.get_abi_sizeof(context.get_data_type(kind)))
        self.layout = cache(self._layout)
        self._tags: dict[Name | None, ir.MDValue] = {}

    def tag(self, array: Temp | None) -> ir.MDValue:
        """Tells LLVM that arrays of different groups never overlap. None is the tape."""
        if (group := array and self.memory.group(array)) not in self._tags:
            add = self.module.add_metadata
            kind = add([f"group {len(self._tags)}", add(["nbdiff"]), WORD(0)])
            self._tags[group] = add([kind, kind, WORD(0)])
        return self._tags[group]

    def _layout(self, record: s.Record) -> Layout:
        columns = sorted(record.temps, key=lambda x: -min(8, self.size_of(x.type)))  # which keeps them aligned
        offsets = list(accumulate((self.size_of(x.type) for x in columns), initial=0))
        return Layout(dict(zip(columns, offsets)), offsets[-1])

    def distinct_node(self) -> ir.MDValue:
        return _DistinctNode(self.module, [], str(len(self.module.metadata)))

    def declare(self, parameters: Sequence[Type], result: Type, name: str = "") -> ir.Function:
        kind = self.context.call_conv.get_function_type(result, parameters)
        return ir.Function(self.module, kind, name or self.module.get_unique_name("part"))


class Writer:
    """Writes one function, whose first parameter is the tape. Loops and calls are left to a subclass."""

    def __init__(self, unit: Unit, function: ir.Function, parameters: Sequence[Type]) -> None:
        self.unit, self.context = unit, unit.context
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.tape, *self.arguments = self.context.call_conv.decode_arguments(self.builder, parameters, function)
        self.values: ChainMap[Temp, ir.Value] = ChainMap()
        self.cells: dict[Cell, ir.Value] = {}
        self.owned: list[tuple[Type, ir.Value]] = []  # references that the present block must drop
        self.addresses: dict[s.Statement, Callable[[], ir.Value]] = {}  # of the accesses that need no checks
        self.access_group: ir.MDValue | None = None  # of the loop at hand, if its iterations are independent
        self._failures: dict[tuple[type, str], ir.Block] = {}

    def value(self, x: Temp) -> ir.Value:
        if x.constant is None:
            return self.values[x]
        if is_scalar(x.type):
            return self.context.get_constant_generic(self.builder, x.type, x.type.cast_python_value(x.constant))
        return self.context.get_constant_null(x.type)

    def cell(self, cell: Cell) -> ir.Value:
        if cell not in self.cells:
            with self.builder.goto_entry_block():
                self.builder.position_at_start(self.builder.block)
                self.cells[cell] = self.builder.alloca(self.context.get_value_type(cell.type))
                self.builder.store(self.context.get_constant_null(cell.type), self.cells[cell])
        return self.cells[cell]

    def define(self, outs: Sequence[Temp], values: Sequence[ir.Value], owned: bool = False) -> None:
        self.values.update(zip(outs, values, strict=True))
        self.owned += [(x.type, value) for x, value in zip(outs, values) if owned]

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.values, self.owned
        self.values, self.owned = self.values.new_child(), []
        yield
        for kind, value in self.owned:
            self.context.nrt.decref(self.builder, kind, value)
        self.values, self.owned = outer

    def block(self, block: s.Block) -> None:
        with self.scope():
            for statement in block:
                self.write(statement)

    def drop_cells(self) -> None:
        for cell, address in self.cells.items():
            self.context.nrt.decref(self.builder, cell.type, self.builder.load(address))

    def require(self, condition: ir.Value, exception: type[Exception], message: str) -> None:
        builder = self.builder
        if (exception, message) not in self._failures:
            self._failures[exception, message] = builder.append_basic_block()
            with builder.goto_block(self._failures[exception, message]):
                self.context.call_conv.return_user_exc(builder, exception, (message,))
        builder.cbranch(
            condition, rest := builder.append_basic_block(), self._failures[exception, message]
        ).set_weights(_LIKELY)
        builder.position_at_end(rest)

    def on_tape(self, name: str, *args: ir.Value) -> ir.Value:
        result = emit_call(self.builder, tape.__name__, name, WORD, [self.tape, *args])
        if name in ("reserve", "hold", "mark"):
            message = "what the gradient of an @njit function must keep does not fit in memory"
            self.require(self.builder.icmp_unsigned("!=", result, WORD(0)), MemoryError, message)
        return result

    def add(self, kind: Type, x: ir.Value, y: ir.Value) -> ir.Value:
        if isinstance(kind, types.Complex):
            parts = [
                self.add(kind.underlying_float, *(self.builder.extract_value(z, k) for z in (x, y))) for k in (0, 1)
            ]
            return cgutils.pack_struct(self.builder, parts)
        return self.builder.fadd(x, y, flags=SUM) if isinstance(kind, types.Float) else self.builder.add(x, y)

    def product(self, factors: Sequence[ir.Value]) -> ir.Value:
        total = WORD(1)
        for factor in factors:
            both = self.builder.smul_with_overflow(total, factor)
            self.require(self.builder.not_(self.builder.extract_value(both, 1)), MemoryError, "an array is too big")
            total = self.builder.extract_value(both, 0)
        return total

    # Elements

    def field(self, array: Temp, name: str) -> ir.Value:
        return self.context.data_model_manager[array.type].get(self.builder, self.value(array), name)

    def extents(self, array: Temp) -> list[ir.Value]:
        return cgutils.unpack_tuple(self.builder, self.field(array, "shape"), array.type.ndim)

    def wrapped(self, index: ir.Value, extent: ir.Value) -> ir.Value:
        return self.builder.select(
            self.builder.icmp_signed("<", index, WORD(0)), self.builder.add(index, extent), index
        )

    def element(self, array: Temp, index: Sequence[ir.Value]) -> ir.Value:
        """The address at an index that is in range."""
        builder, data, offset = self.builder, self.field(array, "data"), WORD(0)
        if array.type.layout == "A":
            for i, stride in zip(index, cgutils.unpack_tuple(builder, self.field(array, "strides"), len(index))):
                offset = builder.add(offset, builder.mul(i, stride, flags=["nsw"]), flags=["nsw"])
            return builder.bitcast(
                builder.gep(builder.bitcast(data, BYTE.as_pointer()), [offset], inbounds=True), data.type
            )
        for i, extent in list(zip(index, self.extents(array)))[:: 1 if array.type.layout == "C" else -1]:
            offset = builder.add(builder.mul(offset, extent, flags=["nsw"]), i, flags=["nsw"])
        return builder.gep(data, [offset], inbounds=True)

    def address(self, access: s.Load | s.Store) -> ir.Value:
        if access in self.addresses:
            return self.addresses[access]()
        index = []
        for i, extent in zip(access.index, self.extents(access.args[0])):
            index.append(self.wrapped(self.value(i), extent))
            self.require(self.builder.icmp_unsigned("<", index[-1], extent), IndexError, "index is out of bounds")
        return self.element(access.args[0], index)

    def in_loop(self, access: ir.Instruction) -> ir.Instruction:
        if self.access_group:
            access.set_metadata("llvm.access.group", self.access_group)
        return access

    def load(self, address: ir.Value, kind: Type, array: Temp | None) -> ir.Value:
        loaded = self.in_loop(self.builder.load(address, align=1))
        loaded.set_metadata("tbaa", self.unit.tag(array))
        return self.context.data_model_manager[kind].from_data(self.builder, loaded)

    def store(self, address: ir.Value, kind: Type, array: Temp | None, value: ir.Value, adds: bool = False) -> None:
        value = self.add(kind, self.load(address, kind, array), value) if adds else value
        stored = self.builder.store(self.context.get_value_as_data(self.builder, kind, value), address, align=1)
        self.in_loop(stored).set_metadata("tbaa", self.unit.tag(array))

    # Statements

    @singledispatchmethod
    def write(self, statement: s.Statement) -> None:
        self.control(statement)

    def control(self, statement: s.Statement) -> None:
        raise NotImplementedError

    @write.register(s.Compute)
    @write.register(s.Foreign)
    def _operation(self, statement: s.Compute | s.Foreign) -> None:
        context, builder, (lower, parameters, kind) = self.context, self.builder, statement.operation
        leaves = map(self.value, statement.args)
        result = lower(
            context, builder, Signature(kind, parameters, None), [pack(context, builder, x, leaves) for x in parameters]
        )
        is_borrowed = isinstance(statement, s.Foreign) and statement.role is s.Role.SUBSCRIPT
        if is_borrowed:  # Numba's pruning then removes both ends of the reference
            context.nrt.decref(builder, kind, result)
        if statement.outs:
            self.define(
                statement.outs, unpack(builder, kind, result), isinstance(statement, s.Foreign) and not is_borrowed
            )

    @write.register
    def _allocate(self, statement: s.Allocate) -> None:
        context, builder, kind = self.context, self.builder, statement.outs[0].type
        shape, array = list(map(self.value, statement.args)), context.make_array(kind)(context, builder)
        itemsize = WORD(self.unit.size_of(kind.dtype))
        size, meminfo = self.product([itemsize, *shape]), None
        if statement.on_tape:
            data = builder.inttoptr(self.on_tape("reserve", size), array.data.type)
        else:
            meminfo = context.nrt.meminfo_alloc_aligned(builder, size, 32)
            data = builder.bitcast(context.nrt.meminfo_data(builder, meminfo), array.data.type)
        if statement.zeroed:
            cgutils.memset(builder, data, size, 0)
        strides, step = [], itemsize
        for extent in shape[:: 1 if kind.layout == "F" else -1]:
            strides.append(step)
            step = builder.mul(step, extent)
        strides = strides[:: 1 if kind.layout == "F" else -1]
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=meminfo)
        self.define(statement.outs, [array._getvalue()], owned=not statement.on_tape)

    @write.register
    def _load(self, statement: s.Load) -> None:
        self.define(statement.outs, [self.load(self.address(statement), statement.outs[0].type, statement.args[0])])

    @write.register
    def _store(self, statement: s.Store) -> None:
        array, value = statement.args[0], self.value(statement.args[-1])
        self.store(self.address(statement), array.type.dtype, array, value, statement.adds)

    @write.register
    def _get(self, statement: s.Get) -> None:
        self.context.nrt.incref(
            self.builder, statement.cell.type, value := self.builder.load(self.cell(statement.cell))
        )
        self.define(statement.outs, [value], owned=True)

    @write.register
    def _set(self, statement: s.Set) -> None:
        builder, kind, address = self.builder, statement.cell.type, self.cell(statement.cell)
        old, new = builder.load(address), self.value(statement.args[0])
        self.context.nrt.incref(builder, kind, new)
        self.context.nrt.decref(builder, kind, old)
        builder.store(self.add(kind, old, new) if statement.adds else new, address)

    @write.register
    def _if(self, statement: s.If) -> None:
        with self.builder.if_else(self.value(statement.args[0])) as arms:
            for arm, block in zip(arms, statement.blocks):
                with arm:
                    self.block(block)

    @write.register
    def _raise(self, statement: s.Raise) -> None:
        self.context.call_conv.return_user_exc(self.builder, statement.exception, statement.arguments)
        self.builder.position_at_end(self.builder.append_basic_block())

    # The tape

    def _slot(self, record: s.Record, x: Temp) -> ir.Value:
        builder, (address, rows, row) = self.builder, map(self.value, record.place)
        start = builder.mul(rows, WORD(self.unit.layout(record).offsets[x]))
        column = builder.gep(builder.inttoptr(address, BYTE.as_pointer()), [start])
        return builder.gep(
            builder.bitcast(column, self.context.get_data_type(x.type).as_pointer()), [row], inbounds=True
        )

    @write.register
    def _reserve(self, statement: s.Reserve) -> None:
        size = self.product([self.value(statement.args[0]), WORD(self.unit.layout(statement.record).size)])
        builder, words = self.builder, self.builder.bitcast(self.tape, WORD.as_pointer())
        top, limit, used = (builder.gep(words, [WORD(k)]) for k in (tape.TOP, tape.LIMIT, tape.USED))
        start, padded = builder.load(top), builder.and_(builder.add(size, WORD(15)), WORD(-16))
        address = cgutils.alloca_once_value(builder, start)
        fits = builder.icmp_unsigned("<", padded, builder.sub(builder.load(limit), start))
        with builder.if_else(fits, likely=True) as (in_line, by_call):  # as the tape's own `reserve` would do
            with in_line:
                builder.store(builder.add(start, padded), top)
                builder.store(builder.add(builder.load(used), padded), used)
            with by_call:
                builder.store(self.on_tape("reserve", size), address)
        self.define(statement.outs, [builder.load(address)])

    @write.register
    def _keep(self, statement: s.Keep) -> None:
        builder, nrt, x = self.builder, self.context.nrt, statement.args[-1]
        self.store(self._slot(statement.record, x), x.type, None, self.value(x))
        for _, meminfo in nrt.get_meminfos(builder, x.type, self.value(x)):
            is_counted = statement.is_new and isinstance(x.type, types.Array)
            size = builder.mul(self.field(x, "nitems"), self.field(x, "itemsize")) if is_counted else WORD(0)
            with builder.if_then(cgutils.is_not_null(builder, meminfo)):
                self.on_tape("hold", *(builder.ptrtoint(y, WORD) for y in (self._release(), meminfo)), size)
                # Not Numba's `incref`, which its pruning would cancel against the `decref` at the end of the block.
                builder.atomic_rmw("add", builder.bitcast(meminfo, WORD.as_pointer()), WORD(1), "monotonic")

    def _release(self) -> ir.Function:
        kind = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer()])
        return cgutils.get_or_insert_function(self.unit.module, kind, "NRT_decref")

    @write.register
    def _restore(self, statement: s.Restore) -> None:
        (x,) = statement.outs
        self.define([x], [self.load(self._slot(statement.record, x), x.type, None)])

    @write.register
    def _on_tape(self, statement: s.OnTape) -> None:
        result = self.on_tape(statement.name, *map(self.value, statement.args))
        self.define(
            statement.outs, [self.context.cast(self.builder, result, types.intp, x.type) for x in statement.outs]
        )
