"""Private copies of users' ndarrays, which tapes and traces keep. A constant that a loop uses is copied once."""

import weakref
from collections.abc import Hashable

import numpy as np

from nbdiff.tuning import SHARED_COPY_BYTES

_SAMPLE = 16
_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def private_copy(array: np.ndarray) -> np.ndarray:
    """In C order. It is an earlier copy if one is still in use and has the same bits."""
    if array.nbytes < SHARED_COPY_BYTES or array.dtype.kind not in "biufc" or array.real.itemsize > 8:
        return array.copy()
    key, bits = (array.shape, array.dtype, array.flat[:: array.size // _SAMPLE].tobytes()), f"u{array.real.itemsize}"
    earlier = _copies.get(key)
    if earlier is not None and np.array_equal(earlier[..., None].view(bits), array[..., None].view(bits)):
        return earlier
    _copies[key] = copy = array.copy()
    return copy
