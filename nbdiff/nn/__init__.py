"""Neural-network functions and layers."""

from nbdiff.nn.losses import cross_entropy

__all__ = ["cross_entropy"]
