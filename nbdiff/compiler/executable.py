"""The compiler from end to end."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from nbdiff.compiler import lower_arrays, lower_indexing, lower_maps, lower_regions  # noqa: F401 (they register rules)
from nbdiff.compiler.cpu.bands import form_bands, keep_scratch, work
from nbdiff.compiler.cpu.code import BlockCode
from nbdiff.compiler.cpu.describe import Description
from nbdiff.compiler.cpu.emit import program_objects
from nbdiff.compiler.expr import Buffer, Expressions, Site
from nbdiff.compiler.lower import Block
from nbdiff.compiler.memory import Workspace
from nbdiff.compiler.simplify import simplify
from nbdiff.compiler.steps import Band, KernelCall, Repeat, Strided, all_steps
from nbdiff.compiler.stored import Image, through_cache
from nbdiff.core.graph import Graph
from nbdiff.core.lazy import cached_property
from nbdiff.core.spec import INT64, Spec, make_spec
from nbdiff.core.tensor import escaped
from nbdiff.runtime import entry, guard_bytes, native, pool
from nbdiff.runtime.waiting import compiling
from nbdiff.tuning import GIL_WORK, QUICK_GLUE_WORK, STORED_NODES

GUARDED = bool(os.environ.get("NBDIFF_GUARD_BYTES"))
_NO_SIZE = 0  # no loop has this size, so no pass takes the buffer for one that a loop covers whole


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
        buffers = [Buffer(spec.dtype, spec.size if spec.contiguous else _NO_SIZE, not spec.shape) for spec in specs]
        views = [Strided(buffer, spec.shape, spec.strides) for buffer, spec in zip(buffers, specs)]
        if timed:
            buffers.append(Buffer(INT64, _NO_SIZE))
        self.buffers = buffers  # the arguments, and then the results
        self.places, outputs = list(range(updates)), list(graph.outputs[:updates])  # of each output among the buffers
        destinations = buffers[:updates]
        for var in graph.outputs[updates:]:
            if returns_inputs and var in graph.inputs and not var.spec.weak:
                self.places.append(graph.inputs.index(var))
                continue
            self.places.append(len(buffers))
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

    With `timed`, an extra argument of `2 * len(timed_steps)` int64 counts each step's calls and nanoseconds. If
    `standalone`, it never calls into Python. If `loose`, its loops serve other extents too.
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
        loose: bool = False,
    ) -> None:
        native.require_numba()
        self._schedule = partial(Schedule, graph, specs, updates, specialised, returns_inputs, timed)
        self._options = specialised, len(specs) if timed else None, loose
        self._arguments, self._entry = list(specs), entry.bind
        self.timed_steps: Sequence[Band | KernelCall] = ()
        if specialised and not (timed or GUARDED) and len(graph.nodes) >= STORED_NODES:
            with compiling("a function"):
                self.image = through_cache(graph, specs, (updates, returns_inputs, loose), self._build)
        else:
            self.image = self._build()
        self.library = _linked(self.image, standalone)
        self.results = [graph.outputs[i].spec.dense for i, place in enumerate(self.image.places) if place >= len(specs)]

    def _describe(self) -> tuple[Schedule, Description]:
        schedule = self._schedule()
        return schedule, Description(schedule.steps, schedule.buffers, schedule.workspace, *self._options)

    def _build(self) -> Image:
        schedule, description = self._describe()
        self.schedule, self.code = schedule, description.code
        self.sites, self.timed_steps = list(description.sites), description.timed
        if self._options[1] is not None:
            self._arguments.append(make_spec((2 * len(self.timed_steps),), INT64))
        if GUARDED:
            self._entry = partial(guard_bytes.bind, temporaries=schedule.workspace.extents())
        total = sum(map(work, schedule.steps))
        objects = _objects(self.code, schedule.repeats, total >= QUICK_GLUE_WORK * len(schedule.steps))
        numbers = description.shape_table, schedule.places, schedule.workspace.size, total
        return Image(objects, description.imports, *numbers)

    @cached_property
    def sites(self) -> Sequence[Site]:
        """The cache does not hold them, so a program from there runs the passes when it first fails."""
        return list(self._describe()[1].sites)

    def resized(
        self, specs: Sequence[Spec], results: Sequence[Spec], shape_table: Sequence[int], workspace: int, work: int
    ) -> Program:
        """A generic program, for other extents."""
        image, twin = self.image, object.__new__(Program)  # `copy.copy` would take a tenth of a new shape's time
        vars(twin).update(vars(self), _arguments=list(specs), results=list(results))
        twin.image = Image(image.objects, image.imports, shape_table, image.places, workspace, work)
        return twin

    def function(
        self, returns: Sequence[int | None] | int, variables: int = 0, refusal: Callable[[], Exception] = escaped
    ) -> Callable[..., Any]:
        """The program as a function of Tensors, or of ndarrays laid out like them.

        It returns one output, or a tuple of them with None for gaps. Its first arguments are `variables` to update.
        """
        image, places = self.image, self.image.places
        sites = (lambda known=self.sites: known) if "sites" in vars(self) else lambda: self.sites  # spares the graph
        return self._entry(
            self.library,
            shape_table=image.shape_table,
            arguments=self._arguments,
            results=self.results,
            workspace=image.workspace,
            releases_gil=image.work > GIL_WORK,
            returns=places[returns]
            if isinstance(returns, int)
            else [None if i is None else places[i] for i in returns],
            variables=variables,
            on_failure=partial(_fail, sites, refusal),
        )


@lru_cache(512)
def _objects(code: BlockCode, has_iterations: bool, is_heavy: bool) -> tuple[bytes, ...]:
    return tuple(program_objects(code, has_iterations, is_heavy))


def _linked(image: Image, standalone: bool) -> native.Library:
    runtime = {
        "poll": entry.address("do_nothing" if standalone else "poll"),
        "parallel": pool.address("parallel"),
        "clock_ns": entry.address("clock_ns"),
    }
    return _link(image.objects, (*image.imports.items(), *runtime.items()))


@lru_cache(512)
def _link(objects: tuple[bytes, ...], imports: tuple[tuple[str, int], ...]) -> native.Library:
    return native.link(objects, ["program"], dict(imports))


def failure(sites: Sequence[Site], status: int, detail: int | None) -> Exception:
    """The exception for a program's status."""
    if status == entry.OUT_OF_MEMORY:
        return MemoryError("the history of a while_loop, which its gradient needs, does not fit in memory")
    make_error, source = sites[status - 1]
    error = make_error(detail)
    if source and error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (at {source})", *error.args[1:])
    return error


def _fail(sites: Callable[[], Sequence[Site]], refusal: Callable[[], Exception], status: int, detail: int) -> NoReturn:
    raise refusal() if status == entry.BAD_ARGUMENT else failure(sites(), status, detail)
