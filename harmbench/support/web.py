"""HTTP downloads that resume, and that keep to a server's rate limit."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests
import urllib3

from harmbench.support.console import say
from harmbench.support.errors import UserError

_TIMEOUT_SECONDS = 60
_PIECE_BYTES = 2**16


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class PoliteSession(requests.Session):
    """It waits as long as a 429 asks, and tries again. Retry-After on a success, as Zenodo sends it, means nothing."""

    def __init__(self, tries: int, most_per_minute: int | None = None) -> None:
        super().__init__()
        self._tries = tries
        retry = urllib3.Retry(
            tries,
            connect=2,
            backoff_factor=0.3,
            status_forcelist=(429, 500, 502, 503, 504),
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        # Byte ranges only line up if nothing is compressed on the way.
        self.headers["Accept-Encoding"] = "identity"
        # Zenodo turns away clients that do not name themselves.
        self.headers["User-Agent"] = "harmbench"
        self._sent: deque[float] = deque(maxlen=most_per_minute or 0)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if self._sent and len(self._sent) == self._sent.maxlen:
            if (pause := self._sent[0] + 60 - time.monotonic()) > 5:
                say(f"Waiting {pause:.0f} s, to keep to the server's rate limit.")
            time.sleep(max(0, pause))
        self._sent.append(time.monotonic())
        return super().send(request, **options)

    def part_of(self, url: str, byte_range: str | None) -> requests.Response:
        """A response whose body has not been read yet."""
        headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
        return self.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)

    def download(self, url: str, partial: Path, on_progress: Callable[[int], object] = int) -> None:
        """Download into the file `partial`, going on from what it holds, and again whenever the connection breaks."""
        furthest, tries_without_progress = _size_of(partial), 0
        while tries_without_progress < self._tries:
            with suppress(urllib3.exceptions.HTTPError):
                return self._resume(url, partial, on_progress)
            tries_without_progress += _size_of(partial) <= furthest
            furthest = max(furthest, _size_of(partial))
        raise UserError("The download keeps breaking off. The same command resumes it.")

    def _resume(self, url: str, partial: Path, on_progress: Callable[[int], object]) -> None:
        """Add what the file lacks, in one try. A connection that breaks raises urllib3's HTTPError."""
        have = _size_of(partial)
        with self.part_of(url, f"{have}-" if have else None) as response:
            if response.status_code == 416 and have:
                partial.unlink()
                return self._resume(url, partial, on_progress)
            response.raise_for_status()
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab" if response.status_code == 206 else "wb") as file:
                for piece in response.raw.stream(_PIECE_BYTES):
                    file.write(piece)
                    on_progress(file.tell())
