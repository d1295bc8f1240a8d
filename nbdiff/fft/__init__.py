"""All of `numpy.fft`, and SciPy's cosine and sine transforms. `np.fft` reaches the functions that it shares."""

from nbdiff.fft.cosine import dct, dctn, dst, dstn, idct, idctn, idst, idstn
from nbdiff.fft.fourier import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)
from nbdiff.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq

__all__ = [
    "dct",
    "dctn",
    "dst",
    "dstn",
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "idct",
    "idctn",
    "idst",
    "idstn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]
__dir__ = __all__.copy
