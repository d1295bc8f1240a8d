"""Roots and fixed points, which are differentiable by all that their functions depend on."""

from nbdiff.optimize.bracket import root_scalar
from nbdiff.optimize.newton import fixed_point, root

__all__ = ["fixed_point", "root", "root_scalar"]
__dir__ = __all__.copy
