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
    chosen = os.environ.get("TILEWRIGHT_CACHE")
    return Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tilewright")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def entries() -> dict[Path, int]:
    """The size of each of our files, the longest unused first. The folder is the user's, so it may hold others."""
    found = []
    for file in os.scandir(directory()) if directory().is_dir() else ():
        with contextlib.suppress(FileNotFoundError):
            if _OUR_NAMES.fullmatch(file.name) and file.is_file():
                found.append((file.stat().st_mtime_ns, file.path, file.stat().st_size))
    return {Path(path): size for _, path, size in sorted(found)}


def clear() -> int:
    found = entries()
    for path in found:
        path.unlink(missing_ok=True)
    return len(found)


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (directory() / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(directory() / key)
    payload = stored[_DIGEST_BYTES:]
    return payload if stored[:_DIGEST_BYTES] == _seal(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=folder, prefix=".writing-")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(key, payload) + payload)
            os.replace(temporary, folder / key)
        except OSError:
            os.unlink(temporary)
        _make_room(_DIGEST_BYTES + len(payload))


def _make_room(written: int) -> None:
    """Counting is slow, and other processes write too, so each counts again after a twentieth of the limit."""
    most = limit()
    room = _room.get((directory(), most), 0) - written
    if room < 0:
        sizes, room = entries(), most // 20
        total = sum(sizes.values())
        for path, size in sizes.items():
            if total <= most - room:
                break
            path.unlink(missing_ok=True)
            total -= size
    _room[directory(), most] = room
