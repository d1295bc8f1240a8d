"""Special functions with SciPy's names. SciPy's ufuncs of these names accept tensors too."""

from typing import TYPE_CHECKING

from nbdiff.core.lazy import on_first_use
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
_ON_FIRST_USE = """
beta betainc betaincc entr erfcinv erfcx gamma gammainc gammaincc i0 i1 iv ive j0 j1 jv jve k0 k0e k1 k1e kl_div kv
kve lambertw multigammaln rel_entr rgamma y0 y1 yv yve
""".split()
__all__ += _ON_FIRST_USE
__dir__ = __all__.copy
if TYPE_CHECKING:
    from nbdiff.special._names import *  # noqa: F403
else:
    __getattr__ = on_first_use(__name__, __all__, "further")
