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

_DAMAGE = (EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class Member:
    """A regular file. Read it before moving on: going back in a compressed tar means unpacking it again."""

    # Its path, behind that of the folder or archive.
    parts: tuple[str, ...]
    # Its path within the folder or archive, for messages.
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
        except (
            *_DAMAGE,
            OSError,
            RuntimeError,
        ) as error:  # zipfile has no error of its own for a password
            raise UserError(f"{self.name} cannot be read: {error}") from None


def _in_folder(folder: Path, enters: Callable[[tuple[str, ...]], bool]) -> Iterator[Member]:
    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        within = Path(parent).relative_to(folder).parts
        wanted = [name for name in sorted(folders) if enters((*within, name))]
        folders[:] = [name for name in wanted if os.path.realpath(Path(parent, name)) not in visited]
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file():
                yield Member(
                    path.parts,
                    "/".join([*within, path.name]),
                    path.stat().st_size,
                    partial(io.FileIO, path),
                )


def _in_archive(location: Location, stack: ExitStack) -> Iterator[Member]:
    def member(name: str, size: int, opener: Callable[[], IO[bytes] | None]) -> Member:
        parts = [part for part in name.split("/") if part not in ("", ".")]
        return Member((location.name, *parts), "/".join(parts), size, opener)

    path = location.open() if isinstance(location, WebArchive) else location
    if isinstance(path, Path) and tarfile.is_tarfile(path):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115 - the stack closes it
        yield from (
            member(info.name, info.size, partial(tar.extractfile, info)) for info in tar if info.isfile()
        )
        # tarfile takes a cut between two files for the end. A whole tar has more padding after that.
        if not (tar.fileobj and tar.fileobj.read(1)):
            raise EOFError
        return
    archive = stack.enter_context(zipfile.ZipFile(path) if isinstance(path, Path) else path)
    for entry in archive.infolist():
        if not entry.is_dir():
            yield member(
                entry.filename.replace("\\", "/"), entry.file_size, partial(archive.open, entry)
            )


def members(
    location: Location,
    enters: Callable[[tuple[str, ...]], bool] = lambda _: True,
    keep_open: ExitStack | None = None,
) -> Iterator[Member]:
    """Every regular file, in the archive's own order.

    `enters` is asked of each sub-folder on disk, to save walking it. With `keep_open`, members can still be read
    after the walk, until that stack closes.
    """
    if isinstance(location, Path) and not location.exists():
        raise UserError(f"{location} does not exist.")
    with ExitStack() as stack:
        if isinstance(location, Path) and location.is_dir():
            found = _in_folder(Path(os.path.abspath(location)), enters)
        else:
            found = _in_archive(location, keep_open or stack)
        try:
            # macOS puts a file of attributes beside each real one.
            yield from (member for member in found if not member.parts[-1].startswith("._"))
        except _DAMAGE:
            raise UserError(f"{location} is not a folder, or a whole zip or tar archive.") from None
