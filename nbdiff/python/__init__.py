"""`from_python`: running NumPy code as it is, with its calls followed."""

from collections.abc import Callable
from typing import Any


def from_python(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` with its calls followed, so that NumPy code differentiates and compiles as it is.

    In it and in all that it calls, a tensor passes for an ndarray or a float: `np.asarray`, `math.exp`, writes into
    `np.zeros`, SciPy's functions and `@njit` functions keep its derivative. Other compiled code raises TypeError.
    """
    from nbdiff.python.function import Followed  # so that importing nbdiff does not wait for it

    return f if isinstance(f, Followed) else Followed(f)
