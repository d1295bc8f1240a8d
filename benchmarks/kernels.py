"""Eager forward and backward kernels, ten calls each."""

from functools import partial

import numpy as np

import nbdiff as nd

from . import call_often, normal

SQUARE = (512, 512)
CASES = {
    "add_row": (nd.add, SQUARE, (512,)),
    "multiply": (nd.multiply, SQUARE, SQUARE),
    "maximum": (nd.maximum, SQUARE, SQUARE),
    "exp": (nd.exp, SQUARE),
    "tanh": (nd.tanh, SQUARE),
    "sin": (nd.sin, SQUARE),
    "sum_axis_0": (partial(nd.sum, axis=0), SQUARE),
    "max_axis_1": (partial(nd.max, axis=1), SQUARE),
    "matmul": (nd.matmul, (100, 784), (784, 512)),
    "matrix_vector": (nd.matmul, (1000, 25), (25,)),
    "lookup": (partial(nd.take, indices=nd.asarray(np.random.default_rng(0).integers(100, size=100_000))), (100,)),
    "every_fifth": (lambda x: x[:, ::5] * 2, SQUARE),
    "join": (lambda a, b: nd.concatenate([a, b], axis=1), SQUARE, SQUARE),
}


def recorded(case, dtype):
    """A case's forward pass, its inputs, and its backward pass as a function of the sources."""
    f, *shapes = CASES[case]
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    with nd.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        out = f(*inputs)
    return partial(f, *inputs), inputs, partial(tape.gradient, out, output_gradients=normal(*out.shape, dtype=dtype))


class Kernels:
    params = (list(CASES), ["float32", "float64"])
    param_names = ("op", "dtype")

    def setup(self, case, dtype):
        self.forward, inputs, backward = recorded(case, dtype)
        self.backward = partial(backward, inputs)
        self.backward()

    def time_forward(self, *_):
        call_often(self.forward, 10)

    def time_backward(self, *_):
        call_often(self.backward, 10)


class Pruning:
    """Both inputs are watched. The pruned pass asks only for the second one's gradient."""

    params = (["matmul", "add_row", "multiply", "maximum"], ["pruned", "unpruned"])
    param_names = ("op", "backward")

    def setup(self, case, kind):
        _, inputs, backward = recorded(case, "float32")
        self.backward = partial(backward, inputs[1:] if kind == "pruned" else inputs)
        self.backward()

    def time_backward(self, *_):
        call_often(self.backward, 10)
