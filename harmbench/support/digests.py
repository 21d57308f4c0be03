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
_SMALLEST_REMEMBERED = 2**20
_SMALLEST_WORTH_A_NOTE = 2**18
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


def remembered_digest(path: Path, memory: Path) -> str:
    """The file's fingerprint. That of a large file is kept in the folder `memory`, for every process to use."""
    if path.stat().st_size < _SMALLEST_REMEMBERED:
        return file_digest(path)
    note = memory / digest(str(path.resolve()))
    if known := _recall(note, path):
        return known
    with ExitStack() as stack:
        try:
            # Of many jobs that start together, one hashes and the others wait for it.
            stack.enter_context(locked(note))
        except OSError as error:
            warn(
                f"Cannot remember the hash of {path} in {memory}: {error.strerror}. Set HARMBENCH_DATA elsewhere."
            )
            return _digest_with_progress(path)
        if known := _recall(note, path):
            return known
        before, settled = signature(path), _has_settled(path)
        found = _digest_with_progress(path)
        if signature(path) != before:
            raise UserError(f"{path} is being written. Try again when it is whole.")
        if settled:
            write_atomically(note, f"{before}\n{found}".encode())
        return found


def disk_cached(path: Path, purpose: object, memory: Path, compute: Callable[[], str]) -> str:
    """What `compute` makes of the file's bytes. For a large file it is kept in `memory`, until the file is written."""
    if path.stat().st_size < _SMALLEST_WORTH_A_NOTE:
        return compute()
    note = memory / digest([os.path.abspath(path), purpose])
    with suppress(OSError):
        if known := _recall(note, path):
            return known
    before, settled, found = signature(path), _has_settled(path), compute()
    if settled and signature(path) == before:
        with suppress(OSError, UserError):  # it only saves time
            write_atomically(note, f"{before}\n{found}".encode())
    return found


def _recall(note: Path, path: Path) -> str | None:
    noted_signature, _, found = note.read_text().partition("\n") if note.is_file() else ("", "", "")
    return found if noted_signature == signature(path) else None


def _digest_with_progress(path: Path) -> str:
    with progress(path.stat().st_size, f"Hashing {path.name}", "B") as bar:
        bar.unit_scale = True
        return file_digest(path, bar.update)
