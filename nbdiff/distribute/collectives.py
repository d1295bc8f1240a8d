"""Dividing work among the ranks, and putting their results together."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbdiff.core.errors import TracingError
from nbdiff.core.op import ops
from nbdiff.core.recorder import EAGER, current, under
from nbdiff.core.spec import DType, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.core.variable import Variable
from nbdiff.distribute.job import join
from nbdiff.kernels.collective import mean_over_ranks
from nbdiff.kernels.toolkit.rule_helpers import cast, reshape
from nbdiff.nn.module import Module, members
from nbdiff.ops.creation import asarray
from nbdiff.random import Generator
from nbdiff.transforms.structures import flatten

_job = join()
with under(EAGER):  # the first use of nd.distribute may be inside a trace
    _channel = Variable([(_job and _job.summation_address) or 0], trainable=False)
    _weight = Variable([1.0], trainable=False)
_has_uneven_shards = _has_weight = False


def rank() -> int:
    """This process's number, from 0."""
    return _job.rank if _job else 0


def size() -> int:
    """How many ranks there are."""
    return _job.size if _job else 1


def shard(batch: Any) -> Any:
    """This rank's rows of an array, or of each array in a nested structure. Lower ranks get any rows left over."""
    global _has_uneven_shards
    arrays, structure = flatten(batch, is_leaf=_is_list_of_numbers)
    arrays = [x if isinstance(x, Tensor) else np.asarray(x) for x in arrays]
    if len(lengths := {x.shape[:1] for x in arrays}) != 1 or () in lengths:
        raise ValueError(f"shard needs arrays with one number of rows, not of shapes {[x.shape for x in arrays]}")
    rows, extra = divmod(len(arrays[0]), size())
    start, stop = (i * rows + min(i, extra) for i in (rank(), rank() + 1))
    _has_uneven_shards |= extra > 0
    return structure.unflatten([x[start:stop] for x in arrays])


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(np.isscalar(x) or _is_list_of_numbers(x) for x in node)


def set_weight(weight: Any) -> None:
    """Say how much this rank counts in the averages that follow: usually, how many rows its loss is the mean of."""
    global _has_weight
    if np.ndim(weight) or (not isinstance(weight, Tensor) and not 0 <= weight < np.inf):
        raise ValueError(f"a rank's weight must be one finite number that is not negative, not {weight}")
    _weight.assign(reshape(asarray(weight, float), (1,)))
    _has_weight = True


def _lacks_weight() -> bool:
    return _has_uneven_shards and not _has_weight


def exchange(
    arrays: Sequence[Tensor], dtype: DType, flags: Sequence[bool] = (), forbidden: Sequence[bool] = ()
) -> tuple[list[Tensor], Tensor]:
    """The weighted means of the arrays, and how many ranks set each flag, from one all-reduce in `dtype`."""
    current().depend_on(_lacks_weight)
    if _lacks_weight():
        raise ValueError(
            "shard gave the ranks different numbers of rows, so they cannot count equally. "
            "Call nd.distribute.set_weight(len(x)) with this rank's rows before each step."
        )
    if dtype.kind == "c":
        parts, counts = exchange([y for x in arrays for y in (x.real, x.imag)], real_dtype(dtype), flags, forbidden)
        return [
            ops.pair(re, im) if x.spec.is_complex else re for x, re, im in zip(arrays, parts[::2], parts[1::2])
        ], counts
    parts = [asarray(flags, dtype), *(cast(reshape(x, (x.size,)), dtype) for x in arrays), asarray([1], dtype)]
    values = ops.stop_gradient(ops.concatenate(*parts, axis=0))
    channel, means = mean_over_ranks(_channel, _weight, np.array(forbidden, bool), values)
    _channel.assign(channel)
    ends = list(itertools.accumulate(part.size for part in parts))
    found = [asarray(means[a:b].reshape(x.shape), x.dtype) for x, a, b in zip(arrays, ends, ends[1:])]
    return found, means[: len(flags)]


def average(tree: Any) -> Any:
    """The weighted mean over all ranks of each array or number in a structure. No gradient passes through it."""
    leaves, structure = flatten(tree)
    arrays = [x if x.spec.has_derivative else asarray(x, float) for x in map(asarray, leaves)]
    if _job and arrays:
        arrays, _ = exchange(arrays, np.result_type(*(x.dtype for x in arrays)))
    return structure.unflatten(map(ops.stop_gradient, arrays))


def _variables_in(leaf: Any) -> list[Variable]:
    if isinstance(leaf, Variable):
        return [leaf]
    if isinstance(leaf, Module):  # its generators are left alone, so that ranks can draw different masks
        generators = [x for _, x in members(leaf) if isinstance(x, Generator)]
        streams = {id(x) for generator in generators for x in generator._named_variables().values()}
        return [x for x in leaf.variables if id(x) not in streams]
    raise TypeError(f"expected Variables and modules to broadcast, not a {type(leaf).__name__}")


def broadcast(tree: Any) -> None:
    """Give the Variables and modules in a structure the values that they have on rank 0."""
    if current().tracer:
        raise TracingError("broadcast, and data_parallel which calls it, must be called outside of jit")
    variables = [x for leaf in flatten(tree)[0] for x in _variables_in(leaf)]
    if not _job:
        return
    layout = str([(x.shape, x.dtype.str) for x in variables])
    fingerprint = np.frombuffer(hashlib.sha256(layout.encode()).digest(), np.uint8)
    if not np.array_equal(_job.from_first(fingerprint), fingerprint):
        raise ValueError(f"the variables of rank {rank()} differ from those of rank 0 in number, shape or dtype")
    for variable in variables:
        variable.assign(_job.from_first(variable.numpy()))
