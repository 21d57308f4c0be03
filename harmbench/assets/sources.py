"""Places that hold the original repository: a web server, a checkout, a zip file or a tar file."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests
import urllib3

from harmbench.errors import UserError
from harmbench.support.archives import members
from harmbench.support.files import digest

_TRIES = 3
_TIMEOUT_SECONDS = 60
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

    def __init__(self, base_url: str, partial_dir: Path) -> None:
        self._base_url = base_url.rstrip("/")
        self._partial_dir = partial_dir
        self._session = requests.Session()
        retry = urllib3.Retry(_TRIES, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503), raise_on_status=False)
        self._session.mount(self._base_url, requests.adapters.HTTPAdapter(max_retries=retry))

    def read(self, path: str) -> bytes | None:
        url = f"{self._base_url}/{quote(path)}"
        partial = self._partial_dir / f"{digest(url)}.part"
        for _ in range(_TRIES):
            try:
                return self._download(url, partial)
            except requests.ConnectionError as error:
                raise Unreachable(
                    f"Cannot reach {urlsplit(url).hostname} ({type(error).__name__}). Rerun to resume. With no "
                    "internet, copy the repository or its archive here and pass it as --from PATH."
                ) from None
            except urllib3.exceptions.HTTPError:
                continue  # the connection broke in mid-file
            except requests.HTTPError as error:
                raise UserError(f"the server answered {error.response.status_code}") from None
        raise UserError("the download keeps breaking off; rerun to resume it")

    def _download(self, url: str, partial: Path) -> bytes | None:
        have = partial.stat().st_size if partial.exists() else 0
        # Byte ranges only line up if nothing is compressed on the way.
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with self._session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code == 404:
                return None
            if response.status_code == 416 and have:
                partial.unlink()
                return self._download(url, partial)
            response.raise_for_status()
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab" if response.status_code == 206 else "wb") as file:
                for chunk in response.raw.stream(2**16):
                    file.write(chunk)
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
        found = {member.name: member for member in members(location, _may_hold_assets, self._open_archive)}
        roots = [
            name[: f"/{name}".index(f"/{landmark}")]
            for name in found
            for landmark in _LANDMARKS
            if f"/{landmark}" in f"/{name}"
        ]
        if not roots:
            raise UserError(f"{location} does not hold the HarmBench repository: it has none of {_LANDMARKS}.")
        root = min(roots, key=len)
        self._members = {name.removeprefix(root): member for name, member in found.items() if name.startswith(root)}

    def read(self, path: str) -> bytes | None:
        return self._members[path].read() if path in self._members else None

    def list_files(self, folder: str) -> list[str]:
        return [path for path in self._members if path.startswith(f"{folder}/")]


def open_source(location: str, partial_dir: Path) -> Source:
    """The source that `--from` names. Interrupted downloads wait in `partial_dir`."""
    if location.startswith(("http://", "https://")):
        return WebSource(location, partial_dir)
    return _LocalSource(Path(location).expanduser())
