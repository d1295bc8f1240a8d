"""The parts of the Python array API standard that are about dtypes, devices and exchange."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np

from nbdiff.core import spec
from nbdiff.core.spec import DType
from nbdiff.core.tensor import Tensor, TensorLike, untracked
from nbdiff.ops.arguments import as_shape, check_device, numpy_function, tensor

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
DLPACK_CPU = (1, 0)
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128".split()


class Info:
    """What the array API standard lets a program ask about nbdiff."""

    def capabilities(self) -> dict[str, Any]:
        """These hold eagerly. While tracing, a shape cannot depend on data."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": spec.MAX_RANK}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, Any]:
        check_device(device)
        names = {"real floating": "f8", "complex floating": "c16", "integral": "i8", "indexing": "i8"}
        return {kind: np.dtype(name) for kind, name in names.items()}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, Any]:
        check_device(device)
        return {name: np.dtype(name) for name in DTYPES if kind is None or np.isdtype(np.dtype(name), kind)}


def array_namespace(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *VERSIONS):
        raise ValueError(f"nbdiff follows the array API standard {VERSIONS[0]} to {VERSIONS[-1]}, not {api_version!r}")
    return importlib.import_module("nbdiff")


def to_device(self: Tensor, device: Any, /, *, stream: Any = None) -> Tensor:
    """This tensor, as the only device is "cpu"."""
    check_device(device)
    if stream is not None:
        raise ValueError("the CPU has no streams")
    return self


def to_dlpack(
    self: Tensor, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """Export a copy unless `copy=False`, as some libraries write to memory that is marked read-only."""
    data = untracked(self, "exporting through DLPack")
    options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
    if copy:  # NumPy then also sets the flag that says so
        return data.__dlpack__(copy=True, **options)
    if copy is False and (max_version or (0,))[0] < 1:  # that version cannot mark it read-only
        return data.view().__dlpack__(**options)
    return (self.numpy() if copy is False else data.copy()).__dlpack__(**options)


def _dtype_of(x: TensorLike) -> Any:
    """What NumPy's dtype functions should see. A traced Python scalar stays a Python scalar."""
    if isinstance(x, Tensor) and x.spec.weak:
        return x.dtype.type(0).item()
    return x.dtype if isinstance(x, Tensor | np.ndarray) else x


@numpy_function()
def result_type(*arrays_and_dtypes: Any) -> spec.DType:
    """The dtype that promotion gives."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


@numpy_function()
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or an array's, converts to another under a casting rule."""
    return bool(np.can_cast(result_type(from_), to, casting))


@numpy_function()
def isdtype(dtype: DType | type, kind: Any) -> bool:
    """Whether a dtype is of a kind, such as "real floating", or of any in a tuple."""
    return np.isdtype(dtype, kind)


@numpy_function()
def finfo(type: Any, /) -> Any:
    """The limits of a floating-point dtype, or of an array's."""
    return np.finfo(result_type(type))


@numpy_function()
def iinfo(type: Any, /) -> Any:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(result_type(type))


@numpy_function()
def broadcast_shapes(*shapes: Any) -> spec.Shape:
    """The shape that broadcasting gives."""
    return spec.broadcast_shapes(*map(as_shape, shapes))


@numpy_function()
def shape(a: TensorLike) -> spec.Shape:
    """The extent of each axis."""
    return tensor(a).shape


@numpy_function()
def ndim(a: TensorLike) -> int:
    """The number of axes."""
    return tensor(a).ndim


@numpy_function()
def size(a: TensorLike, axis: int | None = None) -> int:
    """The number of elements, in all or along an axis."""
    return tensor(a).size if axis is None else tensor(a).shape[axis]
