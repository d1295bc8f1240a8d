"""How branches and loops become steps with blocks inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress

from nbdiff.compiler.expr import Buffer
from nbdiff.compiler.lower import Block, Lazy, Source, lowering
from nbdiff.compiler.steps import Branch, History, MovingRow, Region, Repeat, Step, Strided
from nbdiff.core.graph import Graph, Node
from nbdiff.core.parts import updated_operand
from nbdiff.core.protocols import CondOp, GatherOp, RegionOp, ScanOp, WhileOp, WhileVjpOp
from nbdiff.core.spec import BOOL
from nbdiff.tuning import SMALL_ARRAY_BYTES


def _shared(block: Block, sources: Sequence[Source]) -> list[Source]:
    """Values that an inner block can read. Constants stay constants."""
    return [x if isinstance(x, Lazy) and not x.inputs and not x.cost else block.in_memory(x) for x in sources]


def _invariant(block: Block, sources: Sequence[Source], body: Graph) -> list[Source]:
    """A loop's constants, which are its body's last inputs. A table must not be built in each iteration."""
    tables = {var for node in body.nodes if isinstance(node.op, GatherOp | RegionOp) for var in node.inputs}
    is_table = [var in tables and var.spec.nbytes > SMALL_ARRAY_BYTES for var in body.inputs]
    pairs = zip(sources, is_table[len(is_table) - len(sources) :])
    return _shared(block, [block.in_memory(x) if looked_up else x for x, looked_up in pairs])


def _buffers(sources: Sequence[Source]) -> list[Buffer]:
    return [source.buffer for source in sources if isinstance(source, Strided)]


def _inner(block: Block, graph: Graph, inputs: Sequence[Source], outputs: Sequence[Strided]) -> list[Step]:
    return Block(graph, True, block.exprs).lower(inputs, _buffers(outputs))


def _fresh(block: Block, sources: Sequence[Source]) -> list[Strided]:
    return [block.allocate(source.shape, source.dtype) for source in sources]


def _add(block: Block, step: Region, carried: Sequence[Strided], initial: Sequence[Source]) -> None:
    for view, source in zip(carried, initial, strict=True):
        if view.buffer.size:
            step.starts_from[view.buffer] = block.dense(source).buffer
    block.steps.append(step)


@lowering.register(CondOp)
def _cond(
    op: CondOp, block: Block, node: Node, predicate: Source, *operands: Source, branches: tuple[Graph, Graph]
) -> list[Strided]:
    flag, inputs = block.in_memory(predicate), _shared(block, operands)
    outputs = block.allocate_for(node.outputs)
    updated = {}  # a result that is a large operand with some writes starts as that, and is then written in place
    for result, view in enumerate(outputs):
        position = updated_operand(node, result)
        if (
            position is not None
            and position - 1 not in updated
            and node.outputs[result].spec.nbytes > SMALL_ARRAY_BYTES
        ):
            updated[position - 1] = view
    reads = {flag.buffer, *_buffers([x for i, x in enumerate(inputs) if i not in updated])}
    inner = [updated.get(i, x) for i, x in enumerate(inputs)]
    then, otherwise = (_inner(block, graph, inner, outputs) for graph in branches)
    step = Branch(reads, _buffers(outputs), flag, then, otherwise)
    _add(block, step, list(updated.values()), [inputs[i] for i in updated])
    return outputs


@lowering.register(ScanOp)
def _scan(
    op: ScanOp,
    block: Block,
    node: Node,
    *operands: Source,
    body: Graph,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Strided]:
    sequences = [block.in_memory(x) for x in operands[carries : carries + scanned]]
    constants, state = _invariant(block, operands[carries + scanned :], body), _fresh(block, operands[:carries])
    stacked = block.allocate_for(node.outputs[carries:])
    rows = []

    def row_of(view: Strided) -> Strided:
        buffer, stride = Buffer(view.dtype, math.prod(view.shape[1:])), view.strides[0]
        first, stride = (stride * (length - 1), -stride) if reverse else (0, stride)
        rows.append(MovingRow(buffer, view.buffer, view.offset + first, stride))
        return Strided(buffer, view.shape[1:], view.strides[1:])

    inputs, outputs = [*state, *map(row_of, sequences), *constants], [*state, *map(row_of, stacked)]
    steps = _inner(block, body, inputs, outputs)
    step = Repeat(set(_buffers([*sequences, *constants])), _buffers([*state, *stacked]), steps, length, rows)
    _add(block, step, state, operands[:carries])
    return [*state, *stacked]


def _while_step(
    block: Block,
    test: Graph,
    body: Graph,
    state: Sequence[Strided],
    constants: Sequence[Source],
    extras: Sequence[Strided] = (),
) -> Repeat:
    """`extras` take any further results of the body."""
    flag, inputs = block.allocate((), BOOL), [*state, *constants]
    testing, steps = _inner(block, test, inputs, [flag]), _inner(block, body, inputs, [*state, *extras])
    return Repeat(set(_buffers(constants)), _buffers([*state, *extras, flag]), steps, test=testing, flag=flag.buffer)


@lowering.register(WhileOp)
def _while(op: WhileOp, block: Block, node: Node, *operands: Source, test: Graph, body: Graph) -> list[Strided]:
    initial = operands[: len(node.outputs)]
    state = _fresh(block, initial)
    _add(
        block, _while_step(block, test, body, state, _invariant(block, operands[len(initial) :], body)), state, initial
    )
    return state


@lowering.register(WhileVjpOp)
def _while_vjp(
    op: WhileVjpOp, block: Block, node: Node, *operands: Source, test: Graph, step: Graph, back: Graph, **_: object
) -> list[Strided]:
    """Run the loop again, pushing what `back` reads of each iteration. Then pop the iterations and run that on each."""
    count = len(step.inputs)
    carries = len(step.outputs) - (len(back.inputs) - count - len(back.outputs))
    state, constants = _fresh(block, operands[:carries]), _invariant(block, operands[carries:count], step)
    cotangents = list(operands[count:])
    cotangents += [block.filled(var.spec.shape, 0, var.spec.dtype) for var in node.outputs[len(cotangents) :]]
    totals, flag = _fresh(block, cotangents), block.allocate((), BOOL).buffer
    parts, is_read = block.allocate_for(step.outputs[carries:]), [var in back.used for var in back.inputs[:carries]]
    earlier, earlier_parts = _fresh(block, state), _fresh(block, parts)

    forward = _while_step(block, test, step, state, constants, parts)
    forward.body.insert(0, History(before := object(), _buffers(list(compress(state, is_read)))))
    pops: list[Step] = [History(before, _buffers(list(compress(earlier, is_read))), flag)]
    if parts:
        forward.body.append(History(after := object(), _buffers(parts)))
        pops.append(History(after, _buffers(earlier_parts), flag))
    _add(block, forward, state, operands[:carries])
    steps = _inner(block, back, [*earlier, *constants, *totals, *earlier_parts], totals)
    reads, writes = {forward.outputs[-1], *_buffers(constants)}, [*_buffers([*totals, *earlier, *earlier_parts]), flag]
    _add(block, Repeat(reads, writes, steps, test=pops, flag=flag), totals, cotangents)
    return totals
