import numpy as np

import nbdiff as nd
from support.records import INF, NAN, Record, normal, positive

CUBES = [[(2, 3, 4)], [(1, 1, 1)], [(5, 37, 70)]]
ROWS = np.array([2, 0, 2, -1])
TIES = [[[1.0, 1.0, 0.0]], [[1.0, NAN, 2.0]], [[-INF, -INF]], [np.array([3, -3, 3], "i1")]]


def indices(rng, shape):
    return rng.integers(-3, 3, shape)


def reduction(name, empty=True, **options):
    def call(xp, x):
        function = getattr(xp, name)
        return function(x), function(x, axis=0), function(x, -1, keepdims=True), function(x, axis=(0, 2))

    return Record(name, call, CUBES + [[(2, 0, 3)]] * empty, **options)


def written(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def added(x, index, values):
    x = x.copy()
    x[index] += values
    return x


MATRICES = [
    [(2, 5), (5, 3)],
    [(5,), (5,)],
    [(7, 5), (5,)],
    [(5,), (2, 5, 3)],
    [(2, 1, 7, 9), (3, 9, 18)],
    [(3, 13, 300), (300, 35)],
    [(3, 0), (0, 2)],
    [(0, 5), (5, 2)],
]

RECORDS = [
    reduction("sum", points=[[np.full((1, 2, 2), 100, "i1")], [np.ones((1, 2, 2), bool)]]),
    reduction("prod", draw=lambda rng, shape: rng.uniform(0.99, 1.01, shape), ulps=500),
    reduction("mean", empty=False),
    reduction("var", empty=False),
    reduction("std", empty=False),
    reduction("max", empty=False),
    reduction("min", empty=False),
    reduction("any", differentiable=False),
    reduction("all", differentiable=False),
    Record("amax", lambda xp, x: xp.amax(x), [[(3,)], [()]], points=TIES, slopes=[(TIES[0], [0.5, 0.5, 0])]),
    Record("prod at zeros", lambda xp, x: xp.prod(x), [[(5,)], [()]], slopes=[([[2.0, 0.0, 3.0]], [0, 6, 0])]),
    Record("std of a constant", lambda xp, x: xp.std(x, ddof=1), [[(4,)]], slopes=[([[0.1] * 3], [0] * 3)]),
    Record("argmax", lambda xp, x: (xp.argmax(x), xp.argmax(x, 0)), CUBES, points=TIES, differentiable=False),
    Record("argmin", lambda xp, x: xp.argmin(x, -1, keepdims=True), CUBES, points=TIES, differentiable=False),
    Record("matmul", lambda xp, a, b: a @ b, MATRICES, points=[[[[1, 2]], [[3], [4]]], [[True, False], [True, True]]]),
    Record("matmul of transposes", lambda xp, a, b: a.T @ b.T, [[(5, 2), (3, 5)], [(70, 99), (41, 70)]]),
    Record("matmul of batches", lambda xp, a, b, v: (a @ b) @ v, [[(2, 1, 2, 5), (3, 5, 6), (6,)]]),
    Record("matmul with its transpose", lambda xp, a: a @ a.T, [[(3, 5)], [(20, 33)]]),
    Record("reshape", lambda xp, x: (x.reshape(-1), x.T.reshape(len(x), -1) * 2, (x * 2).reshape(1, -1)), CUBES),
    Record("transpose", lambda xp, x: (xp.transpose(x, (1, 2, 0)), xp.swapaxes(x, 0, 1), xp.moveaxis(x, 0, -1)), CUBES),
    Record("expand_dims", lambda xp, x: xp.squeeze(xp.expand_dims(x, (0, -1)), 0), [[(2, 3)], [()], [(0,)]]),
    Record("broadcast_to", lambda xp, x: xp.broadcast_to(x, (2, 3, 4)), [[(3, 1)], [()]]),
    Record("flip", lambda xp, x: xp.flip(x, (0, 2)) * x, CUBES),
    Record("concatenate", lambda xp, a, b: xp.concatenate([a, b * 2, a], -1), [[(2, 3), (2, 1)], [(0,), (70,)]]),
    Record("stack", lambda xp, a, b: xp.stack([a, b], -1), [[(2, 3), (2, 3)], [(), ()]]),
    Record("array", lambda xp, x: xp.array([[x[0] * x[1], x[1]], [x[2], x[0]]]), [[(3,)]]),
    Record("full", lambda xp, x: xp.full((2, 3), x) + xp.ones_like(x) + xp.zeros(3, x.dtype), [[()], [(3,)]]),
    Record("arange", lambda xp, x: x * xp.arange(3) + xp.eye(2, 3, 1), [[(3,)]], covers=["iota"]),
    Record("linspace", lambda xp, a, b: xp.linspace(a, b, 5), [[(), ()], [(2,), ()]]),
    Record(
        "window",
        lambda xp, x: (x[1:] * x[:-1], x[0, ::-2], x[..., None, -1], x[-1, 0, 0], x[:, 1:, 1:] ** 2, x[5:]),
        CUBES,
        covers=["window_add"],
    ),
    Record(
        "window_set",
        lambda xp, x, v: (written(x, 0, v), written(x, np.s_[:, 1:], v), added(x, np.s_[::-2, -1], v)),
        [[(2, 3, 4), (4,)], [(5, 9, 70), ()]],
    ),
    Record(
        "gather",
        lambda xp, x, i: (x[i], x[:, i], x[i, :, i], x[1, i, ::2], xp.take(x, i)),
        [[(3, 3, 4), (4,)], [(3, 4, 70), (2, 40)], [(3, 3, 3), ()], [(3, 3, 3), (0,)]],
        (normal, indices),
        covers=["scatter_add"],
    ),
    Record(
        "scatter_set",
        lambda xp, x, i, v: (written(x, i, v), written(x, np.s_[:, i], 2.0), added(x, (i, i), 1.0)),
        [[(3, 3), (5,), (5, 3)], [(3, 70), (), (70,)]],
        (normal, indices, normal),
    ),
    Record(
        "gather_rows",
        lambda xp, x, i: nd.registry["gather_rows"](x, i, axis=0),
        [[(3, 2), (2, 2)]],
        (normal, indices),
        lambda x, i: x[i],
    ),
    Record("take", lambda xp, x: xp.take(x, ROWS, axis=-1), [[(2, 3)], [(70, 3)], [(0, 3)]]),
    Record("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 1), [[(2, 3), (2, 4)]], (normal, indices)),
    Record("mask", lambda xp, x: x[x > 1], [[(3, 4)], [()]], positive, traceable=False),
    Record("masked write", lambda xp, x: written(x, x > 1, 0.5), [[(3, 4)]], positive),
]
