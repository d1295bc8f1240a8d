"""SciPy's optimizers, supplied with compiled derivatives."""

from nbdiff.scipy.solvers import least_squares, minimize

__all__ = ["least_squares", "minimize"]
__dir__ = __all__.copy
