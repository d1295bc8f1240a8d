"""The disk cache. An entry is named by a hash of all that went into it, so it is never stale."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from nbdiff.core.errors import warn

SUFFIX = ".nbdiff"
MAX_BYTES = 512 << 20
_DIGEST_BYTES = 20
_UNUSABLE = OSError, RuntimeError  # the second says that there is no home directory
_warned = False


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=_DIGEST_BYTES).hexdigest()


def source_digest(*patterns: str) -> str:
    root = Path(__file__).parent.parent
    files = [file for pattern in patterns for file in sorted(root.glob(pattern))]
    return digest(*(hashlib.blake2b(file.read_bytes()).digest() for file in files))


def folder() -> Path:
    return Path(os.environ.get("NBDIFF_CACHE_DIR") or platformdirs.user_cache_dir("nbdiff")).expanduser()


def entries() -> dict[Path, os.stat_result]:
    """Our files, and nothing else that the folder may hold."""
    found = {}
    for path in folder().glob(f"{'[0-9a-f]' * 2 * _DIGEST_BYTES}*{SUFFIX}"):
        with suppress(FileNotFoundError):  # another process may be trimming
            found[path] = path.stat()
    return found


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which is built and stored if there is none."""
    return keep(key, build()) if (content := find(key)) is None else content


def find(key: str) -> bytes | None:
    """An entry that is damaged, or not ours, counts as missing."""
    with suppress(*_UNUSABLE), (folder() / (key + SUFFIX)).open("rb") as file:
        stored = file.read() if _is_ours(os.fstat(file.fileno())) else b""
        if stored[:_DIGEST_BYTES] == _checksum(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    return None


def keep(key: str, content: bytes) -> bytes:
    try:
        _store(folder() / (key + SUFFIX), _checksum(key, content) + content)
    except _UNUSABLE as error:
        global _warned
        if not _warned:
            _warned = True
            warn(f"nbdiff cannot write its cache, so each process compiles anew. Set NBDIFF_CACHE_DIR. ({error})")
    return content


def _is_ours(status: os.stat_result) -> bool:
    """An entry is machine code, so one that another user could have written is never run."""
    return os.name != "posix" or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.blake2b(key.encode() + content, digest_size=_DIGEST_BYTES).digest()


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(SUFFIX, path.stem, path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        if not _is_ours(os.stat(temporary)):
            raise PermissionError(f"other users could change the files in {path.parent}")
        try:
            os.replace(temporary, path)  # atomic, so that other processes see all of an entry or none
        except PermissionError:  # Windows refuses while another process reads the same entry
            if find(path.stem) is None:
                raise
    finally:
        Path(temporary).unlink(missing_ok=True)
    if path.name.startswith("00"):  # listing the folder is slow, so one write in 256 does it
        with suppress(PermissionError):
            trim(MAX_BYTES)


def trim(limit: int) -> int:
    """Remove the least recently used entries until the rest take less than `limit` bytes. Returns how many went."""
    total = removed = 0
    for path, status in sorted(entries().items(), key=lambda entry: -max(entry[1].st_atime, entry[1].st_mtime)):
        total += status.st_size
        if total >= limit:
            path.unlink(missing_ok=True)
            removed += 1
    return removed
