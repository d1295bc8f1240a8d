import numpy as np
import scipy.stats

from support.records import INF, NAN, Record, normal, positive, small_integers
from support.records.special import probability

POINTS = [-INF, -1.0, 0.0, 0.5, 1.0, 3.0, NAN]
PARAMETERS = [-1.0, 0.0, 0.5, 1.0, 3.0, NAN]


def density(name, method, *draws, first=PARAMETERS, **options):
    """Tried at every mix of points in and out of the support with valid and invalid parameters."""
    count = len(draws) - 1
    grid = [x.ravel() for x in np.meshgrid(POINTS, first, *[PARAMETERS] * (count - 1))]

    def reference(*arrays):
        return np.asarray(
            getattr(getattr(scipy.stats, name), method)(*map(np.float64, arrays)), np.result_type(*arrays)
        )

    return Record(
        f"stats.{name}.{method}",
        lambda xp, *arrays: getattr(getattr(xp.stats, name), method)(*arrays),
        [[(2, 3), *[(3,)] * count], [(0,), *[()] * count]],
        draws,
        reference,
        [grid],
        **options,
    )


def negative(rng, shape):
    return -0.05 * positive(rng, shape)


RECORDS = [
    density("norm", "logpdf", normal, normal, positive),
    density("t", "logpdf", normal, positive, normal, positive, first=[*PARAMETERS, INF]),
    density("gamma", "logpdf", positive, positive, negative, positive),
    density("beta", "logpdf", probability, positive, positive),
    density("poisson", "logpmf", small_integers, positive),
    density("bernoulli", "logpmf", lambda rng, shape: rng.integers(0, 2, shape), probability),
]
