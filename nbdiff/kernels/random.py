"""Random bits as a pure function of a key and a counter, and the integers made from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbdiff.core.protocols import Check
from nbdiff.core.spec import BOOL, FLOAT64, INT64, make_spec
from nbdiff.kernels.toolkit.families import elementwise
from nbdiff.kernels.toolkit.opaque import opaque
from nbdiff.kernels.toolkit.scalar import Bits, Definition, kernel, like, select
from nbdiff.runtime.abi import BaseContext, Signature, TypingContext
from nbdiff.tuning import HEAVY

UINT64 = np.dtype("u8")
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _encrypt(key: list[Bits], counter: list[Bits]) -> tuple[Bits, Bits]:
    schedule = [*key, key[0] ^ key[1] ^ _PARITY]
    a, b = counter[0] + key[0], counter[1] + key[1]
    for stage in range(1, 6):
        for distance in _ROTATIONS[(stage - 1) % 2]:
            a += b
            b = ((b << distance) | (b >> (32 - distance))) ^ a
        a, b = a + schedule[stage % 3], b + schedule[(stage + 1) % 3] + stage
    return a, b


@intrinsic
def _threefry(typing_context: TypingContext, key: types.Type, counter: types.Type) -> Definition:
    """The rounds unroll while the caller compiles, which leaves straight code on 32-bit lanes."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        def halves(word: Bits) -> list[Bits]:
            return [Bits(builder, builder.trunc(half.value, ir.IntType(32)), 32) for half in (word, word >> 32)]

        words = _encrypt(*(halves(Bits(builder, x, 64)) for x in args))
        low, high = (Bits(builder, builder.zext(word.value, ir.IntType(64)), 64) for word in words)
        return (low | (high << 32)).value

    return types.uint64(types.uint64, types.uint64), generate


@elementwise(lambda key, counter: ([UINT64] * 2, UINT64), None, None, cost=4 * HEAVY)
def threefry(key: int, counter: int) -> int:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). The low half of each word comes first."""
    return _threefry(key, counter)


@kernel
def _high_product(x: Any, y: Any) -> int:
    """The upper 64 bits of a 128-bit product."""
    half, mask = like(x, 32), like(x, 0xFFFFFFFF)
    middle = (x >> half) * (y & mask) + ((x & mask) * (y & mask) >> half)
    other = (x & mask) * (y >> half) + (middle & mask)
    return (x >> half) * (y >> half) + (middle >> half) + (other >> half)


@elementwise(
    lambda *specs: ([BOOL, UINT64, UINT64, UINT64], UINT64),
    *[None] * 4,
    cost=HEAVY,
    check=Check(
        kernel(lambda valid, count, upper, lower: valid),
        "b",
        ValueError,
        "low >= high, or a bound does not fit the dtype",
    ),
)
def scaled_below(valid: bool, count: int, upper: int, lower: int) -> int:
    """A 128-bit fraction times `count`, rounded down, so no value is favoured measurably. A count of 0 is 2**64."""
    part = upper * count
    carry = like(count, part + _high_product(lower, count) < part)
    return select(count == like(count, 0), upper, _high_product(upper, count) + carry)


@elementwise(
    lambda *specs: ([FLOAT64, BOOL], FLOAT64),
    None,
    None,
    check=Check(
        kernel(lambda weight, valid: valid),
        "f",
        ValueError,
        "cannot draw with these probabilities. `p` must add up to 1, with none negative and enough above 0. "
        "Each row of logits must have a finite maximum",
    ),
)
def checked_probability(weight: float, valid: bool) -> float:
    return weight


@opaque(lambda bits: make_spec(bits.shape, INT64), None, cores=lambda n: [(n,)])
def shuffled_range(bits: np.ndarray, order: np.ndarray) -> None:
    """The Fisher-Yates shuffle of `arange(len(bits))`."""
    for i in range(len(bits)):
        j = _high_product(np.uint64(bits[i]), np.uint64(i + 1))
        order[i] = order[j]
        order[j] = i
