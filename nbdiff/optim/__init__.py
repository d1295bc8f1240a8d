"""Optimizers. Each updates a parameter and its state in one pass, in place."""

from nbdiff.optim.base import Optimizer
from nbdiff.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
