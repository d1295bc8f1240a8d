"""Optimizers. Each updates a parameter and its state in one pass, in place."""

from nbdiff.optim import schedules
from nbdiff.optim.base import Optimizer
from nbdiff.optim.rules import SGD, Adagrad, Adam, Adamax, AdamW, Lion, RMSprop
from nbdiff.optim.sam import SAM

__all__ = ["SAM", "SGD", "Adagrad", "Adam", "AdamW", "Adamax", "Lion", "Optimizer", "RMSprop", "schedules"]
__dir__ = __all__.copy
