"""The thread pool, for array kernels."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.runtime import pool
from nbdiff.runtime.abi import BaseContext, Dispatcher, Signature, TypingContext, cgutils
from nbdiff.runtime.symbols import emit_call

_ADDRESS = ir.IntType(8).as_pointer()
_TASK = ir.FunctionType(ir.VoidType(), [_ADDRESS, ir.IntType(64)])


def in_chunks(function: Dispatcher) -> Callable[..., None]:
    """Turn `function(chunk, *arguments)`, which must not raise, into one of `(chunks, *arguments)` that runs all."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        compiled = function.overloads[tuple(signature.args[0])]
        context.add_linking_libs([compiled.library])
        record = cgutils.alloca_once_value(builder, arguments[0])
        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage, inner = "internal", ir.IRBuilder(task.append_basic_block())
        _, *given = cgutils.unpack_tuple(inner, inner.load(inner.bitcast(task.args[0], record.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [task.args[1], *given])
        inner.ret_void()
        pointers = [builder.bitcast(x, _ADDRESS) for x in (task, record)]
        emit_call(
            builder, pool.__name__, "parallel", ir.VoidType(), [*pointers, builder.extract_value(arguments[0], 0)]
        )
        return context.get_dummy_value()

    def define(_: TypingContext, *arguments: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        kinds = types.int64, *map(types.unliteral, arguments[1:])
        function.compile(kinds)
        return types.void(types.StarArgTuple.from_types(kinds)), generate

    define.__name__ = function.__name__
    return intrinsic(define)
