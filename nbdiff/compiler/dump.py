"""A graph, and the steps and buffers that it compiles to, as text for people."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from nbdiff.compiler.executable import Schedule
from nbdiff.compiler.expr import Buffer
from nbdiff.compiler.steps import (
    Band,
    Branch,
    History,
    KernelCall,
    Loop,
    Packing,
    Product,
    Repeat,
    Shared,
    Step,
    Transposition,
)
from nbdiff.core.graph import Graph, Var


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def graph_lines(graph: Graph) -> Iterator[str]:
    numbers = itertools.count()
    names: dict[Var, str] = defaultdict(lambda: f"v{next(numbers)}")

    def declared(variables: Iterable[Var]) -> str:
        return ", ".join(f"{names[var]}: {var.spec}" for var in variables)

    def used(variables: Iterable[Var]) -> list[str]:
        return [names[var] if var.constant is None else repr(var.constant.item()) for var in variables]

    yield f"given {declared(graph.inputs) or 'nothing'}"
    for node in graph.nodes:
        inner = {name: graphs for name, value in node.params.items() if (graphs := _graphs_in(value))}
        plain = [f"{name}={value}" for name, value in node.params.items() if name not in inner]
        yield f"{declared(node.outputs)} = {node.op.name}({', '.join([*used(node.inputs), *plain])})"
        for name, graphs in inner.items():
            for nested in graphs:
                yield from _indented([f"{name}:", *_indented(graph_lines(nested))])
    yield f"return {', '.join(used(graph.outputs))}"


def _graphs_in(parameter: object) -> list[Graph]:
    return [x for x in (parameter if isinstance(parameter, tuple) else [parameter]) if isinstance(x, Graph)]


class _Printer:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.scratch = schedule, dict[Buffer, int]()
        self.names = {buffer: f"b{i}" for i, buffer in enumerate(schedule.buffers)}

    def _listed(self, buffers: Iterable[Buffer]) -> str:
        storages = sorted({buffer.storage for buffer in buffers}, key=lambda buffer: buffer.number)
        return ", ".join(self.names.setdefault(buffer, f"b{len(self.names)}") for buffer in storages) or "nothing"

    def steps(self, block: Sequence[Step]) -> Iterator[str]:
        for step in block:
            if isinstance(step, Band):
                self.scratch |= step.scratch
                if step.chunks > 1:
                    yield f"in {step.chunks} chunks:"
                yield from _indented(self.steps(step.steps)) if step.chunks > 1 else self.steps(step.steps)
            elif isinstance(step, Branch):
                yield f"if {self._listed([step.flag.buffer])}:"
                yield from (*_indented(self.steps(step.then)), "else:", *_indented(self.steps(step.otherwise)))
            elif isinstance(step, Repeat):
                yield (
                    f"repeat {step.count} times:" if step.flag is None else f"repeat while {self._listed([step.flag])}:"
                )
                yield from _indented(self.steps([*step.test, *step.body]))
            else:
                yield f"{_title(step)}: {self._listed(step.reads)} -> {self._listed(step.writes)}"

    def buffers(self) -> Iterator[str]:
        given, workspace = self.schedule.buffers, self.schedule.workspace
        for buffer, name in self.names.items():
            if buffer in given:
                place = "argument" if given.index(buffer) < len(self.schedule.graph.inputs) else "result"
            elif buffer in self.scratch:
                place = f"scratch of {self.scratch[buffer]} elements for each chunk"
            else:
                place = f"workspace at byte {workspace.offsets[buffer]}" if buffer in workspace.offsets else "local"
            yield f"{name}: {buffer.dtype}[{buffer.size}], {place}"
        yield f"workspace: {workspace.size} bytes"


def _title(step: Step) -> str:
    if isinstance(step, Loop):
        return f"loop {list(step.shape)} of {', '.join(dict.fromkeys(step.labels)) or 'copies'}"
    if isinstance(step, Product):
        return "matmul {} x {} over {}".format(*step.extents)
    if isinstance(step, Packing):
        return "pack {} x {}".format(*step.right.shape)
    if isinstance(step, Transposition):
        return f"transpose {list(step.out.shape)}"
    if isinstance(step, KernelCall):
        return f"kernel {step.op.name}"
    assert isinstance(step, History)
    return "pop" if step.flag else "push"


def summary(step: Band | KernelCall) -> tuple[str, str]:
    """For a profile: the ops in a step, and the shapes that they run over."""
    if isinstance(step, KernelCall):
        shapes = [str(list(view.shape)) for view in step.inputs]
    else:
        shapes = list(dict.fromkeys(map(_shape, step.steps)))
    return "+".join(dict.fromkeys(step.labels)), " ".join(shapes)


def _shape(step: Shared) -> str:
    if isinstance(step, Product):
        return f"{list(step.left.shape)}@{list(step.right.shape)}"
    return str(
        list(
            step.shape if isinstance(step, Loop) else step.right.shape if isinstance(step, Packing) else step.out.shape
        )
    )


def dump(schedule: Schedule) -> str:
    printer = _Printer(schedule)
    parts = {"graph": graph_lines(schedule.graph), "steps": printer.steps(schedule.steps), "buffers": printer.buffers()}
    return "\n".join(line for title, lines in parts.items() for line in (title, *_indented(lines)))
