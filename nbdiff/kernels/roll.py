"""Rolling along an axis. It is an op so that its gradient is the opposite roll, and not a sum of padded parts."""

from collections.abc import Callable

import numpy as np

from nbdiff.core.op import Gradients, Mask, Plan, RuleFunction, ops
from nbdiff.core.spec import Shape, Spec
from nbdiff.core.tensor import Tensor, concrete
from nbdiff.kernels.slicing import WindowIndex, numpy_index
from nbdiff.kernels.toolkit.families import Linear
from nbdiff.runtime.entry import allocator


def _parts(shape: Shape, shift: int, axis: int) -> list[WindowIndex]:
    """The two windows that make up the result, in its order."""
    whole, cut = tuple(map(range, shape)), -shift % max(shape[axis], 1)
    return [(*whole[:axis], span, *whole[axis + 1 :]) for span in (whole[axis][cut:], whole[axis][:cut])]


def _roller(spec: Spec, shift: int, axis: int) -> Callable[[Tensor], Tensor]:
    first, second = map(numpy_index, _parts(spec.shape, shift, axis))
    allocate = allocator(spec)

    def run(x: Tensor) -> Tensor:
        data, result = concrete(x, "rolling"), allocate()
        np.concatenate((data[first], data[second]), axis, result.payload)
        return result

    return run


class Roll(Linear):
    """It is of no family of the compiler's, as `simplify` always replaces it."""

    cannot_fail = True

    def infer(self, x: Spec, *, shift: int, axis: int) -> Spec:
        return x.dense

    def runner(self, plan: Plan) -> Callable[[Tensor], Tensor]:
        return _roller(plan.results[0], **plan.params)

    def eager_vjp(self, plan: Plan, needed: Mask, in_place: bool) -> RuleFunction:
        back = _roller(plan.results[0], -plan.params["shift"], plan.params["axis"])
        return lambda g: (back(g),)

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, x: Tensor, *, shift: int, axis: int) -> Gradients:
        return [self(g, shift=-shift, axis=axis)]

    def batch(self, size: int, batched: Mask, x: Tensor, *, shift: int, axis: int) -> Tensor:
        return self(x, shift=shift, axis=axis + 1)

    def simplify(self, specialised: bool, x: Tensor, *, shift: int, axis: int) -> Tensor:
        return ops.concatenate(*(ops.window(x, index=part) for part in _parts(x.shape, shift, axis)), axis=axis)


roll = Roll("roll")
