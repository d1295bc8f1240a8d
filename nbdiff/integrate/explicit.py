"""Explicit Runge-Kutta pairs, with the tableaux that SciPy's classes hold.

RK23 is Bogacki and Shampine's (1989), RK45 Dormand and Prince's (1980), and DOP853 that of Hairer, Nørsett and Wanner.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from nbdiff.core.op import ops
from nbdiff.core.tensor import Tensor
from nbdiff.integrate.method import Arrays, Field, Step, combined, size_of


def _weighted(weights: Sequence[float], stages: Sequence[Arrays], h: Tensor) -> Arrays:
    return [h * combined(weights, terms) for terms in zip(*stages)]


class Explicit:
    """Its memory is the slope at the start of the step, which was the last stage of the one before."""

    def __init__(self, tableau: Any) -> None:
        self.tableau, self.order = tableau, tableau.error_estimator_order
        self.dense = self._dense_weights()  # for each power of the polynomial, and each stage
        self.degree = len(self.dense)

    def _dense_weights(self) -> np.ndarray:
        return self.tableau.P.T

    def _error(self, stages: list[Arrays], h: Tensor, scales: Arrays) -> Tensor:
        return size_of(_weighted(self.tableau.E, stages, h), scales)

    def _more_stages(self) -> Sequence[tuple[np.ndarray, float]]:
        return []

    def start(self, field: Field, t: Tensor, arrays: Arrays) -> Arrays:
        return field.slope(t, arrays[0])

    def step(self, field: Field, t: Tensor, h: Tensor, arrays: Arrays, memory: Arrays, interpolates: bool) -> Step:
        tableau, stages, y = self.tableau, [memory], arrays[0]

        def add_stage(weights: np.ndarray, share: float) -> None:
            stages.append(field.slope(t + float(share) * h, y + h * combined(weights, (k[0] for k in stages))))

        for weights, share in [*zip(tableau.A[1:], tableau.C[1:]), (tableau.B, 1)]:
            add_stage(weights, share)
        after = [x + change for x, change in zip(arrays, _weighted(tableau.B, stages, h))]
        error, last = self._error(stages, h, field.scales(arrays, after)), stages[-1]
        for weights, share in self._more_stages():
            add_stage(weights, share)
        return Step(after, last, error, [y, *(h * combined(row, (k[0] for k in stages)) for row in self.dense)])


class Dop853(Explicit):
    def _dense_weights(self) -> np.ndarray:
        """The method gives its polynomial in the basis x, x(1 - x), x²(1 - x), x²(1 - x)², and so on."""
        unit = np.eye(self.tableau.D.shape[1])
        change, first, last = self.tableau.B @ unit[: len(self.tableau.B)], unit[0], unit[len(self.tableau.B)]
        nested = [change, first - change, 2 * change - first - last, *self.tableau.D]
        basis = [Polynomial([0, 1]) ** (i // 2 + 1) * Polynomial([1, -1]) ** ((i + 1) // 2) for i in range(len(nested))]
        by_power = np.column_stack([np.pad(np.array(p.coef, float), (0, len(nested) - p.degree())) for p in basis])
        return by_power[1:] @ np.array(nested)

    def _error(self, stages: list[Arrays], h: Tensor, scales: Arrays) -> Tensor:
        fifth, third = (size_of(_weighted(x, stages, h), scales) for x in (self.tableau.E5, self.tableau.E3))
        return ops.where(fifth == 0, 0, fifth * fifth / ops.sqrt(fifth * fifth + 0.01 * third * third))

    def _more_stages(self) -> Sequence[tuple[np.ndarray, float]]:
        return list(zip(self.tableau.A_EXTRA, self.tableau.C_EXTRA))
