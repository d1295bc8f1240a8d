"""Loops, calls and tasks as LLVM IR, and the kernel's entry."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir
from numba import types

from nbdiff.njit.emit.functions import BYTE, WORD, Unit, Writer
from nbdiff.njit.emit.innermost import InnermostLoop, counting
from nbdiff.njit.ir import statements as s
from nbdiff.njit.ir.values import pack, unpack
from nbdiff.runtime import abi, pool, tape
from nbdiff.runtime.abi import cgutils
from nbdiff.runtime.symbols import emit_call
from nbdiff.tuning import RECURSION_BYTES, TASKS

POINTER = BYTE.as_pointer()
_TAPE = ir.ArrayType(WORD, tape.WORDS)
_TASK = [types.voidptr, types.voidptr, types.intp]  # its tape, what it shares, and its number


def _signature(function: s.Function) -> tuple[list[types.Type], types.Type]:
    return [types.voidptr, *(x.type for x in function.parameters)], types.Tuple([y.type for y in function.results])


def _stack_address(builder: ir.IRBuilder) -> ir.Value:
    return builder.ptrtoint(cgutils.alloca_once(builder, WORD), WORD)


def _word(builder: ir.IRBuilder, address: ir.Value, index: int) -> ir.Value:
    return builder.gep(builder.bitcast(address, WORD.as_pointer()), [WORD(index)])


class _Writer(Writer):
    def control(self, statement: s.Statement) -> None:
        builder = self.builder
        if isinstance(statement, s.Tasks):
            self._tasks(statement)
        elif isinstance(statement, s.For) and not s.has_loops(statement.body):
            InnermostLoop(self, statement).write()
        elif isinstance(statement, s.For):
            with counting(builder, self.value(statement.args[0]), statement.backwards, [("unroll.disable",)]) as index:
                self.values[statement.index] = index
                self.block(statement.body)
        elif isinstance(statement, s.While):
            builder.branch(body := builder.append_basic_block())
            builder.position_at_end(body)
            with self.scope():
                for inner in statement.body:
                    self.write(inner)
                again = self.value(statement.again)
            builder.cbranch(again, body, after := builder.append_basic_block())
            builder.position_at_end(after)
        else:
            assert isinstance(statement, s.Call)
            self._call(statement)

    def _call(self, call: s.Call) -> None:
        builder, convention = self.builder, self.context.call_conv
        floor = builder.load(_word(builder, self.tape, tape.STACK_FLOOR))
        self.require(
            builder.icmp_unsigned(">", _stack_address(builder), floor),
            RecursionError,
            "an @njit function recursed too deeply",
        )
        parameters, kind = _signature(call.function)
        args = [self.tape, *map(self.value, call.args)]
        status, result = convention.call_function(builder, _function(self.unit, call.function), kind, parameters, args)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        self.define(call.outs, unpack(builder, kind, result), owned=True)

    def _tasks(self, loop: s.Tasks) -> None:
        builder, (count, is_serial) = self.builder, map(self.value, loop.args)
        temps, own = [x for x in s.free_temps(loop.body) if x is not loop.index], s.cells_set(loop.body)
        cells = [cell for cell in s.cells_entering(loop.body) if cell not in own]
        tapes = cgutils.alloca_once(builder, ir.ArrayType(_TAPE, TASKS), zfill=True)
        errors = cgutils.alloca_once(builder, ir.ArrayType(WORD, TASKS), zfill=True)
        values = [tapes, errors, *map(self.value, temps), *(builder.load(self.cell(cell)) for cell in cells)]
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        task, context = _task(self.unit, loop, shared.type, temps, cells), builder.bitcast(shared, POINTER)
        with builder.if_else(is_serial) as (alone, together):
            with alone, counting(builder, count) as index:
                builder.call(task, [context, index])
            with together:
                emit_call(
                    builder, pool.__name__, "parallel", ir.VoidType(), [builder.bitcast(task, POINTER), context, count]
                )
        with counting(builder, count) as index:
            self.on_tape("adopt", builder.bitcast(builder.gep(tapes, [WORD(0), index]), POINTER))
        with counting(builder, count) as index:
            error = builder.load(builder.gep(errors, [WORD(0), index]))
            with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", error, WORD(0))):
                abi.reraise(self.context, builder, error)


def _task(unit: Unit, loop: s.Tasks, shared: ir.Type, temps: Sequence[s.Temp], cells: Sequence[s.Cell]) -> ir.Function:
    """The function that the thread pool calls."""
    w = _Writer(unit, body := unit.declare(_TASK, types.none), _TASK)
    context, index = w.arguments
    _, _, *values = cgutils.unpack_tuple(
        w.builder, w.builder.load(w.builder.bitcast(context, shared)), 2 + len(temps) + len(cells)
    )
    w.define([loop.index, *temps], [index, *values[: len(temps)]])
    for cell, value in zip(cells, values[len(temps) :]):
        w.context.nrt.incref(w.builder, cell.type, value)
        w.builder.store(value, w.cell(cell))
    w.block(loop.body)
    w.drop_cells()
    w.context.call_conv.return_native_none(w.builder)

    task = ir.Function(
        unit.module, ir.FunctionType(ir.VoidType(), [POINTER, WORD]), unit.module.get_unique_name("task")
    )
    builder, (context, index) = ir.IRBuilder(task.append_basic_block()), task.args
    own_tape, error = (
        builder.gep(
            builder.load(cgutils.gep_inbounds(builder, builder.bitcast(context, shared), 0, k)), [WORD(0), index]
        )
        for k in (0, 1)
    )
    args = [builder.bitcast(own_tape, POINTER), context, index]
    status, _ = unit.context.call_conv.call_function(builder, body, types.none, _TASK, args)
    with cgutils.if_unlikely(builder, status.is_error):
        builder.store(builder.ptrtoint(status.excinfoptr, WORD), error)
    builder.ret_void()
    return task


def _function(unit: Unit, function: s.Function) -> ir.Function:
    if function not in unit.functions:
        parameters, kind = _signature(function)
        unit.functions[function] = unit.declare(parameters, kind)
        w = _Writer(unit, unit.functions[function], parameters)
        context, builder = w.context, w.builder
        w.define(function.parameters, w.arguments)
        with w.scope():
            for statement in function.body:
                w.write(statement)
            result = pack(context, builder, kind, map(w.value, function.results))
            context.nrt.incref(builder, kind, result)
        w.drop_cells()
        context.call_conv.return_value(builder, context.get_return_value(builder, kind, result))
    return unit.functions[function]


def write_kernel(unit: Unit, main: s.Function, name: str) -> None:
    """A function of arrays with Numba's calling convention. It gives its tape back whether it raises or not."""
    convention, (parameters, kind) = unit.context.call_conv, _signature(main)
    kernel = unit.declare(parameters[1:], types.none, name)
    builder = ir.IRBuilder(kernel.append_basic_block())
    own_tape = builder.bitcast(cgutils.alloca_once(builder, _TAPE, zfill=True), POINTER)
    builder.store(
        builder.sub(_stack_address(builder), WORD(RECURSION_BYTES)), _word(builder, own_tape, tape.STACK_FLOOR)
    )
    args = [own_tape, *convention.decode_arguments(builder, parameters[1:], kernel)]
    status, _ = convention.call_function(builder, _function(unit, main), kind, parameters, args)
    emit_call(builder, tape.__name__, "reset", WORD, [own_tape, WORD(0)])
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    convention.return_native_none(builder)
