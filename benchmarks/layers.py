"""Compiled training steps of networks made of layers, single eager layers, and random draws."""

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


LAYERS = {
    "batch_norm": lambda rng: nn.BatchNorm(64),
    "layer_norm": lambda rng: nn.LayerNorm(64),
    "gelu": lambda rng: nn.gelu,
    "dropout": lambda rng: nn.Dropout(0.1, rng),
    "max_pool": lambda rng: nn.MaxPool2D(3, strides=2, padding=1),
    "winograd": lambda rng: nn.Sequential(nn.Conv2D(64, 128, 1, rng), nn.Conv2D(128, 128, 3, rng, padding="same")),
    "depthwise": lambda rng: nn.Conv2D(64, 64, 3, rng, padding="same", groups=64),
    "strided_depthwise": lambda rng: nn.Conv2D(64, 64, 3, rng, strides=2, padding="same", groups=64),
    "grouped_convolution": lambda rng: nn.Conv2D(64, 64, 3, rng, padding="same", groups=16),
}


class EagerLayer:
    """The gradient by an input of 8 x 56 x 56 x 64 float32."""

    params = tuple(LAYERS)
    param_names = ("layer",)

    def setup(self, name):
        rng = nd.random.default_rng(0)
        layer, self.x = LAYERS[name](rng), rng.random((8, 56, 56, 64), np.float32)
        self.gradient = nd.grad(lambda x: layer(x).sum())
        self.time_gradient(name)

    def time_gradient(self, name):
        self.gradient(self.x)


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
