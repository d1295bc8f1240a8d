"""Saving and restoring Variables, modules, optimizers and generators."""

from nbdiff.checkpoint.trees import restore, save

__all__ = ["restore", "save"]
