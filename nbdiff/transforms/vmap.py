"""Vectorising a function: trace it on one example, then replay its ops through their batching rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from numpy.exceptions import AxisError

from nbdiff.core.aliasing import freeze
from nbdiff.core.errors import TracingError, name_of
from nbdiff.core.graph import Graph, Node
from nbdiff.core.op import Mask, ops
from nbdiff.core.protocols import ElementwiseOp
from nbdiff.core.spec import Spec, make_spec
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.tracer import trace
from nbdiff.kernels.toolkit.rule_helpers import cast, move_axis, with_batch
from nbdiff.ops.arguments import one_axis, tensor
from nbdiff.transforms.staging import Flattened, Staged, first_rows, stage
from nbdiff.transforms.structures import flatten
from nbdiff.transforms.wrappers import transform


class _Batch(NamedTuple):
    """A value with one entry per example along its first axis."""

    tensor: Tensor


def example_spec(x: Tensor) -> Spec:
    return make_spec(x.shape[1:], x.dtype)


def _one_by_one(node: Node, size: int, batched: Mask, operands: Sequence[Tensor]) -> Any:
    """For an op without a batching rule, a native loop over the examples."""
    order = sorted(range(len(operands)), key=lambda i: not batched[i])

    def body(*inputs: Tensor) -> Sequence[Tensor]:
        given = [inputs[order.index(i)] for i in range(len(inputs))]
        result = node.op(*(ops.weaken(x) if var.spec.weak else x for x, var in zip(given, node.inputs)), **node.params)
        return result if node.op.multiple else [result]

    graph = trace(body, [example_spec(operands[i]) if batched[i] else operands[i].spec for i in order])
    results = ops.scan(
        *(operands[i] for i in order), body=graph, carries=0, scanned=sum(batched), length=size, reverse=False
    )
    return results if node.op.multiple else results[0]


def replay_batched(
    graph: Graph, size: int, batched: Sequence[bool], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Mask]:
    """The graph's outputs for a batch of inputs, and which of them differ between examples."""

    def apply(node: Node, values: list[Any]) -> Any:
        operands, mask = _unwrapped(values)
        if not any(mask):
            return node.op(*operands, **node.params)
        if isinstance(node.op, ElementwiseOp) and any(var.spec.weak for var in compress(node.inputs, mask)):
            # A batch of Python scalars is an ordinary array, which must not widen the other operands.
            dtypes, _ = node.op.dtypes(*(var.spec for var in node.inputs), **node.params)
            operands = [cast(x, dtype) for x, dtype in zip(operands, dtypes)]
        if (result := node.op.batch(size, mask, *operands, **node.params)) is NotImplemented:
            result = _one_by_one(node, size, mask, operands)
        return tuple(map(_Batch, result)) if node.op.multiple else _Batch(result)

    return _unwrapped(graph.replay([_Batch(x) if is_batched else x for x, is_batched in zip(inputs, batched)], apply))


def _unwrapped(values: Sequence[Any]) -> tuple[list[Tensor], Mask]:
    return [x.tensor if type(x) is _Batch else x for x in values], tuple(type(x) is _Batch for x in values)


def batched_graph(graph: Graph, size: int, batched: Mask) -> Graph:
    """The graph for a batch of some inputs. All its outputs are batched."""

    def run(*inputs: Tensor) -> list[Tensor]:
        return [with_batch(x, is_batched, size) for x, is_batched in zip(*replay_batched(graph, size, batched, inputs))]

    specs = [
        make_spec((size, *x.shape), x.dtype) if is_batched else x for x, is_batched in zip(graph.input_specs, batched)
    ]
    return graph.memo(("batched", size, batched), lambda: trace(run, specs))


def _axes_for(axes: Any, tree: Any, role: str) -> list[int | None]:
    """One axis for each leaf of a tree, from axes for a prefix of it."""
    given, prefix = flatten(axes, none_is_leaf=True)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"vmap's {role} does not fit the structure that it describes: {error}") from None
    return [axis for axis, subtree in zip(given, subtrees) for _ in flatten(subtree)[0]]


def _with_originals(axes: Any, rebuilt: Any, original: Any) -> Any:
    """An object that is not mapped must arrive as itself, even if it is a structure."""
    given, prefix = flatten(axes, none_is_leaf=True)
    parts = zip(given, prefix.flatten_up_to(rebuilt), prefix.flatten_up_to(original))
    return prefix.unflatten([new if axis is not None else old for axis, new, old in parts])


def _replayed(staged: Staged, size: int, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Mask]:
    """The results for all examples. Each draws under a key of its own, which is a word of the generator's stream."""
    operands, written, streams = staged.operands(inputs), staged.written, staged.outside.streams
    batched = [False] * len(written) + [True] * len(inputs) + [False] * len(staged.hidden)
    places = {id(x): len(written) + len(inputs) + i for i, x in enumerate(staged.hidden)}
    for counter, position in zip(written, operands):
        if counter in streams:
            key = places[id(streams[counter])]
            operands[key], batched[key] = ops.threefry(operands[key], position + ops.iota(size=size)), True
    outs, varies = replay_batched(staged.graph, size, batched, operands)
    # Any other Variable is the one that prints assign. What comes next waits for the prints of all examples.
    staged.finish([old + size if x in streams else new.sum() for x, old, new in zip(written, operands, outs)])
    return outs[len(written) :], varies[len(written) :]


@transform
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that maps `f` over an axis of its arguments, with batched kernels.

    `in_axes` and `out_axes` hold an axis or None, for all leaves or for parts of the structure.
    Keyword arguments are mapped over axis 0. Each example draws random numbers of its own.
    """
    return _mapped(f, tuple(in_axes) if isinstance(in_axes, list) else in_axes, out_axes, may_draw=True)


def map_vectors(f: Callable[..., Any], out_axes: int = 0) -> Callable[..., Any]:
    """`vmap` for a function that must be the same for all its vectors, as a product with a Jacobian is."""
    return _mapped(f, 0, out_axes, may_draw=False)


def _mapped(f: Callable[..., Any], in_axes: Any, out_axes: Any, may_draw: bool) -> Callable[..., Any]:
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments: Any = args, kwargs
        leaves, structure = flatten(arguments)
        axes = _axes_for((in_axes, 0), arguments, "in_axes")
        arrays = [(operand(leaf), axis) for leaf, axis in zip(leaves, axes) if axis is not None]
        if not all(x.ndim for x, _ in arrays):
            raise AxisError(
                f"vmap cannot map {name_of(f)} over a scalar. Give that argument None in in_axes or, if it is a list "
                "of numbers, make it an array."
            )
        inputs = [move_axis(x, one_axis(axis, x.ndim), 0) for x, axis in arrays]
        if len(sizes := {len(x) for x in inputs}) != 1:
            raise ValueError(
                f"vmap needs mapped axes of one size, but {name_of(f)} got sizes {[len(x) for x in inputs]}"
            )
        size = sizes.pop()

        def on_example(*given: Tensor) -> Any:
            remaining = (freeze(x, "it is an argument of vmap") for x in given)
            one: Any = structure.unflatten([x if axis is None else next(remaining) for x, axis in zip(leaves, axes)])
            one = _with_originals((in_axes, 0), one, arguments)
            return f(*one[0], **one[1])

        example = Flattened(on_example, tensor)
        staged = stage([example], [example_spec(x) for x in inputs], first_rows(inputs), can_assume=True)
        if any(x is not staged.outside.effects and x not in staged.outside.streams for x in staged.written):
            raise TracingError(
                f"{name_of(f)} assigns a Variable, which under vmap would happen once for all examples. Return the "
                "value instead, put a BatchNorm in eval mode, or use nd.nn.functional_call."
            )
        if staged.changes_state and not may_draw:
            raise TracingError("a function draws random numbers, so each of its Jacobian's products would get others")
        outs, varies = _replayed(staged, size, inputs)
        places = _axes_for(out_axes, example.layout.unflatten(outs), "out_axes")
        if any(compress(varies, (axis is None for axis in places))):
            raise ValueError(f"out_axes is None for a result of {name_of(f)} that differs between examples")
        for i, axis in enumerate(places):
            if axis is not None:
                outs[i] = with_batch(outs[i], varies[i], size)
                outs[i] = move_axis(outs[i], 0, one_axis(axis, outs[i].ndim))
        return example.layout.unflatten([ops.alias(out) for out in outs])

    return mapped
