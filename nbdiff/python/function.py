"""The transform that follows a function's calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from nbdiff.core.aliasing import is_frozen, write
from nbdiff.core.errors import TapeError, TracingError
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, refusals
from nbdiff.ops.creation import asarray
from nbdiff.python import arrays, scientific, standard  # noqa: F401 (they register their replacements)
from nbdiff.python.calls import call
from nbdiff.python.shadows import active, shadowing, with_shadows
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


def _instead(new: Tensor, old: Tensor) -> Tensor:
    return new


class Followed(Wrapper):
    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f, partial(Followed, f))
        self._f = f

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        copies = {id(x): (x, copy := asarray(x), copy.serial) for x in args if _is_protected(x)}
        token = refusals.set(caught := [])
        try:
            with shadowing():
                result = call(self._f, *(copies[id(x)][1] if id(x) in copies else x for x in args), **kwargs)
                result = with_shadows(result) if active() else result
        finally:
            refusals.reset(token)
        if caught:
            raise caught[-1]
        for original, copy, serial in copies.values():
            if copy.serial != serial:
                write(original, partial(_instead, copy), force=True)
        return result
