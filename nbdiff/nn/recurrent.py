"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, zeros
from nbdiff.nn.arguments import Initializer, features, generator, positive, weight
from nbdiff.nn.layers import project
from nbdiff.nn.module import Module
from nbdiff.random import Generator
from nbdiff.transforms.control_flow.functions import scan
from nbdiff.transforms.jit import jit
from nbdiff.tuning import COMPILED_STEPS

State = tuple[Tensor, Tensor]
Step = Callable[[State, Tensor, Tensor], tuple[State, Tensor]]


def _open_forget_gate(rng: Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.repeat([0.0, 1.0, 0.0, 0.0], shape[0] // 4)


def _lstm_step(state: State, drive: Tensor, recurrent: Tensor) -> tuple[State, Tensor]:
    gates, units = drive + project(state[0], recurrent), len(recurrent)
    admit, forget, candidate, emit = (gates[..., i * units : (i + 1) * units] for i in range(4))
    cell = ops.sigmoid(forget) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    hidden = ops.sigmoid(emit) * ops.tanh(cell)
    return (hidden, cell), hidden


def recurrent_steps(step: Step, state: State, drives: Tensor, weights: Tensor) -> tuple[State, Tensor]:
    return scan(lambda state, drive: step(state, drive, weights), state, drives)


_compiled_steps = jit(recurrent_steps)


def unroll(step: Step, state: State, drives: Tensor, weights: Tensor) -> tuple[State, Tensor]:
    """A scan of `step`. Eager code runs it in compiled stretches of one length, and the rest step by step."""
    whole = len(drives) - len(drives) % COMPILED_STEPS
    if current().tracer or not whole:
        return recurrent_steps(step, state, drives, weights)
    stretches = []
    for start in range(0, len(drives), COMPILED_STEPS):
        run = _compiled_steps if start < whole else recurrent_steps
        state, outputs = run(step, state, drives[start : start + COMPILED_STEPS], weights)
        stretches.append(outputs)
    return state, ops.concatenate(*stretches, axis=0)


class LSTM(Module):
    """Long short-term memory over (..., time, features). The weights hold the input, forget, cell and output gates.

    It returns the last output, or all of them with `return_sequences`. With `return_state`, it returns
    `(that, hidden, cell)`, and the last two can be the `initial_state` of another call.
    """

    def __init__(
        self,
        input_size: int,
        units: int,
        rng: Generator,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        unit_forget_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        dtype: DTypeLike = np.float32,
    ) -> None:
        input_size, units, rng = positive("input_size", input_size), positive("units", units), generator(rng)
        self.kernel = weight("kernel", kernel_initializer, rng, (input_size, 4 * units), dtype)
        self.recurrent_kernel = weight("recurrent_kernel", recurrent_initializer, rng, (units, 4 * units), dtype)
        self.bias = weight("bias", _open_forget_gate if unit_forget_bias else "zeros", rng, (4 * units,), dtype)
        self.return_sequences, self.return_state = bool(return_sequences), bool(return_state)

    def call(self, x: TensorLike, initial_state: TensorLike | None = None) -> Any:
        kernel, recurrent = self.kernel, self.recurrent_kernel.read_value()
        x, units = features(self, x, kernel.shape[0], kernel.dtype, ndim=2), recurrent.shape[0]
        blank = zeros(make_spec((*x.shape[:-2], units), x.dtype))
        if initial_state is None:
            initial_state = blank, blank
        if not isinstance(initial_state, tuple | list) or len(initial_state) != 2:  # an array would unpack into rows
            raise TypeError("an LSTM's initial_state is the pair (hidden, cell)")
        hidden, cell = (broadcast(features(self, part, units, x.dtype), blank.shape) for part in initial_state)

        # The inputs of all time steps go through one large product, outside the loop.
        (hidden, cell), outputs = unroll(
            _lstm_step, (hidden, cell), project(move_axis(x, -2, 0), kernel) + self.bias, recurrent
        )
        y = move_axis(outputs, 0, -2) if self.return_sequences else ops.alias(hidden)
        return (y, hidden, cell) if self.return_state else y
