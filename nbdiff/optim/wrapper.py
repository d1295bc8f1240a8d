"""Optimizers that are built around another."""

from typing import Any


class OptimizerWrapper:
    """Changes how the gradients are found. The update, its settings and all state are those of `base`."""

    base: Any


def innermost(optimizer: Any) -> Any:
    """The optimizer that makes the updates. Anything but a wrapper is returned as it is."""
    while isinstance(optimizer, OptimizerWrapper):
        optimizer = optimizer.base
    return optimizer
