"""A compiled program as a function that users' Numba code can call."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numba
import numpy as np
import optree
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from nbdiff.compiler.executable import Program, failure
from nbdiff.core.errors import TracingError, name_of
from nbdiff.core.recorder import EAGER, under
from nbdiff.core.spec import Spec
from nbdiff.core.tensor import from_array, operand, to_array
from nbdiff.njit.generated import define, numbered, scalar_type, tuple_of
from nbdiff.runtime import abi, native
from nbdiff.runtime.abi import BaseContext, CPUDispatcher, Signature, as_dtype, cgutils
from nbdiff.runtime.entry import OUT_OF_MEMORY
from nbdiff.transforms.staging import Flattened, given, stage
from nbdiff.transforms.wrappers import as_function
from nbdiff.tuning import STACK_BYTES


class _Function(CPUDispatcher):
    """Numba's dispatcher can misread a byte-swapped array, and takes no lists or Tensors, so this converts first."""

    def __call__(self, *args: Any) -> Any:
        return super().__call__(*map(_plain, args))

    def __reduce__(self) -> Any:
        raise TypeError("what to_numba returns holds addresses in this process, so call to_numba in the worker")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return from_array(to_array(value, copy=None)).payload[()]


def _reader(spec: Spec, name: str) -> Any:
    """A Numba function that gives an argument as a C-contiguous array or a scalar of the spec, or raises."""
    dtype, shape = spec.dtype.type, spec.shape
    complaint = f"{name} was compiled for an argument of dtype {spec.dtype} and shape {shape}"

    def read(x: Any) -> Any: ...

    @overload(read)
    def implement(x):  # type: ignore[no-untyped-def]
        is_array = isinstance(x, types.Array)
        if not is_array and not isinstance(x, types.Number | types.Boolean):
            return None
        given = as_dtype(types.unliteral(x.dtype if is_array else x))
        fits = np.can_cast(given, spec.dtype, "safe" if shape else "same_kind")
        if fits and not shape and not getattr(x, "ndim", 0):
            return lambda x: dtype(np.asarray(x).item()) if is_array else dtype(x)
        exception, exact = ValueError if fits else TypeError, given == spec.dtype

        def refuse(x):  # type: ignore[no-untyped-def]
            if len(shape) >= 0:  # Numba needs a path that returns
                raise exception(complaint)
            return np.empty(shape, dtype)

        def convert(x):  # type: ignore[no-untyped-def]
            if x.shape != shape:
                raise ValueError(complaint)
            return np.ascontiguousarray(x) if exact else np.ascontiguousarray(x.astype(dtype))

        return convert if fits and getattr(x, "ndim", 0) == spec.ndim else refuse

    return read


def _call_program(
    context: BaseContext,
    builder: ir.IRBuilder,
    address: int,
    buffers: Sequence[ir.Value],
    workspace: ir.Value,
    errors: Mapping[int, Exception],
    passed_on: Container[int],
) -> None:
    """Call a specialised program from code that Numba is generating. At `passed_on` sites, a kernel has raised."""
    word, pointer = cgutils.intp_t, cgutils.voidptr_t
    table = cgutils.alloca_once(builder, pointer, size=len(buffers) + 1)
    status = cgutils.alloca_once(builder, word, size=2)
    for position, buffer in enumerate(buffers):
        builder.store(builder.bitcast(buffer, pointer), builder.gep(table, [word(position)]))
    builder.store(word(0), status)
    kind = ir.FunctionType(ir.VoidType(), [pointer] * 4).as_pointer()
    program = builder.bitcast(context.add_dynamic_addr(builder, address, "program"), kind)
    builder.call(program, [builder.bitcast(x, pointer) for x in (table, pointer(None), workspace, status)])
    for site, error in errors.items():
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", builder.load(status), word(site))):
            if site in passed_on:
                abi.reraise(context, builder, builder.load(builder.gep(status, [word(1)])))
            else:
                context.call_conv.return_user_exc(builder, type(error), error.args)


def _invoker(program: Program, constants: Sequence[np.ndarray]) -> Any:
    """An intrinsic `(arguments, arrays for the results, workspace) -> the results that are scalars`."""
    scalars = types.Tuple([numba.from_dtype(spec.dtype) for spec in program.results if not spec.shape])

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        def pointer(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            return cgutils.alloca_once_value(builder, context.get_value_as_data(builder, kind, value))

        def pointers(position: int) -> list[Any]:
            return list(map(pointer, signature.args[position], cgutils.unpack_tuple(builder, values[position])))

        given, arrays = pointers(0), pointers(1)
        cells = [cgutils.alloca_once(builder, context.get_data_type(kind)) for kind in scalars]
        remaining = {True: iter(arrays), False: iter(cells)}
        table = [*given, *(context.add_dynamic_addr(builder, x.ctypes.data, "constant") for x in constants)]
        table += [next(remaining[bool(spec.shape)]) for spec in program.results]
        if program.image.workspace > STACK_BYTES:
            workspace = pointer(signature.args[2], values[2])
        else:
            workspace = cgutils.alloca_once(builder, cgutils.int8_t, size=max(8, program.image.workspace))
            workspace.align = 64
        statuses = OUT_OF_MEMORY, *range(1, len(program.sites) + 1)
        errors = {status: failure(program.sites, status, None) for status in statuses}
        passed_on = [i for i, site in enumerate(program.sites, 1) if site.error is abi.raised_exception]
        _call_program(context, builder, program.library["program"], table, workspace, errors, passed_on)
        loaded = [context.unpack_value(builder, kind, cell) for kind, cell in zip(scalars, cells)]
        return context.make_tuple(builder, scalars, loaded)

    return intrinsic(lambda _, arguments, arrays, workspace: (scalars(arguments, arrays, workspace), generate))


def _as_tuples(structure: Any, names: Sequence[str], role: str) -> str:
    """Source for nested tuples of the names, in a tree's structure."""

    def of_node(kind: type, _: Any, children: Sequence[str]) -> str:
        if kind is type(None):
            return "None"
        if not issubclass(kind, tuple | list):
            raise TypeError(f"the {role} of a Numba function can be nested in tuples, but not in a {kind.__name__}")
        return tuple_of(children)

    return structure.walk(names, of_node)


def _shim(program: Program, invoke: Any, readers: Sequence[Any], structure: Any, layout: Any) -> Any:
    """The Python function that reads its arguments, allocates the results and invokes the program."""
    parameters = numbered("argument", structure.num_children)
    inputs, outputs = numbered("x", len(readers)), numbered("y", len(program.results))
    arrays = {y: spec for y, spec in zip(outputs, program.results) if spec.shape}
    scalars = [y for y in outputs if y not in arrays]
    targets = _as_tuples(structure, numbered("given", len(readers)), "arguments").replace("None", "_")
    workspace = f"np.empty({program.image.workspace}, np.uint8)" if program.image.workspace > STACK_BYTES else "None"
    lines = [f"{targets} = {tuple_of(parameters)}"] if parameters else []  # so Numba checks the lengths of tuples
    lines += [f"x{i} = read{i}(given{i})" for i in range(len(readers))]
    lines += [f"{y} = np.empty({spec.shape}, {scalar_type(spec.dtype)})" for y, spec in arrays.items()]
    lines.append(f"scalars = invoke({tuple_of(inputs)}, {tuple_of(arrays)}, {workspace})")
    lines += [f"{y} = scalars[{i}]" for i, y in enumerate(scalars)]
    lines.append(f"return {_as_tuples(layout, outputs, 'results')}")
    return define(parameters, lines, invoke=invoke, **dict(zip(numbered("read", len(readers)), readers)))


def to_numba(f: Callable[..., Any], *example_args: Any) -> Any:
    """Compile `f` into a Numba function of ndarrays, scalars and tuples of them, shaped like the examples.

    It may be called from `@njit` code, `prange` loops included. What `f` captures is copied now.
    """
    leaves, structure = optree.tree_flatten(example_args, is_leaf=lambda x: isinstance(x, list))
    flat = Flattened(lambda *arguments: as_function(f)(*structure.unflatten(arguments)))
    with under(EAGER):
        staged = stage([flat], [x.spec for x in map(operand, leaves)], given(leaves))
        if staged.written:
            raise TracingError(
                f"{name_of(f)} writes to a Variable, draws random numbers or prints, which to_numba cannot carry out"
            )
        constants = [np.asarray(x) for x in staged.hidden]
    program = Program(staged.graph, staged.graph.input_specs, standalone=True)
    native.keep_forever((program, constants))  # their addresses end up in the callers' code
    readers = [_reader(spec, name_of(f)) for spec in staged.graph.input_specs[: len(leaves)]]
    shim = _shim(program, _invoker(program, constants), readers, structure, flat.layout)
    return _Function(shim, targetoptions={"nopython": True, "nogil": True})
