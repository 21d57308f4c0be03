"""An archive on a web server. A zip is read where it lies, by HTTP ranges, and anything else is downloaded."""

import base64
import hashlib
import io
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from tqdm import tqdm

from harmbench.support.console import say
from harmbench.support.errors import UserError
from harmbench.support.files import digest
from harmbench.support.locks import locked
from harmbench.support.names import safe_name
from harmbench.support.secrets import mask

# Zenodo allows 60.
_REQUESTS_PER_MINUTE = 55
_TRIES = 6


class _RangesRefused(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The server has stopped sending parts of the archive. Run the same command again."
        )


def _md5_in(headers: Mapping[str, str]) -> str | None:
    stated = headers.get("Content-MD5") or headers.get("OC-Checksum", "").lower().removeprefix("md5:")
    if re.fullmatch(r"[A-Za-z0-9+/]{22}==", stated):
        return base64.b64decode(stated).hex()
    return stated.lower() if re.fullmatch(r"[0-9a-fA-F]{32}", stated) else None


@dataclass(frozen=True)
class WebArchive:
    # It may end in #md5=..., which a whole download is checked against.
    url: str
    download_dir: Path

    def __str__(self) -> str:
        return mask(self.url.partition("#")[0].removesuffix("?download=1"))

    @property
    def name(self) -> str:
        return urlsplit(self.url).path.rpartition("/")[2]

    def is_dir(self) -> bool:
        return False

    @cached_property
    def _session(self) -> Any:
        from harmbench.support.web import PoliteSession  # here, so that commands start quickly

        return PoliteSession(_TRIES, _REQUESTS_PER_MINUTE)

    @property
    def _copy(self) -> Path:
        return self.download_dir / safe_name(f"{digest(self.url)}-{self.name}")

    @contextmanager
    def _faults_explained(self) -> Iterator[None]:
        import requests

        # The library's own messages hold the URL, which may hold a secret.
        try:
            yield
        except requests.HTTPError as error:
            raise UserError(
                f"Cannot read {self}: the server answered {error.response.status_code}."
            ) from None
        except requests.RequestException as error:
            raise UserError(
                f"Cannot reach {self} ({type(error).__name__}). With no internet, copy it here and name the file."
            ) from None

    def _range(self, first: int, last: int | None) -> tuple[int, bytes]:
        """Where the bytes start, and the bytes. A negative `first` counts from the end."""
        import urllib3

        start, content, fruitless = first, bytearray(), 0
        while fruitless < _TRIES:
            had = len(content)
            wanted = str(start) if start < 0 else f"{start + len(content)}-{last or ''}"
            with self._faults_explained(), self._session.part_of(self.url, wanted) as response:
                if response.status_code not in (400, 416, 501):
                    response.raise_for_status()
                sent = re.match(r"bytes (\d+)-(\d+)/", response.headers.get("Content-Range", ""))
                # Zenodo has said `Accept-Ranges: none` while serving them, so only the answer itself counts.
                if (
                    response.status_code != 206
                    or not sent
                    or (start >= 0 and int(sent[1]) != start + had)
                ):
                    raise _RangesRefused
                start, last = int(sent[1]) - had, last or int(sent[2])
                # The connection broke, and the rest is asked for.
                with suppress(urllib3.exceptions.HTTPError):
                    for piece in response.raw.stream():
                        content += piece
            if start + len(content) > last:
                return start, bytes(content)
            fruitless += len(content) == had
        raise UserError(f"The connection to {self} keeps breaking off. The same command tries again.")

    def open(self) -> zipfile.ZipFile | Path:
        """The zip with its index read, or else the path of a whole copy."""
        import remotezip

        archive = self

        class Fetcher(remotezip.RemoteFetcher):
            def fetch(self, data_range: tuple[int, int | None], stream: bool = False) -> Any:
                start, content = archive._range(*data_range)
                return remotezip.PartialBuffer(io.BytesIO(content), start, len(content), stream=False)

        if self._copy.exists() or self.name.endswith((".tar", ".gz", ".tgz", ".bz2", ".xz")):
            return self.download()
        try:
            return remotezip.RemoteZip(self.url, fetcher=Fetcher)
        except _RangesRefused:
            say(f"The server does not send parts of {self.name}.")
            return self.download()
        except remotezip.RemoteZipError:
            raise zipfile.BadZipFile from None

    def download(self) -> Path:
        """The whole archive, which is kept for the next time."""
        with locked(self._copy, announce=True), self._faults_explained():
            if not self._copy.exists():
                self._download(self._copy.with_name(f"{self._copy.name}.part"))
        return self._copy

    def _download(self, partial: Path) -> None:
        with self._session.part_of(self.url, None) as response:
            response.raise_for_status()
            size, stated_md5 = int(response.headers.get("Content-Length", 0)), _md5_in(response.headers)
        downloaded = partial.stat().st_size if partial.exists() else 0
        amount = tqdm.format_sizeof(size, "B") if size else "of unknown size"
        say(f"Downloading all of it, {amount}, to {self._copy}. You can delete that afterwards.")
        if size - downloaded > shutil.disk_usage(self.download_dir).free:
            raise UserError(
                f"{self.download_dir} has no room for {amount}. Set HARMBENCH_DATA to another folder."
            )
        with tqdm(total=size, unit="B", unit_scale=True, mininterval=2) as bar:
            self._session.download(self.url, partial, lambda have: bar.update(have - bar.n))
        self._check(partial, parse_qs(urlsplit(self.url).fragment).get("md5", [stated_md5])[0])
        partial.replace(self._copy)

    def _check(self, partial: Path, md5: str | None) -> None:
        if not md5:
            say(
                "No MD5 is known for it, so only the archive's own checksums are checked. Add #md5=... to give one."
            )
            return
        with partial.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if found != md5.lower():
            partial.unlink()
            raise UserError(
                f"The download of {self} has the MD5 {found}, not {md5}, and was deleted. Try again."
            )
        say("Its MD5 is right.")
