"""Fingerprints of files' bytes. A large file is hashed once, and then known by its size and times."""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from harmbench.support.console import progress, warn
from harmbench.support.errors import UserError
from harmbench.support.files import digest, write_atomically
from harmbench.support.locks import locked

# Pieces are hashed side by side. Their size is part of the fingerprint, so it cannot change.
_PIECE_BYTES = 2**24
_SMALLEST_CACHED_BYTES = 2**18
# Reading a file of this size takes long enough for a user to notice.
_LARGE_FILE_BYTES = 2**25
_MOST_THREADS = 8


def file_digest(path: Path, on_progress: Callable[[int], object] = lambda _: None) -> str:
    """A short fingerprint of the file's bytes."""
    with open(path, "rb") as file:

        def hash_piece(start: int) -> str:
            piece = os.pread(file.fileno(), min(_PIECE_BYTES, size - start), start)
            on_progress(len(piece))
            return hashlib.sha256(piece).hexdigest()

        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, _PIECE_BYTES)
        if len(starts) < 2:
            return digest(list(map(hash_piece, starts)))
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            return digest(list(threads.map(hash_piece, starts)))


def signature(path: Path) -> str:
    """Changes whenever the file is written. The second time is one that `cp -p` and `touch` cannot set back."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _has_settled(path: Path) -> bool:
    """A write within the same tick of the file system's clock would leave the signature as it is."""
    changed = path.stat().st_ctime_ns
    tick = 2 if changed % 10**9 == 0 else 0.02
    return abs(time.time() - changed / 10**9) > tick


def disk_cached(path: Path, purpose: str, cache_dir: Path, compute: Callable[[], str]) -> str:
    """Return what `compute` makes of a file's bytes, from `cache_dir` if the file has not been written since.

    `purpose` tells apart different computations on one file. A small file is not worth caching.
    """
    size = path.stat().st_size
    if size < _SMALLEST_CACHED_BYTES:
        return compute()
    entry = cache_dir / digest(f"{path.resolve()}{purpose}")
    with ExitStack() as stack:
        try:
            if value := _read_entry(entry, path):
                return value
            # Of many jobs that start together, one computes and the others wait for it.
            stack.enter_context(locked(entry))
        except OSError as error:
            if size >= _LARGE_FILE_BYTES:
                warn(
                    f"Cannot cache the hash of {path} in {cache_dir}: {error.strerror}. Set HARMBENCH_DATA elsewhere."
                )
            return compute()
        if value := _read_entry(entry, path):
            return value
        before, has_settled, value = signature(path), _has_settled(path), compute()
        if signature(path) != before:
            raise UserError(f"{path} is being written. Try again when it is whole.")
        if has_settled:
            with suppress(UserError):  # the cache only saves time
                write_atomically(entry, f"{before}\n{value}".encode())
        return value


def _read_entry(entry: Path, path: Path) -> str | None:
    cached_signature, _, value = (entry.read_text() if entry.is_file() else "").partition("\n")
    return value if cached_signature == signature(path) else None


def digest_with_progress(path: Path) -> str:
    """Fingerprint a file as `file_digest` does, with a progress bar if it is large."""
    size = path.stat().st_size
    if size < _LARGE_FILE_BYTES:
        return file_digest(path)
    with progress(size, f"Hashing {path.name}", "B") as bar:
        bar.unit_scale = True
        return file_digest(path, bar.update)
