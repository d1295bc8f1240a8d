"""The transform that follows a function's calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbdiff.core.aliasing import is_frozen, write
from nbdiff.core.errors import TapeError, TracingError
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, refusals
from nbdiff.ops.creation import asarray
from nbdiff.python import arrays, scientific, standard  # noqa: F401 (they register their replacements)
from nbdiff.python.calls import call
from nbdiff.python.shadows import active, is_held_elsewhere, shadowing, with_shadows
from nbdiff.transforms.structures import flatten
from nbdiff.transforms.wrappers import Wrapper


def _is_protected(x: object) -> bool:
    """Whether it is an argument of a transform, which NumPy code may yet write to."""
    if type(x) is not Tensor or not x.ndim:
        return False
    try:
        current().check_writable(x)
    except (TapeError, TracingError):
        return True
    return is_frozen(x)


def _check_no_marker(result: object) -> None:
    """Compiled code may hold on to an ndarray, and then reads the NaN that fills it while it has a shadow."""
    leaves = [x.payload if type(x) is Tensor else x for x in flatten(result)[0]]
    numbers = [x for x in leaves if isinstance(x, float | complex | np.ndarray | np.inexact)]
    if any(np.asarray(x).dtype.kind in "fc" and np.isnan(x).any() for x in numbers) and is_held_elsewhere():
        raise TypeError(
            "from_python cannot follow this function: it writes a tensor into an ndarray that outlives the call, and "
            "returns NaN, as it would if compiled code had read that ndarray"
        )


def _instead(new: Tensor, old: Tensor) -> Tensor:
    return new


class Followed(Wrapper):
    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, partial(Followed, f))
        self._f = f

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        copies = {id(x): (x, copy := asarray(x), copy.serial) for x in args if _is_protected(x)}
        caught: list[Exception] = []
        is_outermost, token = active() is None, refusals.set(caught)
        try:
            with shadowing():
                result = call(self._f, *(copies[id(x)][1] if id(x) in copies else x for x in args), **kwargs)
                result = with_shadows(result) if active() else result
                if active() and is_outermost:
                    _check_no_marker(result)
        finally:
            refusals.reset(token)
        if caught:
            raise caught[-1]
        for original, copy, serial in copies.values():
            if copy.serial != serial:
                write(original, partial(_instead, copy), force=True)
        return result
