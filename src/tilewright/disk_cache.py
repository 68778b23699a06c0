"""Compiled kernels on disk. An entry is disposable: one that is missing, damaged or unwritable is compiled again."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|\.writing-\w+")
_DEFAULT_MEGABYTES = 1000
_room: dict[tuple[Path, int], int] = {}  # the bytes that this process may write before it counts a folder again


def limit() -> int:
    given = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not given.isdecimal():
        raise ValueError(f"TILEWRIGHT_CACHE_MB must be a whole number of megabytes, not {given!r}")
    return int(given) * 10**6


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "tilewright")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def entries() -> dict[Path, int]:
    """Map our files to their sizes, least recently used first. The folder is the user's, so it may hold others."""
    if not directory().is_dir():
        return {}
    found = []
    for file in os.scandir(directory()):
        with contextlib.suppress(FileNotFoundError):
            if _OUR_NAMES.fullmatch(file.name) and file.is_file():
                found.append((file.stat().st_mtime_ns, file.path, file.stat().st_size))
    return {Path(path): size for _, path, size in sorted(found)}


def clear() -> int:
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (directory() / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(directory() / key)  # marks it as recently used
    checksum, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=folder, prefix=".writing-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(temporary, folder / key)
        except OSError:
            os.unlink(temporary)
        _make_room(_DIGEST_BYTES + len(payload))


def _make_room(written: int) -> None:
    """Evict the least recently used entries if the folder is over its limit.

    Counting is slow, and other processes write too, so each counts again after writing a twentieth of the limit.
    """
    most = limit()
    room = _room.get((directory(), most), 0) - written
    if room < 0:
        room = most // 20
        sizes = entries()
        total = sum(sizes.values())
        for path, size in sizes.items():
            if total <= most - room:
                break
            path.unlink(missing_ok=True)
            total -= size
    _room[directory(), most] = room
