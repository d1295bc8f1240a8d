"""The values that the settings of optimizers and schedules may take."""

import math
import numbers
from collections.abc import Callable
from typing import Any

Range = tuple[Callable[[float], bool], str]
POSITIVE: Range = (lambda x: x > 0), "positive"
NOT_NEGATIVE: Range = (lambda x: 0 <= x < math.inf), "finite and at least 0"
FRACTION: Range = (lambda x: 0 <= x < 1), "at least 0 and below 1"


def number(name: str, value: Any, allowed: Range = NOT_NEGATIVE) -> float:
    """A setting as a float, if it is in its range."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    holds, description = allowed
    if not holds(float(value)):
        raise ValueError(f"{name} must be {description}, not {value}")
    return float(value)
