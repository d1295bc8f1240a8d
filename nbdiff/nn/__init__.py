"""Neural-network functions and layers."""

from nbdiff.nn import initializers
from nbdiff.nn.activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from nbdiff.nn.attention import MultiHeadAttention
from nbdiff.nn.convolution import AvgPool1D, AvgPool2D, Conv1D, Conv2D, MaxPool1D, MaxPool2D
from nbdiff.nn.layers import Dense, Dropout, Embedding, Flatten
from nbdiff.nn.losses import binary_cross_entropy_with_logits, cross_entropy
from nbdiff.nn.module import Module, Sequential
from nbdiff.nn.normalization import BatchNorm, LayerNorm
from nbdiff.nn.recurrent import LSTM

__all__ = [
    "LSTM",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "Sequential",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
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
