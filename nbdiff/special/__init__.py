"""Special functions with SciPy's names. SciPy's ufuncs of these names accept tensors too."""

from nbdiff.special.elementwise import (
    betaln,
    digamma,
    erf,
    erfc,
    erfinv,
    expit,
    gammaln,
    i0e,
    i1e,
    log_expit,
    log_ndtr,
    logit,
    ndtr,
    ndtri,
    polygamma,
    xlog1py,
    xlogy,
)
from nbdiff.special.normalising import log_softmax, logsumexp, softmax

__all__ = [
    "betaln",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "expit",
    "gammaln",
    "i0e",
    "i1e",
    "log_expit",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "softmax",
    "xlog1py",
    "xlogy",
]
__dir__ = __all__.copy
