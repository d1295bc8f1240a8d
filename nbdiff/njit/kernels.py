"""The array kernels that run a user's function, or record it and sweep its trail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numba
import numpy as np
import optree
from numba import types
from numba.core.errors import NumbaError
from numba.np.numpy_support import as_dtype

from nbdiff.compiler.numba_bridge import result_type
from nbdiff.core.op import Mask
from nbdiff.core.spec import DType, supported
from nbdiff.njit import trail
from nbdiff.njit.rewrite import rewritten
from nbdiff.njit.values import by_type, define, native_only, unsupported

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


@by_type
def _store(x: Any, out: Any) -> Any:
    def store_array(x, out):  # type: ignore[no-untyped-def]
        if x.shape != out.shape:
            raise ValueError("the shape of this @njit function's result depends on more than its integers and shapes")
        elements, i = out.reshape(out.size), 0
        for element in x.flat:
            elements[i] = element.real
            i += 1

    def store_scalar(x, out):  # type: ignore[no-untyped-def]
        out[()] = x.real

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


class Typed:
    """A user's function for one list of argument types. Arguments are the leaves of `structure`."""

    def __init__(self, function: Any, structure: Any, kinds: Sequence[tuple[DType, int]]) -> None:
        self.function, self.structure, self.kinds = function, structure, kinds
        self.plain = numba.njit(function, error_model="numpy", boundscheck=True)
        self.place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        arrays = [i for i, (_, ndim) in enumerate(kinds) if ndim]
        # An argument is written to if the function does not compile with it read-only.
        written: list[int] = []
        if not self._compiles(written):
            self._result_type(arrays)
            written = [i for i in arrays if not self._compiles([j for j in arrays if j != i])] or arrays
            written = written if self._compiles(written) else arrays
        self.written = written
        self.parts, self.layout = optree.tree_flatten(_parts(self._result_type(written), "result"))
        for part in self.parts:
            if not isinstance(getattr(part.kind, "dtype", part.kind), types.Float | types.Integer | types.Boolean):
                raise unsupported(f"a result of type {part.kind}", self.place)
        self.dtypes = [supported(as_dtype(getattr(part.kind, "dtype", part.kind))) for part in self.parts]
        self.floating = [dtype.kind == "f" for dtype in (*self.dtypes, *(kinds[i][0] for i in written))]
        self.kernel = cache(self._kernel)

    def _signature(self, writable: Sequence[int]) -> tuple[Any, ...]:
        examples = [np.empty((2,) * ndim, dtype) for dtype, ndim in self.kinds]
        for i, example in enumerate(examples):
            example.flags.writeable = i in writable
        return tuple(map(numba.typeof, self.structure.unflatten([x if x.ndim else x[()] for x in examples])))

    def _result_type(self, writable: Sequence[int]) -> Any:
        try:
            return result_type(self.function, self._signature(writable))
        except NumbaError as error:
            raise TypeError(f"Numba cannot compile {self.function.__name__} for these arguments:\n{error}") from None

    def _compiles(self, writable: Sequence[int]) -> bool:
        try:
            self._result_type(writable)
        except (TypeError, AttributeError):  # the latter is how Numba refuses `+=` on a read-only array
            return False
        return True

    def _arguments(self, namespace: dict[str, Any]) -> str:
        def of_node(kind: type, data: Any, children: Sequence[str]) -> str:
            items = "".join(f"{child}, " for child in children)
            if kind in (tuple, type(None)):
                return f"({items})" if kind is tuple else "None"
            namespace[name := f"kind{len(namespace)}"] = kind
            return f"{name}({items})"

        return self.structure.walk([f"a{i}" for i in range(len(self.kinds))], of_node)[1:-1]

    def _kernel(self, mode: str, active: Mask) -> Any:
        """`kernel(*arguments, *vectors, *results, *vectors)`, where results include the written arguments."""
        order, takes, sweeps, gives = MODES[mode]
        namespace = {name: getattr(trail, name) for name in dir(trail) if not name.startswith("_")}
        namespace |= {
            "flat": _flat,
            "store": _store,
            "function": rewritten(self.function, order) if order else self.plain,
        }
        inputs, lines = [f"x{i}" for i in range(len(self.kinds))], ["trail = begin()"] * bool(order)
        for i, (dtype, ndim) in enumerate(self.kinds):
            source = f"x{i}.copy()" if i in self.written else f"x{i}" if ndim else f"x{i}[()]"
            if order and active[i]:
                lines.append(f"traced{i} = inputs(trail, flat(x{i}, np.float64), {order})")
                source = f"flat(traced{i}, np.complex128)" if i in self.written else f"traced{i}"
                source += f".reshape(x{i}.shape)" if ndim else "[0]"
            elif order and i in self.written and dtype.kind == "f":
                source = f"flat(x{i}, np.complex128).reshape(x{i}.shape)"
            lines.append(f"a{i} = {source}")
        lines.append(f"result = function({'trail, ' * bool(order)}{self._arguments(namespace)})")
        results = [part.source for part in self.parts] + [f"a{i}" for i in self.written]
        outputs = [f"y{i}" for i in range(len(results))]
        lines += [f"store({result}, {output})" for result, output in zip(results, outputs)]
        numbers = {
            ARGUMENTS: [f"traced{i}" for i in compress(range(len(active)), active)],
            RESULTS: [f"flat({result}, np.complex128)" for result in compress(results, self.floating)],
        }
        if mode == "gradient":
            lines.append(f"seed(trail, {numbers[RESULTS][0]}, 0, np.ones(1))")
        for side, slot in takes:
            for number in numbers[side]:
                inputs.append(f"x{len(inputs)}")
                lines.append(f"seed(trail, {number}, {slot}, flat({inputs[-1]}, np.float64))")
        lines += sweeps
        for side, slot in gives:
            for number in numbers[side]:
                outputs.append(f"y{len(outputs)}")
                lines.append(f"harvest(trail, {number}, {slot}, {outputs[-1]}.reshape({outputs[-1]}.size))")
        lines = [f"def generated({', '.join(inputs + outputs)}):", *lines, *["end(trail)"] * bool(order)]
        return native_only(define(lines, **namespace))
