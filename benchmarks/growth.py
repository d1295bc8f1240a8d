"""Work that must follow the part of an array that is used. The sizes are ten times apart."""

from functools import partial

import numpy as np

import nbdiff as nd

from . import call_often, normal


def advance(states, i, rate):
    states = states.copy()
    states[i, 1:] = nd.tanh(rate * states[i - 1, :-1])
    return states


def advance_or_skip(states, i, rate):
    return nd.cond(i % 2 == 0, lambda: advance(states, i, rate), lambda: states)


def by_scan(step, rounds, rate):
    return nd.scan(lambda states, i: (step(states, i, rate), None), nd.ones((rounds, 4)), nd.arange(rounds))[0].sum()


def by_while(step, rounds, rate):
    body = lambda carry: (carry[0] + 1, step(carry[1], carry[0], rate))
    return nd.while_loop(lambda carry: carry[0] < rounds, body, (0, nd.ones((rounds, 4))))[1].sum()


class WritesInLoops:
    params = ([1000, 10_000], ["scan", "while_loop"], [False, True])
    param_names = ("rounds", "loop", "in_a_branch")

    def setup(self, rounds, loop, in_a_branch):
        f = partial(by_scan if loop == "scan" else by_while, advance_or_skip if in_a_branch else advance, rounds)
        self.run = partial(nd.jit(nd.grad(f)), 0.9)
        self.run()

    def time_ten_gradients(self, *_):
        call_often(self.run, 10)


class TallArrays:
    params = ([5000, 50_000],)
    param_names = ("rows",)

    def setup(self, rows):
        self.data, self.table = nd.asarray(normal(rows, 50)), nd.Variable(normal(rows, 50))
        self.write = partial(nd.jit(self.write_row), np.array(7))
        self.time_hundred_row_writes(rows), self.time_hessian(rows), self.time_tape_jacobian(rows)

    def write_row(self, i):
        self.table[i] = self.data[i]
        return self.table[i - 1].sum()

    def time_hundred_row_writes(self, _):
        call_often(self.write, 100)

    def time_hessian(self, _):
        nd.hessian(lambda w: nd.nn.softplus(self.data @ w).sum())(self.data[0] / 10)

    def time_tape_jacobian(self, _):
        weights = nd.Variable(self.data[0, :3])
        with nd.GradientTape() as tape:
            fit = nd.tanh(self.data[:, :3] @ weights)
        tape.jacobian(fit, weights)
