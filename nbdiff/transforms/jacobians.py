"""Jacobians, as batched products with a basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from nbdiff.autodiff.linearity import Linearity
from nbdiff.autodiff.recording import Recording
from nbdiff.autodiff.tangents import transposed
from nbdiff.core.errors import GradientError, TracingError
from nbdiff.core.op import Gradients, ops
from nbdiff.core.recorder import current
from nbdiff.core.spec import DType, Shape, complex_dtype, make_spec
from nbdiff.core.tensor import Tensor
from nbdiff.kernels.toolkit.rule_helpers import broadcast, cast, conj, move_axis, reshape, zeros
from nbdiff.ops.creation import eye
from nbdiff.ops.shapes import stack
from nbdiff.transforms.vmap import map_vectors

Pull = Callable[[Gradients], Gradients]  # from the results' cotangents to the sources' gradients


def over_basis(linear: Callable[[Tensor], Gradients], shape: Shape, dtype: DType) -> Gradients:
    """The results of a linear function for every unit array of a shape, stacked along a new first axis."""
    size = math.prod(shape)
    basis = reshape(eye(size, dtype=dtype), (size, *shape))
    try:
        return map_vectors(linear)(basis)
    except TracingError:
        if current().tracer or not size:
            raise
    return [None if column[0] is None else stack(column) for column in zip(*map(linear, basis))]  # a rule needs values


def table(
    pull: Pull, outs: Sequence[Tensor], sources: Sequence[Tensor], wants_zeros: bool, holomorphic: bool = False
) -> list[Gradients]:
    """For each result, a block for each source. The mode is the one that needs the smaller basis."""
    if not holomorphic:
        _check_one_is_real(outs, sources)
    rows: Sequence[Gradients] = []
    if sum(x.size for x in outs) >= sum(x.size for x in sources):
        with suppress(GradientError):  # a user's backward rule may have no transpose
            rows = list(zip(*(_forward_column(pull, outs, sources, j, holomorphic) for j in range(len(sources)))))
    rows = rows or [_reverse_row(pull, outs, i, holomorphic) for i in range(len(outs))]
    return [
        [_block(found, y.shape + x.shape, y, x, wants_zeros) for found, x in zip(row, sources)]
        for row, y in zip(rows, outs)
    ]


def _check_one_is_real(outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if all(any(x.spec.is_complex for x in side) for side in (outs, sources)):
        raise TypeError(
            "a complex result has no single Jacobian by a complex argument, unless the function is holomorphic. "
            "Then use nd.jacobian with holomorphic=True. Otherwise split one of them into its real and imaginary parts."
        )


def _in_both_parts(linear: Callable[[Tensor], Gradients], dtype: DType) -> Callable[[Tensor], Gradients]:
    """A map from complex vectors to real ones is linear in each part. Its two answers form one complex number."""

    def both(vector: Tensor) -> Gradients:
        return [None if re is None else ops.pair(re, im) for re, im in zip(linear(vector), linear(vector * 1j))]

    return both if dtype.kind == "c" else linear


def _block(found: Tensor | None, shape: Shape, out: Tensor, source: Tensor, wants_zeros: bool) -> Tensor | None:
    dtype = complex_dtype(source.dtype) if out.spec.is_complex else source.dtype
    if found is None:
        return zeros(make_spec(shape, dtype)) if wants_zeros else None
    return cast(ops.reshape(found, shape=shape), dtype)


def _only(count: int, position: int, vector: Tensor) -> Gradients:
    return [vector if i == position else None for i in range(count)]


def _reverse_row(pull: Pull, outs: Sequence[Tensor], i: int, holomorphic: bool) -> Gradients:
    back = lambda seed: pull(_only(len(outs), i, seed))
    row = over_basis(back if holomorphic else _in_both_parts(back, outs[i].dtype), outs[i].shape, outs[i].dtype)
    return [conj(x) if holomorphic and x is not None else x for x in row]


def _forward_column(
    pull: Pull, outs: Sequence[Tensor], sources: Sequence[Tensor], j: int, holomorphic: bool
) -> Gradients:
    """Tangents come from transposing the recorded pass, so `f` runs once, whatever it branches on or assigns."""

    def checked(*seeds: Tensor) -> Gradients:
        with Linearity("the backward pass", seeds):
            return pull(seeds)

    def push(tangent: Tensor) -> Gradients:
        return transposed(checked, [x.spec for x in outs], _only(len(sources), j, tangent))

    columns = over_basis(
        push if holomorphic else _in_both_parts(push, sources[j].dtype), sources[j].shape, sources[j].dtype
    )
    return [None if column is None else move_axis(column, 0, -1) for column in columns]


def of_recording(
    tape: Recording, target: Tensor, sources: Sequence[Tensor], wants_zeros: bool, per_example: bool
) -> Gradients:
    if per_example and not all(x.ndim and x.shape[:1] == target.shape[:1] for x in sources):
        raise ValueError(
            f"batch_jacobian needs a common first axis, not shapes {[x.shape for x in (target, *sources)]}"
        )
    tape.begin_answer(sources)
    if per_example:
        blocks = _per_example(tape, target, sources, wants_zeros)
    else:
        (blocks,) = table(lambda seeds: tape.backward([target], seeds, sources), [target], sources, wants_zeros)
    if not tape.persistent:
        tape.saved.clear()
    return blocks


def _per_example(tape: Recording, target: Tensor, sources: Sequence[Tensor], wants_zeros: bool) -> Gradients:
    _check_one_is_real([target], sources)
    pull = _in_both_parts(lambda seed: tape.backward([target], [broadcast(seed, target.shape)], sources), target.dtype)
    rows = [None if row is None else move_axis(row, 0, 1) for row in over_basis(pull, target.shape[1:], target.dtype)]
    return [_block(row, target.shape + x.shape[1:], target, x, wants_zeros) for row, x in zip(rows, sources)]
