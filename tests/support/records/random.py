import numpy as np

import nbdiff as nd
from support.records import Record, positive

TOP = 2**64 - 1


def words(rng, shape):
    return rng.integers(TOP, size=shape, dtype="u8", endpoint=True)


def exactly(function):
    """A function of Python integers, mapped over uint64 arrays."""
    return lambda *arrays: np.array(np.frompyfunc(function, len(arrays), 1)(*(x.astype(object) for x in arrays)), "u8")


def threefry(key, counter):
    schedule = [key % 2**32, key >> 32, (key % 2**32) ^ (key >> 32) ^ 0x1BD11BDA]
    a, b = counter, counter >> 32
    for turn in range(21):
        if turn % 4 == 0:
            a, b = (a + schedule[turn // 4 % 3]) % 2**32, (b + schedule[(turn // 4 + 1) % 3] + turn // 4) % 2**32
        if turn < 20:
            a, rotated = (a + b) % 2**32, b << [13, 15, 26, 6, 17, 29, 16, 24][turn % 8]
            b = (rotated % 2**32 | rotated >> 32) ^ a
    return b << 32 | a


def shuffled_range(bits):
    order = []
    for i, word in enumerate(bits.tolist()):
        j = word * (i + 1) >> 64
        order.append(i)
        order[i], order[j] = order[j], order[i]
    return np.array(order, "i8")


RECORDS = [
    Record(
        "checked_probability",
        lambda xp, weights: nd.registry["checked_probability"](weights, weights >= 0),
        [[(2, 3)], [(67,)], [(0,)]],
        positive,
        lambda weights: weights.astype("f8"),
        differentiable=False,
    ),
    Record(
        "threefry",
        lambda xp, *x: nd.registry["threefry"](*x),
        [[(2, 3), (3,)], [(), (67,)], [(), (0,)]],
        words,
        exactly(threefry),
        differentiable=False,
    ),
    Record(
        "scaled_below",
        lambda xp, *x: nd.registry["scaled_below"](True, *x),
        [[(3,), (3,), (3,)], [(), (67,), (67,)]],
        words,
        exactly(lambda count, upper, lower: (count or 2**64) * (upper << 64 | lower) >> 128),
        points=[np.array([[0, 1, 3, 3], [TOP, TOP, TOP // 3, TOP // 3], [TOP, TOP, 0, TOP]], "u8")],
        differentiable=False,
    ),
    Record(
        "shuffled_range",
        lambda xp, bits: nd.registry["shuffled_range"](bits),
        [[(9,)], [(0,)], [(1,)]],
        words,
        shuffled_range,
        points=[[np.full(4, TOP, "u8")], [np.zeros(4, "u8")]],
        differentiable=False,
    ),
]
