"""Matrix functions, filters, splines and the rarer special functions."""

import numpy as np
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.signal

from support.records import Record, normal, positive
from support.records.linalg import dominant
from support.records.special import probability, special


def like_scipy(module, name, call, shapes, draw=normal, theirs=None, **options):
    """`call(function, *arrays)` runs with our function and with SciPy's, whose results get the arguments' precision."""

    def reference(*arrays):
        found = call(
            getattr(theirs or getattr(scipy, module), name), *(x.astype(np.result_type(x, float)) for x in arrays)
        )
        return [np.asarray(x, np.result_type(*arrays)) for x in found]

    ours = lambda xp, *arrays: list(call(getattr(getattr(xp, module), name), *arrays))
    return Record(name, ours, shapes, draw, reference, **options)


def matrix_function(name, draw=dominant, **options):
    return like_scipy("linalg", name, lambda f, a: [f(a)], [[(3, 3)], [(1, 1)], [(20, 20)]], draw, **options)


def bessel(name, **options):
    return special(
        name, positive, call=lambda f, x: [f(order, x) for order in (0.0, 1.5)], shapes=[[(2, 3)]], **options
    )


def funm(xp, a):
    hermitian = a + a.mT.conj()
    return scipy.linalg.sinm(hermitian).astype(a.dtype) if xp is np else xp.linalg.funm(hermitian, np.sin)


def eig(xp, a):
    values, vectors = xp.linalg.eig(a)
    order = xp.argsort(values.real)
    return values[order].real, abs(vectors[:, order])


def splines(spline, x, y):
    knots, points = x.cumsum(), np.linspace(0.1, 9, 4)
    return spline(knots, y)(points), spline(knots, y, bc_type=("natural", (1, np.ones(2))))(points, 1)


def in_single_too(f):
    """For a function that computes in double precision."""
    return lambda function, *arrays: [
        x.astype(np.result_type(*(y.dtype for y in arrays))) for x in f(function, *arrays)
    ]


RECORDS = [
    special("gamma", positive),
    special("rgamma", slopes=[([[0.0, -1.0, -2.0]], [1, -1, 2])]),
    special("beta", positive, 2),
    special("entr", positive),
    special("rel_entr", positive, 2),
    special("erfcx"),
    special("erfcinv", probability),
    special("multigammaln", positive, call=lambda f, a: f(a + 1, 3).astype(a.dtype)),
    special("lambertw", positive, call=lambda f, x: [(f(x).real + f(x, 1).imag).astype(x.dtype)]),
    special("gammainc", positive, 2, covers=["gamma_moment"]),
    special("gammaincc", positive, 2),
    *(
        special(
            name,
            (positive, positive, probability),
            call=lambda f, *x: f(*x),
            shapes=[[(2, 3), (3,), ()]],
            covers=["beta_moment"],
        )
        for name in ("betainc", "betaincc")
    ),
    *(bessel(name, covers=["scaled_modified"] * name.endswith("e")) for name in "jv yv iv kv ive kve".split()),
    matrix_function("expm", normal, ulps=500),
    matrix_function("sqrtm", covers=["schur", "triangular_root", "matrix_root"], ulps=200),
    matrix_function("logm", ulps=500),
    Record("funm", funm, [[(3, 3)], [(9, 9)]], covers=["second_order_term", "series_remainder"], ulps=500),
    Record("eig", eig, [[(3, 3)], [(20, 20)]], dominant, ulps=500),
    like_scipy("linalg", "polar", lambda f, a: [*f(a), *f(a.T, "left")], [[(3, 2)], [(4, 4)]], covers=["polar_factor"]),
    like_scipy(
        "linalg",
        "solve_sylvester",
        lambda f, *x: [f(*x)],
        [[(2, 2), (3, 3), (2, 3)]],
        (dominant, dominant, normal),
        covers=["triangular_sylvester", "sylvester_solution"],
    ),
    like_scipy(
        "linalg",
        "solve_banded",
        lambda f, band, b: [f((2, 1), band + np.float32([[0], [6], [0], [0]]), b)],
        [[(4, 5), (5, 2)], [(4, 2), (2,)]],
        covers=["banded_solve"],
    ),
    like_scipy("linalg", "block_diag", lambda f, *x: [f(*x)], [[(2, 3), (2,), ()]]),
    like_scipy(
        "signal",
        "convolve",
        lambda f, a, b: [f(a, b), f(b, a, "same"), f(a, b, "valid", "fft")],
        [[(4, 3), (2, 3)], [(300,), (200,)], [(3, 4, 5), (2, 2, 2)]],
        covers=["rfft", "irfft", "fft", "trigonometric", "real", "imag", "pair", "conjugate"],
    ),
    like_scipy(
        "signal",
        "lfilter",
        lambda f, b, a, x, state: [f(b, a + np.float32([3, 0, 0]), x), *f(b, a + np.float32([3, 0, 0]), x, 0, state)],
        [[(2,), (3,), (5, 2), (2, 2)], [(3,), (3,), (1,), (2,)]],
        covers=["feedback"],
    ),
    like_scipy(
        "interpolate",
        "CubicSpline",
        in_single_too(splines),
        [[(5,), (5, 2)], [(3,), (3, 2)], [(2,), (2, 2)]],
        (positive, normal),
        ulps=2000,
    ),
    like_scipy(
        "interpolate",
        "map_coordinates",
        lambda f, image, points: [f(image, points), f(image, 3 * points, order=1, mode="reflect")],
        [[(3, 4), (2, 3)]],
        (normal, positive),
        scipy.ndimage,
    ),
    Record(
        "logaddexp2",
        lambda xp, x, y: xp.logaddexp2(x, y),
        [[(2, 3), (3,)]],
        points=[[[np.inf, -np.inf, 1, 900], [np.inf, -np.inf, np.nan, 900]]],
    ),
    Record("angle", lambda xp, x, y: xp.angle(x + 1j * y), [[(2, 3), (3,)]]),
    Record("unwrap", lambda xp, x: [xp.unwrap(5 * x), xp.unwrap(x, 0.9, 0, period=1.5)], [[(3, 4)], [(0, 2)]]),
    Record("rot90", lambda xp, x: [xp.rot90(x, k, (2, 0)) for k in (-1, 0, 1, 2)], [[(2, 3, 4)]]),
    Record("rollaxis", lambda xp, x: [xp.rollaxis(x, 2), xp.rollaxis(x, 0, 3), xp.rollaxis(x, 0, -1)], [[(2, 3, 4)]]),
    Record("dsplit", lambda xp, x: xp.dsplit(x, 2), [[(2, 3, 4)]]),
    Record(
        "insert",
        lambda xp, x, y: [
            xp.insert(x, 1, y, 1),
            xp.insert(x, [4, 0], y),
            xp.insert(x, [1], y, 0 * 1 + 1),
            xp.insert(x, slice(2), y[0], 0),
        ],
        [[(2, 3), (2,)]],
    ),
    Record("partition", lambda xp, x: xp.partition(x, 2)[..., 2], [[(2, 5)]]),
    Record(
        "r_ and c_",
        lambda xp, x, y: [xp.r_[x, 1, y], xp.c_[x, y], xp.r_["0,2", x, y], xp.r_[x, 0:1:3j, 2:4]],
        [[(3,), (3,)]],
    ),
]
