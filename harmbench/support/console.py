"""Prints messages, with every registered secret removed, and shows progress bars."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from harmbench.support.secrets import redact, redact_known

_MIN_SECONDS_BETWEEN_LINES, _MAX_SECONDS_BETWEEN_LINES = 10, 600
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


class _LoggedBar(tqdm):
    """Writes a line for each redraw, and redraws more rarely as time passes, because a log file keeps them all."""

    def display(self, *_: object, **__: object) -> None:
        print(self, file=sys.stderr, flush=True)
        interval = max(self.format_dict["elapsed"] / 4, _MIN_SECONDS_BETWEEN_LINES)
        self.mininterval = min(interval, _MAX_SECONDS_BETWEEN_LINES)


def make_progress_bar(total: int, description: str, unit: str, shown: bool = True) -> tqdm:
    """Return a progress bar that draws on standard error."""
    # A notebook's output is no terminal, but it can redraw a line.
    can_redraw = sys.stderr.isatty() or "ipykernel" in sys.modules
    # The codes with which tqdm moves the cursor are kept out of a log file.
    bar_class, file = (tqdm, sys.stderr) if can_redraw else (_LoggedBar, io.StringIO())
    return bar_class(total=total, desc=description, unit=unit, file=file, miniters=1, disable=not shown)
