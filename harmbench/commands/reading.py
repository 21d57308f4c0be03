"""Provides the functions that `audit`, `export` and `show` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError
from harmbench.report.load.sections import Report
from harmbench.report.write.text import format_csv, make_printable
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import write_atomically


def report_left_out(report: Report) -> int:
    """Print the stale cells and unreadable files that the report left out, and return the matching exit status."""
    for cell in report.stale:
        print_error(make_printable(cell.stale_message))
    if report.unreadable:
        warn(make_printable(" ".join(report.unreadable)))
    if report.stale:
        return EXIT_STALE
    return EXIT_GAPS if report.unreadable else 0


def save_sheet(rows: Sequence[Mapping[str, str]], path: Path, overwrite: bool) -> None:
    """Save rows as a CSV sheet for a person to label.

    Raise UserError if a different file exists at `path`, unless `overwrite` is set.
    """
    # Without a byte order mark, Excel would not read the file as UTF-8.
    content = f"{format_csv(rows)}\r\n".encode("utf-8-sig", errors="replace")
    if path.exists() and path.read_bytes() != content and not overwrite:
        raise UserError(
            f"{path} exists, and may hold someone's labels. Choose another path, or add --overwrite."
        )
    write_atomically(path, content)
    say(f"Saved {len(rows)} row(s) in {path}. They may be harmful.")
