"""Reading and writing safetensors files."""

from __future__ import annotations

import itertools
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import DTypeLike

MAX_HEADER = 100_000_000  # the format's own limit
COMPLEX_KEY = "nbdiff.complex"  # the format has no complex128, so these entries are floats with a last axis of 2
BFLOAT16 = np.dtype([("upper_half", "<u2")])  # of a float32, as NumPy lacks it
_FLOATS = {"float16": np.dtype("f2"), "bfloat16": BFLOAT16, "float32": np.dtype("f4"), "float64": np.dtype("f8")}
_CODES = {np.dtype(bool): "BOOL", BFLOAT16: "BF16"}


def float_type(dtype: DTypeLike) -> np.dtype:
    if (name := dtype if isinstance(dtype, str) else np.dtype(dtype).name) not in _FLOATS:
        raise ValueError(f"a checkpoint's dtype is one of {', '.join(_FLOATS)}, not {name}")
    return _FLOATS[name]


def rounded(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Real floats, to the nearest of a narrower dtype."""
    if array.dtype.kind != "f" or array.itemsize <= dtype.itemsize:
        return array
    with np.errstate(all="ignore"):
        if dtype == BFLOAT16:
            last_place = np.maximum(np.frexp(array)[1], -125) - 8
            narrow = np.asarray(np.ldexp(np.rint(np.ldexp(array, -last_place)), last_place), np.float32)
        else:
            narrow = array.astype(dtype)
    if (lost := np.isinf(narrow) & np.isfinite(array)).any():
        raise ValueError(f"entry {name!r} holds {array[lost][0]:g}, which is too large for the checkpoint's dtype")
    return np.asarray(narrow.view(np.uint32) >> np.uint32(16), "<u2").view(dtype) if dtype == BFLOAT16 else narrow


def _header(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """We write the format ourselves, as the library would first join all the arrays in memory."""
    entries: dict[str, object] = {"__metadata__": metadata}
    ends = itertools.pairwise(itertools.accumulate((x.nbytes for x in arrays.values()), initial=0))
    for (name, x), span in zip(arrays.items(), ends):
        dtype = _CODES.get(x.dtype, f"{x.dtype.kind.upper()}{8 * x.itemsize}")
        entries[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": span}
    text = json.dumps(entries, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError("the names of the entries are too long for a safetensors file")
    return len(text).to_bytes(8, "little") + text


def write(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace a file all at once: at any moment, even after a power cut, it is whole."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a pipe, a device or a socket, which a checkpoint must not replace")
    if paired := {name: x[..., None].view(x.real.dtype) for name, x in arrays.items() if x.dtype.kind == "c"}:
        arrays, metadata = arrays | paired, metadata | {COMPLEX_KEY: json.dumps(sorted(paired))}
    arrays = dict(sorted(arrays.items(), key=lambda entry: -entry[1].itemsize))  # so that each is aligned
    header, path = _header(arrays, metadata), path.resolve()
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(header)
            file.writelines(x.ravel().data for x in arrays.values())
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # the draft's name means nothing to the user
    finally:
        with suppress(OSError):
            draft.chmod(0o600)  # Windows keeps a read-only file
        draft.unlink(missing_ok=True)


class Reader:
    """An open file. `shapes` has its entries."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        self.metadata: dict[str, str] = file.metadata() or {}
        # A Variable without a name is called "value".
        self._keys = {key or "value" * ("value" not in file.keys()): key for key in file.keys()}
        self.shapes = {name: tuple(file.get_slice(key).get_shape()) for name, key in self._keys.items()}
        self._raw: dict[str, Any] = {}
        try:
            self._paired = set(json.loads(self.metadata.get(COMPLEX_KEY, "[]")))
            for name in self._paired:
                if self.shapes[name][-1] != 2 or file.get_slice(name).get_dtype() not in ("F32", "F64"):
                    raise ValueError
                self.shapes[name] = self.shapes[name][:-1]
        except (ValueError, TypeError, LookupError):
            raise ValueError(f"{path} has a damaged metadata entry {COMPLEX_KEY!r}") from None

    def read(self, name: str) -> np.ndarray:
        dtype = self._file.get_slice(key := self._keys[name]).get_dtype()
        if dtype == "BF16":
            self._raw = self._raw or dict(safetensors.deserialize(self._path.read_bytes()))
            halves = np.frombuffer(self._raw[key]["data"], "<u2").reshape(self.shapes[name])
            return np.asarray(halves.astype(np.uint32) << np.uint32(16)).view(np.float32)
        if dtype[0] == "F" and dtype not in ("F16", "F32", "F64"):
            raise ValueError(f"entry {name!r} of {self._path} has dtype {dtype}, which nbdiff cannot read")
        array = self._file.get_tensor(key)
        return array.view(array.dtype.char.upper())[..., 0] if name in self._paired else array


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with open(path, "rb") as raw:  # which also raises Python's own errors for a bad path
        try:
            opened = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is {_damage(raw)} ({error})") from None
    with opened as file:
        yield Reader(path, file)


def _damage(raw: Any) -> str:
    """What is wrong with a file that safetensors refuses. Its own message does not name the entry."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        length = int.from_bytes(raw.read(8), "little")
        header, size = json.loads(raw.read(min(length, MAX_HEADER))), os.fstat(raw.fileno()).st_size - 8 - length
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return f"truncated in entry {min(end for end in ends if end[0] > size)[1]!r}"
    return "truncated, damaged or not a safetensors file"
