"""Makes HTTP requests that respect a server's rate limit, and downloads that resume after a broken connection."""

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


def _read_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class RetryingSession(requests.Session):
    """An HTTP session that limits its request rate, and retries on server errors.

    After a 429, it waits as long as the server asks. It ignores Retry-After on a successful response, which Zenodo
    sends.
    """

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
        # Zenodo rejects clients that do not identify themselves.
        self.headers["User-Agent"] = "harmbench"
        self._request_times: deque[float] = deque(maxlen=most_per_minute or 0)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if self._request_times and len(self._request_times) == self._request_times.maxlen:
            if (pause := self._request_times[0] + 60 - time.monotonic()) > 5:
                say(f"Waiting {pause:.0f} s, to stay within the server's rate limit.")
            time.sleep(max(0, pause))
        self._request_times.append(time.monotonic())
        return super().send(request, **options)

    def request_range(self, url: str, byte_range: str | None) -> requests.Response:
        """Request a range of bytes, or the whole file if `byte_range` is None. The response's body is not read yet."""
        headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
        return self.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)

    def download(
        self, url: str, partial: Path, on_progress: Callable[[int], object] = lambda _: None
    ) -> None:
        """Download into the file `partial`, resuming from what it already holds and after each broken connection.

        `on_progress` is called with the file's size so far. Raise a UserError if too many tries make no progress.
        """
        largest_size, tries_without_progress = _read_size(partial), 0
        while tries_without_progress < self._tries:
            with suppress(urllib3.exceptions.HTTPError):
                return self._resume(url, partial, on_progress)
            tries_without_progress += _read_size(partial) <= largest_size
            largest_size = max(largest_size, _read_size(partial))
        raise UserError("The download keeps breaking off. The same command resumes it.")

    def _resume(self, url: str, partial: Path, on_progress: Callable[[int], object]) -> None:
        """Try once to download the rest of the file. A broken connection raises urllib3's HTTPError."""
        downloaded = _read_size(partial)
        with self.request_range(url, f"{downloaded}-" if downloaded else None) as response:
            if response.status_code == 416 and downloaded:
                partial.unlink()
                return self._resume(url, partial, on_progress)
            response.raise_for_status()
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("ab" if response.status_code == 206 else "wb") as file:
                for piece in response.raw.stream(_PIECE_BYTES):
                    file.write(piece)
                    on_progress(file.tell())
