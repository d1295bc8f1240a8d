import numpy as np
import scipy.special

import nbdiff as nd
from nbdiff.kernels.patches import Slide
from support.records import AWKWARD, INF, UNARY, Record, normal

# The first and last windows hang over the edges, and the rows are dilated.
SLIDES = Slide(extent=4, count=2, size=2, stride=2, dilation=2, padding=1), Slide(4, 4, 3, 1, 1, 1)
ROWS, COLUMNS = (
    np.equal.outer(
        np.add.outer(np.arange(s.count) * s.stride, np.arange(s.size) * s.dilation) - s.padding, range(s.extent)
    )
    for s in SLIDES
)


def sliding(name, subscripts, shape):
    return Record(
        name,
        lambda xp, x: nd.registry[name](x, slides=SLIDES),
        [[(2, *shape, 1)], [(*shape, 37)], [(0, *shape, 2)], [(*shape, 0)]],
        reference=lambda x: np.einsum(f"riy,cjx,{subscripts}", ROWS, COLUMNS, x),
    )


def activation(name, reference, slopes):
    """`slopes` are those at -1000, 0 and 1000."""
    return Record(
        name,
        lambda xp, x: getattr(xp.nn, name)(x),
        UNARY,
        reference=lambda x: np.asarray(reference(x), x.dtype),
        slopes=[([[-1000.0, 0.0, 1000.0]], slopes)],
        points=[[AWKWARD]],
    )


def gated(gate):
    return lambda x: np.where(x == -INF, 0, x * gate(x))


RECORDS = [
    sliding("patches", "...yxk->...rcijk", (4, 4)),
    sliding("fold_patches", "...rcijk->...yxk", (2, 4, 2, 3)),
    activation("relu", lambda x: np.maximum(x, 0), [0, 0, 1]),
    activation("leaky_relu", lambda x: np.maximum(x, 0.01 * x), [0.01, 0.01, 1]),
    activation("silu", gated(scipy.special.expit), [0, 0.5, 1]),
    activation("gelu", gated(scipy.special.ndtr), [0, 0.5, 1]),
    activation("softplus", lambda x: np.logaddexp(x, 0), [0, 0.5, 1]),
    Record(
        "binary_cross_entropy_with_logits",
        lambda xp, x, y: xp.nn.binary_cross_entropy_with_logits(x, y),
        [[(2, 3), (2, 3)], [(), ()]],
        (normal, lambda rng, shape: rng.random(shape)),
        lambda x, y: -np.mean(y * scipy.special.log_expit(x) + (1 - y) * scipy.special.log_expit(-x)),
        slopes=[([[-1000.0, 1000.0, INF, -INF], [1, 0, 1, 0]], [-0.25, 0.25, 0, 0])],
    ),
]
