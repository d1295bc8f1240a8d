import numpy as np
import scipy.special

from support.records import AWKWARD, BINARY, INF, NAN, UNARY, Record, normal, positive, within_one

ROWS = [[(2, 3)], [(3, 70)], [(1, 1)]]
TAILS = [[-20.0, -6.0, -1e-8, 0.3, 6.0, 20.0]]


def probability(rng, shape):
    return rng.uniform(0.1, 0.9, shape)


def special(name, draw=normal, arity=1, points=(), call=None, shapes=None, **options):
    """The record of a function of `scipy.special`. An elementwise one is tried at all awkward values."""
    grid = [] if call else [[x.ravel() for x in np.meshgrid(*[AWKWARD] * arity)]]
    call = call or (lambda function, *x: function(*x))
    return Record(
        name,
        lambda xp, *x: call(getattr(xp.special, name), *x),
        shapes or (UNARY if arity == 1 else BINARY),
        draw,
        lambda *x: call(getattr(scipy.special, name), *x),
        [*grid, *points],
        **options,
    )


def over_axes(function, x):
    return function(x), function(x, axis=0), function(x, axis=-1)


def orders(function, x):
    return [function(n, x).astype(x.dtype) for n in (0, 1, 4)]


def weighted(function, a, b):
    return *over_axes(function, a), function(a, 1, b, keepdims=True), function(a, b=-b, return_sign=True)


RECORDS = [
    special("logit", probability),
    special("log_expit", slopes=[([[-800.0, 0.0, 40.0]], [1, 0.5, np.exp(-40)])]),
    special("xlogy", positive, 2),
    special("xlog1py", positive, 2),
    special("erf", points=[TAILS]),
    special("erfc", points=[TAILS], slopes=[([[-INF, INF]], [0, 0])]),
    special("erfinv", within_one),
    special("ndtr"),
    special("log_ndtr", covers=["log_ndtr_slope", "log_ndtr_excess"], slopes=[([[-1e9, 50.0, INF]], [1e9, 0, 0])]),
    special("ndtri", probability),
    special("gammaln", positive),
    special("polygamma", positive, call=orders, points=[[[1e-30, 0.0, -1.0, -2.3, 40.0, 1e30, INF, NAN]]]),
    special("betaln", positive, 2, covers=["polygamma_change"]),
    special("i0e", covers=["scaled_bessel"], slopes=[([[0.0, INF]], [0, 0])]),
    special("i1e", slopes=[([[0.0, 1e-300]], [0.5, 0.5])]),
    special("softmax", call=over_axes, shapes=ROWS, points=[[[[1000.0, -1000.0], [-INF, 999.0]]]]),
    special("log_softmax", call=over_axes, shapes=ROWS, points=[[[[1000.0, -1000.0], [-INF, 999.0]]]]),
    special(
        "logsumexp",
        (normal, positive),
        call=weighted,
        shapes=[[(2, 3), (3,)], [(3, 70), (3, 70)]],
        points=[[[[1000.0, -1000.0], [-INF, -INF]], [0.0, 2.0]]],
    ),
]
