"""Each optimizer's update by itself, and a step of SAM."""

from functools import partial

import numpy as np

import nbdiff as nd

from . import MODES, call_often, normal

OPTIMIZERS = {
    "SGD": nd.optim.SGD,
    "momentum": partial(nd.optim.SGD, momentum=0.9),
    "Adam": nd.optim.Adam,
    "amsgrad": partial(nd.optim.Adam, amsgrad=True),
    "AdamW": nd.optim.AdamW,
    "AdamW_clipped": partial(nd.optim.AdamW, global_clipnorm=1.0, skip_nonfinite=True),
    "Adamax": nd.optim.Adamax,
    "Adagrad": nd.optim.Adagrad,
    "RMSprop": nd.optim.RMSprop,
    "Lion": nd.optim.Lion,
}


def dense_pairs(count, *shape):
    return [(normal(*shape, seed=i), nd.Variable(normal(*shape, seed=count + i))) for i in range(count)]


def sparse_pairs():
    table, rows = nd.Variable(normal(200_000, 32)), np.random.default_rng(0).integers(200_000, size=512)
    return [(nd.IndexedSlices(normal(512, 32), rows, table.shape), table)]


PAIRS = {"one_large": partial(dense_pairs, 1, 2000, 2000), "200_small": partial(dense_pairs, 200, 16, 16)}
PAIRS["sparse"] = sparse_pairs


class Update:
    params = (list(OPTIMIZERS), list(PAIRS), list(MODES))
    param_names = ("optimizer", "parameters", "mode")

    def setup(self, optimizer, parameters, mode):
        self.step = MODES[mode](partial(OPTIMIZERS[optimizer]().apply_gradients, PAIRS[parameters]()))
        self.step()

    def time_10_updates(self, *_):
        call_often(self.step, 10)


class SharpnessAware:
    """SAM computes two gradients, so it should take about twice as long as its base."""

    params = (["base", "SAM", "adaptive"], list(MODES))
    param_names = ("optimizer", "mode")

    def setup(self, kind, mode):
        w1, w2 = weights = [nd.Variable(normal(*shape) * 0.05) for shape in ((64, 256), (256, 10))]
        x, labels, base = normal(128, 64), nd.asarray(np.arange(128) % 10), nd.optim.SGD(0.01, momentum=0.9)
        optimizer = base if kind == "base" else nd.optim.SAM(base, 0.05, adaptive=kind == "adaptive")
        loss = lambda: nd.nn.cross_entropy(nd.tanh(x @ w1) @ w2, labels)
        self.step = MODES[mode](partial(optimizer.minimize, loss, weights))
        self.step()

    def time_20_steps(self, *_):
        call_often(self.step, 20)
