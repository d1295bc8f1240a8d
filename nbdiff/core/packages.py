"""Telling Python's own modules from users'."""

import os
import sys
from functools import cache


@cache
def is_standard_library(package: str) -> bool:
    """The name alone does not say, since a user's `wave.py` or `statistics.py` hides Python's."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_elsewhere = file.endswith(".py") and not file.startswith(os.path.dirname(os.__file__))
    return package in sys.stdlib_module_names and not is_elsewhere
