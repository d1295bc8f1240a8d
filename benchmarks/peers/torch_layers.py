"""The layers that `networks.py` is written in, in PyTorch. Images are in its faster, channels-last format."""

import torch
from torch import nn
from torch.nn import functional

chain, dense, embedding, layer_norm, dropout = nn.Sequential, nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout
max_pool, batch_norm, relu, gelu = nn.MaxPool2d, nn.BatchNorm2d, nn.ReLU, nn.GELU


class Wired(nn.Module):
    def __init__(self, f, *parts):
        super().__init__()
        self.f, self.parts = f, nn.ModuleList(parts)

    def forward(self, x):
        return self.f(x, *self.parts)


def residual(body, shortcut=None):
    return Wired(lambda x, body, shortcut: body(x) + shortcut(x), body, shortcut or nn.Identity())


def beside(body):
    return Wired(lambda x, body: torch.cat([x, body(x)], 1), body)


def tied(vocabulary, width, body):
    return Wired(lambda x, table, body: body(table(x)) @ table.weight.T, embedding(vocabulary, width), body)


def attention(width, heads, causal, dropout):
    def attend(x, inward, outward):
        q, k, v = inward(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        return outward(mixed.transpose(1, 2).flatten(2))

    return Wired(attend, dense(width, 3 * width), dense(width, width))


def convolution(m, n, size, stride=1, groups=1):
    return nn.Conv2d(m, n, size, stride, size // 2, groups=groups, bias=False).to(memory_format=torch.channels_last)


def lstm(m, n):
    layer = nn.LSTM(m, n, batch_first=True)
    layer.bias_hh_l0.requires_grad_(False)  # nbdiff's layer has one bias
    return Wired(lambda x, layer: layer(x)[0], layer)


def mean():
    return Wired(lambda x: x.mean((2, 3) if x.ndim == 4 else 1))


def upsample():
    return nn.Upsample(scale_factor=2)


def training_step(network, compiled):
    """A step of AdamW, and the number of weights that it trains."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-5, fused=True)
    network = torch.compile(network) if compiled else network

    def step(x, labels):
        x, labels = torch.from_numpy(x), torch.from_numpy(labels)
        optimizer.zero_grad()
        logits = network(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)
        logits = logits.permute(0, 2, 3, 1) if logits.ndim == 4 else logits
        loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, sum(weight.numel() for weight in weights)
