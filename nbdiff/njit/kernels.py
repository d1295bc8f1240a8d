"""The array kernels that run a user's function, or record it and sweep its trail."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numba
import numpy as np
import optree
from numba import types
from numba.extending import is_jitted

from nbdiff.compiler.cpu.front_end import array_type
from nbdiff.core.errors import GradientError
from nbdiff.core.op import Mask
from nbdiff.core.spec import DType, Spec, supported
from nbdiff.njit import trail
from nbdiff.njit.generated import define, name_for, numbered, tuple_of
from nbdiff.njit.rewrite import rewritten
from nbdiff.njit.source import Source, source_of
from nbdiff.njit.values import by_type, native_only, unsupported, value
from nbdiff.runtime.abi import NumbaError, as_dtype, result_type

ARGUMENTS, RESULTS = "arguments", "results"


class Mode(NamedTuple):
    """A kernel. Its vectors go with the arguments or the results, and are seeded or harvested in one slot."""

    order: int
    takes: list[tuple[str, int]]
    sweeps: list[str]
    gives: list[tuple[str, int]]


MODES = {
    "value": Mode(0, [], [], []),
    "gradient": Mode(1, [], ["reverse(trail)"], [(ARGUMENTS, 0)]),  # of the first result, a scalar
    "reverse": Mode(1, [(RESULTS, 0)], ["reverse(trail)"], [(ARGUMENTS, 0)]),
    "forward": Mode(1, [(ARGUMENTS, 0)], ["forward(trail, 0, 1)"], [(RESULTS, 0)]),
    "reverse of forward": Mode(
        2,
        [(ARGUMENTS, 0), (RESULTS, 1)],
        ["forward(trail, 0, 2)", "reverse_of_forward(trail)"],
        [(RESULTS, 0), (ARGUMENTS, 2)],
    ),
    "forward of forward": Mode(
        2,
        [(ARGUMENTS, 0), (ARGUMENTS, 1)],
        ["forward(trail, 0, 2)", "forward(trail, 1, 2)", "forward_of_forward(trail)"],
        [(RESULTS, 2)],
    ),
}


@by_type
def _flat(x: Any, dtype: Any) -> Any:
    """The elements of a scalar or an array, in a new vector."""

    def of_array(x, dtype):  # type: ignore[no-untyped-def]
        elements, i = np.empty(x.size, dtype), 0
        for element in x.flat:
            elements[i] = element
            i += 1
        return elements

    def of_scalar(x, dtype):  # type: ignore[no-untyped-def]
        elements = np.empty(1, dtype)
        elements[0] = x
        return elements

    return of_array if isinstance(x, types.Array) else of_scalar


class ShapeChanged(ValueError):
    """A result does not have the shape that was learnt for it."""


@by_type
def _store(x: Any, out: Any) -> Any:
    def store_array(x, out):  # type: ignore[no-untyped-def]
        if x.shape != out.shape:
            raise ShapeChanged("the shape of this @njit function's result depends on values that jit cannot see")
        elements, i = out.reshape(out.size), 0
        for element in x.flat:
            elements[i] = value(element)
            i += 1

    def store_scalar(x, out):  # type: ignore[no-untyped-def]
        out[()] = value(x)

    return store_array if isinstance(x, types.Array) else store_scalar


def _parts(kind: Any, source: str) -> Any:
    """The nested `(type, source)` of each array or scalar in a result."""
    if isinstance(kind, types.BaseTuple):
        parts = [_parts(inner, f"{source}[{i}]") for i, inner in enumerate(kind)]
        return kind.instance_class(*parts) if isinstance(kind, types.BaseNamedTuple) else tuple(parts)
    return None if kind == types.none else _Part(types.unliteral(kind), source)


@dataclass(frozen=True)
class _Part:
    kind: Any
    source: str


@dataclass(frozen=True)
class Setting:
    """An argument that is compiled in: a string, or another `@njit` function."""

    value: Any

    def at_order(self, order: int) -> Any:
        return rewritten(source_of(self.value), order) if is_jitted(self.value) else self.value


def _spelled(tree: Any, order: int, namespace: dict[str, Any]) -> str:
    """Source for an argument, whose arrays and scalars have been replaced by their names."""
    if isinstance(tree, Setting):
        return name_for(tree.at_order(order), namespace)
    if not isinstance(tree, tuple):
        return str(tree)
    items = tuple_of(_spelled(item, order, namespace) for item in tree)
    return items if type(tree) is tuple else name_for(type(tree), namespace) + items


class Typed:
    """A user's function for one list of argument types.

    Its operands, of the given `kinds`, are the leaves of `structure`. `settings` stand in for other arguments.
    """

    def __init__(
        self, source: Source, structure: Any, settings: Mapping[int, Setting], kinds: Sequence[tuple[DType, int]]
    ) -> None:
        self.source, self.structure, self.settings, self.kinds = source, structure, settings, kinds
        self.name = source.code.co_name
        self.plain = numba.njit(rewritten(source, 0).py_func, error_model="numpy", boundscheck=True)
        self.written = self._find_written()
        self.parts, self.layout = optree.tree_flatten(_parts(self._result_type(self.written), "result"))
        self.dtypes = [self._dtype(part.kind) for part in self.parts]
        self.has_derivative = [dtype.kind == "f" for dtype in (*self.dtypes, *(kinds[i][0] for i in self.written))]
        self.kernel = cache(self._kernel)

    def _dtype(self, kind: Any) -> DType:
        element = kind.dtype if isinstance(kind, types.Array) else kind
        if not isinstance(element, types.Float | types.Integer | types.Boolean):
            raise unsupported(f"a result of type {kind}", self.source.place)
        return supported(as_dtype(element))

    def _find_written(self) -> list[int]:
        """An operand is written to if the function does not compile with it read-only."""
        if self._compiles([]):
            return []
        arrays = [i for i, (_, ndim) in enumerate(self.kinds) if ndim]
        self._result_type(arrays)  # raises if the trouble is another
        written = [i for i in arrays if not self._compiles([j for j in arrays if j != i])]
        return written if written and self._compiles(written) else arrays

    def _arguments(self, operands: Sequence[Any]) -> list[Any]:
        return [self.settings.get(i, argument) for i, argument in enumerate(self.structure.unflatten(operands))]

    def _plain_arguments(self, arrays: Sequence[np.ndarray], writable: Sequence[int]) -> list[Any]:
        for i, array in enumerate(arrays):
            array.flags.writeable = i in writable
        arguments = self._arguments([array if array.ndim else array[()] for array in arrays])
        return [0, *(x.at_order(0) if isinstance(x, Setting) else x for x in arguments)]  # it needs no trail

    def shapes(self, arrays: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
        """The shapes of the results, from a run on these arrays, which it may overwrite."""
        return list(map(np.shape, optree.tree_leaves(self.plain(*self._plain_arguments(arrays, self.written)))))

    def _result_type(self, writable: Sequence[int]) -> Any:
        examples = [np.empty((2,) * ndim, dtype) for dtype, ndim in self.kinds]
        try:
            return result_type(self.plain.py_func, list(map(numba.typeof, self._plain_arguments(examples, writable))))
        except NumbaError as error:
            raise TypeError(f"Numba cannot compile {self.name} for these arguments:\n{error}") from None

    def _compiles(self, writable: Sequence[int]) -> bool:
        try:
            self._result_type(writable)
        except (TypeError, AttributeError):  # the latter is how Numba refuses `+=` on a read-only array
            return False
        return True

    def _entering(self, order: int, active: Mask) -> list[str]:
        """Lines that make each operand `x0` into the function's argument `a0`. The active ones are `traced0` too."""
        lines = []
        for i, (dtype, ndim) in enumerate(self.kinds):
            source = f"x{i}.copy()" if i in self.written else f"x{i}" if ndim else f"x{i}[()]"
            if order and active[i]:
                lines.append(f"traced{i} = inputs(trail, flat(x{i}, np.float64), {order})")
                source = f"flat(traced{i}, np.complex128)" if i in self.written else f"traced{i}"
                source += f".reshape(x{i}.shape)" if ndim else "[0]"
            elif order and i in self.written and dtype.kind == "f":
                source = f"flat(x{i}, np.complex128).reshape(x{i}.shape)"
            lines.append(f"a{i} = {source}")
        return lines

    def _kernel(self, mode: str, active: Mask) -> Any:
        """`kernel(*arguments, *vectors, *results, *vectors)`, where results include the written arguments."""
        order, takes, sweeps, gives = MODES[mode]
        function = rewritten(self.source, order) if order else self.plain
        namespace = vars(trail) | {"flat": _flat, "store": _store, "function": function}
        arguments = [_spelled(x, order, namespace) for x in self._arguments(numbered("a", len(self.kinds)))]
        results = [part.source for part in self.parts] + [f"a{i}" for i in self.written]
        inputs, outputs = numbered("x", len(self.kinds)), numbered("y", len(results))
        lines = [
            "trail = begin()" if order else "trail = np.int64(0)",
            *self._entering(order, active),
            f"result = function(trail, {', '.join(arguments)})",
            *(f"store({result}, {output})" for result, output in zip(results, outputs)),
        ]
        numbers = {
            ARGUMENTS: [f"traced{i}" for i in compress(range(len(active)), active)],
            RESULTS: [f"flat({result}, np.complex128)" for result in compress(results, self.has_derivative)],
        }
        if mode == "gradient":
            lines.append(f"seed(trail, {numbers[RESULTS][0]}, 0, np.ones(1))")
        for side, slot in takes:
            for number in numbers[side]:
                inputs.append(vector := f"x{len(inputs)}")
                lines.append(f"seed(trail, {number}, {slot}, flat({vector}, np.float64))")
        lines += sweeps
        for side, slot in gives:
            for number in numbers[side]:
                outputs.append(vector := f"y{len(outputs)}")
                lines.append(f"harvest(trail, {number}, {slot}, {vector}.reshape({vector}.size))")
        if order:
            lines.append("end(trail)")
        return native_only(define(inputs + outputs, lines, **namespace))

    def compiled(self, mode: str, active: Mask, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Any:
        """A kernel, compiled here so that a failure can name the user's line."""
        kernel = self.kernel(mode, active)
        kinds = [array_type(x.dtype, x.ndim, i >= len(inputs)) for i, x in enumerate((*inputs, *outputs))]
        try:
            kernel.compile(tuple(kinds))
        except NumbaError as error:
            raise _explained(error, self.source.place) from error
        return kernel


def _explained(error: NumbaError, default_place: str) -> GradientError:
    """The function itself compiles, so its copy fails where traced numbers meet something that cannot take them."""
    not_the_users = "<string>", *(os.path.dirname(file) + os.sep for file in (numba.__file__, __file__))
    places = re.findall(r"During: .* at (.+) \((\d+)\)", str(error))
    place = next((f"{file}:{line}" for file, line in places if not file.startswith(not_the_users)), default_place)
    return unsupported(
        "a statement that mixes differentiated numbers with integers or constants in one array, list or tuple "
        "(convert with `int(x)`, or start from `np.array([...])` or a `.copy()`)",
        place,
    )
