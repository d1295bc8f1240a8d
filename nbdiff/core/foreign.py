"""Other libraries' arrays, which may mean more than their elements."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import numpy as np

from nbdiff.core.errors import warn

_LABELLED = "pandas", "polars", "xarray"  # beside a tensor, theirs count as plain arrays


_Answer = TypeVar("_Answer")


def _by_type(function: Callable[..., _Answer]) -> Callable[..., _Answer]:
    return lru_cache(256)(function)


def _library(kind: type) -> str:
    return next((name for base in kind.__mro__ if (name := base.__module__.partition(".")[0]) in _LABELLED), "")


@_by_type
def is_labelled(kind: type) -> bool:
    return bool(_library(kind))


@_by_type
def overrides_numpy(kind: type, protocol: str = "__array_ufunc__") -> bool:
    """Whether a type that is not ours has its own way with NumPy's functions."""
    plain = getattr(np.ndarray, protocol)
    return getattr(kind, protocol, plain) is not plain and not hasattr(kind, "_is_variable")


@_by_type
def takes_precedence(kind: type, protocol: str = "__array_ufunc__") -> bool:
    """Whether such a type, and not a tensor, serves a call that has both (NEP 13 and NEP 18)."""
    return overrides_numpy(kind, protocol) and not _library(kind)


@_by_type
def _lost_meaning(kind: type) -> str:
    if issubclass(kind, np.matrix):
        return "an np.matrix as a plain array, so `*` and `**` become elementwise"
    if _library(kind) == "xarray":
        return "an xarray object as a plain array, which broadcasts by position and not by name"
    has_units = takes_precedence(kind) and (hasattr(kind, "unit") or hasattr(kind, "units"))
    return "an array with units as plain numbers" * has_units


def warn_of_lost_meaning(value: object) -> None:
    if lost := _lost_meaning(type(value)):
        warn(f"nbdiff reads {lost}. If that is what you mean, convert it with np.asarray.")
