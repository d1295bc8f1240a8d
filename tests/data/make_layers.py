"""Write `layers.npz`: PyTorch's values and gradients for each layer, in float64. This needs PyTorch and not nbdiff.

Inputs and weights are stored in nbdiff's layout and under its names. For a case, `case/x0` is the first input,
`case/kernel` a weight, `case/y` the result, and `case/d:x0` the gradient of `sum(y * case/cotangent)`.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

rng, arrays = np.random.default_rng(0), {}


def case(name, function, inputs, weights=None):
    """Each of `inputs` is a shape or an array, and `weights` maps names to shapes."""
    given = {f"x{i}": x for i, x in enumerate(inputs)} | (weights or {})
    given = {key: torch.tensor(rng.normal(size=x) if type(x) is tuple else x) for key, x in given.items()}
    sources = {key: x.requires_grad_() for key, x in given.items() if x.is_floating_point()}
    y = function(*given.values())
    cotangent = torch.tensor(rng.normal(size=y.shape))
    gradients = torch.autograd.grad(y, list(sources.values()), cotangent)
    stored = given | {"y": y, "cotangent": cotangent} | {f"d:{key}": g for key, g in zip(sources, gradients)}
    arrays.update({f"{name}/{key}": x.detach().numpy() for key, x in stored.items()})


def channels_last(function, pad=(), fill=0.0, **options):
    """`pad` lists the amounts before and after, from the last spatial axis to the first."""
    return lambda x, *rest: function(F.pad(x.movedim(-1, 1), pad, value=fill), *rest, **options).movedim(1, -1)


def convolution(name, shape, kernel, pad=(), **options):
    run = channels_last(F.conv2d if len(shape) == 4 else F.conv1d, pad, **options)
    weights = {"kernel": kernel, "bias": kernel[-1:]}
    case(name, lambda x, w, b: run(x, w.movedim((-1, -2), (0, 1)), b), [shape], weights)


def lstm(x, hidden, cell, kernel, recurrent, bias):
    weights = {"weight_ih_l0": kernel.T, "weight_hh_l0": recurrent.T, "bias_ih_l0": bias, "bias_hh_l0": 0 * bias}
    layer = torch.nn.LSTM(len(kernel), len(recurrent), batch_first=True, dtype=torch.float64)
    y, (hidden, cell) = torch.func.functional_call(layer, weights, (x, (hidden[None], cell[None])))
    return torch.cat([y, hidden[0, :, None], cell[0, :, None]], 1)


def attention(query, value, mask, wq, bq, wk, bk, wv, bv, wo, bo):
    query, value = query.transpose(0, 1), value.transpose(0, 1)
    y, _ = F.multi_head_attention_forward(
        *(query, value, value, 6, 2, None, torch.cat([bq, bk, bv]), None, None, False, 0.0, wo.T, bo),
        attn_mask=~mask.repeat_interleave(2, 0),
        use_separate_proj_weight=True,
        q_proj_weight=wq.T,
        k_proj_weight=wk.T,
        v_proj_weight=wv.T,
    )
    return y.transpose(0, 1)


def projections(value_size):
    sizes = {"query": 6, "key": value_size, "value": value_size, "output": 6}
    return {
        f"{name}.{part}": shape for name, n in sizes.items() for part, shape in [("kernel", (n, 6)), ("bias", (6,))]
    }


case("dense", lambda x, w, b: F.linear(x, w.T, b).tanh(), [(2, 3, 4)], {"kernel": (4, 5), "bias": (5,)})
case("embedding", F.embedding, [np.array([[4, 0, 4], [1, 1, 2]])], {"embeddings": (5, 3)})
convolution("conv2d", (2, 5, 6, 2), (3, 2, 2, 3))
convolution("conv2d_same", (2, 6, 5, 2), (3, 3, 2, 3), pad=(1, 1, 0, 1), stride=2)
convolution("conv2d_grouped", (1, 6, 7, 4), (2, 3, 2, 6), stride=(1, 2), padding=(1, 3), dilation=(3, 2), groups=2)
convolution("conv1d_causal", (2, 7, 2), (3, 2, 3), pad=(4, 0), dilation=2)
convolution("conv1d_depthwise", (2, 8, 3), (4, 1, 3), stride=3, padding=2, groups=3)
case("max_pool2d", channels_last(F.max_pool2d, kernel_size=2), [(2, 4, 6, 2)])
case("max_pool2d_same", channels_last(F.max_pool2d, (1, 1, 0, 1), -np.inf, kernel_size=3, stride=2), [(1, 6, 5, 2)])
case("max_pool1d", channels_last(F.max_pool1d, kernel_size=3, stride=2), [(2, 8, 2)])
average = channels_last(F.avg_pool2d, kernel_size=(3, 2), stride=(2, 1), padding=1, count_include_pad=False)
case("avg_pool2d", average, [(1, 5, 4, 2)])
case("avg_pool1d", channels_last(F.avg_pool1d, kernel_size=3), [(2, 6, 2)])

affine = {"gamma": (3,), "beta": (3,)}
case("layer_norm", lambda x, w, b: F.layer_norm(x, (3,), w, b, 1e-3), [(2, 4, 3)], affine)
batch_norm = channels_last(F.batch_norm, training=True, eps=1e-3)
case("batch_norm", lambda x, w, b: batch_norm(x, None, None, w, b), [(4, 2, 3, 3)], affine)
moving = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
case("batch_norm_eval", lambda x, w, b: F.batch_norm(x, *moving, w, b, eps=1e-3), [(4, 3)], affine)
case("lstm", lstm, [(2, 4, 3), (2, 2), (2, 2)], {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)})
case(
    "attention",
    attention,
    [(2, 3, 6), (2, 4, 5), (rng.random((2, 3, 4)) < 0.5) | np.eye(3, 4, dtype=bool)],
    projections(5),
)
past = torch.ones(2, 3, 3, dtype=torch.bool).tril()
case("causal_attention", lambda x, *weights: attention(x, x, past, *weights), [(2, 3, 6)], projections(6))

line = [np.array([-1000, -30, -3, -0.5, 0, 1e-3, 2, 30, 1000])]
for function in F.relu, F.leaky_relu, F.gelu, F.silu, torch.sigmoid:
    case(function.__name__, function, line)
case("gelu_approximate", lambda x: F.gelu(x, approximate="tanh"), line)
case("softplus", lambda x: F.softplus(x, threshold=100), line)
logits = np.array([[1000, -1000, 999], [0.5, -1, 2], [-1000, -1000, -1001]])
case("softmax", lambda x: F.softmax(x, -1), [logits])
case("log_softmax", lambda x: F.log_softmax(x, -1), [logits])
case("cross_entropy", F.cross_entropy, [logits, np.array([1, 2, 0])])
case("binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, [*line, np.linspace(1, 0, 9)])


def transposed(name, shape, kernel, crop=(0, 0), **options):
    """`crop` is how many rows and columns to drop at the far end."""
    run = channels_last(F.conv_transpose2d, **options)
    weights = {"kernel": kernel, "bias": (kernel[2] * options.get("groups", 1),)}
    cropped = lambda y: y[:, : y.shape[1] - crop[0], : y.shape[2] - crop[1]]
    case(name, lambda x, w, b: cropped(run(x, w.permute(3, 2, 0, 1), b)), [shape], weights)


def recurrent(layer, weights, x, state, mask):
    """The outputs and then the last state, of sequences that are padded at their ends."""
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
    weights = dict(zip(["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"], weights))
    y, state = torch.func.functional_call(layer, weights, (packed, state))
    y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])
    return torch.cat([y, *(s[0, :, None] for s in (state if type(state) is tuple else [state]))], 1)


def gru(x, mask, hidden, kernel, recurrent_kernel, bias):
    order = [2, 3, 0, 1, 4, 5]  # PyTorch has the reset gate first
    weights = [w[order] for w in (kernel.T, recurrent_kernel.T, *bias)]
    return recurrent(torch.nn.GRU(3, 2, dtype=x.dtype), weights, x, hidden[None], mask)


def masked_lstm(x, mask, hidden, cell, kernel, recurrent_kernel, bias):
    weights = kernel.T, recurrent_kernel.T, bias, 0 * bias
    return recurrent(torch.nn.LSTM(3, 2, dtype=x.dtype), weights, x, (hidden[None], cell[None]), mask)


def biased_attention(x, mask, padding, bias, wq, bq, wk, bk, wv, bv, wo, bo):
    x = x.transpose(0, 1)
    y, _ = F.multi_head_attention_forward(
        *(x, x, x, 6, 2, torch.cat([wq, wk, wv], 1).T, torch.cat([bq, bk, bv]), None, None, False, 0.0, wo.T, bo),
        key_padding_mask=torch.zeros(padding.shape, dtype=x.dtype).masked_fill(padding, -np.inf),
        attn_mask=bias.masked_fill(~mask, -np.inf).flatten(0, 1),
    )
    return y.transpose(0, 1)


transposed("conv2d_transpose", (2, 3, 4, 2), (3, 2, 3, 2), stride=2)
transposed("conv2d_transpose_same", (1, 3, 4, 2), (3, 3, 3, 2), crop=(1, 1), stride=2)
spread = {"stride": (3, 2), "padding": (1, 2), "output_padding": (2, 1), "dilation": (1, 2), "groups": 2}
transposed("conv2d_transpose_grouped", (1, 4, 3, 4), (2, 3, 3, 4), **spread)
plain = channels_last(F.conv2d, stride=2, padding=1)
case("conv2d_function", lambda x, w: plain(x, w.permute(3, 2, 0, 1)), [(2, 5, 4, 2), (3, 3, 2, 3)])
case("conv1d_function", lambda x, w: channels_last(F.conv1d)(x, w.permute(2, 1, 0)), [(2, 5, 2), (3, 2, 3)])
case("upsampling2d", channels_last(F.interpolate, scale_factor=(2, 3)), [(2, 3, 2, 2)])
case("upsampling2d_bilinear", channels_last(F.interpolate, scale_factor=(4, 3), mode="bilinear"), [(2, 3, 4, 2)])
case("upsampling1d_linear", channels_last(F.interpolate, scale_factor=2, mode="linear"), [(2, 3, 2)])
group_norm = channels_last(lambda x, w, b: F.group_norm(x, 2, w, b, 1e-3))
case("group_norm", group_norm, [(2, 3, 2, 6)], {"gamma": (6,), "beta": (6,)})
case("rms_norm", lambda x, w: F.rms_norm(x, (3,), w, 1e-6), [(2, 4, 3)], {"gamma": (3,)})

steps = [(3, 40, 3), np.arange(40) < np.array([[35], [40], [1]]), (3, 2)]
case("gru", gru, steps, {"kernel": (3, 6), "recurrent_kernel": (2, 6), "bias": (2, 6)})
case("masked_lstm", masked_lstm, [*steps, (3, 2)], {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)})
by_head, padding = (rng.random((3, 2, 4, 4)) < 0.6) | (np.arange(4) == 0), np.arange(4) >= np.array([[4], [2], [3]])
case("biased_attention", biased_attention, [(3, 4, 6), by_head, padding, (3, 2, 4, 4)], projections(6))
past = torch.ones(2, 5, 5, dtype=torch.bool).tril()
case("cached_attention", lambda x, *weights: attention(x, x, past, *weights), [(2, 5, 6)], projections(6))

shares, labels = torch.tensor([0.5, 2.0, 0.0, 1.0], dtype=torch.float64), np.array([1, -100, 3, 0, 2, -100])
for reduction in "mean", "sum", "none":
    loss = partial(F.cross_entropy, weight=shares, reduction=reduction, label_smoothing=0.1)
    case(f"weighted_labels_{reduction}", loss, [(6, 4), labels])
    case(f"weighted_probabilities_{reduction}", loss, [(6, 4), rng.dirichlet(np.ones(4), 6)])
case("ignored_labels", F.cross_entropy, [(6, 4), labels])

np.savez_compressed(Path(__file__).with_name("layers.npz"), **arrays)
