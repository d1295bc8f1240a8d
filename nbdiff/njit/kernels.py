"""A user's function for one list of argument types, and its derivatives, as kernels on arrays."""

from __future__ import annotations

import collections
import json
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import compress
from types import FunctionType
from typing import NamedTuple

import numba
import numpy as np
import optree
from numba import types
from numba.types import Type
from optree import PyTreeSpec

from nbdiff.compiler.cpu.front_end import load
from nbdiff.core.errors import warn
from nbdiff.core.op import Mask
from nbdiff.core.spec import DType, supported
from nbdiff.njit.derive import threads
from nbdiff.njit.derive.activity import Activity
from nbdiff.njit.derive.adjoint import adjoint
from nbdiff.njit.derive.tangent import tangent
from nbdiff.njit.emit.link import ENTRY, compile_kernel
from nbdiff.njit.fingerprint import Fingerprint, Frozen
from nbdiff.njit.ir.builder import Builder, constant
from nbdiff.njit.ir.memory import Memory
from nbdiff.njit.ir.prune import prune
from nbdiff.njit.ir.slicing import slice_for
from nbdiff.njit.ir.statements import Allocate, Function, Origin, Temp, Temps
from nbdiff.njit.ir.values import Value, is_scalar
from nbdiff.njit.reader.conversions import definite
from nbdiff.njit.reader.flow import Flow
from nbdiff.njit.reader.functions import Reading, Recursion
from nbdiff.njit.reader.sites import unsupported
from nbdiff.njit.reader.typed import Callee, Typed, type_function
from nbdiff.runtime import abi, native
from nbdiff.runtime.abi import Dispatcher, NumbaError, as_dtype
from nbdiff.runtime.waiting import compiling

ARGUMENTS, RESULTS = "arguments", "results"
Kind = tuple[DType, int]  # and a rank
# The structure of a result. A list stands for a tuple, and starts with its class's name and fields, if it has any.
Layout = int | None | list["Layout | list[str]"]


class Mode(NamedTuple):
    """A kernel is `(*arguments, *vectors, *results, *vectors)`. Each vector is like an argument or a result."""

    order: int
    gives: Sequence[str]


MODES = {
    "value": Mode(0, []),
    "gradient": Mode(1, [ARGUMENTS]),  # of the first result, a scalar
    "reverse": Mode(1, [ARGUMENTS]),
    "forward": Mode(1, [RESULTS]),
    "reverse of forward": Mode(2, [RESULTS, ARGUMENTS]),
    "forward of forward": Mode(2, [RESULTS]),
}


class ShapeChanged(ValueError):
    """A result does not have the shape that was learnt for it."""


class _Primal(NamedTuple):
    """The function with all that goes in and out in arrays."""

    function: Function
    inputs: Temps
    outputs: Temps  # the results, and then the arguments that it writes to
    result: Type
    unseeded: Origin | None


class _NotCacheable(Exception):
    pass


class Kernels:
    """The operands, of the given `kinds`, are the leaves of `structure`. `settings` stand in for other arguments."""

    def __init__(
        self,
        function: Dispatcher,
        frozen: Frozen,
        structure: PyTreeSpec,
        settings: Mapping[int, object],
        kinds: Sequence[Kind],
    ) -> None:
        self.function, self.frozen, self.kinds = function, frozen, kinds
        code = function.py_func.__code__
        self.name, self.origin = code.co_name, Origin(f"`{code.co_name}`", f"{code.co_filename}:{code.co_firstlineno}")
        examples = structure.unflatten([np.empty((2,) * ndim, dtype)[()] for dtype, ndim in kinds])
        self._settings, self._examples = settings, [settings.get(i, x) for i, x in enumerate(examples)]
        self._described = function, [str(structure), repr(kinds)], settings, optree.tree_map(lambda _: 0, examples)
        self.typed, self.address = cache(self._typed), cache(self._address)
        self._recursive: set[Callee] = set()
        self._active: set[Hashable] = set()
        self.written: list[int] = []
        facts = json.loads(self._cached("facts", lambda: (json.dumps(self._facts()).encode(), True)))
        self.written, self.needed_for_shapes = facts["written"], facts["needed for shapes"]
        self.dtypes, self.ranks = (
            [np.dtype(name) for name, _ in facts["results"]],
            [rank for _, rank in facts["results"]],
        )
        self.layout = optree.tree_structure(self._tree(facts["layout"]))
        self.has_derivative = [dtype.kind in "fc" for dtype in (*self.dtypes, *(kinds[i][0] for i in self.written))]

    def _cached(self, what: object, build: Callable[[], tuple[bytes, bool]]) -> bytes:
        """The key is worked out each time, since an array or a module that the function reads may have changed."""
        native.require_numba()
        fingerprint = Fingerprint(self.frozen, *self._described)
        self._named_tuples = fingerprint.named_tuples

        def build_to_keep() -> bytes:
            with abi.compiling(self.function):
                content, can_keep = build()
            if not can_keep:
                raise _NotCacheable(content)
            return content

        try:
            with compiling(f"{self.name} and its derivatives"):
                return native.cached((fingerprint.key, what), build_to_keep) if fingerprint.key else build_to_keep()
        except _NotCacheable as result:
            return result.args[0]

    def _tree(self, layout: Layout) -> object:
        if not isinstance(layout, list):
            return layout
        names, *items = layout
        assert isinstance(names, list)
        parts = [self._tree(item) for item in items]  # type: ignore[arg-type]
        if not names:
            return tuple(parts)
        name, *fields = map(str, names)
        return (self._named_tuples.get((name, *fields)) or collections.namedtuple(name, fields))(*parts)

    # Reading

    def _typed(self, callee: Callee) -> tuple[Typed, Flow]:
        function = callee.function
        if callee.is_the_users and isinstance(function, FunctionType):
            function = self.frozen(function)
        return (typed := type_function(callee, function)), Flow(typed.ir.blocks)

    def _callee(self) -> tuple[Callee, list[Type]]:
        given = [types.literal(x) if isinstance(x, str) else numba.typeof(x) for x in self._examples]
        if not abi.declared_signatures(self.function):
            return Callee(self.function.py_func, tuple(given), None, self.function), given
        signature = self.function.typingctx.resolve_overload(
            self.name, abi.declared_signatures(self.function), given, {}
        )
        if signature is None:
            raise TypeError(f"no signature of {self.name} takes arguments of the types {given}")
        return Callee(self.function.py_func, signature.args, signature.return_type, self.function), given

    def _primal(self, for_shapes: bool = False) -> _Primal:
        for _ in range(1 << 16):  # each attempt but the last finds another function that calls itself
            try:
                return self._attempt(Reading(self.typed, self._active, self._recursive), for_shapes)
            except Recursion:
                continue
            except NumbaError as error:
                if self._active:
                    raise unsupported(self.origin._replace(what=f"a call in {self.origin.what}")) from error
                raise TypeError(f"Numba cannot compile {self.name} for these arguments:\n{error}") from None
        raise RecursionError(f"{self.name} calls too many recursive functions")

    def _attempt(self, reading: Reading, for_shapes: bool) -> _Primal:
        b, (callee, given) = reading.b, self._callee()
        inputs = tuple(Temp(types.Array(numba.from_dtype(dtype), ndim, "C")) for dtype, ndim in self.kinds)
        leaves = [b.copy(x) if i in self.written else x if x.type.ndim else b.load(x, []) for i, x in enumerate(inputs)]
        args = Value(types.Tuple(given), tuple(leaves)).items
        result = definite(b, reading.call(callee, args, self.origin))
        found, outputs = [*result.leaves, *(leaves[i] for i in self.written)], []
        self._layout(result.type)  # which refuses what is no array or number
        for leaf in found:
            shape = b.shape(leaf) if isinstance(leaf.type, types.Array) else []
            outputs.append(out := Temp(types.Array(getattr(leaf.type, "dtype", leaf.type), len(shape), "C")))
            for extent, wanted in () if for_shapes else zip(shape, b.shape(out)):
                message = "the shape of this @njit function's result depends on values that jit cannot see"
                b.require(b.apply(operator.eq, extent, wanted), ShapeChanged, message)
            if not for_shapes:
                b.assign(out, leaf)
        if for_shapes:
            outputs = [Temp(types.int64[::1])]
            for k, extent in enumerate(
                n for leaf in result.leaves if isinstance(leaf.type, types.Array) for n in b.shape(leaf)
            ):
                b.store(outputs[0], [constant(k)], extent)
        function = threads.drop_unsafe(prune(Function((*inputs, *outputs), b.block)))
        return _Primal(function, inputs, tuple(outputs), result.type, reading.draws.unseeded)

    def _layout(self, kind: Type) -> Layout:
        if isinstance(kind, types.BaseTuple):
            names = [kind.instance_class.__name__, *kind.fields] if isinstance(kind, types.BaseNamedTuple) else []
            return [names, *map(self._layout, kind)]
        element = kind.dtype if isinstance(kind, types.Array) else kind
        if kind != types.none and not is_scalar(element):
            raise unsupported(self.origin._replace(what=f"a result of type {kind}"))
        return None if kind == types.none else 0

    def _facts(self) -> dict[str, object]:
        primal = self._primal()
        written = Memory(primal.function).last_write
        self.written = [i for i, x in enumerate(primal.inputs) if x in written]
        shapes = self._primal(for_shapes=True)
        _, needed = slice_for(shapes.function, shapes.outputs[0])
        return {
            "written": self.written,
            "needed for shapes": [i for i, x in enumerate(shapes.inputs) if x in needed],
            "results": [(supported(as_dtype(y.type.dtype)).name, y.type.ndim) for y in primal.outputs],
            "layout": self._layout(primal.result),
        }

    def _differentiable(self, active: Mask, count: int | None) -> tuple[_Primal, list[int]]:
        """The function, read until all that is active has a rule, and the arguments that only branches see."""
        for _ in range(1 << 16):  # each attempt but the last looks into at least one more call
            primal = self._primal()
            inputs, outputs = list(compress(primal.inputs, active)), list(compress(primal.outputs, self.has_derivative))
            activity = Activity(primal.function, inputs, outputs[:count])
            if not (obstacles := activity.obstacles()):
                break
            if not (new := {x.origin.site for x in obstacles} - self._active - {None}):
                raise unsupported(next((x.origin for x in obstacles if x.origin.place), self.origin))
            self._active |= new
        if primal.unseeded:
            raise unsupported(primal.unseeded)
        return primal, [i for i, x in enumerate(primal.inputs) if x in inputs and activity.only_branches(x, outputs)]

    # Compiling

    def _derived(self, mode: str, active: Mask) -> tuple[Function, list[int]]:
        if mode in ("value", "shapes"):
            primal = self._primal(for_shapes=mode == "shapes")
            return slice_for(primal.function, primal.outputs[0])[0] if mode == "shapes" else primal.function, []
        primal, unreached = self._differentiable(active, count := 1 if mode == "gradient" else None)
        inputs, outputs = list(compress(primal.inputs, active)), list(compress(primal.outputs, self.has_derivative))
        b = Builder()
        takes: Temps
        if mode in ("gradient", "reverse"):
            function, takes, gives = adjoint(primal.function, inputs, outputs[:count])
        else:
            function, takes, gives = tangent(primal.function, inputs, outputs)
        if mode == "gradient":
            b.add(Allocate((), takes))
            b.store(takes[0], [], constant(1))
            takes = ()
        elif mode == "reverse of forward":
            function, cotangents, products = adjoint(prune(function), inputs, gives)
            takes, gives = (*takes, *cotangents), (*gives, *products)
        elif mode == "forward of forward":
            for y, dy in zip(outputs, gives):
                b.add(Allocate(tuple(b.shape(y)), (dy,)))
            function, second, gives = tangent(prune(function), inputs, gives)
            takes = (*takes, *second)
        return Function((*primal.inputs, *takes, *primal.outputs, *gives), b.block + function.body), unreached

    def _address(self, mode: str, active: Mask) -> int:
        def build() -> tuple[bytes, bool]:
            function, unreached = self._derived(mode, active)
            code = compile_kernel(threads.into_tasks(prune(function)))
            return json.dumps(unreached).encode() + b"\n" + code.packed, not code.holds_addresses

        unreached, packed = self._cached((mode, active), build).split(b"\n", 1)
        if json.loads(unreached):
            warn(
                f"an argument of {self.name} reaches its result only through branches, so its derivative is zero. If "
                "the function solves an equation, as bisection does, give it a derivative with nd.custom_root."
            )
        return load(packed, ENTRY)
