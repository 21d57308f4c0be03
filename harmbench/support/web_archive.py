"""Reads an archive on a web server. A zip is read in place with HTTP range requests, and others are downloaded."""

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
from harmbench.support.locks import hold_lock
from harmbench.support.names import to_safe_name
from harmbench.support.secrets import mask

# Zenodo allows 60 requests per minute.
_REQUESTS_PER_MINUTE = 55
_TRIES = 6


class _RangesRefused(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The server has stopped sending parts of the archive. Run the same command again."
        )


def _parse_md5(headers: Mapping[str, str]) -> str | None:
    """Return the MD5 that the response headers state, in hexadecimal, or None if they state none."""
    stated = headers.get("Content-MD5") or headers.get("OC-Checksum", "").lower().removeprefix("md5:")
    if re.fullmatch(r"[A-Za-z0-9+/]{22}==", stated):
        return base64.b64decode(stated).hex()
    return stated.lower() if re.fullmatch(r"[0-9a-fA-F]{32}", stated) else None


@dataclass(frozen=True)
class WebArchive:
    """Represents an archive at a URL. If it has to be downloaded, the copy is stored in `download_dir`."""

    # The URL may end in #md5=..., which a complete download is checked against.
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
        # Importing this late lets commands start quickly.
        from harmbench.support.web import RetryingSession

        return RetryingSession(_TRIES, _REQUESTS_PER_MINUTE)

    @property
    def _download_path(self) -> Path:
        return self.download_dir / to_safe_name(f"{digest(self.url)}-{self.name}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the errors of `requests` into UserErrors within this context."""
        import requests

        # The library's own messages contain the URL, which may contain a secret.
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

    def _fetch_range(self, first: int, last: int | None) -> tuple[int, bytes]:
        """Fetch a range of bytes, and return its start offset and its content. A negative `first` counts from the end.

        Raise _RangesRefused if the server does not send the range.
        """
        import urllib3

        start, content, tries_without_progress = first, bytearray(), 0
        while tries_without_progress < _TRIES:
            received = len(content)
            byte_range = str(start) if start < 0 else f"{start + len(content)}-{last or ''}"
            with self._translate_errors(), self._session.request_range(self.url, byte_range) as response:
                if response.status_code not in (400, 416, 501):
                    response.raise_for_status()
                content_range = re.match(
                    r"bytes (\d+)-(\d+)/", response.headers.get("Content-Range", "")
                )
                # Zenodo has served ranges while sending `Accept-Ranges: none`, so only the response itself counts.
                if (
                    response.status_code != 206
                    or not content_range
                    or (start >= 0 and int(content_range[1]) != start + received)
                ):
                    raise _RangesRefused
                start, last = int(content_range[1]) - received, last or int(content_range[2])
                # If the connection breaks, the next iteration requests the rest.
                with suppress(urllib3.exceptions.HTTPError):
                    for piece in response.raw.stream():
                        content += piece
            if start + len(content) > last:
                return start, bytes(content)
            tries_without_progress += len(content) == received
        raise UserError(f"The connection to {self} keeps breaking off. The same command tries again.")

    def open(self) -> zipfile.ZipFile | Path:
        """Return the remote zip with its index read. If it cannot be read in place, download it and return its path."""
        import remotezip

        archive = self

        class Fetcher(remotezip.RemoteFetcher):
            def fetch(self, data_range: tuple[int, int | None], stream: bool = False) -> Any:
                start, content = archive._fetch_range(*data_range)
                return remotezip.PartialBuffer(io.BytesIO(content), start, len(content), stream=False)

        if self._download_path.exists() or self.name.endswith((".tar", ".gz", ".tgz", ".bz2", ".xz")):
            return self.download()
        try:
            return remotezip.RemoteZip(self.url, fetcher=Fetcher)
        except _RangesRefused:
            say(f"The server does not send parts of {self.name}.")
            return self.download()
        except remotezip.RemoteZipError:
            raise zipfile.BadZipFile from None

    def download(self) -> Path:
        """Download the whole archive unless an earlier download is still there, and return its path."""
        with hold_lock(self._download_path, announce=True), self._translate_errors():
            if not self._download_path.exists():
                self._download(self._download_path.with_name(f"{self._download_path.name}.part"))
        return self._download_path

    def _download(self, partial: Path) -> None:
        with self._session.request_range(self.url, None) as response:
            response.raise_for_status()
            size, stated_md5 = (
                int(response.headers.get("Content-Length", 0)),
                _parse_md5(response.headers),
            )
        downloaded = partial.stat().st_size if partial.exists() else 0
        amount = tqdm.format_sizeof(size, "B") if size else "of unknown size"
        say(f"Downloading all of it, {amount}, to {self._download_path}. You can delete that afterward.")
        if size - downloaded > shutil.disk_usage(self.download_dir).free:
            raise UserError(
                f"{self.download_dir} has no room for {amount}. Set HARMBENCH_DATA to another folder."
            )
        with tqdm(total=size, unit="B", unit_scale=True, mininterval=2) as bar:
            self._session.download(
                self.url, partial, lambda size_so_far: bar.update(size_so_far - bar.n)
            )
        self._check_md5(partial, parse_qs(urlsplit(self.url).fragment).get("md5", [stated_md5])[0])
        partial.replace(self._download_path)

    def _check_md5(self, partial: Path, md5: str | None) -> None:
        """Compare the download with the MD5, if one is known. On a mismatch, delete it and raise a UserError."""
        if not md5:
            say(
                "No MD5 is known for it, so only the archive's own checksums are checked. Add #md5=... to give one."
            )
            return
        with partial.open("rb") as file:
            actual_md5 = hashlib.file_digest(
                file, lambda: hashlib.md5(usedforsecurity=False)
            ).hexdigest()
        if actual_md5 != md5.lower():
            partial.unlink()
            raise UserError(
                f"The download of {self} has the MD5 {actual_md5}, not {md5}, and was deleted. Try again."
            )
        say("Its MD5 is right.")
