"""Saving and restoring Variables, modules, optimizers and generators."""

from nbdiff.checkpoint.functions import load, restore, save

__all__ = ["load", "restore", "save"]
