"""`solve_ivp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import integrate

from nbdiff.core.errors import name_of
from nbdiff.core.graph import Graph
from nbdiff.core.op import ops
from nbdiff.core.spec import FLOAT64, make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.core.tracer import trace
from nbdiff.implicit.layout import Layout, with_arrays
from nbdiff.integrate.events import Event, first_event
from nbdiff.integrate.explicit import Dop853, Explicit
from nbdiff.integrate.method import Method
from nbdiff.integrate.ops import solve
from nbdiff.integrate.problem import Operands, Problem
from nbdiff.integrate.radau import Radau
from nbdiff.kernels.on_demand.checks import required
from nbdiff.ops.creation import asarray
from nbdiff.ops.shapes import stack
from nbdiff.sparse.derivatives import given_pattern
from nbdiff.sparse.linearised import SparseJacobian, with_diagonal, worthwhile_pattern
from nbdiff.transforms.closures import Closure, closures
from nbdiff.transforms.structures import tree_map
from nbdiff.transforms.wrappers import Function, as_function

_STIFF = Radau()
_METHODS: dict[str, Method] = {
    "RK23": Explicit(integrate.RK23),
    "RK45": Explicit(integrate.RK45),
    "DOP853": Dop853(integrate.DOP853),
    **dict.fromkeys(["Radau", "BDF", "LSODA"], _STIFF),
}


@dataclass(frozen=True, eq=False)
class OdeResult:
    """`y` has the structure of `y0`, and time as its last axis. `status` is 1 if an event has ended the integration.

    For each event, `t_events` and `y_events` have an array of length 1, which holds NaN unless it was that event.
    """

    t: Tensor
    y: Any
    t_events: list[Tensor] | None
    y_events: list[Any] | None
    status: Tensor
    success = True  # anything else raises
    __hash__ = None  # type: ignore[assignment]


def _times(t_span: Sequence[TensorLike], t_eval: TensorLike | None) -> tuple[Tensor, Tensor, Tensor]:
    if (span := asarray(t_span, FLOAT64)).shape != (2,):
        raise ValueError(f"t_span must be two numbers, not of shape {span.shape}")
    times = span if t_eval is None else asarray(t_eval, FLOAT64)
    if times.ndim != 1 or not times.size:
        raise ValueError(f"t_eval must be a vector with some times, not of shape {times.shape}")
    ordered = ops.concatenate(span[:1], times, span[1:], axis=0) * ops.where(span[1] < span[0], -1.0, 1.0)
    is_ordered = (ordered[1:] >= ordered[:-1]).all() & ops.isfinite(span[0])
    return span[0], span[1], required(times, is_ordered, "t_eval must run in order within t_span, from a finite start")


def _tolerances(atol: Any, layout: Layout) -> Tensor:
    """One for each element of the vector. A complex element's holds for both parts."""
    atol, specs = with_arrays(atol), layout.specs
    leaves = [atol] * len(specs) if isinstance(atol, Tensor) else layout.structure.flatten_up_to(atol)
    both = [x * (1 + 1j) if spec.is_complex else x for x, spec in zip(leaves, specs)]
    return layout.flat(layout.structure.unflatten(both), "atol", broadcasts=True)


def _sparse_tables(f: Closure, jac_sparsity: Any, size: int) -> Sequence[Tensor]:
    if jac_sparsity is None:
        pattern = worthwhile_pattern(f, 1)
    elif (pattern := given_pattern(jac_sparsity)).shape == (size, size):
        pattern = with_diagonal(pattern.with_entries(np.ones(len(pattern), bool)))
    else:
        raise ValueError(f"jac_sparsity must have the shape {(size, size)}, not {pattern.shape}")
    return () if pattern is None else SparseJacobian.of(pattern)


def _also_taking(graph: Graph, tables: Sequence[Tensor]) -> Graph:
    """The graph with the tables as its first parameters."""
    specs, count = [*graph.input_specs[:2], *(x.spec for x in tables), *graph.input_specs[2:]], len(tables)
    return graph.memo(tuple(specs), lambda: trace(lambda t, y, *rest: graph.replay([t, y, *rest[count:]]), specs))


def _on_rows(base: Graph) -> Graph:
    t, y, *others = base.input_specs
    run = lambda t, rows, *parameters: [base.replay([t, rows[0], *parameters])[0][None]]
    return base.memo("rows", lambda: trace(run, [t, make_spec((1, y.size), y.dtype), *others]))


def solve_ivp(
    f: Function,
    t_span: Sequence[TensorLike],
    y0: Any,
    method: str = "RK45",
    t_eval: TensorLike | None = None,
    *,
    events: Function | Sequence[Function] | None = None,
    args: Sequence[Any] | None = (),
    rtol: TensorLike = 1e-3,
    atol: Any = 1e-6,
    max_steps: int = 1_000_000,
    first_step: float | None = None,
    max_step: float = np.inf,
    jac: Any = None,
    jac_sparsity: Any = None,
) -> OdeResult:
    """Solve `dy/dt = f(t, y, *args)` from `y0`, with the meanings of `scipy.integrate.solve_ivp`.

    The methods are RK23, RK45, DOP853, and for stiff problems Radau, which BDF and LSODA also name. Without `t_eval`,
    the result is at the two ends. Times after a terminal event become that of the event. `jac` is not needed,
    and has no effect.
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {list(_METHODS)}, not {method!r}")
    if not isinstance(args := () if args is None else args, tuple | list):
        raise TypeError("args must be a tuple. For one argument, write args=(value,).")
    layout, (t0, t1, times) = Layout(y0 := with_arrays(y0), FLOAT64), _times(t_span, t_eval)
    start, watched = layout.flat(y0, "y0"), [events] if callable(events) else list(events or ())

    def slope(t: Tensor, y: Tensor) -> list[Tensor]:
        return [layout.flat(as_function(f)(t, layout.tree(y), *args), f"the result of {name_of(f)}", broadcasts=True)]

    def scalar(event: Function) -> Function:
        return lambda t, y: [asarray(as_function(event)(t, layout.tree(y), *args), FLOAT64).reshape(())]

    traced = closures([slope, *map(scalar, watched)], t0, start)
    tables = _sparse_tables(traced[0], jac_sparsity, layout.size) if _METHODS[method] is _STIFF else ()
    base, *graphs = (_also_taking(x.graph, tables) for x in traced)
    problem = Problem(_on_rows(base), base, _METHODS[method], layout.eps, bool(tables))

    atol = _tolerances(atol, layout)
    limits = stack([asarray(x, FLOAT64) for x in (rtol, first_step or 0, max_step, max_steps)])
    is_valid = (atol >= 0).all() & (limits >= 0).all() & (limits[2:] > 0).all()
    limits = required(limits, is_valid, "tolerances must not be negative, and limits on the steps must be positive")
    limits[0] = ops.maximum(limits[0], 100 * layout.eps)
    given = Operands(start[None], t0, times, atol[None], limits, [*tables, *traced[0].parameters])
    if not watched:
        (ys,) = solve(*given.flat(), problem=problem)
        return OdeResult(times, layout.tree(ys[:, 0].T), None, None, asarray(0))

    end, which = first_event(problem, tuple(map(Event.of, watched, graphs)), given._replace(times=t1[None]))
    times = ops.where((times - end) * ops.sign(t1 - t0) > 0, end, times)
    (ys,) = solve(*given._replace(times=ops.concatenate(times, end[None], axis=0)).flat(), problem=problem)
    y, last = layout.tree(ys[:-1, 0].T), layout.tree(ys[-1, 0])
    if_it_was = lambda i, tree: tree_map(lambda x: ops.where(which == i, x, np.nan)[None], tree)
    t_events, y_events = ([if_it_was(i, x) for i in range(len(watched))] for x in (end, last))
    return OdeResult(times, y, t_events, y_events, (which >= 0).astype(int))
