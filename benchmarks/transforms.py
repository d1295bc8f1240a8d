"""Forward mode, `scan` and per-example gradients, ten calls each."""

from functools import partial

import nbdiff as nd

from . import MODES, call_often, normal


def gram(m):
    return m @ m.T


def tangent_of(f, m, tangent):
    with nd.ForwardAccumulator(m, tangent) as accumulator:
        out = f(m)
    return accumulator.jvp(out)


class ForwardMatmul:
    params = ([(100, 784), (256, 2096)], ["eager", "accumulator inside jit", "jit under accumulator"])
    param_names = ("shape", "way")

    def setup(self, shape, way):
        f = partial(tangent_of, nd.jit(gram) if way == "jit under accumulator" else gram)
        self.run = partial(nd.jit(f) if way == "accumulator inside jit" else f, normal(*shape), normal(*shape, seed=1))
        self.run()

    def time_jvp(self, *_):
        call_often(self.run, 10)


def recurrence(w, inputs):
    state, _ = nd.scan(lambda h, x: (nd.tanh(h @ w + x), None), nd.zeros_like(inputs[0]), inputs)
    return state.sum()


class Scan:
    params = ([100, 10_000], ["value", "gradient"])
    param_names = ("length", "result")

    def setup(self, length, result):
        f = nd.jit(nd.grad(recurrence) if result == "gradient" else recurrence)
        self.run = partial(f, normal(32, 32) * 0.2, normal(length, 32, seed=1))
        self.run()

    def time_recurrence(self, *_):
        call_often(self.run, 10)

    def peakmem_recurrence(self, *_):
        self.run()


def example_loss(weights, x, y):
    return (nd.tanh(x @ weights[0]) @ weights[1] - y) ** 2


class PerExampleGradients:
    params = (list(MODES),)
    param_names = ("mode",)

    def setup(self, mode):
        f = MODES[mode](nd.vmap(nd.grad(example_loss), in_axes=(None, 0, 0)))
        self.run = partial(f, (normal(64, 32) * 0.1, normal(32)), normal(128, 64, seed=1), normal(128, seed=2))
        self.run()

    def time_batch_of_128(self, _):
        call_often(self.run, 10)
