"""Checking derivatives against finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbdiff.core.errors import name_of
from nbdiff.core.spec import real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.ops.creation import asarray
from nbdiff.transforms.custom.op import Substitution
from nbdiff.transforms.functional import jvp, vjp
from nbdiff.transforms.structures import flatten
from nbdiff.transforms.trees import is_array
from nbdiff.transforms.wrappers import as_function

Flat = Callable[..., Sequence[Tensor]]
_SHORTEST_STEP = 100  # in units of the last place, so that rounding cannot swallow the step from a large value


def _has_derivative(leaf: Any) -> bool:
    return is_array(leaf) and asarray(leaf).spec.has_derivative


def _parts(x: Tensor) -> np.ndarray:
    """The elements as real numbers. A complex one is two, along a new last axis."""
    return np.stack([x.numpy().real, x.numpy().imag], -1) if x.spec.is_complex else x.numpy()


def _like(x: Tensor, parts: np.ndarray) -> Tensor:
    return asarray(parts.astype(float).view(complex)[..., 0] if x.spec.is_complex else parts, x.dtype)


def _wide(x: Tensor) -> np.ndarray:
    return _parts(x).astype(float)


def _length(parts: Iterable[np.ndarray]) -> float:
    return math.sqrt(sum(np.sum(np.square(part)) for part in parts))


def _forward(f: Flat, count: int, *values: Tensor) -> list[Tensor]:
    """The tangents of `f`, from its `count` arguments followed by their tangents."""
    return list(jvp(f, values[:count], values[count:])[1])


def _reverse(f: Flat, count: int, *values: Tensor) -> list[Tensor]:
    """The gradients of `f`, from its `count` arguments followed by the cotangents of its results."""
    return list(vjp(f, *values[:count])[1](list(values[count:])))


class _Difference(NamedTuple):
    """A central difference of each result."""

    direction: list[Tensor]
    slopes: list[np.ndarray]
    noises: list[np.ndarray]  # how far rounding the results may have moved the slopes


class _Checker:
    def __init__(self, name: str, modes: Sequence[str], step: float, rtol: float, atol: float) -> None:
        self.name, self.modes, self.step, self.rtol, self.atol = name, modes, step, rtol, atol
        self.rng = np.random.default_rng(0)

    def check(self, f: Flat, point: Sequence[Tensor], order: int, path: tuple[str, ...] = ()) -> None:
        """Check `f`, which is the derivative that the modes in `path` give, and then its own derivatives."""
        tangents, cotangents = self._random(point), self._random(f(*point))
        gradients = _reverse(f, len(point), *point, *cotangents) if "reverse" in self.modes else []
        # The user's arguments move one at a time, since a steep one would hide a mistake in another.
        for moving in [range(len(point))] if path else [[i] for i in range(len(point))]:
            difference = self._difference(f, point, [_parts(v) * (i in moving) for i, v in enumerate(tangents)])
            if "forward" in self.modes:
                found = _forward(f, len(point), *point, *difference.direction)
                self._check_tangents(found, difference, ("forward", *path))
            if "reverse" in self.modes:
                self._check_gradients(gradients, cotangents, difference, ("reverse", *path))
        for mode, derivative, vectors in ("forward", _forward, tangents), ("reverse", _reverse, cotangents):
            if order > 1 and mode in self.modes:
                self.check(partial(derivative, f, len(point)), [*point, *vectors], order - 1, (mode, *path))

    def _random(self, like: Sequence[Tensor]) -> list[Tensor]:
        return [_like(x, self.rng.normal(size=x.shape + (2,) * x.spec.is_complex)) for x in like]

    def _moved(self, point: Tensor, direction: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The points on either side, and the direction between them as it is after rounding."""
        x = _parts(point)
        x_or_zero = np.where(np.isfinite(x), x, 0)
        shift = direction * np.maximum(self.step, _SHORTEST_STEP * np.spacing(np.abs(x_or_zero)))
        shift = (x_or_zero + shift) - x_or_zero
        return _like(point, x + shift), _like(point, x - shift), _like(point, shift / self.step)

    def _difference(self, f: Flat, point: Sequence[Tensor], direction: Sequence[np.ndarray]) -> _Difference:
        after, before, taken = zip(*(self._moved(x, v) for x, v in zip(point, direction)))
        ahead, behind = f(*after), f(*before)
        if not all(np.isfinite(out.numpy()).all() for out in (*ahead, *behind)):
            raise AssertionError(
                f"{self.name} or one of its derivatives is not finite within about {self.step} of the arguments, "
                "so finite differences cannot check it there"
            )
        slopes = [(_wide(a) - _wide(b)) / (2 * self.step) for a, b in zip(ahead, behind)]
        return _Difference(list(taken), slopes, [np.spacing(np.abs(_parts(out))) / self.step for out in ahead])

    def _check_tangents(self, tangents: Sequence[Tensor], difference: _Difference, path: Sequence[str]) -> None:
        for tangent, slope, noise in zip(tangents, difference.slopes, difference.noises):
            self._compare(_wide(tangent), slope, np.max(np.abs(slope), initial=0), noise, path)

    def _check_gradients(
        self, gradients: Sequence[Tensor], cotangents: Sequence[Tensor], difference: _Difference, path: Sequence[str]
    ) -> None:
        found = sum(np.sum(_wide(g) * _wide(v)) for g, v in zip(gradients, difference.direction))
        terms = [_wide(g) * slope for g, slope in zip(cotangents, difference.slopes)]
        noises = [_wide(g) * noise for g, noise in zip(cotangents, difference.noises)]
        self._compare(found, sum(map(np.sum, terms)), _length(terms), _length(noises), path)

    def _compare(self, found: Any, expected: Any, scale: float, noise: Any, path: Sequence[str]) -> None:
        if not np.all(np.abs(found - expected) <= self.atol + self.rtol * scale + noise):
            raise AssertionError(
                f"the derivative of {self.name} in {' over '.join(path)} mode disagrees with finite differences "
                f"along a random direction: got {found}, expected {expected}"
            )


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 2,
    *,
    modes: Sequence[str] = ("forward", "reverse"),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise AssertionError unless every mix of `modes` up to `order` agrees with finite differences at `args`.

    Arguments and results that are not floating-point are left alone. A Variable is varied wherever `f` reads it.
    The default tolerances follow the precision.
    """
    if order < 1 or not modes or not set(modes) <= {"forward", "reverse"}:
        raise ValueError(
            'check_gradients needs an order of 1 or more, and a list of modes out of "forward" and "reverse"'
        )
    if not isinstance(args, tuple | list):
        raise TypeError("check_gradients takes the arguments as a tuple, such as (x,)")
    arguments: Any = tuple(args)
    leaves, structure = flatten(arguments)
    chosen = [i for i, leaf in enumerate(leaves) if _has_derivative(leaf)]
    if not chosen:
        raise TypeError("check_gradients needs at least one floating-point argument")

    def flat(*values: Tensor) -> list[Tensor]:
        given = dict(zip(chosen, values))
        variables = [(leaves[i], given.pop(i)) for i in chosen if isinstance(leaves[i], Variable)]
        varied = structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        with Substitution(variables) if variables else nullcontext():
            results = flatten(as_function(f)(*varied))[0]
            return [asarray(result) for result in results if _has_derivative(result)]

    point = [asarray(leaves[i]) for i in chosen]
    if not (results := flat(*point)):
        raise TypeError(f"check_gradients needs at least one floating-point result from {name_of(f)}")
    single = any(real_dtype(x.dtype).itemsize == 4 for x in (*point, *results))
    step, relative, absolute = (3e-3, 2e-2, 2e-3) if single else (1e-6, 1e-5, 1e-7)
    rtol, atol = relative if rtol is None else rtol, absolute if atol is None else atol
    _Checker(name_of(f), modes, step, rtol, atol).check(flat, point, order)
