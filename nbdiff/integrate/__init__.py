"""Ordinary differential equations."""

from nbdiff.integrate.ivp import OdeResult, solve_ivp

__all__ = ["OdeResult", "solve_ivp"]
__dir__ = __all__.copy
