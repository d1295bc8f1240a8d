"""A compiled program in the disk cache, under the graph that it came from, so that a later process runs no pass."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import NamedTuple

import numpy as np

from nbdiff.compiler.cpu import front_end
from nbdiff.compiler.cpu.routines import routine_address
from nbdiff.core.graph import Graph, Var
from nbdiff.core.spec import Spec
from nbdiff.runtime import native

_OUR_OPS = "nbdiff.kernels.", "nbdiff.transforms.control_flow."  # whose sources every key in the cache covers
_PLAIN = int, float, complex, str, NoneType, range, np.dtype, np.generic


class Image(NamedTuple):
    """All that it takes to run a program."""

    objects: tuple[bytes, ...]
    imports: Mapping[str, int]  # the addresses of kernels and of the products' routines
    shape_table: Sequence[int]
    places: Sequence[int]  # of each output among the arguments and results
    workspace: int
    work: int


class _Unnamed(Exception):
    """A graph holds something, such as a user's kernel, that no text describes in full."""


class _Text:
    def __init__(self) -> None:
        self._tokens: dict[object, int] = {}
        self._graphs: dict[Graph, str] = {}
        self._specs: dict[Spec, str] = {}

    def of_spec(self, spec: Spec) -> str:
        if spec not in self._specs:
            self._specs[spec] = f"{spec.dtype.str}{spec.shape}{spec.strides}{spec.weak}"
        return self._specs[spec]

    def of_parameter(self, value: object) -> str:
        if isinstance(value, tuple):
            return f"({','.join(map(self.of_parameter, value))})"
        if isinstance(value, Graph):
            if value in self._graphs:
                return self._graphs[value]
            text, self._graphs[value] = self.of_graph(value), f"graph {len(self._graphs)}"
            return f"{{{text}}}"
        if type(value) is object:  # all that counts is which others are the same
            return f"token {self._tokens.setdefault(value, len(self._tokens))}"
        if not isinstance(value, _PLAIN):
            raise _Unnamed
        return repr(value)

    def of_graph(self, graph: Graph) -> str:
        values = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs)]
        numbers = {var: str(i) for i, var in reversed(list(enumerate(values)))}

        def name(var: Var) -> str:
            return (
                numbers[var]
                if var in numbers or var.constant is None
                else self.of_spec(var.spec) + var.constant.tobytes().hex()
            )

        lines = [" ".join(map(self.of_spec, graph.input_specs))]
        for node in graph.nodes:
            if not (node.op.is_unique and type(node.op).__module__.startswith(_OUR_OPS)):
                raise _Unnamed
            params = self.of_parameter(tuple(node.params.items())) if node.params else ""
            lines.append(f"{node.op.name}{params} {' '.join(map(name, node.inputs))}")
        return "\n".join([*lines, " ".join(map(name, graph.outputs))])


def through_cache(graph: Graph, specs: Sequence[Spec], options: object, build: Callable[[], Image]) -> Image:
    text = _Text()
    try:
        key = "graph", text.of_graph(graph), list(map(text.of_spec, specs)), options
    except _Unnamed:
        return build()

    def build_to_store() -> bytes:
        image = build()
        kernels = {symbol: front_end.code_at(address) for symbol, address in image.imports.items()}
        return marshal.dumps(tuple(image._replace(imports=kernels)))  # type: ignore[arg-type]

    objects, kernels, *numbers = marshal.loads(native.cached(key, build_to_store))
    imports = {symbol: front_end.load(*code) if code else routine_address(symbol) for symbol, code in kernels.items()}
    return Image(objects, imports, *numbers)
