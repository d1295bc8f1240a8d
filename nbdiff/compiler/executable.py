"""The compiler from end to end."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from nbdiff.compiler import lower_arrays, lower_indexing, lower_regions  # noqa: F401 (they register their rules)
from nbdiff.compiler.cpu.bands import form_bands, keep_scratch, work
from nbdiff.compiler.cpu.code import BlockCode
from nbdiff.compiler.cpu.describe import Description
from nbdiff.compiler.cpu.emit import write_program
from nbdiff.compiler.expr import Buffer, Expressions, Site
from nbdiff.compiler.lower import Block
from nbdiff.compiler.memory import Workspace
from nbdiff.compiler.simplify import simplify
from nbdiff.compiler.steps import Repeat, Step, Strided, all_steps
from nbdiff.core.graph import Graph
from nbdiff.core.op import Plan
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.tensor import Tensor, escaped
from nbdiff.core.tracer import trace
from nbdiff.runtime import entry, guard_bytes, native, pool
from nbdiff.tuning import GIL_WORK

GUARDED = bool(os.environ.get("NBDIFF_GUARD_BYTES"))
_SPARSE = 0  # the size of a buffer whose elements are not adjacent


class Refused(Exception):
    """An argument has another layout than the program was compiled for, or one to overwrite is shared or traced."""


class Schedule:
    """A graph as steps on buffers, for arguments of the given specs. Its first `updates` outputs overwrite as many.

    With `returns_inputs`, an output that is an input is not copied. With `timed`, there is one more argument.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Sequence[Spec],
        updates: int = 0,
        specialised: bool = True,
        returns_inputs: bool = False,
        timed: bool = False,
    ) -> None:
        self.graph = graph = simplify(graph, specialised)
        buffers = [Buffer(spec.dtype, spec.size if spec.contiguous else _SPARSE, not spec.shape) for spec in specs]
        views = [Strided(buffer, spec.shape, spec.strides) for buffer, spec in zip(buffers, specs)]
        if timed:
            buffers.append(Buffer(INT64, _SPARSE))
        self.buffers = buffers  # the arguments, and then the results
        self.results: list[Spec] = []
        self.places, outputs = list(range(updates)), list(graph.outputs[:updates])  # of each output among the buffers
        destinations = buffers[:updates]
        for var in graph.outputs[updates:]:
            if returns_inputs and var in graph.inputs and not var.spec.weak:
                self.places.append(graph.inputs.index(var))
                continue
            self.places.append(len(buffers))
            self.results.append(var.spec.dense)
            buffers.append(Buffer(var.spec.dtype, var.spec.size, not var.spec.shape))
            outputs.append(var)
            destinations.append(buffers[-1])

        exprs = Expressions()
        steps = Block(Graph(graph.inputs, outputs), specialised, exprs).lower(views, destinations, protected=True)
        self.steps = steps = form_bands(steps, specialised, exprs)
        keep_scratch(steps, set(buffers), specialised and not GUARDED)
        self.repeats = any(isinstance(step, Repeat) for step in all_steps(steps))
        self.workspace = Workspace(steps, set(buffers), registers=self.repeats and not GUARDED, guarded=GUARDED)


class Program:
    """A `Schedule` as native code.

    With `timed`, an extra argument of `2 * len(labels)` int64 counts each step's calls and nanoseconds. If
    `standalone`, it never calls into Python.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Sequence[Spec],
        *,
        updates: int = 0,
        specialised: bool = True,
        returns_inputs: bool = False,
        timed: bool = False,
        standalone: bool = False,
    ) -> None:
        native.require_numba()
        schedule = Schedule(graph, specs, updates, specialised, returns_inputs, timed)
        steps, workspace = schedule.steps, schedule.workspace
        self.results, self._places = schedule.results, schedule.places
        description = Description(steps, schedule.buffers, workspace, specialised, len(specs) if timed else None)
        imports = description.imports | _runtime_imports(standalone)
        self.library = _load(description.code, schedule.repeats, tuple(sorted(imports.items())))
        self.labels, self.workspace, self.sites = description.labels, workspace.size, list(description.sites)
        self._bind = partial(
            partial(guard_bytes.bind, temporaries=workspace.extents()) if GUARDED else entry.bind,
            self.library,
            shape_table=description.shape_table,
            arguments=[*specs, *[make_spec((2 * len(self.labels),), INT64)] * timed],
            results=self.results,
            workspace=workspace.size,
            releases_gil=sum(map(work, steps)) > GIL_WORK,
        )

    def function(
        self, returns: Sequence[int | None] | int, variables: int = 0, refusal: Callable[[], Exception] = escaped
    ) -> Callable[..., Any]:
        """The program as a function of Tensors, or of ndarrays laid out like them.

        It returns one output, or a tuple of them with None for gaps. Its first arguments are `variables` to update.
        """
        places = self._places
        picks = places[returns] if isinstance(returns, int) else [None if i is None else places[i] for i in returns]
        return self._bind(returns=picks, variables=variables, on_failure=partial(_fail, self.sites, refusal))


def _runtime_imports(standalone: bool) -> dict[str, int]:
    return {
        "poll": entry.address("do_nothing" if standalone else "poll"),
        "parallel": pool.address("parallel"),
        "clock_ns": entry.address("clock_ns"),
    }


@lru_cache(512)
def _load(code: BlockCode, has_iterations: bool, imports: tuple[tuple[str, int], ...]) -> native.Library:
    return native.library(
        (code, has_iterations), lambda: write_program(code, has_iterations), ["program"], dict(imports)
    )


def failure(sites: Sequence[Site], status: int, detail: int | None) -> Exception:
    """The exception for a program's status."""
    if status == entry.OUT_OF_MEMORY:
        return MemoryError("the history of a while_loop, which its gradient needs, does not fit in memory")
    make_error, source = sites[status - 1]
    error = make_error(detail)
    if source and error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (at {source})", *error.args[1:])
    return error


def _fail(sites: Sequence[Site], refusal: Callable[[], Exception], status: int, detail: int) -> NoReturn:
    raise refusal() if status == entry.BAD_ARGUMENT else failure(sites, status, detail)


def compile_plan(plan: Plan) -> Callable[..., Any]:
    """The eager kernel of one op."""
    op = plan.op
    graph = trace(lambda *operands: plan.unpack(op(*operands, **plan.params)), plan.specs)
    program = Program(graph, plan.specs, updates=int(plan.in_place), specialised=op.specialised)
    run = program.function(range(len(plan.results)) if op.multiple else 0)
    return (lambda *operands: Tensor(run(*operands).payload, plan.results[0])) if plan.in_place else run
