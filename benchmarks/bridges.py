"""Gradients called from Numba code and by SciPy."""

import time

import numba
import numpy as np
from scipy import optimize

import nbdiff as nd

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # the eight schools of Rubin (1981)
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight_schools(q):
    tau = nd.exp(q[1])
    misfit = (EFFECTS - 5 * q[0] - tau * q[2:]) / ERRORS
    return q[1] - nd.log1p((tau / 5) ** 2) - 0.5 * (q[0] ** 2 + nd.sum(q[2:] ** 2) + nd.sum(misfit**2))


def rosenbrock(x):
    return nd.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


class FromNumba:
    def setup(self):
        slope = nd.to_numba(nd.grad(eight_schools), np.zeros(10))

        @numba.njit
        def wander(calls):
            q = np.zeros(10)
            for i in range(calls):
                q[i % 10] += 1e-7 * slope(q)[i % 10]
            return q

        self.wander = wander
        wander(1)

    def track_gradient_calls_per_second(self):
        calls, durations = 200_000, []
        for _ in range(5):
            start = time.perf_counter()
            self.wander(calls)
            durations.append(time.perf_counter() - start)
        return calls / min(durations)

    track_gradient_calls_per_second.unit = "calls/s"


class Minimize:
    """Whole solves. nbdiff's include tracing, and loading the compiled code from the cache."""

    params = ["L-BFGS-B", "trust-ncg"]  # noqa: RUF012
    param_names = ("method",)

    def setup(self, method):
        self.start = np.zeros(100)
        self.time_nbdiff(method)

    def time_nbdiff(self, method):
        nd.scipy.minimize(rosenbrock, self.start, method=method)

    def time_handwritten_derivatives(self, method):
        hessp = optimize.rosen_hess_prod if method == "trust-ncg" else None
        optimize.minimize(optimize.rosen, self.start, method=method, jac=optimize.rosen_der, hessp=hessp)
