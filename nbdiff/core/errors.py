"""The exceptions and warnings, and how they find the user's line."""

import contextlib
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType

_OURS = f"{Path(__file__).parent.parent}{os.sep}", contextlib.__file__


class Error(Exception):
    """The base of nbdiff's own exceptions."""


class TapeError(Error, RuntimeError):
    """A tape or accumulator was used in a way that cannot give the right answer."""


class GradientError(Error, ValueError):
    """A derivative does not exist, or a user's rule returned a wrong one."""


class TracingError(Error, TypeError):
    """Traced code needed a concrete value, or did something that a trace cannot repeat."""


class ConvergenceError(Error, RuntimeError):
    """A solver did not reach its tolerance."""


class OtherBranch(TracingError):
    """A trace was run on values for which its function takes another Python branch."""


class StaleGradientWarning(UserWarning):
    """A Variable was assigned between the forward pass and `gradient`."""


class RetraceWarning(UserWarning):
    """A `jit` function keeps being traced again."""


for _public in Error, TapeError, GradientError, TracingError, ConvergenceError, StaleGradientWarning, RetraceWarning:
    _public.__module__ = "nbdiff"  # so that a traceback shows the name to catch


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_OURS) and frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    """The innermost place on the call stack that is outside nbdiff."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_called_by_user(depth: int) -> bool:
    """Whether the code so many calls above the caller is outside nbdiff."""
    return not sys._getframe(depth + 1).f_code.co_filename.startswith(_OURS)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", None) or type(function).__name__


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """From Python 3.14, `inspect` evaluates annotations unless told not to, and fails on names that only mypy sees."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
