import numpy as np
import scipy.special

import nbdiff as nd
from support.records import (
    AWKWARD,
    BINARY,
    INF,
    NAN,
    UNARY,
    Record,
    booleans,
    normal,
    positive,
    small_integers,
    ufunc,
    within_one,
)

COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor".split()
INTEGERS = [np.array([7, -7, 0, -(2**63), 5]), np.array([2, 2, -3, -1, -1])]
SHIFTS = [np.array([1, -8, 3, -3, 5], "i1"), np.array([2, 1, 9, 70, -1], "i1")]
POWER_SLOPES = [
    ([[0.0, 0.0, 0.0, 0.0, -2.0, INF], [1.0, 0.0, 2.0, 0.3, 3.0, 0.3]], [1, 0, 0, INF, 12, 0]),
    ([[1e-200, 1e-160, 1e200], [2.0, 2.0, 2.0]], [2e-200, 2e-160, 2e200]),  # the power itself is out of range
]


def zero_wins(function, x, y, zero):
    return np.where(zero, 0, function(x, y)).astype(x.dtype)


def primitive(name):
    return lambda xp, *arrays: nd.registry[name](*arrays)


RECORDS = [
    *(ufunc(name) for name in "negative positive square sign floor ceil trunc rint exp expm1 exp2".split()),
    *(ufunc(name) for name in "sin cos tanh arctan sinh cosh arcsinh".split()),
    *(ufunc(name, positive) for name in "reciprocal sqrt log log1p log2 log10".split()),
    *(ufunc(name, within_one) for name in "tan arcsin arccos arctanh".split()),
    ufunc("arccosh", lambda rng, shape: 1 + positive(rng, shape)),
    ufunc("absolute", slopes=[([[0.0, -2.0]], [0, -1])]),
    *(ufunc(name, arity=2) for name in "add subtract multiply arctan2".split()),
    ufunc("hypot", arity=2, slopes=[([[0.0, 3.0], [0.0, 4.0]], [0, 0.6])]),
    ufunc("logaddexp", arity=2, slopes=[([[0.0, 1000.0, -INF], [0.0, 0.0, 1.0]], [0.5, 1, 0])]),
    ufunc("divide", positive, 2),
    ufunc("power", positive, 2, slopes=POWER_SLOPES, covers=["lower_power"]),
    ufunc("maximum", arity=2, slopes=[([[0.0, 1.0, -INF], [0.0, 0.0, 0.0]], [0.5, 1, 0])]),
    ufunc("minimum", arity=2, slopes=[([[0.0, 1.0, -INF], [0.0, 0.0, 0.0]], [0.5, 0, 1])]),
    ufunc("floor_divide", positive, 2, points=[INTEGERS, [[1.0, -1.0, 0.0, 5.5], [0.0, INF, 2.0, -2.0]]]),
    ufunc("remainder", positive, 2, points=[INTEGERS, [[1.0, -1.0, 0.0, 5.5], [0.0, INF, 2.0, -2.0]]]),
    *(ufunc(name, arity=2, differentiable=False) for name in COMPARISONS),
    *(ufunc(name, differentiable=False) for name in "isnan isinf isfinite logical_not".split()),
    *(ufunc(f"bitwise_{name}", small_integers, 2, differentiable=False) for name in ("and", "or", "xor")),
    *(ufunc(f"{side}_shift", small_integers, 2, differentiable=False, points=[SHIFTS]) for side in ("left", "right")),
    ufunc("invert", small_integers, differentiable=False, points=[[[True, False]]]),
    Record(
        "where",
        lambda xp, x, condition, y: xp.where(condition, x, y),
        [[(2, 3), (3,), (2, 1)], [(), (), ()], [(0,), (1,), ()]],
        (normal, booleans, normal),
        slopes=[([[NAN, 1.0], [False, True], [0.0, 0.0]], [0, 1])],
    ),
    Record("clip", lambda xp, x: xp.clip(x, -0.5, 0.7), UNARY, points=[[AWKWARD]], slopes=[([[0.7, 9.0]], [0.5, 0])]),
    Record("constant_power", lambda xp, x: x**2 + x**7 + x**0.5 + x**-1 + x**0 + x**1 + x**-1.5, UNARY, positive),
    Record("astype", lambda xp, x: (x.astype("f8"), (3 * x).astype("i2"), x.astype(bool)), UNARY),
    Record(
        "sigmoid",
        primitive("sigmoid"),
        UNARY,
        reference=scipy.special.expit,
        points=[[AWKWARD]],
        slopes=[([[-40.0, 40.0]], [np.exp(-40)] * 2)],
    ),
    Record("tanh_slope", primitive("tanh_slope"), UNARY, reference=lambda x: np.cosh(x) ** -2, points=[[AWKWARD]]),
    Record(
        "chain",
        primitive("chain"),
        BINARY,
        reference=lambda x, y: zero_wins(np.multiply, x, y, (x == 0) | (y == 0)),
        points=[[[0.0, INF, NAN, 2.0], [INF, 0.0, 0.0, NAN]]],
    ),
    Record(
        "chain_divide",
        primitive("chain_divide"),
        BINARY,
        positive,
        lambda x, y: zero_wins(np.divide, x, y, (x == 0) | np.isinf(y)),
        points=[[[0.0, INF, 1.0, 0.0], [0.0, INF, 0.0, NAN]]],
    ),
    Record(
        "share", primitive("share"), BINARY, reference=lambda x, y: (np.sign(x - y) + 1) / 2, points=[[[1.0], [1.0]]]
    ),
    Record(
        "cross_entropy",
        lambda xp, logits, labels: xp.nn.cross_entropy(logits, labels),
        [[(4, 6), (4,)], [(6,), ()], [(2, 3, 40), (2, 3)]],
        (normal, small_integers),
        lambda x, labels: -np.mean(np.take_along_axis(scipy.special.log_softmax(x, -1), labels[..., None], -1)),
        slopes=[([[1000.0, -1000.0, -INF], 1], [1, -1, 0])],
        covers=["checked_label", "stop_gradient"],
    ),
]
