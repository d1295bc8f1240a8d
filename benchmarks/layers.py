"""Compiled training steps of networks made of layers, and random draws."""

import numpy as np

import nbdiff as nd
from nbdiff import nn


def cnn(rng):
    model = nn.Sequential(
        nn.Conv2D(1, 16, 3, rng, padding="same", activation="relu"),
        nn.MaxPool2D(2),
        nn.Conv2D(16, 32, 3, rng, padding="same", activation="relu"),
        nn.MaxPool2D(2),
        nn.Flatten(),
        nn.Dense(7 * 7 * 32, 10, rng),
    )
    return model, (28, 28, 1)


def lstm(rng):
    return nn.Sequential(nn.LSTM(28, 64, rng), nn.Dense(64, 10, rng)), (28, 28)


def attention(rng):
    layers = nn.LayerNorm(64), nn.MultiHeadAttention(64, 4, 16, rng), nn.Flatten(), nn.Dense(32 * 64, 10, rng)
    return nn.Sequential(layers), (32, 64)


NETWORKS = {"cnn": cnn, "lstm": lstm, "attention": attention}


class Step:
    """Forward, backward and Adam, on a float32 batch of 64."""

    params = tuple(NETWORKS)
    param_names = ("network",)

    def setup(self, network):
        rng, optimizer = nd.random.default_rng(0), nd.optim.Adam(1e-4)
        model, shape = NETWORKS[network](rng)
        self.batch = rng.random((64, *shape), np.float32), rng.integers(10, size=64)

        @nd.jit
        def step(x, labels):
            return optimizer.minimize(lambda: nn.cross_entropy(model(x), labels), model.trainable_variables)

        self.step = step
        for _ in range(2):  # the first call makes the optimizer's state
            step(*self.batch)

    def time_step(self, network):
        self.step(*self.batch)


class Draws:
    """A million float32 values, compiled."""

    params = ("random", "normal")
    param_names = ("method",)

    def setup(self, method):
        draw = getattr(nd.random.default_rng(0), method)
        self.draw = nd.jit(lambda: draw(size=1_000_000, dtype=np.float32))
        self.draw()

    def time_draw(self, method):
        self.draw()
