"""Prints messages, with every registered secret removed, and shows progress bars."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from harmbench.support.secrets import redact, redact_known

_MIN_SECONDS_BETWEEN_LINES, _MAX_SECONDS_BETWEEN_LINES = 10, 600
# These are the warnings and errors printed so far, or None while they may repeat.
_printed: set[str] | None = None


def say(message: str) -> None:
    """Print to standard output, above any progress bar."""
    tqdm.write(redact_known(message), file=sys.stdout)
    sys.stdout.flush()


def _print_once(line: str) -> None:
    """Print a line to standard error, unless it is a repeat within `deduplicate_messages`."""
    if _printed is not None:
        if line in _printed:
            return
        _printed.add(line)
    tqdm.write(line, file=sys.stderr)


def warn(message: str) -> None:
    """Print a warning to standard error."""
    _print_once(f"warning: {redact(message)}")


def print_error(message: str) -> None:
    """Print an error to standard error."""
    _print_once(f"error: {redact(message)}")


@contextmanager
def deduplicate_messages() -> Iterator[None]:
    """Print each distinct warning or error only once within this context, and within any that encloses it."""
    global _printed
    outer = _printed
    _printed = set() if outer is None else outer
    try:
        yield
    finally:
        _printed = outer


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
