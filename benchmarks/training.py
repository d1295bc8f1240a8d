"""A step of AdamW on a network with one hidden layer."""

from functools import partial

import numpy as np

import nbdiff as nd

from . import MODES, call_often, normal

SIZES = {"small": (32, 64, 32), "large": (256, 784, 512)}  # batch, inputs, hidden units


def training_step(size, mode):
    batch, inputs, hidden = SIZES[size]
    shapes = (inputs, hidden), (hidden,), (hidden, 10), (10,)
    w1, b1, w2, b2 = weights = [nd.Variable(normal(*shape).numpy() * 0.05) for shape in shapes]
    optimizer = nd.optim.AdamW(1e-3)

    def step(x, labels):
        with nd.GradientTape() as tape:
            loss = nd.nn.cross_entropy(nd.tanh(x @ w1 + b1) @ w2 + b2, labels)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    return partial(MODES[mode](step), normal(batch, inputs), nd.asarray(np.arange(batch) % 10))


class Training:
    params = (list(SIZES), list(MODES))
    param_names = ("size", "mode")

    def setup(self, size, mode):
        self.step = training_step(size, mode)
        call_often(self.step, 2)  # the first step also makes the optimizer's state

    def time_20_steps(self, *_):
        call_often(self.step, 20)

    def peakmem_20_steps(self, *_):
        call_often(self.step, 20)
