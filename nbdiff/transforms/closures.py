"""Users' functions as solvers need them: a graph, and the values that it has captured."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from nbdiff.core.errors import TracingError
from nbdiff.core.graph import Graph, Var
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.transforms.control_flow.regions import call
from nbdiff.transforms.staging import FlatFunction, given, stage
from nbdiff.tuning import INTERNED_GRAPHS


@dataclass(frozen=True, eq=False)
class Closure:
    """The graph takes the arguments and then the parameters."""

    graph: Graph
    parameters: list[Tensor]

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return self.graph.replay([*arguments, *self.parameters])


def closures(functions: Sequence[FlatFunction], *examples: Tensor) -> list[Closure]:
    """Trace functions of arguments like the examples. They all get the same parameters."""
    staged = stage(functions, [x.spec.dense for x in examples], given(examples), pure=functions)
    if staged.written:
        raise TracingError("a function that is given to a solver cannot assign Variables or draw random numbers")
    # Eagerly, floats become parameters too, so that a sweep over one of them compiles once.
    lifted = [] if current().tracer else list(dict.fromkeys(x for graph in staged.graphs for x in _floats(graph)))
    parameters = [*staged.operands([]), *(Tensor(var.constant, var.spec) for var in lifted)]
    graphs = [Graph([*graph.inputs, *lifted], graph.outputs) for graph in staged.graphs]
    return [Closure(_first_like(_Keyed(_key(graph), graph)), parameters) for graph in graphs]


def closure(function: FlatFunction, *examples: Tensor) -> Closure:
    return closures([function], *examples)[0]


def _floats(graph: Graph) -> list[Var]:
    """Its constants, but for exponents, which choose the code of a power."""
    operands = (node.inputs[:1] if node.op is ops.power else node.inputs for node in graph.nodes)
    return [var for some in operands for var in some if var.constant is not None and var.spec.has_derivative]


def _key(value: object) -> Hashable:
    """Equal for graphs that have the same ops in the same order."""
    if type(value) is tuple:
        return tuple(map(_key, value))
    if not isinstance(value, Graph):
        return value
    numbers = {var: i for i, var in enumerate([*value.inputs, *(x for node in value.nodes for x in node.outputs)])}

    def name(var: Var) -> Hashable:
        return numbers[var] if var in numbers or var.constant is None else (var.spec, var.constant.tobytes())

    nodes = [(x.op, x.source, _key(tuple(x.params.items())), *map(name, x.inputs)) for x in value.nodes]
    return tuple(value.input_specs), tuple(nodes), tuple(map(name, value.outputs))


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    graph: Graph = field(compare=False)


@lru_cache(INTERNED_GRAPHS)
def _first_like(keyed: _Keyed) -> Graph:
    """An earlier twin brings along its derivatives and its compiled code."""
    return keyed.graph


def detached(x: Tensor) -> Tensor:
    """`stop_gradient`, after which a Python scalar is still weak."""
    return ops.weaken(ops.stop_gradient(x)) if x.spec.weak else ops.stop_gradient(x)


def compiled(solver: Callable[..., Tensor], f: Closure, *arguments: Tensor, **settings: Hashable) -> Tensor:
    """`solver(f, *arguments, **settings)` as one program, with no derivative. Here `f` gives its one result bare."""
    count = len(arguments)
    specs = [*(x.spec.dense for x in arguments), *f.graph.input_specs[len(f.graph.inputs) - len(f.parameters) :]]

    def run(*inputs: Tensor) -> list[Tensor]:
        return [solver(lambda *x: f.graph.replay([*x, *inputs[count:]])[0], *inputs[:count], **settings)]

    graph = f.graph.memo((solver, *specs, *settings.items()), lambda: trace(run, specs))
    return call(*map(detached, [*arguments, *f.parameters]), graph=graph)[0]
