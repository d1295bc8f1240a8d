"""Optimizers that step with the mean of all ranks' gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbdiff.autodiff.slices import IndexedSlices
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.variable import Variable, label_of
from nbdiff.distribute.collectives import broadcast, exchange, size
from nbdiff.kernels.toolkit.rule_helpers import cast, zeros
from nbdiff.ops.creation import asarray
from nbdiff.optim import SAM, Optimizer
from nbdiff.optim.gradients import as_loss_function, as_variables, check_shape, warn_of_frozen
from nbdiff.optim.wrapper import OptimizerWrapper


def _dense_and_rows(gradient: Any, variable: Variable) -> tuple[Tensor, Tensor]:
    """A gradient in a form that is the same on every rank: dense, with marks on the rows that a sparse one has."""
    if not isinstance(variable, Variable) or not variable.spec.has_derivative:
        raise TypeError(f"expected (gradient, floating-point Variable) pairs, but got {variable!r} to update")
    rows = asarray(np.zeros(variable.shape[:1] or 0, variable.dtype))
    is_sparse = isinstance(gradient, IndexedSlices)
    dense = gradient.to_dense() if is_sparse else zeros(variable.spec) if gradient is None else operand(gradient)
    check_shape(dense, variable, label_of(variable))
    if is_sparse:
        rows = ops.scatter_add(rows, np.ones(gradient.indices.shape, variable.dtype), gradient.indices, axis=0)
    return cast(dense, variable.dtype), rows


def _sparse(dense: Tensor, marks: Tensor) -> IndexedSlices:
    """Just the marked rows, since optimizers leave the others' state alone. The zero rows point to a marked one."""
    is_marked = marks > 0
    return IndexedSlices(dense, ops.where(is_marked, np.arange(len(marks)), is_marked.argmax()), dense.shape)


def _averaged(
    gradients: Sequence[Any], variables: Sequence[Variable], *extras: Tensor
) -> tuple[list[Any], list[Tensor]]:
    """The means of the gradients and of the extras.

    A gradient's mean is dense if any rank's gradient is, or else sparse if any is, or else None.
    """
    is_sparse = np.array([isinstance(g, IndexedSlices) for g in gradients], bool)
    is_dense = np.array([g is not None for g in gradients], bool) & ~is_sparse
    arrays = [x for pair in zip(gradients, variables) for x in _dense_and_rows(*pair)]
    # A trace must know each kind beforehand. It assumes this rank's, and the exchange checks that.
    is_traced = current().tracer is not None
    forbidden = np.concatenate([~is_dense, ~is_dense & ~is_sparse]) & is_traced
    dtype = np.result_type(np.float32, *(x.dtype for x in variables))
    means, counts = exchange([*arrays, *extras], dtype, [*is_dense, *is_sparse], [*forbidden])
    if not is_traced:
        is_dense, is_sparse = counts.numpy().reshape(2, -1) > 0
    averaged = [
        mean if dense else _sparse(mean, marks) if sparse else None
        for dense, sparse, mean, marks in zip(is_dense, is_sparse, means[::2], means[1::2])
    ]
    return averaged, means[len(arrays) :]


class DataParallel(OptimizerWrapper):
    """Averages gradients for `base`, to which it passes every other attribute."""

    def __init__(self, base: Optimizer) -> None:
        self.base = base

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "base":
            super().__setattr__(name, value)
        else:
            setattr(self.base, name, value)

    def __dir__(self) -> list[str]:
        return ["base", *dir(self.base)]

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Iterable[Variable]) -> Tensor:
        """Take one step down the mean of every rank's gradient, and return the mean loss before the step."""
        variables = as_variables(variables)
        warn_of_frozen(variables)
        loss, gradients = self._value_and_gradients(as_loss_function(loss_fn), variables)
        self.base.apply_gradients(zip(gradients, variables))
        return loss

    def _value_and_gradients(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> tuple[Tensor, Any]:
        loss, gradients = self.base._value_and_gradients(loss_fn, variables)
        if size() > 1:
            gradients, (loss,) = _averaged(gradients, variables, loss)
        return loss, gradients

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Take one step with the mean of every rank's gradients. All ranks list the same variables, in one order."""
        pairs = list(pairs)
        gradients, variables = [g for g, _ in pairs], [x for _, x in pairs]
        if size() > 1:
            gradients, _ = _averaged(gradients, variables)
        self.base.apply_gradients(zip(gradients, variables))

    def update(self, gradients: object, state: object, params: object) -> NoReturn:
        """Refuses, since no derivative passes through an average over ranks."""
        raise TypeError("update does not average: pass nd.distribute.average(gradients) to the plain optimizer's")


def _wrapped(optimizer: Any) -> Any:
    if isinstance(optimizer, SAM):  # both of its gradients come through its base
        optimizer = copy.copy(optimizer)
        optimizer.base = _wrapped(optimizer.base)
        return optimizer
    if not isinstance(optimizer, Optimizer | DataParallel):
        raise TypeError(f"data_parallel wraps an optimizer, such as SGD(0.1), not {optimizer!r}")
    return DataParallel(optimizer) if isinstance(optimizer, Optimizer) else optimizer


def data_parallel(optimizer: Any, variables: Any) -> Any:
    """An optimizer like the one given, which averages gradients, and the loss of `minimize`, over all ranks.

    `variables`, any structure of Variables and modules, are given the values that they have on rank 0.
    """
    wrapped = _wrapped(optimizer)
    broadcast(variables)
    return wrapped
