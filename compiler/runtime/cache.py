"""A disk cache of programs, machine code and PTX: bytes, found by a digest of everything that they were made from.

The cache only ever saves time. An entry is written into a file without a name and then linked, so a concurrent or
killed process leaves nothing behind; it starts with a checksum, so a corrupt one is a miss; and a folder that cannot
be used, or that someone else could write code into, is treated as empty.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 512 << 20

# Entries are spread over 16 folders, each trimmed on its own, so that a store lists only a part of the cache.
_SHARDS = 16
_CHECKSUM_BYTES = 32
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\..*\.partial)?")


def folder() -> Path:
    if chosen := os.environ.get("KCOMPILE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kcompile"


def key(*parts: str | bytes) -> str:
    """The key for what is made from `parts`: the IR, and every version and machine feature that shapes the code."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which `make` supplies when there is none."""
    data = load(key)
    if data is None:
        data = make()
        store(key, data)
    return data


def load(key: str) -> bytes | None:
    path = _path(key)
    try:
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            is_private = _is_private(os.fstat(file.fileno()))
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        if not is_private or checksum != _checksum(key, data):
            path.unlink()
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Trimming goes by the time of last use.
    return data


def store(key: str, data: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        with contextlib.suppress(FileExistsError):
            _write(path, _checksum(key, data) + data)
        _trim(path.parent)


def _write(path: Path, contents: bytes) -> None:
    """An entry that is there already stays."""
    try:
        with open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb") as file:
            file.write(contents)
            file.flush()
            # Only `linkat` follows the link to the open file, and Python calls it only when it is given a descriptor.
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except (AttributeError, OSError):
        # This system has no files without a name. Half an entry fails its checksum, and its next reader deletes it.
        with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
            file.write(contents)


def _path(key: str) -> Path:
    return folder() / f"code-{key[0]}" / key


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(shard: Path) -> None:
    """Deletes the least recently used entries until the shard is within its share."""
    entries = []
    for entry in os.scandir(shard):
        if (match := _OWN_FILE.fullmatch(entry.name)) and match[1]:
            Path(entry.path).unlink(missing_ok=True)  # release 0.1 wrote these, and left them when it was killed
        elif match:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES // _SHARDS
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size
