"""Neural-network functions and layers."""

from nbdiff.nn import initializers
from nbdiff.nn.activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from nbdiff.nn.attention import KVCache, MultiHeadAttention
from nbdiff.nn.convolution import (
    AvgPool1D,
    AvgPool2D,
    Conv1D,
    Conv2D,
    Conv2DTranspose,
    MaxPool1D,
    MaxPool2D,
    conv1d,
    conv2d,
    conv2d_transpose,
)
from nbdiff.nn.functional import functional_call
from nbdiff.nn.layers import Dense, Dropout, Embedding, Flatten
from nbdiff.nn.losses import binary_cross_entropy_with_logits, cross_entropy
from nbdiff.nn.module import Module, Sequential
from nbdiff.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from nbdiff.nn.recurrent import GRU, LSTM
from nbdiff.nn.upsampling import UpSampling1D, UpSampling2D

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "KVCache",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "UpSampling1D",
    "UpSampling2D",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "cross_entropy",
    "functional_call",
    "gelu",
    "initializers",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
__dir__ = __all__.copy
