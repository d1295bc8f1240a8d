"""Splines through samples, with SciPy's names and arguments. They are differentiable in the samples and the points."""

from nbdiff.interpolate.cubic import CubicSpline
from nbdiff.interpolate.grids import map_coordinates

__all__ = ["CubicSpline", "map_coordinates"]
__dir__ = __all__.copy
