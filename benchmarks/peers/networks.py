"""The architectures of well-known models, written once for any library's `layers`, with a batch for each.

A network maps its input to logits along the last axis. Images have their channels last.
"""

from itertools import pairwise

import numpy as np


def tokens(rng, vocabulary, classes, *shape, each=True):
    return rng.integers(vocabulary, size=shape), rng.integers(classes, size=shape if each else shape[:1])


def images(rng, classes, *shape, each=False):
    return rng.normal(size=shape).astype(np.float32), rng.integers(classes, size=shape[: 3 if each else 1])


def transformer_halves(layers, width, heads, causal):
    attend = layers.chain(layers.attention(width, heads, causal, dropout=0.1), layers.dropout(0.1))
    up, down = layers.dense(width, 4 * width), layers.dense(4 * width, width)
    return attend, layers.chain(up, layers.gelu(), down, layers.dropout(0.1))


def minilm(layers, rng):
    halves = [half for _ in range(6) for half in transformer_halves(layers, 384, 12, causal=False)]
    body = [layers.chain(layers.residual(half), layers.layer_norm(384)) for half in halves]
    network = layers.chain(layers.embedding(30522, 384), *body, layers.mean(), layers.dense(384, 4))
    return network, tokens(rng, 30522, 4, 16, 64, each=False)


def distilgpt2(layers, rng):
    halves = [half for _ in range(6) for half in transformer_halves(layers, 768, 12, causal=True)]
    body = [layers.residual(layers.chain(layers.layer_norm(768), half)) for half in halves]
    return layers.tied(50257, 768, layers.chain(*body, layers.layer_norm(768))), tokens(rng, 50257, 50257, 2, 128)


def normed(layers, m, n, size, stride=1, groups=1):
    return layers.chain(layers.convolution(m, n, size, stride, groups), layers.batch_norm(n))


def resnet18(layers, rng):
    parts = [normed(layers, 3, 64, 7, 2), layers.relu(), layers.max_pool(3, 2, 1)]
    for m, n in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        body = layers.chain(normed(layers, m, n, 3, n // m), layers.relu(), normed(layers, n, n, 3))
        parts += [layers.residual(body, normed(layers, m, n, 1, 2) if m != n else None), layers.relu()]
    return layers.chain(*parts, layers.mean(), layers.dense(512, 1000)), images(rng, 1000, 8, 224, 224, 3)


def lstm_tagger(layers, rng):
    recurrent = layers.lstm(128, 256), layers.lstm(256, 256)
    return layers.chain(layers.embedding(5000, 128), *recurrent, layers.dense(256, 50)), tokens(rng, 5000, 50, 32, 100)


def unet(layers, rng):
    def double(m, n):
        return layers.chain(layers.convolution(m, n, 3), layers.relu(), layers.convolution(n, n, 3), layers.relu())

    def below(width):
        deeper = [below(2 * width), double(6 * width, 2 * width)] if width < 32 else []
        return layers.beside(
            layers.chain(layers.max_pool(2, 2, 0), double(width, 2 * width), *deeper, layers.upsample())
        )

    network = layers.chain(double(3, 16), below(16), double(48, 16), layers.convolution(16, 3, 1))
    return network, images(rng, 3, 4, 128, 128, 3, each=True)


def separable(layers, rng):
    """The start of MobileNet: depthwise convolutions, some of them strided, between pointwise ones."""
    parts = [normed(layers, 3, 32, 3, 2), layers.relu()]
    for m, n, stride in [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)]:
        parts += [normed(layers, m, m, 3, stride, groups=m), layers.relu(), normed(layers, m, n, 1), layers.relu()]
    return layers.chain(*parts, layers.mean(), layers.dense(256, 10)), images(rng, 10, 8, 128, 128, 3)


def few_filters(layers, rng):
    network = layers.chain(layers.convolution(8, 128, 1), layers.convolution(128, 3, 3))
    return network, images(rng, 3, 8, 64, 64, 8, each=True)


def long_attention(layers, rng):
    attend = layers.attention(256, 4, causal=False, dropout=0.0)
    return layers.chain(layers.embedding(100, 256), attend, layers.dense(256, 4)), tokens(rng, 100, 4, 2, 2048)


NETWORKS = {
    f.__name__: f for f in (minilm, distilgpt2, resnet18, lstm_tagger, unet, separable, few_filters, long_attention)
}
