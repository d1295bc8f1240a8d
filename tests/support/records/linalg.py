import numpy as np
import scipy.linalg

from support.records import Record, normal

SQUARE = [[(2, 3, 3)], [(0, 0)], [(40, 40)]]
SYSTEMS = [[(2, 3, 3), (3, 2)], [(40, 40), (40,)], [(0, 0), (0, 2)]]
TALL_AND_WIDE = [[(2, 3, 2), (2, 4)], [(0, 2), (3, 0)], [(9, 9), (5, 40)]]
SINGULAR = [[1.0, 2.0, 3.0], [2.0, 4.0, 6.0], [1.0, 0.0, 1.0]]


def dominant(rng, shape):
    """Not symmetric, but either triangle is that of a positive definite matrix with well separated eigenvalues."""
    return rng.uniform(-1, 1, shape) / max(1, shape[-1]) + np.diag(2.0 + np.arange(shape[-1]))


def shuffled(rng, shape):
    """Well conditioned, but only with pivoting."""
    return np.roll(dominant(rng, shape) / max(1, shape[-1]) * 2, 1, axis=-2)


def each(function):
    return lambda xp, *arrays: [function(xp.linalg, x) for x in arrays]


def scipy_solver(function, a, b):
    """SciPy takes batches only from version 1.16."""
    return np.stack([function(x, b) for x in a]) if a.ndim > 2 else function(a, b)


def from_scipy(name, *variants, **options):
    """The record of a solver that NumPy lacks. Each variant is a function of the solver and its system."""

    def reference(a, b):
        solver = getattr(scipy.linalg, name)
        return [scipy_solver(lambda a, b, variant=variant: variant(solver, a, b), a, b) for variant in variants]

    def call(xp, a, b):
        return [variant(getattr(xp.linalg, name), a, b) for variant in variants]

    return Record(name, call, SYSTEMS, (dominant, normal), reference, **options)


def eigh(linalg, a):
    values, vectors = linalg.eigh(a)
    return values, vectors[..., :1, :] * vectors  # the product is free of the vectors' signs


def svd(linalg, a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, u[..., :1, :] * u, u @ vh


def norms(linalg, x):
    of_vectors = [linalg.norm(x, order, -1) for order in (1, 3, np.inf)]
    of_matrices = [linalg.norm(x, order, (2, 0), True) for order in ("nuc", -1, 2)]
    return linalg.norm(x), of_vectors, of_matrices


RECORDS = [
    Record(
        "solve", lambda xp, a, b: xp.linalg.solve(a, b), SYSTEMS, (shuffled, normal), covers=["lu_factor", "lu_solve"]
    ),
    Record(
        "det",
        each(lambda linalg, a: linalg.det(a)),
        SQUARE,
        shuffled,
        points=[[np.zeros((2, 2))], [[[0, 1], [1, 0]]]],
        slopes=[([SINGULAR], [[4, 4, -4], [-2, -2, 2], [0, 0, 0]])],
        covers=["determinant", "cofactors"],
        ulps=200,
    ),
    Record(
        "slogdet",
        each(lambda linalg, a: linalg.slogdet(a)),
        SQUARE,
        shuffled,
        points=[[SINGULAR], [np.eye(3) * -1e300]],
        covers=["log_determinant"],
    ),
    from_scipy(
        "solve_triangular",
        lambda solver, a, b: solver(a, b),
        lambda solver, a, b: solver(a, b, "T", lower=True, unit_diagonal=True),
        covers=["triangular_solve"],
    ),
    Record("cholesky", each(lambda linalg, a: linalg.cholesky(a)), SQUARE, dominant, points=[[np.eye(2) * 1e-300]]),
    Record("eigh", each(eigh), SQUARE, dominant, ulps=200),
    Record("eigh_of_transpose", each(lambda linalg, a: tuple(linalg.eigh(a, "U"))), SQUARE, dominant, ulps=200),
    Record("svd", each(svd), TALL_AND_WIDE, ulps=200),
    Record("qr", each(lambda linalg, a: linalg.qr(a)), TALL_AND_WIDE, points=[[np.zeros((2, 2)), np.eye(2)]]),
    Record(
        "pinv",
        each(lambda linalg, a: linalg.pinv(a)),
        TALL_AND_WIDE,
        points=[[np.zeros((2, 3)), np.ones((2, 2))]],
        covers=["pseudo_inverse"],
    ),
    Record("norm", each(norms), [[(2, 2, 3)]], slopes=[([np.zeros((2, 1, 2))], np.zeros((2, 1, 2)))]),
]
