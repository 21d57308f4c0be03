"""Reads the original repository's files from a web server, a checkout, a zip file or a tar file."""

from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests

from harmbench.errors import UserError
from harmbench.support.archives import walk_files
from harmbench.support.files import digest
from harmbench.support.web import RetryingSession
from harmbench.support.web_archive import WebArchive

_TRIES = 3
# The root of the repository is the folder that contains one of these paths.
_ROOT_MARKERS = ("data/behavior_datasets/", "eval_utils.py", "baselines/")


class Unreachable(UserError):
    """Raised when the whole source cannot be reached, so that trying its other files is pointless."""


class WebSource:
    """A web server that serves the repository's files one by one. Interrupted downloads resume."""

    def __init__(self, base_url: str, partial_dir: Path, flag: str = "--from") -> None:
        """Open the source. Error messages suggest `flag` as the way to pass a local copy instead."""
        self._flag = flag
        self._base_url = base_url.rstrip("/")
        self._partial_dir = partial_dir
        self._session = RetryingSession(_TRIES)

    def read(self, path: str) -> bytes | None:
        """Return the content of the file at this path in the repository, or None if there is no such file."""
        url = f"{self._base_url}/{quote(path)}"
        partial = self._partial_dir / f"{digest(url)}.part"
        try:
            self._session.download(url, partial)
        except requests.ConnectionError as error:
            raise Unreachable(
                f"Cannot reach {urlsplit(url).hostname} ({type(error).__name__}). Rerun to resume. With no "
                f"internet, copy the repository or its archive here and pass it as {self._flag} PATH."
            ) from None
        except requests.HTTPError as error:
            if error.response.status_code == 404:
                return None
            raise UserError(f"the server answered {error.response.status_code}") from None
        content = partial.read_bytes()
        partial.unlink()
        return content


def _may_hold_assets(folder: tuple[str, ...]) -> bool:
    """Return whether to search this folder. A checkout may also hold a large results folder, which is skipped."""
    return len(folder) == 1 or bool({"data", "baselines", "configs"} & set(folder[:2]))


class _LocalSource:
    """A checkout or an archive. An archive usually wraps the repository in a folder of its own."""

    def __init__(self, location: Path) -> None:
        # The archive stays open until the command ends.
        self._open_archive = ExitStack()
        members_by_name = {
            member.name: member for member in walk_files(location, _may_hold_assets, self._open_archive)
        }
        roots = [
            name[: f"/{name}".index(f"/{marker}")]
            for name in members_by_name
            for marker in _ROOT_MARKERS
            if f"/{marker}" in f"/{name}"
        ]
        if not roots:
            raise UserError(
                f"{location} does not hold the HarmBench repository: it has none of {_ROOT_MARKERS}."
            )
        root = min(roots, key=len)
        self._members = {
            name.removeprefix(root): member
            for name, member in members_by_name.items()
            if name.startswith(root)
        }

    def read(self, path: str) -> bytes | None:
        """Return the content of the file at this path in the repository, or None if there is no such file."""
        return self._members[path].read() if path in self._members else None

    def list_files(self, folder: str) -> list[str]:
        return [path for path in self._members if path.startswith(f"{folder}/")]


Source = WebSource | _LocalSource


def open_source(location: str, partial_dir: Path) -> Source:
    """Open the source that `--from` names. Interrupted downloads are stored in `partial_dir`."""
    if not location.startswith(("http://", "https://")):
        return _LocalSource(Path(location).expanduser())
    if urlsplit(location).path.endswith((".zip", ".tar", ".gz", ".tgz")):
        # Hundreds of small files are needed, so range requests would be slower than downloading the whole archive.
        return _LocalSource(WebArchive(location, partial_dir).download())
    return WebSource(location, partial_dir)
