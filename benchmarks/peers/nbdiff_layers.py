"""The layers that `networks.py` is written in, in nbdiff."""

import nbdiff as nd
from nbdiff import nn

rng = nd.random.default_rng(0)
chain, max_pool, layer_norm, batch_norm = nn.Sequential, nn.MaxPool2D, nn.LayerNorm, nn.BatchNorm


class Wired(nn.Module):
    def __init__(self, f, *parts):
        self.f, self.parts = f, parts

    def call(self, x):
        return self.f(x, *self.parts)


def residual(body, shortcut=None):
    return Wired(lambda x, body, shortcut: body(x) + (shortcut(x) if shortcut else x), body, shortcut)


def beside(body):
    return Wired(lambda x, body: nd.concatenate([x, body(x)], -1), body)


def tied(vocabulary, width, body):
    return Wired(lambda x, table, body: body(table(x)) @ table.embeddings.T, embedding(vocabulary, width), body)


def attention(width, heads, causal, dropout):
    layer = nn.MultiHeadAttention(width, heads, width // heads, rng, dropout=dropout)
    return Wired(lambda x, layer: layer(x, use_causal_mask=causal), layer)


def convolution(m, n, size, stride=1, groups=1):
    return nn.Conv2D(m, n, size, rng, strides=stride, padding=size // 2, groups=groups, use_bias=False)


def dense(m, n):
    return nn.Dense(m, n, rng)


def embedding(vocabulary, width):
    return nn.Embedding(vocabulary, width, rng)


def lstm(m, n):
    return nn.LSTM(m, n, rng, return_sequences=True)


def dropout(rate):
    return nn.Dropout(rate, rng)


def relu():
    return nn.relu


def gelu():
    return nn.gelu


def mean():
    return lambda x: x.mean(tuple(range(1, x.ndim - 1)))


def upsample():
    return nn.UpSampling2D(2)


def training_step(network, compiled):
    """A step of AdamW, and the number of weights that it trains."""
    optimizer, variables = nd.optim.AdamW(2e-5), network.trainable_variables

    def step(x, labels):
        return optimizer.minimize(lambda: nn.cross_entropy(network(x), labels), variables)

    return nd.jit(step) if compiled else step, sum(variable.size for variable in variables)
