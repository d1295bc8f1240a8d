"""The ops that only move elements, as loops. The backward kernel is the same loops, read from right to left."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import NamedTuple

from nbdiff.core.op import Op, Params
from nbdiff.core.protocols import ConcatenateOp, GatherOp, ScatterOp, UpdateOp, WindowUpdateOp
from nbdiff.kernels.roll import Roll
from nbdiff.kernels.slicing import Window, WindowIndex
from nbdiff.kernels.toolkit.scalar import kernel
from nbdiff.kernels.views import Broadcast, Transpose
from nbdiff.njit.op_kernels.extents import Extents
from nbdiff.njit.op_kernels.source import Buffer, Expressions, Source, Value

IndexMap = Callable[[Expressions], Expressions]


class Move(NamedTuple):
    """For each index in `shape`: `result[target(index)] = operand[origin(index)]`, or `+=`."""

    operand: int
    shape: Expressions
    origin: IndexMap = list
    target: IndexMap = list
    adds: bool = False


class Moves(NamedTuple):
    shape: Expressions  # of the result
    moves: Sequence[Move]

    def forward(self, source: Source, operands: Sequence[Value]) -> Value:
        if any(operands[move.operand].dtype != operands[0].dtype for move in self.moves):
            raise TypeError("arrays of different dtypes cannot be joined without a cast")
        result = source.buffer(operands[0].dtype, self.shape)
        for move in self.moves:
            with source.loops(move.shape) as index:
                element = operands[move.operand].at(move.origin(index))
                source.line(f"{result.at(move.target(index))} {'+=' if move.adds else '='} {element}")
        return result.value

    def backward(self, source: Source, g: Value, gradients: Sequence[Buffer | None]) -> None:
        rest = source.buffer(g.dtype, self.shape)  # of the cotangent: what a later move has not claimed
        with source.loops(self.shape) as index:
            source.line(f"{rest.at(index)} = {g.at(index)}")
        for move in reversed(self.moves):
            with source.loops(move.shape, backwards=True) as index:
                element = rest.at(move.target(index))
                if gradient := gradients[move.operand]:
                    source.line(f"{gradient.at(move.origin(index))} += {element}")
                source.line("pass" if move.adds else f"{element} = 0")


@singledispatch
def moves_of(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    """Those of an op that gives its first operand another name."""
    return Moves(operands[0].shape, [Move(0, operands[0].shape)])


@moves_of.register(Transpose)
def _transpose(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    (x,), axes = operands, params["axes"]
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"axes {axes} don't match an array of {x.ndim} dimensions")
    return Moves([x.shape[k] for k in axes], [Move(0, x.shape, target=lambda index: [index[k] for k in axes])])


@moves_of.register(Broadcast)
def _broadcast(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    (x,), shape = operands, extents.spell_all(params["shape"])
    source.require_broadcasts(x, shape)
    return Moves(shape, [Move(0, shape, x.spread)])


@moves_of.register(Roll)
def _roll(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    (x,), axis, shift = operands, params["axis"], extents.spell(params["shift"])
    shifted: IndexMap = lambda index: _with(index, axis, f"({index[axis]} + {shift}) % {x.shape[axis]}")
    return Moves(x.shape, [Move(0, x.shape, target=shifted)])


def _with(items: Expressions, axis: int, item: str) -> list[str]:
    return [item if k == axis % len(items) else old for k, old in enumerate(items)]


@moves_of.register(ConcatenateOp)
def _concatenate(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    axis, first, moves, start = params["axis"], operands[0], [], "0"
    for k, x in enumerate(operands):
        source.require_shape(_with(x.shape, axis, ""), _with(first.shape, axis, ""), "the arrays cannot be joined")
        shifted: Callable[..., Expressions] = lambda index, start=start: _with(index, axis, f"{start} + {index[axis]}")
        moves.append(Move(k, x.shape, target=shifted))
        start = source.let(f"{start} + {x.shape[axis]}")
    return Moves(_with(first.shape, axis, start), moves)


def _window(source: Source, x: Value, window: WindowIndex, extents: Extents) -> tuple[Expressions, IndexMap]:
    """The shape of a window, and where in `x` its elements are."""
    positions = Window.positions(x.shape, index=window)
    if len(positions) != x.ndim:
        raise IndexError(f"the window has {len(positions)} axes, and the array {x.ndim}")
    spans = [entry for entry in window if not isinstance(entry, int)]
    bounds = [("0", "1") if span is None else extents.spell_all((span.start, span.stop, span.step)) for span in spans]
    shape = [source.let(f"len(range({', '.join(span)}))") for span in bounds]

    def place(index: Expressions) -> list[str]:
        return [
            extents.spell(p.offset) + ("" if p.axis is None else f" + {p.step} * {index[p.axis]}") for p in positions
        ]

    for p, n, first, last in zip(positions, x.shape, place(["0"] * len(shape)), place([f"({n} - 1)" for n in shape])):
        inside = f"0 <= {first} < {n} and 0 <= {last} < {n}"
        inside += "" if p.axis is None else f" or {shape[p.axis]} == 0"
        source.require([inside], "a window is out of bounds", IndexError)
    return shape, place


@kernel
def _wrapped(index: int, extent: int) -> int:
    if not -extent <= index < extent:
        raise IndexError("an index is out of bounds")
    return int(index) + extent * (index < 0)


def _picked(source: Source, table: Value, indices: Sequence[Value], axis: int) -> tuple[Expressions, IndexMap]:
    """The shape of `table[:, ..., :, *indices]`, and where in the table its elements are."""
    if not 0 <= axis <= table.ndim - len(indices) or any(x.dtype.kind not in "iu" for x in indices):
        raise IndexError("indices must be integers, and no more than the array has axes")
    picked = source.broadcast(*(x.shape for x in indices))
    end, wrapped = axis + len(picked), source.refer(_wrapped)

    def place(index: Expressions) -> list[str]:
        chosen = zip(indices, table.shape[axis:])
        looked_up = [f"np.intp({wrapped}({x.at(x.spread(index[axis:end]))}, {n}))" for x, n in chosen]
        return [*index[:axis], *looked_up, *index[end:]]

    return [*table.shape[:axis], *picked, *table.shape[axis + len(indices) :]], place


@moves_of.register(Window)
def _read_window(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    shape, place = _window(source, operands[0], params["index"], extents)
    return Moves(shape, [Move(0, shape, place)])


@moves_of.register(GatherOp)
def _gather(op: Op, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    shape, place = _picked(source, operands[0], operands[1:], params["axis"])
    return Moves(shape, [Move(0, shape, place)])


@moves_of.register(WindowUpdateOp)
@moves_of.register(ScatterOp)
def _update(op: UpdateOp, source: Source, operands: Sequence[Value], params: Params, extents: Extents) -> Moves:
    base, values, *indices = operands
    if isinstance(op, ScatterOp):
        shape, place = _picked(source, base, indices, params["axis"])
    else:
        shape, place = _window(source, base, params["index"], extents)
    source.require_broadcasts(values, shape)
    return Moves(base.shape, [Move(0, base.shape), Move(1, shape, values.spread, place, adds=not op.overwrites)])
