"""Reading and writing safetensors files."""

from __future__ import annotations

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
import safetensors.numpy

MAX_HEADER = 100_000_000  # the format's own limit


def write(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replace a file all at once: at any moment, even after a power cut, it is whole."""
    content, path = safetensors.numpy.save(arrays, metadata), path.resolve()
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # the draft's name means nothing to the user
    finally:
        draft.unlink(missing_ok=True)


class Reader:
    """An open file. `shapes` has its entries."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        self.metadata: dict[str, str] = file.metadata() or {}
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}
        self._raw: dict[str, Any] = {}

    def read(self, name: str) -> np.ndarray:
        dtype = self._file.get_slice(name).get_dtype()
        if dtype == "BF16":  # NumPy lacks it, but it is the upper half of a float32
            self._raw = self._raw or dict(safetensors.deserialize(self._path.read_bytes()))
            halves = np.frombuffer(self._raw[name]["data"], "<u2").reshape(self.shapes[name])
            return np.asarray(halves.astype(np.uint32) << np.uint32(16)).view(np.float32)
        if dtype[0] == "F" and dtype not in ("F16", "F32", "F64"):
            raise ValueError(f"entry {name!r} of {self._path} has dtype {dtype}, which nbdiff cannot read")
        return self._file.get_tensor(name)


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
