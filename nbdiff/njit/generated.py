"""Python functions made from source, for Numba, which has no other way to vary a function's arity and structure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np

from nbdiff.core.spec import DType

internal = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # Python never calls it


def define(parameters: Iterable[str], body: Iterable[str], /, **namespace: Any) -> Any:
    """A function with these lines as its body. They hold only our own names and numbers, never a user's text."""
    namespace |= {"np": np, "__name__": __name__}
    exec("\n    ".join([f"def generated({', '.join(parameters)}):", *body]), namespace)
    return namespace["generated"]


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]


def tuple_of(items: Iterable[str]) -> str:
    return "(" + "".join(f"{item}, " for item in items) + ")"


def scalar_type(dtype: DType) -> str:
    return "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"
