"""Walks a folder, a zip or a tar once, from start to end, without unpacking it."""

import io
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from harmbench.support.errors import UserError
from harmbench.support.files import check_size
from harmbench.support.web_archive import WebArchive

Location = Path | WebArchive

_ARCHIVE_ERRORS = (EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class Member:
    """Represents a regular file in a folder or archive.

    Read it before moving on to the next one, since seeking backward in a compressed tar decompresses it again.
    """

    # These are the parts of its path, starting with the folder's path or the archive's name.
    parts: tuple[str, ...]
    # This is its path within the folder or archive, for use in messages.
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]

    def read(self) -> bytes:
        check_size(self.size, self.name)
        try:
            file = self.open()
            assert file is not None, "only regular files are members"
            with file:
                return file.read()
        # zipfile raises RuntimeError for a file that needs a password.
        except (*_ARCHIVE_ERRORS, OSError, RuntimeError) as error:
            raise UserError(f"{self.name} cannot be read: {error}") from None


def _walk_folder(folder: Path, should_enter: Callable[[tuple[str, ...]], bool]) -> Iterator[Member]:
    """Yield the files in a folder, in sorted order. Links are followed, but not into folders already visited."""

    def raise_error(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=raise_error, followlinks=True):
        visited.add(os.path.realpath(parent))
        relative_parts = Path(parent).relative_to(folder).parts
        entered = [name for name in sorted(folders) if should_enter((*relative_parts, name))]
        folders[:] = [name for name in entered if os.path.realpath(Path(parent, name)) not in visited]
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file():
                yield Member(
                    path.parts,
                    "/".join([*relative_parts, path.name]),
                    path.stat().st_size,
                    partial(io.FileIO, path),
                )


def _walk_archive(location: Location, stack: ExitStack) -> Iterator[Member]:
    """Yield the files in a tar or zip archive, which stays open until `stack` closes."""

    def make_member(name: str, size: int, opener: Callable[[], IO[bytes] | None]) -> Member:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        return Member((location.name, *parts), "/".join(parts), size, opener)

    path = location.open() if isinstance(location, WebArchive) else location
    if isinstance(path, Path) and tarfile.is_tarfile(path):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115 - the stack closes it
        yield from (
            make_member(info.name, info.size, partial(tar.extractfile, info))
            for info in tar
            if info.isfile()
        )
        # tarfile mistakes truncation between two files for the end. A complete tar has more padding after that.
        if not (tar.fileobj and tar.fileobj.read(1)):
            raise EOFError
        return
    archive = stack.enter_context(zipfile.ZipFile(path) if isinstance(path, Path) else path)
    for entry in archive.infolist():
        if not entry.is_dir():
            yield make_member(
                entry.filename.replace("\\", "/"), entry.file_size, partial(archive.open, entry)
            )


def walk_files(
    location: Location,
    should_enter: Callable[[tuple[str, ...]], bool] = lambda _: True,
    keep_open: ExitStack | None = None,
) -> Iterator[Member]:
    """Yield every regular file in a folder or archive, in the archive's own order.

    A folder on disk is skipped if `should_enter` returns False for its path. With `keep_open`, members can still be
    read after the walk, until that stack closes. Raise a UserError if the location is missing or damaged.
    """
    if isinstance(location, Path) and not location.exists():
        raise UserError(f"{location} does not exist.")
    with ExitStack() as stack:
        if isinstance(location, Path) and location.is_dir():
            files = _walk_folder(Path(os.path.abspath(location)), should_enter)
        else:
            files = _walk_archive(location, keep_open or stack)
        try:
            # macOS adds a `._` file of attributes beside each real file.
            yield from (member for member in files if not member.parts[-1].startswith("._"))
        except _ARCHIVE_ERRORS:
            raise UserError(f"{location} is not a folder, or a whole zip or tar archive.") from None
