"""An ODE as graphs, and the ODE that its derivatives satisfy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from nbdiff.autodiff.derived import or_zeros, push_forward
from nbdiff.core.graph import Graph
from nbdiff.core.masks import spread
from nbdiff.core.op import Mask, ops
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import trace
from nbdiff.implicit.krylov import linearised, matrix_of
from nbdiff.integrate.method import Field, Method, ShiftedSolver
from nbdiff.kernels.solvers import identity_for
from nbdiff.sparse.linearised import SparseJacobian


class Operands(NamedTuple):
    """Those of the op that solves a problem. `y0` and `atol` have a row for the solution and for each derivative."""

    y0: Tensor
    t0: Tensor
    times: Tensor  # at which the solution is wanted. The integration ends at the last.
    atol: Tensor
    limits: Tensor  # rtol, the first step or 0, the longest step, and the most steps
    parameters: Sequence[Tensor]  # first the tables of a sparse Jacobian, if there is one

    @staticmethod
    def of(flat: Sequence[Tensor]) -> Operands:
        return Operands(flat[0], flat[1], flat[2], flat[3], flat[4], flat[FIRST_PARAMETER:])

    def flat(self) -> list[Tensor]:
        return [self.y0, self.t0, self.times, self.atol, self.limits, *self.parameters]


FIRST_PARAMETER = Operands._fields.index("parameters")


def _dense_solver(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    factors = ops.lu_factor(matrix)
    return lambda right: ops.lu_solve(matrix, *factors, right.T, transposed=False).T


@dataclass(frozen=True)
class Problem:
    """`slope` maps `(t, rows, *parameters)` to rows. `base` is the user's function, of one row."""

    slope: Graph
    base: Graph
    method: Method
    eps: float
    is_sparse: bool
    varies: Mask | None = None  # if the solution is being differentiated, by which of the base's parameters

    def base_slope(self, t: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.base.replay([t, y, *parameters[: len(self.base.inputs) - 2]])[0]

    def slope_at(self, t: Tensor, rows: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.slope.replay([t, rows, *parameters])[0]

    def jacobian(self, t: Tensor, y: Tensor, parameters: Sequence[Tensor], adjoint: bool = False) -> ShiftedSolver:
        """That of the base at `y` or, for its `adjoint`, minus the transpose."""
        product = linearised(lambda y: self.base_slope(t, y, parameters), y)
        finite = lambda x: ops.where(ops.isfinite(x), -x if adjoint else x, 0)  # it only steers Newton's method
        if not self.is_sparse:
            matrix = finite(matrix_of(product, y))
            return lambda shift: _dense_solver(shift * identity_for(matrix) - (matrix.T if adjoint else matrix))
        tables = SparseJacobian(*parameters[: len(SparseJacobian._fields)])
        entries = finite(tables.entries(product, y))

        def shifted(shift: Tensor) -> Callable[[Tensor], Tensor]:
            solve = tables.shifted(shift, entries)
            return lambda right: solve(right.T, adjoint).T

        return shifted

    def field_of(self, given: Operands) -> Field:
        slope = lambda t, rows: [self.slope_at(t, rows, given.parameters)]
        return Field(
            slope, lambda t, rows: self.jacobian(t, rows[0], given.parameters), given.limits[0], [given.atol], self.eps
        )

    def differentiated_by(self, chosen: Mask) -> Problem:
        earlier = self.varies or (False,) * (len(self.base.inputs) - 2)
        return replace(self, varies=tuple(map(any, zip(earlier, chosen))))

    def with_tangents(self, given: Mask) -> Problem:
        """The problem with twice the rows. After the parameters, it takes the tangents of the `given` ones."""

        def run(t: Tensor, rows: Tensor, *values: Tensor) -> list[Tensor]:
            half, parameters, tangents = len(rows) // 2, values[: len(given)], spread(given, values[len(given) :])
            outs, found = push_forward(
                lambda x: self.slope.replay([t, *x]), [rows[:half], *parameters], [rows[half:], *tangents]
            )
            return [ops.concatenate(*outs, *or_zeros(found, self.slope.output_specs, [True]), axis=0)]

        t, rows, *specs = self.slope.input_specs
        doubled = make_spec((2 * rows.shape[0], rows.shape[1]), rows.dtype)
        wider = [t, doubled, *specs, *(x.dense for x in compress(specs, given))]
        return replace(
            self.differentiated_by(given), slope=self.slope.memo(("tangents", given), lambda: trace(run, wider))
        )
