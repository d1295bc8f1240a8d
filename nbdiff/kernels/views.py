"""Ops that present the same elements in another arrangement. Eagerly they are NumPy views; compiled, index maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import Gradients, Mask, Params, Plan, Plans, ops
from nbdiff.core.protocols import BarrierOp, Position, ReshapeOp, ViewOp
from nbdiff.core.spec import Shape, Spec, array_spec, broadcast_shapes, make_spec, reshaped_strides
from nbdiff.core.tensor import Tensor, escaped
from nbdiff.core.tracer import producer
from nbdiff.kernels.toolkit import rule_helpers
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.rule_helpers import aligned, unbroadcast

Viewer = Callable[[np.ndarray], np.ndarray]


class NumPyView(Linear):
    """An op that eagerly is a view in NumPy's sense, and so computes nothing."""

    aliases = cheap = cannot_fail = confines_nan = fusible = True

    def viewer(self, spec: Spec, *_: Any, **params: Any) -> Viewer:
        """The NumPy function that takes the view."""
        raise NotImplementedError

    def runner(self, plan: Plan) -> Callable[[Tensor], Tensor]:
        take, weak, spec = self.viewer(plan.specs[0], **plan.params), plan.results[0].weak, None

        def run(x: Tensor) -> Tensor:
            nonlocal spec
            if type(x.payload) is not np.ndarray:
                raise escaped()
            data = take(x.payload)
            if spec is None:
                spec = plan.results[0] if weak else array_spec(data.shape, data.dtype, data.strides)
            return Tensor(data, spec)  # type: ignore[arg-type]

        return run

    def put_back(self, base: Tensor, value: Tensor, params: Params) -> Tensor:
        """For a mere rearrangement, that is the transpose."""
        return self.vjp((True,), value, None, base, **params)[0]  # type: ignore[return-value]


class Alias(NumPyView, ViewOp):
    """The same value under a new name, which recorders can tell from the old one."""

    def __init__(self, name: str, weak: bool = False, cut_reason: str = "") -> None:
        super().__init__(name)
        self.weak, self.cut_reason = weak, cut_reason

    def infer(self, x: Spec) -> Spec:
        return make_spec(x.shape, x.dtype, None, self.weak)

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return (specs[0].has_derivative and not self.cut_reason,)

    def viewer(self, spec: Spec) -> Viewer:
        return lambda data: data

    def positions(self, shape: Shape, /) -> list[Position]:
        return [Position(0, axis) for axis in range(len(shape))]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor) -> Gradients:
        return [g]

    def batch(self, size: int, batched: Mask, *operands: Tensor) -> Tensor:
        return (alias if self.weak else self)(*operands)

    def simplify(self, specialised: bool, *operands: Tensor) -> Tensor | None:
        return None if self.weak else rule_helpers.strong(operands[0])


alias = Alias("alias")
weaken = Alias("weaken", weak=True)
stop_gradient = Alias("stop_gradient", cut_reason="cuts it on purpose")


class Barrier(NumPyView, BarrierOp):
    """What is computed from its result is computed anew. `token` keeps two barriers from being taken for one."""

    fusible = False

    def infer(self, x: Spec, *, token: object) -> Spec:
        return x.dense

    def viewer(self, spec: Spec, *, token: object) -> Viewer:
        return lambda data: data

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return ()

    def plan_cache(self, params: Params) -> Plans:
        return {}

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, token: object) -> Gradients:
        return [g]

    def batch(self, size: int, batched: Mask, x: Tensor, *, token: object) -> Tensor:
        return self(x, token=token)


barrier = Barrier("barrier")


class Reassigned(Linear):
    """`new`, with the gradient going to `initial`. Such is a Variable's value after an assignment inside a trace."""

    cannot_fail = True

    def infer(self, new: Spec, initial: Spec) -> Spec:
        return initial.dense

    def differentiable(self, *specs: Spec, **params: object) -> Mask:
        return False, specs[1].has_derivative

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        return lambda new, initial: Tensor(new.payload, new.spec)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor) -> Gradients:
        return None, g

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Tensor) -> Tensor | None:
        return tangents[1]

    def batch(self, size: int, batched: Mask, *operands: Tensor) -> Tensor:
        return self(*(rule_helpers.with_batch(x, is_batched, size) for x, is_batched in zip(operands, batched)))

    def simplify(self, specialised: bool, *operands: Tensor) -> Tensor:
        return operands[0]


reassigned = Reassigned("reassigned")


class Reshape(NumPyView, ReshapeOp):
    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if math.prod(shape) != x.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape array of size {x.size} into shape {shape}")
        return make_spec(shape, x.dtype)

    def viewer(self, spec: Spec, *, shape: Shape) -> Viewer:
        return lambda data: data.reshape(shape)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Gradients:
        return [self(g, shape=x.shape)]

    def batch(self, size: int, batched: Mask, x: Tensor, *, shape: Shape) -> Tensor:
        return self(x, shape=(size, *shape))

    def simplify(self, specialised: bool, x: Tensor, *, shape: Shape) -> Tensor | None:
        if source := producer(x, self):
            return rule_helpers.reshape(rule_helpers.cast(source.operands[0], x.dtype), shape)
        return view_of_constant(x, shape)


def view_of_constant(x: Tensor, shape: Shape) -> Tensor | None:
    """Any view of a repeated scalar is that scalar, repeated."""
    scalar = source.operands[0] if (source := producer(x, ops.broadcast_to)) else x
    return None if scalar.ndim else rule_helpers.broadcast(rule_helpers.cast(scalar, x.dtype), shape)


class Transpose(NumPyView, ViewOp):
    def infer(self, x: Spec, *, axes: Shape) -> Spec:
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"axes {axes} don't match an array of {x.ndim} dimensions")
        return make_spec(tuple(x.shape[axis] for axis in axes), x.dtype)

    def viewer(self, spec: Spec, *, axes: Shape) -> Viewer:
        return lambda data: data.transpose(axes)

    def positions(self, shape: Shape, /, *, axes: Shape) -> list[Position]:
        return [Position(0, axes.index(axis)) for axis in range(len(shape))]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, axes: Shape) -> Gradients:
        return [self(g, axes=tuple(map(axes.index, range(g.ndim))))]

    def batch(self, size: int, batched: Mask, x: Tensor, *, axes: Shape) -> Tensor:
        return self(x, axes=(0, *(axis + 1 for axis in axes)))

    def simplify(self, specialised: bool, x: Tensor, *, axes: Shape) -> Tensor | None:
        if source := producer(x, self):
            return self(source.operands[0], axes=tuple(source.params["axes"][axis] for axis in axes))
        if list(axes) == sorted(axes):
            return rule_helpers.strong(x)
        return view_of_constant(x, tuple(x.shape[axis] for axis in axes))


class Broadcast(NumPyView, ViewOp):
    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if min(shape, default=0) < 0 or broadcast_shapes(x.shape, shape) != shape:
            raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {shape}")
        return make_spec(shape, x.dtype)

    def viewer(self, spec: Spec, *, shape: Shape) -> Viewer:
        if not spec.contiguous or not spec.size:
            return lambda data: np.broadcast_to(data, shape)
        strides = (0,) * (len(shape) - spec.ndim) + tuple(stride * spec.dtype.itemsize for stride in spec.strides)
        return lambda data: np.ndarray(shape, spec.dtype, data, 0, strides)  # several times faster

    def positions(self, operand_shape: Shape, /, *, shape: Shape) -> list[Position]:
        first = len(shape) - len(operand_shape)
        return [Position(0, None if extent == 1 else axis) for axis, extent in enumerate(operand_shape, first)]

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, shape: Shape) -> Gradients:
        return [unbroadcast(g, x.spec)]

    def batch(self, size: int, batched: Mask, x: Tensor, *, shape: Shape) -> Tensor:
        return self(aligned(x, True, len(shape)), shape=(size, *shape))

    def simplify(self, specialised: bool, x: Tensor, *, shape: Shape) -> Tensor | None:
        if x.spec.weak or x.shape == shape:
            return rule_helpers.broadcast(rule_helpers.strong(x), shape)
        return self(source.operands[0], shape=shape) if (source := producer(x, self)) else None


reshape, transpose, broadcast_to = Reshape("reshape"), Transpose("transpose"), Broadcast("broadcast_to")


def strides_after(plan: Plan, strides: Shape) -> Shape | None:
    """The strides of a view, from those of its base. None if NumPy would have to copy."""
    shape, new_shape = plan.specs[0].shape, plan.results[0].shape
    if not isinstance(plan.op, ViewOp):
        return reshaped_strides(shape, strides, new_shape)
    steps = {x.axis: x.step * stride for x, stride in zip(plan.op.positions(shape, **plan.params), strides)}
    return tuple(steps.get(axis, 0) for axis in range(len(new_shape)))
