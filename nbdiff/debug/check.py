"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import optree

from nbdiff.autodiff.functional import jvp, vjp
from nbdiff.autodiff.trees import is_array
from nbdiff.core.errors import name_of
from nbdiff.core.tensor import Tensor, as_function
from nbdiff.core.variable import Variable
from nbdiff.ops.creation import asarray
from nbdiff.transforms.custom_op import Substitution

Flat = Callable[..., Sequence[Tensor]]


def _is_floating(leaf: Any) -> bool:
    return is_array(leaf) and asarray(leaf)._spec.floating


class _Checker:
    def __init__(self, name: str, modes: Sequence[str], step: float, rtol: float, atol: float) -> None:
        self.name, self.modes, self.step, self.rtol, self.atol = name, modes, step, rtol, atol
        self.rng = np.random.default_rng(0)

    def _random(self, like: Sequence[Tensor]) -> list[Tensor]:
        return [asarray(self.rng.normal(size=x.shape), x.dtype) for x in like]

    def _compare(self, found: Any, expected: Any, scale: float, noise: Any, path: Sequence[str]) -> None:
        error = np.abs(np.asarray(found, float) - expected)
        if not np.all(error <= self.atol + self.rtol * scale + noise):
            raise AssertionError(
                f"the derivative of {self.name} in {' over '.join(path)} mode disagrees with finite differences "
                f"along a random direction: got {np.asarray(found)}, expected {expected}"
            )

    def check(self, f: Flat, point: Sequence[Tensor], order: int, path: tuple[str, ...] = ()) -> None:
        direction = self._random(point)
        ahead, behind = (f(*(x + sign * self.step * v for x, v in zip(point, direction))) for sign in (1, -1))
        slopes = [(np.asarray(a, float) - np.asarray(b, float)) / (2 * self.step) for a, b in zip(ahead, behind)]
        # How far rounding the two results may have moved each slope.
        noises = [np.spacing(np.abs(np.asarray(a))) / self.step for a in ahead]
        cotangents, count = self._random(ahead), len(point)

        def forward(*values: Tensor) -> Sequence[Tensor]:
            return jvp(f, values[:count], values[count:])[1]

        def reverse(*values: Tensor) -> Sequence[Tensor]:
            return vjp(f, *values[:count])[1](list(values[count:]))

        if "forward" in self.modes:
            for tangent, slope, noise in zip(forward(*point, *direction), slopes, noises):
                self._compare(tangent, slope, np.max(np.abs(slope), initial=0), noise, ("forward", *path))
        if "reverse" in self.modes:
            terms = [np.asarray(g, float) * slope for g, slope in zip(cotangents, slopes)]
            found = sum(
                np.sum(np.asarray(g, float) * v.numpy()) for g, v in zip(reverse(*point, *cotangents), direction)
            )
            scale = np.sqrt(sum(np.sum(np.square(term)) for term in terms))
            noise = np.sqrt(sum(np.sum(np.square(g.numpy() * x)) for g, x in zip(cotangents, noises)))
            self._compare(found, sum(map(np.sum, terms)), scale, noise, ("reverse", *path))
        for mode, derivative, vectors in ("forward", forward, direction), ("reverse", reverse, cotangents):
            if order > 1 and mode in self.modes:
                self.check(
                    lambda *x, derivative=derivative: list(derivative(*x)), [*point, *vectors], order - 1, (mode, *path)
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
        raise ValueError('check_gradients needs an order of 1 or more, and modes out of "forward" and "reverse"')
    if not isinstance(args, tuple | list):
        raise TypeError("check_gradients takes the arguments as a tuple, such as (x,)")
    arguments: Any = tuple(args)
    leaves, structure = optree.tree_flatten(arguments)
    chosen = [i for i, leaf in enumerate(leaves) if _is_floating(leaf)]
    if not chosen:
        raise TypeError("check_gradients needs at least one floating-point argument")

    def flat(*values: Tensor) -> list[Tensor]:
        given = dict(zip(chosen, values))
        variables = [(leaves[i], given.pop(i)) for i in chosen if isinstance(leaves[i], Variable)]
        with Substitution(variables) if variables else nullcontext():
            results = optree.tree_leaves(
                as_function(f)(*structure.unflatten([given.get(i, x) for i, x in enumerate(leaves)]))
            )
            return [asarray(result) for result in results if _is_floating(result)]

    point = [asarray(leaves[i]) for i in chosen]
    if not (results := flat(*point)):
        raise TypeError(f"check_gradients needs at least one floating-point result from {name_of(f)}")
    single = any(x.dtype.itemsize == 4 for x in (*point, *results))
    step, relative, absolute = (3e-3, 2e-2, 2e-3) if single else (1e-6, 1e-5, 1e-7)
    rtol, atol = relative if rtol is None else rtol, absolute if atol is None else atol
    _Checker(name_of(f), modes, step, rtol, atol).check(flat, point, order)
