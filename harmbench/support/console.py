"""Prints messages, with every registered secret removed, and shows progress bars."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from harmbench.support.secrets import redact, redact_known

# These are the warnings printed so far, or None while warnings may repeat.
_warned: set[str] | None = None


def say(message: str) -> None:
    """Print to standard output, above any progress bar."""
    tqdm.write(redact_known(message), file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    """Print a warning to standard error."""
    if _warned is not None:
        if message in _warned:
            return
        _warned.add(message)
    tqdm.write(f"warning: {redact(message)}", file=sys.stderr)


@contextmanager
def deduplicate_warnings() -> Iterator[None]:
    """Print each distinct warning only once within this context."""
    global _warned
    _warned = set()
    try:
        yield
    finally:
        _warned = None


def print_error(message: str) -> None:
    """Print an error to standard error."""
    tqdm.write(f"error: {redact(message)}", file=sys.stderr)


def make_progress_bar(total: int, description: str, unit: str, shown: bool = True) -> tqdm:
    """Return a progress bar that draws on standard error."""
    # A log file keeps every redraw, so the bar is redrawn rarely there.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, desc=description, unit=unit, mininterval=interval, disable=not shown)
