"""Compiling a function into one native call."""

from nbdiff.transforms.jit.function import Jitted, jit

__all__ = ["Jitted", "jit"]  # pickles name them here
