"""The compiler from end to end."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn

from nbdiff.compiler import lower_arrays, lower_regions  # noqa: F401 (they register their rules)
from nbdiff.compiler.bands import form_bands, keep_scratch, work
from nbdiff.compiler.describe import Description
from nbdiff.compiler.emit import write_program
from nbdiff.compiler.expr import Buffer, Expressions, Site
from nbdiff.compiler.gemm import gemm_address
from nbdiff.compiler.lower import Block
from nbdiff.compiler.memory import Workspace
from nbdiff.compiler.simplify import simplify
from nbdiff.compiler.steps import Band, Product, Repeat, View, all_steps
from nbdiff.core.graph import Graph
from nbdiff.core.op import Plan
from nbdiff.core.rules import TracedRule
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.tensor import escaped
from nbdiff.core.tracer import spread, trace
from nbdiff.runtime import entry, native, pool

GIL_WORK = 20_000  # a shorter program is over before another thread could use the interpreter
_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(time.perf_counter_ns)


class LayoutChanged(Exception):
    """An argument is traced, or has another layout than the program was compiled for."""


class Program:
    """A compiled graph. `run(*arguments)` takes Tensors of the given specs, or ndarrays laid out like them.

    `in_place` maps outputs to the arguments that they overwrite; `run` does not return those.
    `returns` picks what it does return among the others, as one value or a tuple with None for gaps.
    With `timed`, a last argument of `2 * len(labels)` int64 counts each step's calls and nanoseconds.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Sequence[Spec],
        returns: Sequence[int | None] | int,
        *,
        in_place: Mapping[int, int] = {},
        specialised: bool = True,
        hands_on: bool = False,
        timed: bool = False,
        mismatch: Callable[[], Exception] = escaped,
    ) -> None:
        graph = simplify(graph, specialised)
        arguments = [Buffer(spec.dtype, spec.size if spec.contiguous else 0, not spec.shape) for spec in specs]
        views = [View(buffer, spec.shape, spec.strides) for buffer, spec in zip(arguments, specs)]
        if timed:
            arguments.append(Buffer(INT64, 0))
        count, results, outputs, destinations, picks = len(arguments), [], [], [], {}
        for position, var in enumerate(graph.outputs):
            if hands_on and var in graph.inputs and not var.spec.weak:  # the very Tensor that came in
                picks[position] = graph.inputs.index(var)
                continue
            if position not in in_place:
                picks[position] = len(arguments)
                results.append(var.spec.dense)
                arguments.append(Buffer(var.spec.dtype, var.spec.size, not var.spec.shape))
            outputs.append(var)
            destinations.append(arguments[in_place.get(position, -1)])
        graph, exprs = Graph(graph.inputs, outputs), Expressions()

        steps = Block(graph, specialised, exprs).lower(views, destinations, protected=True)
        steps = form_bands(steps, specialised, exprs)
        keep_scratch(steps, set(arguments), specialised)
        everything = list(all_steps(steps))
        has_rounds = any(isinstance(step, Repeat) for step in everything)
        workspace = Workspace(steps, set(arguments), registers=has_rounds)
        description = Description(steps, arguments, workspace, specialised, count - 1 if timed else None)

        bands = [step for step in everything if isinstance(step, Band)]
        imports = description.imports | {
            "poll": entry.poll_address(),
            "clock_ns": ctypes.cast(_clock, ctypes.c_void_p).value,
        }
        if not specialised or any(band.chunks > 1 for band in bands):
            imports["parallel"] = pool.parallel_address()
        for dtype in {step.out.dtype for band in bands for step in band.steps if isinstance(step, Product)}:
            imports[f"gemm_{dtype}"] = gemm_address(dtype)
        self.library = _load(description.code, has_rounds, tuple(sorted(imports.items())))
        self.labels, self.workspace, self.sites = description.labels, workspace.size, list(description.sites)
        self.run = entry.bind(
            self.library,
            numbers=description.numbers,
            arguments=[*specs, *[make_spec((2 * len(self.labels),), INT64)] * timed],
            results=results,
            returns=picks.get(returns, in_place.get(returns))
            if isinstance(returns, int)
            else [picks.get(i) for i in returns],  # type: ignore[arg-type]
            workspace=workspace.size,
            releases_gil=sum(map(work, steps)) > GIL_WORK,
            on_failure=_raiser(self.sites, mismatch),
        )


@lru_cache(512)
def _load(code: tuple[Any, ...], has_rounds: bool, imports: tuple[tuple[str, int], ...]) -> Any:
    return native.library((code, has_rounds), lambda: write_program(code, has_rounds), ["program"], dict(imports))


def _raiser(sites: Sequence[Site], mismatch: Callable[[], Exception]) -> Callable[[int, int], NoReturn]:
    def fail(status: int, detail: int) -> NoReturn:
        if status == entry.BAD_ARGUMENT:
            raise mismatch()
        if status == entry.OUT_OF_MEMORY:
            raise MemoryError("the history of a while_loop, which its gradient needs, does not fit in memory")
        make_error, source = sites[status - 1]
        error = make_error(detail)
        if source and error.args and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} (at {source})", *error.args[1:])
        raise error

    return fail


def _without_sources(graph: Graph) -> Graph:
    """An eager kernel serves many lines, and its errors come with a traceback anyway."""
    for node in graph.nodes:
        node.source = None
    return graph


def compile_plan(plan: Plan) -> Callable[..., Any]:
    """The eager kernel of one op."""
    op = plan.op
    graph = trace(lambda *operands: plan.unpack(op(*operands, **plan.params)), plan.specs)
    returns = range(len(plan.results)) if op.multiple else 0
    in_place = {0: 0} if plan.in_place else {}
    return Program(_without_sources(graph), plan.specs, returns, in_place=in_place, specialised=op.specialised).run


def compile_rule(rule: TracedRule) -> Callable[..., Any]:
    returns = spread(rule.present, range(len(rule.graph.outputs)))
    specialised = any(node.op.specialised for node in rule.graph.nodes)
    return Program(_without_sources(rule.graph), rule.specs, returns, specialised=specialised, hands_on=True).run
