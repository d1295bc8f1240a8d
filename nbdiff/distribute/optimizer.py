"""Optimizers that step with the mean of all ranks' gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbdiff.autodiff.slices import IndexedSlices
from nbdiff.core.op import ops
from nbdiff.core.recorder import current
from nbdiff.core.tensor import Tensor, operand
from nbdiff.core.variable import Variable
from nbdiff.distribute.collectives import broadcast, exchange, size
from nbdiff.kernels.families import cast, zeros
from nbdiff.ops.creation import asarray
from nbdiff.optim import SAM, Optimizer


def _dense_and_rows(gradient: Any, variable: Variable) -> tuple[Tensor, Tensor]:
    """A gradient in a form that is the same on every rank: dense, with marks on the rows that a sparse one has."""
    if not isinstance(variable, Variable) or not variable._spec.floating:
        raise TypeError(f"expected (gradient, floating-point Variable) pairs, but got {variable!r} to update")
    rows = asarray(np.zeros(variable.shape[:1] or 0, variable.dtype))
    if isinstance(gradient, IndexedSlices):
        dense = gradient.to_dense()
        if dense.shape == variable.shape:
            rows = ops.scatter_add(rows, np.ones(gradient.indices.shape, variable.dtype), gradient.indices, axis=0)
    else:
        dense = zeros(variable._spec) if gradient is None else operand(gradient)
    if dense.shape != variable.shape:
        raise ValueError(
            f"a gradient of shape {dense.shape} does not fit {variable._label()} of shape {variable.shape}"
        )
    return cast(dense, variable.dtype), rows


def _sparse(dense: Tensor, marks: Tensor) -> IndexedSlices:
    """Just the marked rows, since optimizers leave the others' state alone. The zero rows point to a marked one."""
    is_marked = marks > 0
    return IndexedSlices(dense, ops.where(is_marked, np.arange(len(marks)), is_marked.argmax()), dense.shape)


def _averaged(gradients: Sequence[Any], variables: Sequence[Variable], *extras: Tensor) -> tuple[list[Any], Any]:
    """A mean is dense if any rank's gradient is, or else sparse if any is, or else None."""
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
    kinds = zip(is_dense, is_sparse, means[::2], means[1::2])
    return [g if dense else _sparse(g, rows) if sparse else None for dense, sparse, g, rows in kinds], means[
        len(arrays) :
    ]


def _identities(gradients: Iterable[Any]) -> list[int | None]:
    return [getattr(g.values if isinstance(g, IndexedSlices) else g, "_serial", None) for g in gradients]


class DataParallel:
    """Averages gradients for `base`, to which it passes every other attribute."""

    base: Any
    _pending: list[int | None] | None  # the gradients just handed out, which need no second averaging

    def __init__(self, base: Optimizer) -> None:
        vars(self).update(base=base, _pending=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.base, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return DataParallel, (self.base,)

    minimize = Optimizer.minimize

    def _value_and_gradients(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> tuple[Tensor, Any]:
        loss, gradients = self.base._value_and_gradients(loss_fn, variables)
        if size() > 1:
            gradients, (loss,) = _averaged(gradients, variables, loss)
            self._pending = _identities(gradients)
        return loss, gradients

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Take one step with the mean of every rank's gradients. All ranks list the same variables, in one order."""
        pairs = list(pairs)
        gradients, variables = [g for g, _ in pairs], [x for _, x in pairs]
        pending, self._pending = self._pending, None
        if size() > 1 and _identities(gradients) != pending:
            gradients, _ = _averaged(gradients, variables)
        self.base.apply_gradients(zip(gradients, variables))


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
