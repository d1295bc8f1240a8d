"""Ops that present the same elements in another arrangement. Eagerly they are NumPy views; compiled, index maps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbdiff.core.op import Gradients, Mask, Plan, ops
from nbdiff.core.spec import Shape, Spec, array_spec, broadcast_shapes, make_spec, reshaped_strides
from nbdiff.core.tensor import Tensor, escaped
from nbdiff.core.tracer import made_by
from nbdiff.kernels.toolkit import rule_helpers
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.kernels.toolkit.rule_helpers import aligned, unbroadcast

# Where an operand's axis is, given the result's index: an offset, and (result axis, step) unless it is fixed.
Position = tuple[int, tuple[tuple[int, int], ...]]


class View(Linear):
    lowering = "view"
    aliases = True

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        """The NumPy function that takes the view."""
        raise NotImplementedError

    def runner(self, plan: Plan) -> Callable[[Tensor], Tensor]:
        take, weak, spec = self.viewer(plan.specs[0], **plan.params), plan.results[0].weak, None

        def run(x: Tensor) -> Tensor:
            nonlocal spec
            if type(x._data) is not np.ndarray:
                raise escaped()
            data = take(x._data)
            if spec is None:
                spec = plan.results[0] if weak else array_spec(data.shape, data.dtype, data.strides)
            return Tensor(data, spec)  # type: ignore[arg-type]

        return run

    def put_back(self, base: Tensor, value: Tensor, **params: Any) -> Tensor:
        """For a mere rearrangement, that is the transpose."""
        return self.vjp((True,), value, None, base, **params)[0]  # type: ignore[return-value]


class Alias(View):
    """The same value under a new name, which recorders can tell from the old one."""

    def __init__(self, name: str, weak: bool = False, severs: str = "") -> None:
        super().__init__(name)
        self.weak, self.severs = weak, severs

    def infer(self, x: Spec) -> Spec:
        return make_spec(x.shape, x.dtype, None, self.weak)

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return (specs[0].floating and not self.severs,)

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        return lambda data: data

    def positions(self, shape: Shape, **params: Any) -> list[Position]:
        return [(0, ((axis, 1),)) for axis in range(len(shape))]

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return [g]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return (alias if self.weak else self)(*operands, **params)

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        return None if self.weak else rule_helpers.strong(operands[0])


alias = Alias("alias")
Alias("weaken", weak=True)
Alias("stop_gradient", severs="cuts it on purpose")


class Barrier(Alias):
    """A copy that the compiler cannot see through, so that what is computed from it is computed anew."""

    lowering = "barrier"

    def infer(self, x: Spec, *, token: object) -> Spec:  # type: ignore[override]
        return x.dense

    def reads(self, plan: Plan, tracked: Mask) -> Sequence[int]:
        return ()

    def plan_cache(self, params: Any) -> dict[Any, Any]:
        return {}

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> None:
        return None


Barrier("barrier")


class Reassigned(Linear):
    """`new`, with the gradient going to `initial`. Such is a Variable's value after an assignment inside a trace."""

    def infer(self, new: Spec, initial: Spec) -> Spec:
        return initial.dense

    def differentiable(self, *specs: Spec, **params: Any) -> Mask:
        return False, specs[1].floating

    def runner(self, plan: Plan) -> Callable[..., Tensor]:
        return lambda new, initial: Tensor(new._data, new._spec)

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return None, g

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Tensor, **params: Any) -> Any:
        return tangents[1]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(*(rule_helpers.with_batch(x, is_batched, size) for x, is_batched in zip(operands, batched)))

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor:
        return operands[0]


Reassigned("reassigned")


class Reshape(View):
    lowering = "reshape"

    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if math.prod(shape) != x.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape array of size {x.size} into shape {shape}")
        return make_spec(shape, x.dtype)

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        shape = params["shape"]
        return lambda data: data.reshape(shape)

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return [self(g, shape=operands[0].shape)]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(*operands, shape=(size, *params["shape"]))

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        (x,), shape = operands, params["shape"]
        if source := made_by(x, self):
            return rule_helpers.reshape(rule_helpers.cast(source.operands[0], x.dtype), shape)
        return view_of_constant(x, shape)


def view_of_constant(x: Tensor, shape: Shape) -> Tensor | None:
    """Any view of a repeated scalar is that scalar, repeated."""
    scalar = source.operands[0] if (source := made_by(x, ops.broadcast_to)) else x
    return None if scalar.ndim else rule_helpers.broadcast(rule_helpers.cast(scalar, x.dtype), shape)


class Transpose(View):
    def infer(self, x: Spec, *, axes: Shape) -> Spec:
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"axes {axes} don't match an array of {x.ndim} dimensions")
        return make_spec(tuple(x.shape[axis] for axis in axes), x.dtype)

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        axes = params["axes"]
        return lambda data: data.transpose(axes)

    def positions(self, shape: Shape, *, axes: Shape) -> list[Position]:
        return [(0, ((axes.index(axis), 1),)) for axis in range(len(shape))]

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return [self(g, axes=tuple(map(params["axes"].index, range(g.ndim))))]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(*operands, axes=(0, *(axis + 1 for axis in params["axes"])))

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        (x,), axes = operands, params["axes"]
        if source := made_by(x, self):
            return self(source.operands[0], axes=tuple(source.params["axes"][axis] for axis in axes))
        if list(axes) == sorted(axes):
            return rule_helpers.strong(x)
        return view_of_constant(x, tuple(x.shape[axis] for axis in axes))


class Broadcast(View):
    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if min(shape, default=0) < 0 or broadcast_shapes(x.shape, shape) != shape:
            raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {shape}")
        return make_spec(shape, x.dtype)

    def viewer(self, spec: Spec, **params: Any) -> Callable[[np.ndarray], np.ndarray]:
        shape = params["shape"]
        if not spec.contiguous or not spec.size:
            return lambda data: np.broadcast_to(data, shape)
        strides = (0,) * (len(shape) - spec.ndim) + tuple(stride * spec.dtype.itemsize for stride in spec.strides)
        return lambda data: np.ndarray(shape, spec.dtype, data, 0, strides)  # several times faster

    def positions(self, operand_shape: Shape, *, shape: Shape) -> list[Position]:
        first = len(shape) - len(operand_shape)
        return [(0, () if extent == 1 else ((axis, 1),)) for axis, extent in enumerate(operand_shape, first)]

    def vjp(self, needed: Mask, g: Tensor, out: Any, *operands: Tensor, **params: Any) -> Gradients:
        return [unbroadcast(g, operands[0]._spec)]

    def batch(self, size: int, batched: Mask, *operands: Tensor, **params: Any) -> Tensor:
        return self(aligned(operands[0], True, len(params["shape"])), shape=(size, *params["shape"]))

    def simplify(self, specialised: bool, *operands: Tensor, **params: Any) -> Tensor | None:
        (x,) = operands
        if x._spec.weak or x.shape == params["shape"]:
            return rule_helpers.broadcast(rule_helpers.strong(x), params["shape"])
        return self(source.operands[0], **params) if (source := made_by(x, self)) else None


Reshape("reshape")
Transpose("transpose")
Broadcast("broadcast_to")


def strides_after(plan: Plan, strides: Shape) -> Shape | None:
    """The strides of a view, from those of its base. None if NumPy would have to copy."""
    op: Any = plan.op
    shape, new_shape = plan.specs[0].shape, plan.results[0].shape
    if isinstance(op, Reshape):
        return reshaped_strides(shape, strides, new_shape)
    moves = zip(op.positions(shape, **plan.params), strides)
    steps = {axis: step * stride for (_, along), stride in moves for axis, step in along}
    return tuple(steps.get(axis, 0) for axis in range(len(new_shape)))
