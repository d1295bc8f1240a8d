"""The names under which programs import the products' routines. A name says all that it takes to load one."""

import numpy as np

from nbdiff.compiler.cpu import gemm, narrow
from nbdiff.core.spec import DType


def routine_name(routine: str, dtype: DType, *options: int) -> str:
    return ".".join([routine, dtype.char, *(f"{option:d}" for option in options)])


def routine_address(name: str) -> int:
    routine, dtype, *options = name.split(".")
    library = narrow.library if routine == "narrow" else gemm.library
    return library(np.dtype(dtype), *map(int, options))[routine]
