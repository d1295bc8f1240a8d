"""The Radau IIA method of order 5, after Hairer and Wanner, "Solving Ordinary Differential Equations II", IV.8.

A step is the cubic that satisfies the ODE at three points. Newton's method finds its values there, in a basis in which
the system falls apart into a real one and a complex one.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.implicit.krylov import State
from nbdiff.integrate.method import Arrays, Field, Step, combined, polynomial, size_of
from nbdiff.kernels.toolkit.rule_helpers import zeros
from nbdiff.transforms.control_flow.functions import while_loop

_NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
_POWERS = np.arange(1, 4)
_TO_COEFFICIENTS = np.linalg.inv(_NODES[:, None] ** _POWERS)  # from the changes up to the nodes
_TO_SLOPES = _POWERS * _NODES[:, None] ** (_POWERS - 1) @ _TO_COEFFICIENTS  # the inverse of Butcher's matrix
_WEIGHTS = np.linalg.inv(_TO_SLOPES)[-1]
_values, _vectors = np.linalg.eig(_TO_SLOPES)
_order = np.argsort(_values.imag)[[1, 2, 0]]  # the real eigenvalue, and then a conjugate pair
_REAL, _COMPLEX = float(_values[_order[0]].real), complex(_values[_order[1]])
_BASIS, _TO_BASIS = _vectors[:, _order], np.linalg.inv(_vectors[:, _order])
_BACK = np.column_stack([_BASIS[:, 0].real, 2 * _BASIS[:, 1].real, -2 * _BASIS[:, 1].imag])
_ITERATIONS = 6
_INSIDE = 0.4  # where the cubic is checked between the nodes


class Radau:
    """Its memory is the last step's length and cubic, whose continuation starts Newton's method."""

    order = degree = 3

    def start(self, field: Field, t: Tensor, arrays: Arrays) -> Arrays:
        return [t * 0 + 1, *[zeros(arrays[0].spec)] * 3]

    def step(self, field: Field, t: Tensor, h: Tensor, arrays: Arrays, memory: Arrays, interpolates: bool) -> Step:
        y, (last_h, *last) = arrays[0], memory
        shifted = field.jacobian(t, y)
        solve_real, solve_complex = shifted(_REAL / h), shifted(_COMPLEX / h)
        slopes_at = lambda changes: [field.slope(t + float(c) * h, y + z) for c, z in zip(_NODES, changes)]
        tolerance = ops.maximum(10 * field.eps / field.rtol, ops.minimum(0.03, ops.sqrt(field.rtol)))

        def iterate(state: State) -> State:
            *changes, previous, _, count = state
            defects = [f[0] - combined(row, changes) / h for f, row in zip(slopes_at(changes), _TO_SLOPES)]
            real = solve_real(combined(_TO_BASIS[0].real, defects))
            both = solve_complex(ops.pair(combined(_TO_BASIS[1].real, defects), combined(_TO_BASIS[1].imag, defects)))
            moves = [combined(row, (real, both.real, both.imag)) for row in _BACK]
            changes = [z + move for z, move in zip(changes, moves)]
            size = size_of([reduce(ops.maximum, map(abs, moves))], field.scales([y], [y + changes[2]]))
            rate = ops.where(count == 0, 0.9, ops.minimum(size / previous, 0.9))
            return *changes, size, size * rate / (1 - rate), count + 1

        # The derivatives' rows use the solution's Jacobian, so each order settles one iteration after the one before.
        goes_on = lambda state: (state[-2] > tolerance) & (state[-1] < _ITERATIONS + len(y))
        ratio = ops.where(abs(h / last_h) <= 10, h / last_h, 0)
        guesses = [polynomial([-combined((1, 1, 1), last), *last], 1 + float(c) * ratio) for c in _NODES]
        *changes, _, remaining, _ = while_loop(goes_on, iterate, (*guesses, h * 0 + 1, h * 0 + np.inf, h * 0))

        cubic, slopes = [combined(row, changes) for row in _TO_COEFFICIENTS], slopes_at(changes)
        integrands = list(zip(*slopes))[1:]
        after = [y + changes[2], *(x + h * combined(_WEIGHTS, terms) for x, terms in zip(arrays[1:], integrands))]
        scales = field.scales(arrays, after)

        def error_at(share: float) -> Tensor:
            """From the cubic's defect. The solve keeps stiff parts of that at the size of their error."""
            actual = field.slope(t + share * h, polynomial([y, *cubic], share))
            weight = np.prod(_NODES) / abs(np.prod(share - _NODES))  # a smooth solution's defect has this shape
            derivative = _POWERS * share ** (_POWERS - 1.0)
            basis = derivative @ _TO_COEFFICIENTS @ np.linalg.inv(_TO_SLOPES)
            others = [h / _REAL * (x - combined(basis, terms)) for x, terms in zip(actual[1:], integrands)]
            return float(weight) * size_of([solve_real(actual[0] - combined(derivative, cubic) / h), *others], scales)

        error = ops.maximum(error_at(0.0), error_at(_INSIDE)) if interpolates else error_at(0.0)
        return Step(after, [h, *cubic], ops.where(remaining <= tolerance, error, ops.maximum(error, 16)), [y, *cubic])
