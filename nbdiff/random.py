"""Random numbers that are the same eagerly and compiled, for any number of threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbdiff.core.errors import TracingError
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import FLOAT32, FLOAT64, INT64, DType, Shape, Spec, broadcast_shapes, make_spec, supported
from nbdiff.core.tensor import Tensor, TensorLike, holds_tensor, operand
from nbdiff.core.variable import Variable
from nbdiff.kernels.random import UINT64, checked_probability
from nbdiff.kernels.toolkit.composites import in_one_pass
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, dense, move_axis, reshape, zeros
from nbdiff.ops.arguments import as_shape, inexact, one_axis
from nbdiff.ops.searching import top_k

__all__ = ["Generator", "default_rng"]
__dir__ = __all__.copy


class Generator:
    """A stream whose n-th word depends only on a key and on n. Both are Variables, so `jit` advances the stream.

    The methods take NumPy's arguments, but do not draw NumPy's numbers.
    """

    _spawned = 0  # how many children it has had

    def __init__(self, seed: Any = None) -> None:
        if seed is None and (tracer := current().tracer) and tracer.created_are_local:
            raise TracingError(
                "a generator without a seed is made in traced code, so every call would draw the same numbers. "
                "Make it once, outside."
            )
        if isinstance(seed, np.random.Generator | np.random.BitGenerator):
            seed = np.random.default_rng(seed).integers(2**63, size=2)
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(_entropy(seed))
        self._key = Variable(sequence.generate_state(1, np.uint64)[0], trainable=False)
        self._counter = Variable(0, trainable=False)

    def random(self, size: Any = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Uniform on [0, 1)."""
        dtype = _floating(dtype)
        return self._draw(_uniform, make_spec(_shape(size), dtype))

    def uniform(
        self, low: TensorLike = 0.0, high: TensorLike = 1.0, size: Any = None, *, dtype: DTypeLike = np.float64
    ) -> Tensor:
        """Uniform between `low` and `high`, and differentiable in both."""
        low, high = (cast(operand(x), _floating(dtype)) for x in (low, high))
        return low + (high - low) * self.random(_shape(size, low, high), dtype)

    def normal(
        self, loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Any = None, *, dtype: DTypeLike = np.float64
    ) -> Tensor:
        """Gaussian, and differentiable in `loc` and `scale`."""
        if isinstance(spread := _as_given(scale), np.ndarray) and np.any(spread < 0):
            raise ValueError("scale < 0")
        loc, scale = (cast(operand(x), _floating(dtype)) for x in (loc, scale))
        shape = _shape(size, loc, scale)
        radius = ops.sqrt(-2 * ops.log(1 - self.random(shape, dtype)))
        return loc + scale * (radius * ops.cos(math.tau * self.random(shape, dtype)))

    def integers(
        self,
        low: TensorLike,
        high: TensorLike | None = None,
        size: Any = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Uniform on [low, high), or on [0, low) if there is no `high`. With `endpoint`, `high` is included."""
        dtype = supported(dtype)
        if dtype.kind == "f":
            raise TypeError(f"integers cannot draw {dtype} values")
        low, high = (0, low) if high is None else (low, high)
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = _bound(low), _bound(high)
        if isinstance(low, Tensor) or isinstance(high, Tensor):  # then the kernel checks them
            low, high = (x if isinstance(x, Tensor) else operand(np.array(x, INT64)) for x in (low, high))
            most = min(most, np.iinfo(INT64).max)
        last = high - (not endpoint)
        valid = (least <= low) & ((low <= high) if endpoint else (low < high)) & (last <= most)
        if not isinstance(valid, Tensor) and not np.all(valid):
            raise ValueError(f"low >= high, or a bound does not fit {dtype}")
        low, count = _wrapped(low), _wrapped(last - low + 1)
        shape = _shape(size, low, count)
        return cast(low + ops.scaled_below(valid, count, self._words(shape), self._words(shape)), dtype)

    def permutation(self, x: TensorLike, axis: int = 0) -> Tensor:
        """A shuffled copy of an array along `axis`, or of `arange(x)` for an integer."""
        values = operand(x)
        if not values.ndim and values.dtype.kind in "iu":
            return ops.shuffled_range(self._words(_shape(x)))
        axis = one_axis(axis, values.ndim)
        return ops.gather(values, self.permutation(values.shape[axis]), axis=axis)

    def choice(
        self, a: TensorLike, size: Any = None, replace: bool = True, p: TensorLike | None = None, axis: int = 0
    ) -> Tensor:
        """Samples from an array along `axis`, or from `arange(a)` for an integer, with the probabilities `p`."""
        values, shape = operand(a), _shape(size)
        if not values.ndim and values.dtype.kind not in "iu":
            raise ValueError(f"choice draws from an array, or below an integer, not from {a!r}")
        count = values.shape[one_axis(axis, values.ndim)] if values.ndim else _shape(a)[0]
        if (wanted := math.prod(shape)) > (math.inf if replace and count else count):
            raise ValueError(f"cannot draw {wanted} of {count} elements{'' if replace else ' without replacement'}")
        if not wanted:
            picked = zeros(make_spec(shape, INT64))
        elif p is None:
            picked = self.integers(count, size=wanted) if replace else self.permutation(count)[:wanted]
        else:
            weights = _probabilities(p, count)
            picked = self._weighted(weights, wanted) if replace else self._distinct(weights, wanted)
        picked = ops.alias(reshape(picked, shape))
        return ops.gather(values, picked, axis=one_axis(axis, values.ndim)) if values.ndim else picked

    def categorical(self, logits: TensorLike, axis: int = -1, size: Any = None) -> Tensor:
        """Positions along `axis`, with the probabilities `softmax(logits)`. A `size` ends with the other axes."""
        logits = ops.stop_gradient(operand(logits))
        rows = cast(move_axis(logits, one_axis(axis, logits.ndim), -1), FLOAT64)
        if not rows.shape[-1]:
            raise ValueError("categorical needs at least one class")
        shape, batch = _shape(size, rows[..., 0]), rows.shape[:-1]
        weights = ops.exp(rows - rows.max(-1, keepdims=True))
        weights = checked_probability(weights, weights >= 0)
        lead, batch = shape[: len(shape) - len(batch)], shape[len(shape) - len(batch) :]
        picked = self._weighted(broadcast(weights, (*batch, rows.shape[-1])), math.prod(lead))
        return dense(reshape(move_axis(picked, -1, 0), shape))

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of this one and of each other. This one's own stream stays as it is."""
        first, state = self._spawned, [self._key.item(), self._counter.item()]
        self._spawned += _shape(n_children)[0]
        return [Generator(np.random.SeedSequence(state, spawn_key=[i])) for i in range(first, self._spawned)]

    def _weighted(self, weights: Tensor, count: int) -> Tensor:
        """For each row, so many positions, from the inverse of its distribution function."""
        ends = weights.cumsum(-1)
        return ops.searchsorted(ends, self.random((*ends.shape[:-1], count)) * ends[..., -1:], right=True)

    def _distinct(self, weights: Tensor, count: int) -> Tensor:
        """The first to ring of clocks that run at these rates (Efraimidis and Spirakis, 2006)."""
        weights = checked_probability(weights, (weights > 0).sum() >= count)
        earliness = ops.log(weights) - ops.log(-ops.log(self.random(weights.shape)))
        return top_k(earliness, count).indices

    def _words(self, shape: Shape) -> Tensor:
        return self._draw(_stream, make_spec(shape, INT64))

    def _draw(self, make: Callable[[Tensor, Tensor, Tensor], Tensor], spec: Spec) -> Tensor:
        if tracer := current().tracer:
            tracer.outside.streams[self._counter] = self._key
        drawn = make(zeros(spec), self._key, self._counter)
        self._counter.assign_add(spec.size)
        return drawn

    def _named_variables(self) -> dict[str, Variable]:
        return {"key": self._key, "counter": self._counter}


@in_one_pass
def _stream(like: Tensor, key: Tensor, counter: Tensor) -> Tensor:
    """A word for each element."""
    return ops.threefry(key, counter + reshape(ops.iota(size=like.size), like.shape))


@in_one_pass
def _uniform(like: Tensor, key: Tensor, counter: Tensor) -> Tensor:
    digits = np.finfo(like.dtype).nmant + 1
    whole = cast(_stream(like, key, counter) >> (64 - digits), np.dtype(f"i{like.dtype.itemsize}"))
    return cast(whole, like.dtype) * 2.0**-digits  # signed integers of the same width convert fastest


def default_rng(seed: Any = None) -> Generator:
    """A Generator from what NumPy takes as a seed. None takes fresh entropy, and a Generator is returned as it is."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def _entropy(seed: Any) -> Any:
    return seed.tolist() if hasattr(seed, "tolist") else seed


def _floating(dtype: DTypeLike) -> DType:
    dtype = supported(dtype)
    if dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"this distribution draws float32 or float64 values, not {dtype}")
    return dtype


def _shape(size: Any, *parameters: Tensor) -> Shape:
    shapes = [x.shape for x in parameters]
    if size is None:
        return broadcast_shapes((), *shapes)
    shape = as_shape(size)
    if min(shape, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    if broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"parameters of shapes {shapes} do not broadcast to size {shape}")
    return shape


def _probabilities(p: TensorLike, count: int) -> Tensor:
    given = ops.stop_gradient(inexact(p))
    if given.shape != (count,):
        raise ValueError(f"p must have one probability for each of the {count} elements, not shape {given.shape}")
    weights = cast(given, FLOAT64)
    return checked_probability(weights, (weights >= 0) & (abs(weights.sum() - 1) <= np.finfo(given.dtype).eps ** 0.5))


def _as_given(parameter: Any) -> Tensor | np.ndarray:
    """A Tensor if the parameter holds any, whose values may be unknown. Otherwise an ndarray, which can be checked."""
    holds = isinstance(parameter, Tensor) or (isinstance(parameter, list | tuple) and holds_tensor(parameter))
    return operand(parameter) if holds else np.asarray(parameter)


def _bound(value: Any) -> Any:
    """An int64 Tensor, or an array of Python integers, which cannot overflow."""
    bound = _as_given(value)
    if bound.dtype.kind not in "iub" and type(value) is not int:
        raise TypeError(f"the bounds of integers must be integers, not {bound.dtype}")
    return cast(bound, INT64) if isinstance(bound, Tensor) else bound.astype(object)


def _wrapped(value: Any) -> Tensor:
    return cast(value, UINT64) if isinstance(value, Tensor) else operand(np.array(value % 2**64, UINT64))
