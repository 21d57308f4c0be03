"""Messages and progress bars, with every known secret removed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from harmbench.support.secrets import redact

_warned: set[str] | None = None


def say(message: str) -> None:
    """Print to standard output, above any progress bar."""
    tqdm.write(redact(message), file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    """Print a warning to standard error."""
    if _warned is not None:
        if message in _warned:
            return
        _warned.add(message)
    tqdm.write(f"warning: {redact(message)}", file=sys.stderr)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Within this, a warning is not repeated."""
    global _warned
    _warned = set()
    try:
        yield
    finally:
        _warned = None


def print_error(message: str) -> None:
    """Print an error to standard error."""
    tqdm.write(f"error: {redact(message)}", file=sys.stderr)


def progress(total: int, description: str, unit: str, shown: bool = True) -> tqdm:
    """A progress bar on standard error."""
    # In a log file every redraw stays, so draw rarely there.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=description, unit=unit, mininterval=interval, disable=not shown)
