"""Elementary functions that vectorise: no tables, no loops, and no branch but for a huge angle.

Each takes float32 or float64 values, and is within 4 ulp with or without FMA. Only kernels can call them.
Constants are keyed by the width of the type. Polynomials are minimax fits, constant term first.
"""

from nbdiff.kernels.toolkit.vector_math.angles import arccos, arcsin, arctan, arctan2, hypot
from nbdiff.kernels.toolkit.vector_math.exponential import cosh, exp, exp2, expm1, sigmoid, sinh, tanh
from nbdiff.kernels.toolkit.vector_math.logarithm import arccosh, arcsinh, arctanh, log, log1p, log2, log10
from nbdiff.kernels.toolkit.vector_math.periodic import cos, sin, tan
from nbdiff.kernels.toolkit.vector_math.real_power import power

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cos", "cosh", "exp", "exp2", "expm1",
    "hypot", "log", "log1p", "log2", "log10", "power", "sigmoid", "sin", "sinh", "tan", "tanh",
]  # fmt: skip
