"""The parts of complex numbers. The compiler sees no other arithmetic on them: see `toolkit/complex_math.py`."""

import numpy as np

from nbdiff.core.op import Params, ops
from nbdiff.core.protocols import PairOp, PartOp
from nbdiff.core.spec import DType, Spec, complex_dtype, real_dtype
from nbdiff.core.tensor import Tensor
from nbdiff.core.tracer import constant_of, producer
from nbdiff.kernels.toolkit.complex_math import Pair
from nbdiff.kernels.toolkit.families import Elementwise, elementwise, floating
from nbdiff.kernels.toolkit.scalar import kernel


def _of_part(z: Spec) -> tuple[list[DType], DType]:
    return [complex_dtype(z.dtype)], real_dtype(complex_dtype(z.dtype))


def _of_pair(re: Spec, im: Spec) -> tuple[list[DType], DType]:
    dtypes, dtype = floating(re, im)
    return list(dtypes), complex_dtype(dtype)


class Part(Elementwise, PartOp):
    takes_complex, is_holomorphic = True, False

    def __init__(self, name: str, part: int) -> None:
        of = kernel(lambda z: z.imag if part else z.real)
        rule = lambda g, out, z: pair(0, g) if part else pair(g, 0)
        super().__init__(of, _of_part, rule, name=name, rewrite=self._rewrite)
        self.part = part

    def _rewrite(self, z: Tensor) -> Tensor | float | None:
        if (value := constant_of(z)) is not None:
            return value.imag if self.part else value.real
        return source.operands[self.part] if (source := producer(z, pair)) else None

    def put_back(self, base: Tensor, value: Tensor, params: Params) -> Tensor:
        return pair(real(base), value) if self.part else pair(value, imag(base))


class Join(Elementwise, PairOp):
    takes_complex, is_holomorphic = True, False


def _rewrite_pair(re: Tensor, im: Tensor) -> Tensor | complex | None:
    first, second = producer(re, real), producer(im, imag)
    if first and second and first.operands[0].payload is second.operands[0].payload:
        return first.operands[0]
    parts = constant_of(re), constant_of(im)
    return None if parts[0] is None or parts[1] is None else complex(parts[0], parts[1])


real, imag = Part("real", 0), Part("imag", 1)
pair = Join(
    kernel(lambda re, im: complex(re, im)),
    _of_pair,
    lambda g, out, re, im: real(g),
    lambda g, out, re, im: imag(g),
    name="pair",
    rewrite=_rewrite_pair,
)


@elementwise(
    lambda z: ([z.dtype], z.dtype),
    lambda g, out, z: ops.conjugate(g),
    rewrite=lambda z: (
        source.operands[0] if (source := producer(z, ops.conjugate)) else None if z.spec.is_complex else z
    ),
    on_pairs=lambda z: Pair(z.re, -z.im),
    holomorphic=False,
)
def conjugate(z: complex) -> complex:
    return np.conj(z)
