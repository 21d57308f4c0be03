"""Hashes the contents of files. A large file is hashed once, and recognized afterward by its size and timestamps.

The hashes are cached in .digests/ in the data folder. That cache holds no text from the files, and is safe to delete.
"""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from harmbench.support.console import make_progress_bar, warn
from harmbench.support.errors import UserError
from harmbench.support.files import digest, write_atomically
from harmbench.support.locks import hold_lock

# A file is hashed in pieces, in parallel. The digest depends on their size, so it must not change.
_PIECE_BYTES = 2**24
_SMALLEST_CACHED_BYTES = 2**18
# Reading a file of this size takes long enough for a user to notice.
_LARGE_FILE_BYTES = 2**25
_MAX_THREADS = 8


def digest_file(path: Path, on_progress: Callable[[int], object] = lambda _: None) -> str:
    """Return a short digest of the file's bytes. `on_progress` is called with the size of each piece that is read."""
    with open(path, "rb") as file:

        def hash_piece(start: int) -> str:
            piece = os.pread(file.fileno(), min(_PIECE_BYTES, size - start), start)
            on_progress(len(piece))
            return hashlib.sha256(piece).hexdigest()

        size = os.fstat(file.fileno()).st_size
        starts = range(0, size, _PIECE_BYTES)
        if len(starts) < 2:
            return digest(list(map(hash_piece, starts)))
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            return digest(list(threads.map(hash_piece, starts)))


def read_signature(path: Path) -> str:
    """Return a string that changes whenever the file is written.

    It includes the ctime, which `cp -p` and `touch` cannot set back as they can the mtime.
    """
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _has_settled(path: Path) -> bool:
    """Return whether the file last changed more than one tick of the file system's clock ago.

    Until then, another write could leave its signature unchanged.
    """
    changed = path.stat().st_ctime_ns
    tick = 2 if changed % 10**9 == 0 else 0.02
    return abs(time.time() - changed / 10**9) > tick


def disk_cached(path: Path, purpose: str, cache_dir: Path, compute: Callable[[], str]) -> str:
    """Return `compute()`, a value that depends on a file's bytes. It is cached in `cache_dir` until the file changes.

    `purpose` distinguishes different computations on the same file. Small files are not worth caching. Raise a
    UserError if the file is written during the computation.
    """
    size = path.stat().st_size
    if size < _SMALLEST_CACHED_BYTES:
        return compute()
    entry = cache_dir / digest(f"{path.resolve()}{purpose}")
    with ExitStack() as stack:
        try:
            if value := _read_entry(entry, path):
                return value
            # When many jobs start together, one computes the value and the others wait for it.
            stack.enter_context(hold_lock(entry))
        except OSError as error:
            if size >= _LARGE_FILE_BYTES:
                warn(
                    f"Cannot cache the hash of {path} in {cache_dir}: {error.strerror}. Set HARMBENCH_DATA elsewhere."
                )
            return compute()
        if value := _read_entry(entry, path):
            return value
        before, has_settled = read_signature(path), _has_settled(path)
        value = compute()
        if read_signature(path) != before:
            raise UserError(f"{path} is being written. Try again when it is complete.")
        if has_settled:
            with suppress(UserError):  # The cache only saves time, so a failed write is harmless.
                write_atomically(entry, f"{before}\n{value}".encode())
        return value


def _read_entry(entry: Path, path: Path) -> str | None:
    """Return the cached value, or None if there is none or the file has changed since it was cached."""
    cached_signature, _, value = (entry.read_text() if entry.is_file() else "").partition("\n")
    return value if cached_signature == read_signature(path) else None


def digest_with_progress(path: Path) -> str:
    """Hash a file as `digest_file` does, and show a progress bar if it is large."""
    size = path.stat().st_size
    if size < _LARGE_FILE_BYTES:
        return digest_file(path)
    with make_progress_bar(size, f"Hashing {path.name}", "B") as bar:
        bar.unit_scale = True
        return digest_file(path, bar.update)
