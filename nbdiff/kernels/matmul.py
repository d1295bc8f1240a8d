"""The matrix product, with NumPy's rules for vectors and batches."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbdiff.core.op import Gradients, Mask, Plan, WithTangents, ops
from nbdiff.core.protocols import MatmulOp
from nbdiff.core.recorder import EAGER, current
from nbdiff.core.spec import Spec, broadcast_shapes, make_spec, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import producer
from nbdiff.kernels.toolkit.families import in_parts
from nbdiff.kernels.toolkit.rule_helpers import adjoint, aligned, cast, reshape, swapped, total, unbroadcast
from nbdiff.tuning import GRAM_DEPTH, GRAM_PRODUCT, LARGE_MATRIX, SHALLOW_PRODUCT


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return reshape(a, (1, *a.shape)) if a.ndim == 1 else a, reshape(b, (*b.shape, 1)) if b.ndim == 1 else b


def _folded(x: Tensor) -> Tensor:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


class Matmul(MatmulOp):
    """Bilinear, so each rule is another product."""

    cannot_fail = fusible = True

    def is_linear(self, plan: Plan, varies: Mask) -> bool:
        return not all(varies)

    def infer(self, a: Spec, b: Spec) -> Spec:
        if not a.ndim or not b.ndim:
            raise ValueError("matmul: an operand does not have enough dimensions; use * for a scalar")
        if a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ValueError(f"matmul: the inner dimensions of shapes {a.shape} and {b.shape} differ")
        shape = *broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]
        return make_spec(shape, np.promote_types(a.dtype, b.dtype))

    def vjp(self, needed: Mask, g: Tensor, out: Tensor, *operands: Tensor) -> Gradients:
        a, b = _as_matrices(*operands)
        g = reshape(g, self.infer(a.spec, b.spec).shape)
        of_a = unbroadcast(self(g, adjoint(b)), a.spec) if needed[0] else None
        if b.ndim == 2:  # shared by the batch: one deep product, and no sum
            a, g = _folded(a), _folded(g)
        of_b = unbroadcast(self(adjoint(a), g), b.spec) if needed[1] else None
        return [None if part is None else reshape(part, x.shape) for part, x in zip((of_a, of_b), operands)]

    def jvp(self, tangents: Gradients, out: Tensor, *operands: Tensor) -> Tensor | None:
        (da, db), (a, b) = tangents, operands
        return total([None if da is None else self(da, b), None if db is None else self(a, db)])

    def with_tangents(self, plan: Plan, operands: Sequence[Tensor], tangents: Gradients) -> WithTangents | None:
        """`gram_sum` for eager code, where memory shows a Gram matrix. Another recorder must see both products."""
        (a, b), (da, db), depth = operands, tangents, plan.specs[0].shape[-1]
        is_large = depth >= GRAM_DEPTH and depth * plan.results[0].size >= GRAM_PRODUCT
        if da is None or db is None or not (is_large and current() is EAGER):
            return None
        if not (_shows_transpose(a, b) and _shows_transpose(da, db)):
            return None
        return [self(a, b)], [(half := self(da, b)) + swapped(half)]

    def batch(self, size: int, batched: Mask, *operands: Tensor) -> Tensor:
        a, b = operands
        shape = self.infer(
            *(make_spec(x.shape[is_batched:], x.dtype) for x, is_batched in zip(operands, batched))
        ).shape
        if batched == (False, True) and b.ndim == 2 and a.ndim <= 2:  # many vectors are one matrix
            return self(b, swapped(a) if a.ndim == 2 else a)
        if batched == (False, True) and a.ndim == 2 and b.shape[-1] == 1 and b.ndim > 2:  # and so are many columns
            return reshape(self(_folded(reshape(b, b.shape[:-1])), swapped(a)), (size, *shape))
        if batched == (True, False) and b.ndim == 2:  # and many rows
            return reshape(self(_folded(a), b), (size, *shape))
        a = reshape(a, (*a.shape[:-1], 1, a.shape[-1])) if a.ndim - batched[0] == 1 else a
        b = reshape(b, (*b.shape, 1)) if b.ndim - batched[1] == 1 else b
        ndim = max(a.ndim - batched[0], b.ndim - batched[1])
        return reshape(self(aligned(a, batched[0], ndim), aligned(b, batched[1], ndim)), (size, *shape))

    def simplify(self, specialised: bool, *operands: Tensor) -> Tensor | None:
        out = self.infer(*(x.spec for x in operands))
        if out.is_complex:
            return self._in_parts(
                *(cast(x, out.dtype if x.spec.is_complex else real_dtype(out.dtype)) for x in operands)
            )
        if any(x.dtype != out.dtype for x in operands):
            return self(*(cast(x, out.dtype) for x in operands))
        a, b = _as_matrices(*operands)
        (m, k), n = a.shape[-2:], b.shape[-1]
        if specialised and out.real_floating and b.ndim == 2 and a.ndim > 2 and m == 1:
            return reshape(self(_folded(a), b), out.shape)
        by_vector = (m == 1 or n == 1) and (specialised or m * k * n >= LARGE_MATRIX)
        if out.real_floating and not (by_vector or (specialised and k <= SHALLOW_PRODUCT)):
            return None
        terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, k, n))
        combine = ops.max if out.dtype.kind == "b" else ops.sum
        return reshape(combine(terms, axes=(terms.ndim - 2,), keepdims=False), out.shape)

    def _in_parts(self, a: Tensor, b: Tensor) -> Tensor:
        """Four real products, or two if an operand is real."""
        if not (a.spec.is_complex and b.spec.is_complex):
            return ops.pair(
                *(self(*(part(x) if x.spec.is_complex else x for x in (a, b))) for part in (ops.real, ops.imag))
            )
        (p, q), (r, s) = in_parts(a), in_parts(b)
        return ops.pair(self(p, r) - self(q, s), self(p, s) + self(q, r))

    def gram_sum(self, x: Tensor, y: Tensor) -> Tensor | None:
        """`x + y` from one product, if those are the two terms in a derivative of a Gram matrix `m @ m.T` or `m.T @ m`.

        The tangent is `t @ m.T + m @ t.T`, a matrix plus its transpose. The cotangent is `g @ m + g.T @ m`.
        """
        first = self._factors(x)
        if not first or x.spec != y.spec or not (second := self._factors(y)):
            return None
        (a, b), (c, d) = first, second
        if _is_transpose(a, d) and _is_transpose(b, c):
            return None if _is_transpose(x, y) else x + swapped(x)
        if a.dtype == b.dtype and b.payload is d.payload and _is_transpose(a, c):
            return self(a + c, b)
        return self(a, b + d) if a.dtype == b.dtype and a.payload is c.payload and _is_transpose(b, d) else None

    def _factors(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The matrices whose product is x, even if it was computed as the transpose of theirs."""
        turned = x.ndim > 1 and producer(x, ops.transpose)
        source = producer(swapped(x) if turned else x, self)
        if not source or any(operand.ndim < 2 for operand in source.operands):
            return None
        a, b = source.operands
        return (swapped(b), swapped(a)) if turned else (a, b)


def _is_transpose(a: Tensor, b: Tensor) -> bool:
    return swapped(a).payload is b.payload


def _shows_transpose(a: Tensor, b: Tensor) -> bool:
    """Whether two concrete tensors are views of the same elements, with the last two axes swapped."""
    return a.ndim > 1 and a.payload.swapaxes(-1, -2).__array_interface__ == b.payload.__array_interface__


matmul = Matmul("matmul")
