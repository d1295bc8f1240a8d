"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import make_spec
from nbdiff.core.tensor import Tensor, TensorLike
from nbdiff.kernels.toolkit.rule_helpers import broadcast, move_axis, zeros
from nbdiff.nn.arguments import Initializer, features, flags, generator, positive, weight
from nbdiff.nn.layers import project
from nbdiff.nn.module import Module
from nbdiff.random import Generator
from nbdiff.transforms.control_flow.functions import scan
from nbdiff.transforms.jit import jit
from nbdiff.tuning import COMPILED_STEPS

State = tuple[Tensor, ...]  # the first is the output
Weights = tuple[Tensor, ...]
Step = Callable[[State, Tensor, Weights], State]


def _open_forget_gate(rng: Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.repeat([0.0, 1.0, 0.0, 0.0], shape[0] // 4)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    units = x.shape[-1] // count
    return [x[..., i * units : (i + 1) * units] for i in range(count)]


def _lstm_step(state: State, drive: Tensor, weights: Weights) -> State:
    admit, forget, candidate, emit = _gates(drive + project(state[0], weights[0]), 4)
    cell = ops.sigmoid(forget) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return ops.sigmoid(emit) * ops.tanh(cell), cell


def _gru_step(state: State, drive: Tensor, weights: Weights) -> State:
    (hidden,), (recurrent, bias) = state, weights
    given, recalled = _gates(drive, 3), _gates(project(hidden, recurrent) + bias, 3)
    keep, reset = ops.sigmoid(given[0] + recalled[0]), ops.sigmoid(given[1] + recalled[1])
    return (keep * hidden + (1 - keep) * ops.tanh(given[2] + reset * recalled[2]),)


def recurrent_steps(step: Step, state: State, x: Tensor, mask: Tensor | None, weights: Weights) -> tuple[State, Tensor]:
    """The first two weights are the kernel and the bias of the inputs, which go through one product before the loop."""

    def advance(old: State, inputs: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new, counts = step(old, inputs[0], weights[2:]), inputs[1]
        if counts is None:
            return new, new[0]
        return tuple(ops.where(counts, x, y) for x, y in zip(new, old)), ops.where(counts, new[0], 0)

    return scan(advance, state, (project(x, weights[0]) + weights[1], mask))


_compiled_steps = jit(recurrent_steps)


def unroll(step: Step, state: State, x: Tensor, mask: Tensor | None, weights: Weights) -> tuple[State, Tensor]:
    """A scan of `step`. Eager code runs it in compiled stretches of a few lengths, and the rest step by step."""
    if current().tracer or len(x) < COMPILED_STEPS[-1]:
        return recurrent_steps(step, state, x, mask, weights)
    stretches, start = [], 0
    while rest := len(x) - start:
        length = next((n for n in COMPILED_STEPS if n <= rest), rest)
        run, span = _compiled_steps if length in COMPILED_STEPS else recurrent_steps, slice(start, start + length)
        state, outputs = run(step, state, x[span], None if mask is None else mask[span], weights)
        stretches.append(outputs)
        start += length
    return state, ops.concatenate(*stretches, axis=0)


class _Recurrent(Module):
    def __init__(
        self,
        input_size: int,
        units: int,
        gates: int,
        rng: Generator,
        return_sequences: bool,
        return_state: bool,
        kernel_initializer: Initializer,
        recurrent_initializer: Initializer,
        dtype: DTypeLike,
    ) -> None:
        input_size, units = positive("input_size", input_size), positive("units", units)
        self.kernel = weight("kernel", kernel_initializer, rng, (input_size, gates * units), dtype)
        self.recurrent_kernel = weight("recurrent_kernel", recurrent_initializer, rng, (units, gates * units), dtype)
        self.return_sequences, self.return_state = bool(return_sequences), bool(return_state)

    def _run(
        self,
        step: Step,
        x: TensorLike,
        initial: Sequence[TensorLike | None],
        mask: TensorLike | None,
        bias: Tensor,
        *others: Tensor,
    ) -> Any:
        kernel, recurrent = self.kernel, self.recurrent_kernel.read_value()
        x, units = features(self, x, kernel.shape[0], kernel.dtype, ndim=2), recurrent.shape[0]
        blank = zeros(make_spec((*x.shape[:-2], units), x.dtype))
        state = tuple(
            blank if s is None else broadcast(features(self, s, units, x.dtype), blank.shape) for s in initial
        )
        counts = None
        if mask is not None:
            counts = flags("mask", mask, x.shape[:-1], "where a step counts")[..., None]
            x, counts = ops.where(counts, x, 0), move_axis(counts, -2, 0)  # so that padding may be NaN
        weights = kernel.read_value(), ops.alias(bias), recurrent, *others
        state, outputs = unroll(step, state, move_axis(x, -2, 0), counts, weights)
        y = move_axis(outputs, 0, -2) if self.return_sequences else ops.alias(state[0])
        return (y, *state) if self.return_state else y


class LSTM(_Recurrent):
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
        options = return_sequences, return_state, kernel_initializer, recurrent_initializer, dtype
        super().__init__(input_size, units, 4, rng := generator(rng), *options)
        self.bias = weight("bias", _open_forget_gate if unit_forget_bias else "zeros", rng, (4 * units,), dtype)

    def call(self, x: TensorLike, initial_state: TensorLike | None = None, *, mask: TensorLike | None = None) -> Any:
        """Where `mask`, of shape (..., time), is false, the state stays as it is and the output is zero."""
        initial = (None, None) if initial_state is None else initial_state
        if not isinstance(initial, tuple | list) or len(initial) != 2:  # an array would unpack into rows
            raise TypeError("an LSTM's initial_state is the pair (hidden, cell)")
        return self._run(_lstm_step, x, initial, mask, self.bias)


class GRU(_Recurrent):
    """Gated recurrent units (Cho et al., 2014), used as `LSTM` is, with one array of state.

    The weights hold the update, reset and candidate gates. `bias` has a row for each kernel, since the reset gate
    applies after the recurrent one.
    """

    def __init__(
        self,
        input_size: int,
        units: int,
        rng: Generator,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        dtype: DTypeLike = np.float32,
    ) -> None:
        options = return_sequences, return_state, kernel_initializer, recurrent_initializer, dtype
        super().__init__(input_size, units, 3, rng := generator(rng), *options)
        self.bias = weight("bias", "zeros", rng, (2, 3 * units), dtype)

    def call(self, x: TensorLike, initial_state: TensorLike | None = None, *, mask: TensorLike | None = None) -> Any:
        """Where `mask`, of shape (..., time), is false, the state stays as it is and the output is zero."""
        return self._run(_gru_step, x, [initial_state], mask, *self.bias.read_value())
