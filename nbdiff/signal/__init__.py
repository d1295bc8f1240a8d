"""Convolution and linear filters, with SciPy's names and arguments."""

from nbdiff.signal.convolution import convolve, correlate, fftconvolve
from nbdiff.signal.filters import lfilter

__all__ = ["convolve", "correlate", "fftconvolve", "lfilter"]
__dir__ = __all__.copy
