"""From a graph to steps: decides which values get memory, and which are computed where they are used."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, singledispatch
from typing import NamedTuple

import numpy as np

from nbdiff.compiler.expr import (
    Access,
    Affine,
    Buffer,
    Conditions,
    Expr,
    Expressions,
    Index,
    Load,
    along,
    combination,
    walk,
)
from nbdiff.compiler.fuse import fuse
from nbdiff.compiler.place import place
from nbdiff.compiler.steps import Loop, Step, Strided, Transposition, Write, whole
from nbdiff.core.graph import Graph, Node, Var
from nbdiff.core.op import Op
from nbdiff.core.parts import is_small_share, updated_operand
from nbdiff.core.protocols import (
    ElementwiseOp,
    GatherOp,
    KernelOp,
    MapOp,
    MatmulOp,
    NarrowOp,
    NestedProductOp,
    ReductionOp,
    RegionOp,
    ReshapeOp,
    ViewOp,
    WindowUpdateOp,
)
from nbdiff.core.spec import DType, Shape, dense_strides
from nbdiff.tuning import (
    CHEAP,
    LONG_AXIS,
    MAX_INLINED_COST,
    MAX_INLINED_DEPTH,
    MAX_INLINED_INPUTS,
    RECOMPUTED,
    REUSE,
    SQUARE_SIDE,
    TINY_AXIS,
    TRANSPOSED_SIZE,
)


class Lazy:
    """An array that is a function of its index, and has no memory."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        element: Callable[[Index, Conditions], Expr],
        parts: Sequence[Source] = (),
        cost: int = 0,
        label: str = "",
    ) -> None:
        self.shape, self.dtype, self.element = shape, dtype, element
        self.cost, self.depth = cost, 1
        self.irregular = False  # whether it can fail or looks up, so that it cannot be guarded
        self.inputs: set[Strided] = set()
        labels: list[str] = []
        for part in dict.fromkeys(parts):
            self.inputs |= part.inputs
            if isinstance(part, Lazy):
                self.cost, self.depth = self.cost + part.cost, max(self.depth, part.depth + 1)
                self.irregular |= part.irregular
                labels += part.labels
        self.labels: list[str] = list(dict.fromkeys([*labels, label] if label else labels))
        self.known: dict[tuple[Index, Conditions], Expr] = {}


Source = Strided | Lazy


@singledispatch
def lowering(op: Op, block: Block, node: Node, *sources: Source, **params: object) -> Source | Sequence[Source]:
    """An op's results, from its operands and parameters. Each family in `core/protocols.py` registers its own."""
    raise NotImplementedError(f"{op.name} is of no family that the compiler knows, and did not simplify to one")


def distinct_elements(view: Strided) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides) if stride)


class Demand:
    """How each value of a graph is used."""

    def __init__(self, graph: Graph) -> None:
        self.uses: Counter[Var] = Counter(graph.outputs)
        self.dense = set(graph.outputs)  # wanted in memory, in C order
        self.stored = set(graph.outputs)  # wanted in memory
        self.turned: set[Var] = set()  # wanted with its last two axes swapped, rather than as it is
        self.repeated: set[Var] = set()  # broadcast, so each element is read many times
        self.updated: set[Var] = set()  # the base of an update, which goes in place only if no reader lingers
        for node in reversed(graph.nodes):
            positions = (updated_operand(node, result) for result in range(len(node.outputs)))
            self.updated.update(node.inputs[position] for position in positions if position is not None)
            self._note(node)

    def _note(self, node: Node) -> None:
        op, traits = node.op, _traits(type(node.op))  # type: ignore[arg-type]
        for var in set(node.inputs):
            out = node.outputs[0] if node.outputs else var
            self.uses[var] += self.uses[out] if traits.is_view else 1
            if (traits.repeats and out.spec.size > var.spec.size) or (traits.is_view and out in self.repeated):
                self.repeated.add(var)
            self.turned.discard(var)
            if traits.is_view:
                self._note_view(node, var, out)
            elif traits.needs_memory:
                self.stored.add(var)
                if isinstance(op, NarrowOp) or (isinstance(op, NestedProductOp) and var is node.inputs[0]):
                    self.dense.add(var)

    def _note_view(self, node: Node, var: Var, out: Var) -> None:
        if isinstance(node.op, ReshapeOp) and (out in self.dense or merges_axes(var.spec.shape, out.spec.shape)):
            self.dense.add(var)
        if var in self.dense or (out in self.stored and out.spec.size == var.spec.size):
            self.stored.add(var)
        swapped = *range(var.spec.ndim - 2), var.spec.ndim - 1, var.spec.ndim - 2
        if node.params.get("axes") == swapped and self.uses[var] == self.uses[out]:
            self.turned.add(var)


class _Traits(NamedTuple):
    is_view: bool
    repeats: bool  # whether it may read an element many times
    needs_memory: bool  # for its operands


@cache
def _traits(family: type) -> _Traits:
    is_view = issubclass(family, ViewOp | ReshapeOp)
    repeats = is_view or issubclass(family, ElementwiseOp | MapOp | GatherOp)
    return _Traits(is_view, repeats, issubclass(family, MatmulOp | NestedProductOp | NarrowOp | KernelOp | RegionOp))


def merges_axes(shape: Shape, new_shape: Shape) -> bool:
    """Whether a reshape joins axes, rather than just splitting them, so that it needs them to be adjacent in memory."""
    if 0 in shape:
        return False
    old_ends, new_ends = (set(itertools.accumulate(x, operator.mul, initial=1)) for x in (shape, new_shape))
    return not old_ends <= new_ends


class Block:
    """Lowers one graph. `specialised` says whether the code may depend on the extents."""

    def __init__(self, graph: Graph, specialised: bool, exprs: Expressions) -> None:
        self.graph, self.specialised, self.exprs = graph, specialised, exprs
        self.demand = Demand(graph)
        self.steps: list[Step] = []
        self.sources: dict[Var, Source] = {}
        self.checks_first = False  # whether indices are checked ahead of their use, so that a write need not wait
        self._constants: dict[tuple[DType, bytes], Lazy] = {}
        self.memo: dict[Hashable, Strided] = {}

    def lower(self, inputs: Sequence[Source], destinations: Sequence[Buffer], protected: bool = False) -> list[Step]:
        """The steps that leave each output in its destination, which may be the buffer of an input.

        If `protected`, such a buffer is written only once nothing can fail any more.
        """
        self.sources.update(zip(self.graph.inputs, inputs, strict=True))
        targets = set(destinations)
        overwritten = (var for var, x in self.sources.items() if isinstance(x, Strided) and x.buffer in targets)
        self.checks_first = protected and not self.demand.updated.isdisjoint(overwritten)
        for node in self.graph.nodes:
            self._lower_node(node)
        results: dict[Buffer, Buffer] = {}
        written = {buffer for step in self.steps for buffer in step.writes}
        for var, destination in zip(self.graph.outputs, destinations, strict=True):
            view = self.dense(self.source(var))
            if view.buffer is not destination and destination.size:
                if view.buffer in results or (view is self.sources.get(var) and view.buffer not in written):
                    view = self.store(view, in_order=True)
                results[view.buffer] = destination
        given = {source.buffer for source in inputs if isinstance(source, Strided)}
        late = {buffer: destination for buffer, destination in results.items() if destination in given}
        # In a chain of updates that ends by overwriting an input, the earlier updates must wait too.
        for step in reversed(self.steps if self.checks_first else ()):
            late.update({base: late[buffer] for buffer, base in step.starts_from.items() if buffer in late})
        return place(fuse(self.steps, set(results), late), results, given, protected, self.exprs)

    def _lower_node(self, node: Node) -> None:
        first = len(self.steps)
        if all(var.spec.size == 0 for var in node.outputs):
            made: Sequence[Source] = self.allocate_for(node.outputs)
        else:
            found = lowering(node.op, self, node, *map(self.source, node.inputs), **node.params)
            made = [found] if isinstance(found, Source) else found
        for var, source in zip(node.outputs, made, strict=True):
            if isinstance(source, Lazy) and self._deserves_memory(node, var, source):
                source = self.store(source, in_order=var in self.demand.dense)
            elif isinstance(node.op, ViewOp) and (base := node.inputs[0]) in self.demand.updated:
                source = self.store(source) if is_small_share(var.spec.nbytes, base.spec.nbytes) else source
            self.sources.setdefault(var, source)
        if isinstance(node.op, WindowUpdateOp):
            self._read_from_frame(node.op, node)
        for step in self.steps[first:]:
            step.source = node.source

    def _read_from_frame(self, op: WindowUpdateOp, node: Node) -> None:
        """Once an array has been padded, later loops read it from inside the padding, so it is not kept twice."""
        (base, values), (out,), demand = node.inputs, node.outputs, self.demand
        frame, inside = self.sources[out], self.sources.get(values)
        is_padding = op.overwrites and not self.source(base).inputs and 2 * values.spec.size > out.spec.size
        if is_padding and isinstance(frame, Strided) and isinstance(inside, Strided) and inside.dtype == frame.dtype:
            is_whole = inside.shape == op.part_shape(base.spec, values.spec, **node.params)
            is_private = values.node is not None and values not in demand.stored and values not in self.graph.inputs
            if is_whole and is_private and out not in demand.updated and out not in self.graph.outputs:
                positions = list(map(Affine.of, op.positions(frame.shape, **node.params)))
                self.sources[values] = frame.mapped(inside.shape, positions)

    def _deserves_memory(self, node: Node, var: Var, lazy: Lazy) -> bool:
        demand, size = self.demand, var.spec.size
        if not lazy.cost:
            return lazy.depth > MAX_INLINED_DEPTH
        if var in demand.stored or lazy.depth > MAX_INLINED_DEPTH:
            return True
        if lazy.cost > MAX_INLINED_COST or len(lazy.inputs) > MAX_INLINED_INPUTS:
            return True
        if isinstance(node.op, GatherOp) and node.inputs[0] in demand.updated:
            return True
        if not self.specialised:
            return var in demand.repeated and lazy.cost > CHEAP
        if var in demand.repeated and size > 1:
            return True
        if demand.uses[var] == 1:
            return False
        # Computing a value again beats storing and reloading it, if it is cheap and reads little.
        read = sum(map(distinct_elements, lazy.inputs))
        return not (size > 1 and any(lazy.cost <= cost and read < share * size for cost, share in RECOMPUTED))

    def source(self, var: Var) -> Source:
        if var not in self.sources:
            assert var.constant is not None, "a graph reads a value that is not among its inputs"
            key = var.spec.dtype, var.constant.tobytes()
            if key not in self._constants:
                self._constants[key] = self.filled((), var.constant, var.spec.dtype)
            self.sources[var] = self._constants[key]
        return self.sources[var]

    def filled(self, shape: Shape, number: float | np.ndarray, dtype: DType) -> Lazy:
        constant = self.exprs.constant(number, dtype)
        return Lazy(shape, dtype, lambda index, guard: constant)

    def element(self, source: Source, index: Index, guard: Conditions = ()) -> Expr:
        """The element at an index, which may have more axes than the source: they are broadcast."""
        own = index[len(index) - len(source.shape) :]
        if 1 in source.shape:
            own = tuple(Affine() if extent == 1 else position for position, extent in zip(own, source.shape))
        if isinstance(source, Strided):
            return self.exprs.load(access(source, own), guard)
        if (own, guard) not in source.known:
            source.known[own, guard] = source.element(own, guard)
        return source.known[own, guard]

    # Memory

    def allocate(self, shape: Shape, dtype: DType) -> Strided:
        return whole(Buffer(dtype, math.prod(shape), not shape), shape)

    def allocate_for(self, values: Sequence[Var]) -> list[Strided]:
        return [self.allocate(var.spec.shape, var.spec.dtype) for var in values]

    def in_memory(self, source: Source) -> Strided:
        return source if isinstance(source, Strided) else self._once("memory", source, lambda: self.store(source))

    def dense(self, source: Source) -> Strided:
        """The source as the whole of a buffer, in C order."""
        if isinstance(source, Strided) and source.is_whole:
            return source
        return self.store(source, in_order=True)

    def _once(self, purpose: str, source: Source, make: Callable[[], Strided]) -> Strided:
        if (purpose, source) not in self.memo:
            self.memo[purpose, source] = make()
        return self.memo[purpose, source]

    def store(self, source: Source, in_order: bool = False) -> Strided:
        """Compute a source into a new buffer, laid out as its loop runs unless it must be `in_order`."""
        order = self.loop_order(source)
        target = self.allocate(source.shape, source.dtype)
        if not in_order:
            target = target._replace(strides=strides_in_order(source.shape, order))
        if isinstance(source, Strided) and (pair := _crossing_axes(source, target.strides)):
            order = [*(axis for axis in range(len(source.shape)) if axis not in pair), *pair]
            turned = tuple(source.shape[axis] for axis in order), index_in_order(len(order), order)
            self.steps.append(Transposition(source.mapped(*turned), target.mapped(*turned)))
        else:
            self.write(target, source, order)
        return target

    def write(
        self,
        target: Strided,
        source: Source,
        order: Sequence[int] | None = None,
        reduction: ReductionOp | None = None,
        accumulates: bool = False,
    ) -> Loop:
        """Add a loop over `target` that takes its values from `source`."""
        order = self.loop_order(source, target.shape) if order is None else order
        write = self.statement(target, source, order)._replace(reduction=reduction, accumulates=accumulates)
        shape = tuple(target.shape[axis] for axis in order)
        loop = Loop(shape, [write], (isinstance(source, Lazy) and source.labels) or ["copy"])
        if loop.size:
            self.steps.append(loop)
        return loop

    def statement(self, target: Strided, source: Source, order: Sequence[int]) -> Write:
        """What a loop over the axes in `order` does to copy `source` to `target`."""
        index, shape = index_in_order(len(target.shape), order), tuple(target.shape[axis] for axis in order)
        return Write(access(target, index), self._repacked(self.element(source, index), shape))

    def _repacked(self, value: Expr, shape: Shape) -> Expr:
        """The expression, with operands that the loop would gather copied into its order first.

        That pays for small ones, which it would gather over and over, and for large ones that can be transposed.
        """
        if len(shape) < 2 or 0 in shape:
            return value
        changed: dict[Expr, Expr] = {}
        for expr in walk([value]):
            if isinstance(expr, Load) and not expr.args and abs(expr.access.affine.stride(len(shape) - 1)) > 1:
                buffer, (offset, moves), _ = expr.access
                extents, strides = tuple(shape[axis] for axis, _ in moves), tuple(stride for _, stride in moves)
                view = Strided(buffer, extents, strides, offset)
                is_small = self.specialised and REUSE * math.prod(view.shape) <= math.prod(shape)
                if is_small or _crossing_axes(view, dense_strides(extents)):
                    packed = self._once("packed", view, partial(self.store, view, in_order=True))
                    index = tuple(along(axis) for axis, _ in moves)
                    changed[expr] = expr.part_of(self.exprs.load(access(packed, index)))
            elif not isinstance(expr, Load) and not changed.keys().isdisjoint(expr.args):
                args = [changed.get(x, x) for x in expr.args]
                changed[expr] = self.exprs.intern(expr.with_args(args))
        return changed.get(value, value)

    def loop_order(self, source: Source, shape: Shape | None = None) -> list[int]:
        """The axes to loop over, outermost first: the order of the largest operand in memory."""
        shape = source.shape if shape is None else shape
        order = [axis for axis, extent in enumerate(shape) if extent != 1]
        if len(order) < 2 or 0 in shape:
            return order
        loads = walk([self.element(source, index_in_order(len(shape), order))])
        affines = [load.access.affine for load in loads if isinstance(load, Load)]
        complete = [affine for affine in affines if len(affine.strides) == len(order)]
        strides = [{axis: abs(affine.stride(i)) for i, axis in enumerate(order)} for affine in affines]
        if complete:
            leader = strides[affines.index(complete[0])]
            order.sort(key=lambda axis: -leader[axis])
        *_, outer, inner = order
        merge = all(stride[outer] == shape[inner] * stride[inner] for stride in strides)
        if self.specialised and shape[inner] <= TINY_AXIS and shape[outer] >= LONG_AXIS and not merge:
            order[-2:] = inner, outer  # a vector along so short an axis would be mostly empty
        return order


def _crossing_axes(view: Strided, strides: Shape) -> tuple[int, int] | None:
    """The contiguous axes of a view and of its copy, if they differ, and copying in squares pays."""
    if 1 not in view.strides or 1 not in strides or view.dtype.itemsize not in (4, 8):
        return None
    down, across = view.strides.index(1), strides.index(1)
    is_long = min(view.shape[down], view.shape[across], abs(view.strides[across])) >= SQUARE_SIDE
    return (down, across) if is_long and distinct_elements(view) >= TRANSPOSED_SIZE else None


def access(view: Strided, index: Index) -> Access:
    return Access(view.buffer, combination(view.offset, zip(index, view.strides)))


def index_in_order(ndim: int, order: Sequence[int]) -> Index:
    """The index of a loop that runs over the axes in `order`. The other axes have extent 1."""
    return tuple(along(order.index(axis)) if axis in order else Affine() for axis in range(ndim))


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    strides = dict(zip(order, dense_strides([shape[axis] for axis in order])))
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))
