"""`cond`, `while_loop` and `scan`. While tracing they become native branches and loops; eagerly they are Python's."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from optree import PyTreeSpec

from nbdiff.core.aliasing import freeze
from nbdiff.core.errors import TracingError, name_of
from nbdiff.core.graph import Graph
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import BOOL, Spec, make_spec
from nbdiff.core.tensor import Tensor, TensorLike, operand, snapshot
from nbdiff.core.tracer import trace
from nbdiff.core.variable import Variable
from nbdiff.kernels.toolkit.rule_helpers import cast, check_fits, common_dtype, reshape
from nbdiff.ops.creation import asarray
from nbdiff.ops.shapes import stack
from nbdiff.transforms.control_flow import scan_op, while_op
from nbdiff.transforms.staging import Flattened, Staged, first_rows, given, stage
from nbdiff.transforms.structures import flatten, tree_map
from nbdiff.transforms.vmap import example_spec
from nbdiff.transforms.wrappers import Function, transform


def _tensors(tree: object) -> tuple[list[Tensor], PyTreeSpec]:
    leaves, structure = flatten(tree)
    return [operand(leaf) for leaf in leaves], structure


def _flag(value: object, role: str) -> Tensor:
    flag = operand(value)
    if flag.size != 1:
        raise TypeError(f"{role} must be a scalar, not an array of shape {flag.shape}")
    return cast(reshape(flag, ()), BOOL)


def _own(values: Sequence[Tensor]) -> list[Tensor]:
    return [ops.alias(x) for x in values]


def _agreed(first: Sequence[Spec], second: Sequence[Spec], role: str) -> list[Spec]:
    """The common specs of two lists that must match. A Python scalar takes on the other's dtype."""
    specs = [make_spec(a.shape, common_dtype(a, b)) for a, b in zip(first, second)]
    for a, b, spec in zip(first, second, specs):
        if a.shape != b.shape or any(x.dtype != spec.dtype and not x.weak for x in (a, b)):
            raise TypeError(f"{role} must have the same shapes and dtypes, but one is {a} and the other {b}")
    return specs


def _check_structure(first: PyTreeSpec, second: PyTreeSpec, role: str) -> None:
    if first != second:
        raise TypeError(f"{role} must have the same structure, but one is {first} and the other {second}")


def _retyped(graph: Graph, specs: Sequence[Spec]) -> Graph:
    """The graph with its leading outputs cast to the specs."""
    if all(var.spec is spec for var, spec in zip(graph.outputs, specs)):
        return graph

    def run(*inputs: Tensor) -> list[Tensor]:
        outs = graph.replay(inputs)
        return [cast(out, spec.dtype) for out, spec in zip(outs, specs)] + outs[len(specs) :]

    return trace(run, graph.input_specs)


def cond(pred: TensorLike, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Both must return the same shapes and dtypes."""
    flag = _flag(pred, "the predicate of cond")

    def branch(function: Function) -> Flattened:
        return Flattened(lambda: function(*tree_map(_operand_of_cond, operands)))

    first, second = branch(true_fun), branch(false_fun)
    if current().tracer is None:
        taken = first if flag else second
        outs = _own(taken())
        return taken.layout.unflatten(outs)
    staged, role = stage([first, second], []), "the results of cond's branches"
    _check_structure(first.layout, second.layout, role)
    on_true, on_false = ([var.spec for var in graph.outputs] for graph in staged.graphs)
    specs = _agreed(on_true, on_false, role)
    outs = ops.cond(flag, *staged.operands([]), branches=tuple(_retyped(graph, specs) for graph in staged.graphs))
    return first.layout.unflatten(staged.finish(outs))


def _operand_of_cond(leaf: object) -> Tensor:
    return leaf if isinstance(leaf, Variable) else _argument(operand(leaf), "cond")


def _argument(x: Tensor, of: str) -> Tensor:
    return freeze(snapshot(x), f"it is an operand of {of}; write to a copy")


def _carried(values: Sequence[Tensor]) -> list[Tensor]:
    """Handles that a loop's body may write to."""
    return [snapshot(x) if x.spec.weak else ops.alias(x) for x in values]


def _next_carry(old: Sequence[Tensor], structure: PyTreeSpec, new: object, of: str) -> list[Tensor]:
    values, layout = _tensors(new)
    _check_structure(structure, layout, f"the carry that goes into and out of {of}")
    specs = _agreed([x.spec for x in old], [x.spec for x in values], f"the carry that goes into and out of {of}")
    for x, spec in zip(old, specs):
        check_fits(x, spec.dtype)
    return [x if x.spec.weak and y.spec.weak else cast(x, spec.dtype) for x, y, spec in zip(values, old, specs)]


def _stage_loop(
    functions: Sequence[Function], carry: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[Staged, Graph, list[Tensor]]:
    """Trace a loop whose body is `functions[0]`. A Python scalar in the carry takes its dtype from the body."""
    specs = [x.spec.traced for x in carry]
    for _ in range(4 * len(specs) + 1):  # a carry widens at most to int, float, complex, and an array's dtype
        first = [*given(carry), *first_rows(sequences)]
        staged = stage(functions, [*specs, *map(example_spec, sequences)], first, pure=functions[1:])
        found = [var.spec for var in staged.graph.outputs[len(staged.written) :]][: len(specs)]
        if found == specs:
            break
        specs = found
    else:
        raise TracingError("the dtypes of a loop's carry change each time that its body is traced")
    initial = [cast(x, spec.dtype) for x, spec in zip(carry, specs)]
    if not any(spec.weak for spec in specs):
        return staged, staged.graph, initial
    for i, graph in enumerate(staged.graphs):  # between iterations, a carry that stays weak is an ordinary array
        staged.graphs[i] = _with_strong_inputs(graph, len(staged.written) + len(specs))
    carried = staged.graph.input_specs[: len(staged.written) + len(specs)]
    return staged, _retyped(staged.graph, carried), initial


def _with_strong_inputs(graph: Graph, count: int) -> Graph:
    def run(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(inputs, graph.input_specs)
        return graph.replay([ops.weaken(x) if spec.weak and not x.spec.weak else x for x, spec in pairs])

    return trace(run, [spec.dense if i < count else spec for i, spec in enumerate(graph.input_specs)])


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Replace the value with `body_fun(value)` for as long as `cond_fun(value)` holds. Shapes must stay the same."""
    carry, structure = _tensors(init_val)

    def test(*values: Tensor) -> list[Tensor]:
        return [_flag(cond_fun(structure.unflatten(_carried(values))), "the result of while_loop's condition")]

    def body(*values: Tensor) -> list[Tensor]:
        return _next_carry(values, structure, body_fun(structure.unflatten(_carried(values))), "while_loop's body")

    if current().tracer is None:
        while test(*carry)[0]:
            carry = body(*carry)
        return structure.unflatten(_own(carry))
    staged, graph, carry = _stage_loop([body, test], carry, [])
    if staged.writes[1]:
        raise TracingError("the condition of a while_loop cannot assign Variables or draw random numbers")
    condition = Graph(staged.graphs[1].inputs, staged.graphs[1].outputs[-1:])
    return structure.unflatten(staged.finish(while_op.while_loop(*staged.operands(carry), test=condition, body=graph)))


def _iterations(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = {x.shape[0] if x.ndim else -1 for x in sequences}
    if length is not None:
        lengths.add(operator.index(length))
    if len(lengths) != 1 or not 0 <= min(lengths) < 2**63:
        shapes = [x.shape for x in sequences]
        hint = ". A list is a tree of sequences, so make it an array." if () in shapes else ""
        raise ValueError(f"scan needs one length, but got length={length} and xs of shapes {shapes}{hint}")
    return lengths.pop()


def scan(f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Fold `f(carry, x) -> (carry, y)` over the first axis of `xs`. Returns the last carry and the stacked `y`."""
    (carry, structure), (sequences, xs_structure) = _tensors(init), _tensors(xs)
    count, carries = _iterations(sequences, length), len(carry)
    ys_structure: PyTreeSpec = None

    def body(*values: Tensor) -> list[Tensor]:
        nonlocal ys_structure
        state, row = values[:carries], [_argument(x, "scan") for x in values[carries:]]
        result = f(structure.unflatten(_carried(state)), xs_structure.unflatten(row))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"the function that scan folds, {name_of(f)}, must return a pair (carry, y)")
        ys, ys_structure = _tensors(result[1])
        return _next_carry(state, structure, result[0], "scan's function") + [snapshot(y) for y in ys]

    if current().tracer is None and count:
        iterations = []
        for i in reversed(range(count)) if reverse else range(count):
            outs = body(*carry, *(x[i] for x in sequences))
            carry = outs[:carries]
            iterations.append(outs[carries:])
        # The last iteration has the dtypes that a Python scalar in the carry settles on.
        stacked = [stack(ys[::-1] if reverse else ys, dtype=ys[-1].dtype) for ys in zip(*iterations)]
        return structure.unflatten(_own(carry)), ys_structure.unflatten(stacked)
    staged, graph, carry = _stage_loop([body], carry, sequences)
    counts = {"carries": len(staged.written) + carries, "scanned": len(sequences), "length": count}
    operands = staged.operands([*carry, *sequences])
    results = staged.finish(scan_op.scan(*operands, body=graph, **counts, reverse=bool(reverse)))
    return structure.unflatten(results[:carries]), ys_structure.unflatten(results[carries:])


@transform
def recompute_grad(f: Function) -> Function:
    """Save only the inputs of `f` for the backward pass, which runs `f` again with the same random draws.

    `f` is traced, so it cannot branch on values. Its assignments to Variables happen once.
    """

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if current().inspecting:  # so that each op keeps its line
            return f(*args, **kwargs)
        run = Flattened(lambda: f(*args, **kwargs), asarray)
        staged = stage([run], [])
        return run.layout.unflatten(staged.finish(ops.recompute(*staged.operands([]), graph=staged.graph)))

    return recomputed
