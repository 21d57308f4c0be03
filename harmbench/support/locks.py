"""Keeps two processes from updating one file at the same time.

Nodes can share a folder if flock works across all of them, or if none of them has it. A mix is not safe, because the
two groups would use different lock files.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from harmbench.support.console import say
from harmbench.support.files import StrPath

_SECONDS_OF_QUIET_WAITING = 10
# A file system without flock fails with one of these errors. Examples are NFS without its lock daemon, some FUSE
# mounts, and Cray's DVS, whose error number has no name in Python. filelock itself handles Lustre's ENOSYS.
_NO_FLOCK = (errno.ENOLCK, errno.EOPNOTSUPP, 524)


def acquire_lock(path: Path, timeout: float) -> BaseFileLock:
    """Lock `path` with flock, or with a marker file on a file system that has no flock.

    Raise filelock's Timeout if another process still holds the lock after `timeout` seconds. A timeout of -1 waits
    forever.
    """
    lock: BaseFileLock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=timeout)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # The marker needs another name, since the file that flock leaves behind would look like a held marker.
        lock = SoftFileLock(path.with_name(f".{path.name}.marker.lock"))
        lock.acquire(timeout=timeout)
    return lock


def _describe_holder(lock_path: Path) -> str:
    """Return a clause that names the holder. It is empty for flock, since only a marker records one."""
    try:
        pid, host, *_ = lock_path.read_text().split()
    except (OSError, ValueError):
        return ""
    return f", which process {pid} on {host} holds. If that has ended, remove the file"


@contextmanager
def hold_lock(path: StrPath, announce: bool = False) -> Iterator[BaseFileLock]:
    """Hold the lock on `path` within this context. A long wait is reported, and with `announce` any wait is."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = acquire_lock(path, 0 if announce else _SECONDS_OF_QUIET_WAITING)
    except Timeout as timeout:
        holder = _describe_holder(Path(timeout.lock_file))
        say(f"Waiting for another job that is writing {path}. The lock is {timeout.lock_file}{holder}.")
        lock = acquire_lock(path, -1)
    try:
        yield lock
    finally:
        lock.release()
