"""Gradients through ODEs and sparse solves, and sparse Jacobians."""

import numpy as np

import nbdiff as nd
from benchmarks.peers import odes


class OdeFit:
    params, param_names = list(odes.PROBLEMS), ["problem"]

    def setup(self, name):
        (f, y0, _, times, sizes, is_stiff), (data, self.logs, _) = odes.PROBLEMS[name], odes.reference(name)
        self.both = odes.with_nbdiff(f, y0, times, np.array(sizes), data, "Radau" if is_stiff else "RK45")
        self.both(self.logs, 1e-6)

    def time_value_and_gradient(self, name):
        for _ in range(20):
            self.both(self.logs, 1e-6)


def temperatures(conductivity):
    """On a square with a unit source and a cold rim. Each edge has the mean conductivity of its two nodes."""
    n = len(conductivity)
    nodes, k = np.arange(n * n).reshape(n, n), conductivity.reshape(-1)
    a, b = np.r_[nodes[1:].ravel(), nodes[:, 1:].ravel()], np.r_[nodes[:-1].ravel(), nodes[:, :-1].ravel()]
    rim, edges = np.r_[nodes[0], nodes[-1], nodes[:, 0], nodes[:, -1]], (k[a] + k[b]) / 2
    entries = nd.concat([edges, edges, -edges, -edges, k[rim]]), (np.r_[a, b, a, b, rim], np.r_[a, b, b, a, rim])
    return nd.sparse.spsolve(nd.sparse.coo_array(entries), np.ones(n * n) / n**2)


class Poisson:
    params, param_names = [95, 300], ["side"]

    def setup(self, side):
        self.k = 1 + np.random.default_rng(0).random((side, side))
        self.solve, self.gradient = nd.jit(temperatures), nd.jit(nd.grad(lambda k: (temperatures(k) ** 2).sum()))
        self.solve(self.k), self.gradient(self.k)

    def time_solve(self, side):
        self.solve(self.k)

    def time_gradient(self, side):
        self.gradient(self.k)


def bratu(u):
    around = np.pad(u, 1)
    return around[2:, 1:-1] + around[:-2, 1:-1] + around[1:-1, 2:] + around[1:-1, :-2] - 4 * u + np.exp(u) / u.size


class StencilJacobian:
    params, param_names = [95, 300], ["side"]

    def setup(self, side):
        self.u, self.jacobian = np.random.default_rng(0).random((side, side)), nd.sparse_jacobian(bratu)
        self.jacobian(self.u)

    def time_set_up(self, side):
        nd.sparse_jacobian(bratu)(self.u)

    def time_evaluate(self, side):
        for _ in range(20):
            self.jacobian(self.u)
