"""An arithmetic expression as one entry on the trail. Its partial derivatives come from the ops' own rules."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

from numba import types

from nbdiff.autodiff.derived import or_zeros, pull_back
from nbdiff.compiler.simplify import simplify
from nbdiff.core.graph import Graph, Var
from nbdiff.core.op import registry
from nbdiff.core.protocols import ElementwiseOp
from nbdiff.core.spec import FLOAT64, make_spec
from nbdiff.core.tensor import Tensor, literal
from nbdiff.core.tracer import trace
from nbdiff.kernels.powers import constant_power
from nbdiff.kernels.toolkit.rule_helpers import cast, filled
from nbdiff.njit import trail
from nbdiff.njit.generated import define, name_for, numbered, scalar_type, tuple_of
from nbdiff.njit.values import by_type, inlined, is_traced, native_only, writable

SCALAR = make_spec((), FLOAT64)
MAX_UNROLLED_POWER = 64  # Numba multiplies such a power out too


class Leaf(NamedTuple):
    position: int


class Number(NamedTuple):
    text: str  # as text, so that 2 and 2.0 are different keys


class Apply(NamedTuple):
    op: str
    spelling: Any  # how the user wrote it: an operator's format string, or the function
    args: tuple[Term, ...]


Term = Leaf | Number | Apply


def _leaves(term: Term) -> set[int]:
    if isinstance(term, Apply):
        return set().union(*map(_leaves, term.args))
    return {term.position} if isinstance(term, Leaf) else set()


def _as_written(term: Term, namespace: dict[str, Any]) -> str:
    if not isinstance(term, Apply):
        return f"x{term.position}" if isinstance(term, Leaf) else f"({term.text})"
    args = [_as_written(arg, namespace) for arg in term.args]
    if isinstance(term.spelling, str):
        return f"({term.spelling.format(*args)})"
    call = f"{name_for(term.spelling, namespace)}({', '.join(args)})"
    return f"{call}[()]" if term.op == "where" else call  # which makes a 0-d array of scalars


def _evaluate(term: Term, values: dict[Term, Tensor]) -> Tensor:
    if term in values:
        return values[term]
    if isinstance(term, Number):
        return literal(float(term.text))
    assert isinstance(term, Apply)
    args = [_evaluate(arg, values) for arg in term.args]
    if term.op == "power" and isinstance(exponent := term.args[1], Number) and float(exponent.text).is_integer():
        if abs(float(exponent.text)) <= MAX_UNROLLED_POWER:
            return constant_power(cast(args[0], FLOAT64), exponent=float(exponent.text))
    return reduce(registry[term.op], args) if term.op in ("maximum", "minimum") else registry[term.op](*args)


def _constant_parts(term: Term, traced: set[int]) -> list[Term]:
    """The largest parts that hold nothing traced. They are computed as the user wrote them, integers and all."""
    if not _leaves(term) & traced:
        return [] if isinstance(term, Number) else [term]
    args = term.args if isinstance(term, Apply) else ()
    return list(dict.fromkeys(part for arg in args for part in _constant_parts(arg, traced)))


@cache
def _derivatives(term: Term, inputs: tuple[Term, ...], count: int, order: int) -> Graph:
    """A graph from the inputs to the value, its gradient by the first `count` and, at second order, its Hessian."""
    needed = tuple(i < count for i in range(len(inputs)))

    def gradient(function: Any, values: Sequence[Tensor]) -> list[Tensor]:
        (value,), partials = pull_back(lambda x: [function(x)], values, needed, [filled(SCALAR, 1)])
        return [value, *or_zeros(partials, [SCALAR] * len(inputs), needed)]

    def first(values: Sequence[Tensor]) -> list[Tensor]:
        return gradient(lambda x: cast(_evaluate(term, dict(zip(inputs, x))), FLOAT64), values)

    def both(*values: Tensor) -> list[Tensor]:
        rows = (gradient(lambda x, i=i: first(x)[1 + i], values)[1:] for i in range(count * (order - 1)))
        return [*first(values), *itertools.chain(*rows)]

    return simplify(trace(both, [SCALAR] * len(inputs)), True)


def _statements(graph: Graph, given: Sequence[str], namespace: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Source that computes a scalar graph with the ops' Numba kernels, and the names of its outputs."""
    names = dict(zip(graph.inputs, given))
    lines: list[str] = []

    def name(var: Var, dtype: Any) -> str:
        if var.constant is not None:
            return name_for(var.constant.astype(dtype).item(), namespace)
        return names[var] if var.spec.dtype == dtype else f"{scalar_type(dtype)}({names[var]})"

    for node in graph.nodes:
        (out,), op = node.outputs, node.op
        if op.aliases or op.name == "astype":
            names[out] = name(node.inputs[0], out.spec.dtype)
            continue
        assert isinstance(op, ElementwiseOp)
        dtypes, _ = op.dtypes(*(var.spec for var in node.inputs), **node.params)
        names[out], arguments = f"v{len(lines)}", ", ".join(map(name, node.inputs, dtypes))
        lines.append(f"{names[out]} = {name_for(op.kernel, namespace)}({arguments})")
    return lines, [name(var, FLOAT64) for var in graph.outputs]


@inlined
def _broadcast(a: int, b: int) -> int:
    if a != b and a != 1 and b != 1:
        raise ValueError("operands could not be broadcast together")
    return b if a == 1 else a


def _loops(ranks: Sequence[int], body: list[str], result: str) -> list[str]:
    """Run the body for each element of the broadcast leaves. There, `x0` is the element of `a0`."""
    ndim, lines = max(ranks), [f"a{i} = x{i}" for i in range(len(ranks))]
    for axis in range(ndim):
        extents = [f"a{i}.shape[{axis - ndim + rank}]" for i, rank in enumerate(ranks) if axis >= ndim - rank]
        lines.append(f"n{axis} = " + reduce("broadcast({}, {})".format, extents))
    lines.append(f"out = np.empty({tuple_of(numbered('n', ndim))}, np.complex128)")
    lines += ["    " * axis + f"for i{axis} in range(n{axis}):" for axis in range(ndim)]
    reads = []
    for i, rank in enumerate(ranks):
        index = ", ".join(f"i{ndim - rank + axis} * (a{i}.shape[{axis}] != 1)" for axis in range(rank))
        reads.append(f"x{i} = a{i}[{index}]" if rank else f"x{i} = a{i}")
    store = f"out[{', '.join(numbered('i', ndim))}] = {result}"
    return [*lines, *("    " * ndim + line for line in (*reads, *body, store)), "return out"]


def _implementation(term: Term, kinds: Sequence[Any], order: int) -> Any:
    namespace: dict[str, Any] = {"writable": writable, "record": trail.RECORDERS[order], "broadcast": _broadcast}
    parameters = ["trail", *numbered("x", len(kinds))]
    ranks = [kind.ndim if isinstance(kind, types.Array) else 0 for kind in kinds]
    traced = [i for i, kind in enumerate(kinds) if is_traced(kind)]
    if not traced or all(isinstance(kind, types.List | types.BaseTuple) for kind in kinds):  # where `+` joins
        written = _as_written(term, namespace)
        return define(parameters, [f"return writable({written})" if any(ranks) else f"return {written}"], **namespace)
    constants = _constant_parts(term, set(traced))
    graph = _derivatives(term, (*map(Leaf, traced), *constants), len(traced), order)
    given = numbered("c", len(graph.inputs))
    values = [*(f"x{i}.real" for i in traced), *(f"np.float64({_as_written(part, namespace)})" for part in constants)]
    lines, (value, *partials) = _statements(graph, given, namespace)
    body = [f"{name} = {source}" for name, source in zip(given, values)] + lines
    result = f"record(trail, {value}, {tuple_of(f'x{i}' for i in traced)}, {tuple_of(partials)})"
    if not any(ranks):
        return define(parameters, [*body, f"return {result}"], **namespace)
    loops = native_only(define(parameters, _loops(ranks, body, result), **namespace))
    return define(parameters, [f"return loops({', '.join(parameters)})"], loops=loops)


@cache
def expression(term: Term, order: int) -> Any:
    """The function `(trail, *leaves)` that computes a term, for scalars and for broadcast arrays."""
    leaves = numbered("x", len(_leaves(term)))
    body = [f"return implementation(term, [{', '.join(leaves)}], order)"]
    choose = define(["trail", *leaves], body, implementation=_implementation, term=term, order=order)
    return by_type(choose, forceinline=True, boundscheck=False)
