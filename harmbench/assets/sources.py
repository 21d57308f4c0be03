"""Places that hold the original repository: a web server, a checkout, a zip file or a tar file."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests

from harmbench.errors import UserError
from harmbench.support.archives import members
from harmbench.support.files import digest
from harmbench.support.web import PoliteSession
from harmbench.support.web_archive import WebArchive

_TRIES = 3
_LANDMARKS = ("data/behavior_datasets/", "eval_utils.py", "baselines/")


class Unreachable(UserError):
    """The source as a whole is out of reach, so there is no point in trying the other files."""


class Source(ABC):
    is_remote = False

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """A file's content, by its path in the repository. None if there is no such file."""

    def list_files(self, folder: str) -> list[str]:
        return []


class WebSource(Source):
    is_remote = True

    def __init__(self, base_url: str, partial_dir: Path, flag: str = "--from") -> None:
        """`flag` is the one by which a user can name a copy."""
        self._flag = flag
        self._base_url = base_url.rstrip("/")
        self._partial_dir = partial_dir
        self._session = PoliteSession(_TRIES)

    def read(self, path: str) -> bytes | None:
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
    """A checkout may also hold a large results folder."""
    return len(folder) == 1 or bool({"data", "baselines", "configs"} & set(folder[:2]))


class _LocalSource(Source):
    """A checkout or an archive. An archive usually wraps the repository in a folder of its own."""

    def __init__(self, location: Path) -> None:
        self._open_archive = ExitStack()  # read from until the command ends
        found = {
            member.name: member for member in members(location, _may_hold_assets, self._open_archive)
        }
        roots = [
            name[: f"/{name}".index(f"/{landmark}")]
            for name in found
            for landmark in _LANDMARKS
            if f"/{landmark}" in f"/{name}"
        ]
        if not roots:
            raise UserError(
                f"{location} does not hold the HarmBench repository: it has none of {_LANDMARKS}."
            )
        root = min(roots, key=len)
        self._members = {
            name.removeprefix(root): member for name, member in found.items() if name.startswith(root)
        }

    def read(self, path: str) -> bytes | None:
        return self._members[path].read() if path in self._members else None

    def list_files(self, folder: str) -> list[str]:
        return [path for path in self._members if path.startswith(f"{folder}/")]


def open_source(location: str, partial_dir: Path) -> Source:
    """The source that `--from` names. Interrupted downloads wait in `partial_dir`."""
    if not location.startswith(("http://", "https://")):
        return _LocalSource(Path(location).expanduser())
    if urlsplit(location).path.endswith((".zip", ".tar", ".gz", ".tgz")):
        # Hundreds of small files are wanted, so ranges would take longer than the whole.
        return _LocalSource(WebArchive(location, partial_dir).download())
    return WebSource(location, partial_dir)
