"""`custom_root` and `custom_linear_solve`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nbdiff.autodiff.linearity import first_nonlinear
from nbdiff.core.errors import GradientError, name_of
from nbdiff.core.graph import Graph
from nbdiff.core.op import ops
from nbdiff.core.protocols import KernelOp
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.implicit.foreign import solved
from nbdiff.implicit.krylov import solve_any
from nbdiff.implicit.layout import Layout
from nbdiff.implicit.ops import System, linear_solve, linearised_graph, root, transposed_graph
from nbdiff.kernels.on_demand.checks import required
from nbdiff.transforms.closures import Closure, closure, closures
from nbdiff.transforms.staging import FlatFunction
from nbdiff.transforms.wrappers import Function, as_function

Solver = Callable[[Closure, Tensor], Tensor]  # from a linear map and a right side
_REUSED_RESIDUAL = 1e-4  # relative; beyond this, a solver has not coped with the transposed system


def _nonlinear_op(graph: Graph) -> Any:
    return first_nonlinear(graph, (True, *[False] * (len(graph.inputs) - 1)))


def transposed_map(matvec: Closure) -> Closure:
    return Closure(transposed_graph(matvec.graph), matvec.parameters)


def _default_solve(matvec: Graph) -> Graph:
    run = lambda b, *parameters: [solve_any(lambda x: matvec.replay([x, *parameters])[0], b)]
    return trace(run, matvec.input_specs)


def solve_linear(matvec: Closure, b: Tensor, solve: Solver, transpose_solve: Solver | None) -> Tensor:
    """The differentiable solution of a system of vectors. `transpose_solve` is given the transposed map."""
    functions: list[FlatFunction] = [matvec, lambda b: [solve(matvec, b)]]
    if transpose_solve:
        functions.append(lambda b: [transpose_solve(transposed_map(matvec), b)])
    traced = closures(functions, b)
    (product, first, *given), parameters = (x.graph for x in traced), traced[0].parameters
    second = lambda: given[0] if given else _default_solve(transposed_graph(product))
    system = product.memo((first, *given), lambda: System(lambda: product, lambda: first, second))
    return linear_solve(b, *parameters, system=system)


def as_root(x: Tensor, f: Closure, solve: Solver | None = None, transpose_solve: Solver | None = None) -> Tensor:
    """A root of `f`, with its derivatives. The solvers get the Jacobian, or its transpose, as a linear map."""
    if current() is EAGER:
        return x
    if solve is None:
        residual, parameters = f.graph, f.parameters
        matvec = partial(linearised_graph, residual)
        solvers = lambda: _default_solve(matvec()), lambda: _default_solve(transposed_graph(matvec()))
        return root(x, *parameters, residual=residual, system=residual.memo(System, lambda: System(matvec, *solvers)))
    jacobian = lambda x: Closure(linearised_graph(f.graph), [x, *f.parameters])
    functions = [
        lambda b, x: f(x),
        lambda b, x: [solve(jacobian(x), b)],
        lambda b, x: [(transpose_solve or solve)(transposed_map(jacobian(x)), b)],
    ]
    traced = closures(functions, x, x)
    (wide, first, second), parameters = (x.graph for x in traced), traced[0].parameters
    residual = wide.memo("residual", lambda: Graph(wide.inputs[1:], wide.outputs))
    make = lambda: System(partial(linearised_graph, residual), lambda: first, lambda: second)
    return root(x, *parameters, residual=residual, system=residual.memo((first, second), make))


def _solver(solve: Function, layout: Layout) -> Solver:
    return lambda matvec, b: solved(solve, matvec, b, layout)


def _transposing(solve: Function, layout: Layout) -> Solver:
    """The solver of the transposed system, from one that is written for the Jacobian and may assume its form."""

    def transpose_solve(transposed: Closure, b: Tensor) -> Tensor:
        given = partial(solve, layout.on_trees(transposed_map(transposed)))
        try:
            inverse = closure(layout.on_vectors(given, ""), b)
            if not _nonlinear_op(inverse.graph):
                return transposed_map(inverse)(b)[0]
        except Exception:  # it is no array code
            pass
        x = solved(solve, transposed, b, layout)
        fits = abs(transposed(x)[0] - b).max() <= _REUSED_RESIDUAL * abs(b).max()
        message = "tangent_solve(g, y) does not solve the transposed system, which reverse mode passes as g"
        return required(x, fits, message, GradientError)

    return transpose_solve


def custom_root(f: Function, x0: Any, solve: Function, tangent_solve: Function | None = None) -> Any:
    """`solve(f, x0)`, which finds an `x` with `f(x) == 0`, differentiable by all that `f` captures.

    `f(x)` has the structure and shapes of `x`. `solve` is never differentiated, and may be any Python.
    `tangent_solve(g, y)` finds the `x` with `g(x) == y` for a linear `g`. By default, that is a dense solve or GMRES.
    """
    layout = Layout(x0)
    start = layout.flat(x0, "x0")
    residual = closure(layout.on_vectors(as_function(f), f"the result of {name_of(f)}"), start)
    solvers: Sequence[Solver] = (
        (_solver(tangent_solve, layout), _transposing(tangent_solve, layout)) if tangent_solve else ()
    )
    return layout.tree(as_root(solved(solve, residual, start, layout), residual, *solvers))


def linear_map(matvec: Function, b: Tensor, layout: Layout) -> Closure:
    """Trace a user's linear function. We must take their word for code that we cannot see into."""
    product = closure(layout.on_vectors(as_function(matvec), f"the result of {name_of(matvec)}"), b)
    if (op := _nonlinear_op(product.graph)) and not (isinstance(op, KernelOp) and op.foreign):
        raise ValueError(f"{name_of(matvec)} must be linear in its argument, but {op.name} makes it otherwise")
    return product


def plainly_transposed(solve: Function, layout: Layout) -> Solver:
    """Transposing a map of real and imaginary parts conjugates it too, and users' solvers expect that it does not."""

    def transpose_solve(adjoint: Closure, b: Tensor) -> Tensor:
        vecmat = closure(lambda x: [layout.conjugate(adjoint(layout.conjugate(x))[0])], b)
        return layout.conjugate(solved(solve, vecmat, layout.conjugate(b), layout))

    return transpose_solve


def custom_linear_solve(
    matvec: Function, b: Any, solve: Function, transpose_solve: Function | None = None, symmetric: bool = False
) -> Any:
    """`solve(matvec, b)`, which finds the `x` with `matvec(x) == b`, differentiable by `b` and by `matvec`.

    The solvers are never differentiated, and may be any Python. Reverse mode calls `transpose_solve(vecmat, b)` with
    the transposed map, or `solve` if the map is `symmetric`. With neither, it uses a dense solve or GMRES.
    """
    layout = Layout(b)
    right = layout.flat(b, "b")
    product = linear_map(matvec, right, layout)
    transposed = None
    if transpose_solve:
        transposed = plainly_transposed(transpose_solve, layout)
    elif symmetric:
        transposed = lambda _, b: layout.conjugate(solved(solve, product, layout.conjugate(b), layout))
    return layout.tree(ops.alias(solve_linear(product, right, _solver(solve, layout), transposed)))
