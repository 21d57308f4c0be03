"""What the commands that read rows of results share."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError
from harmbench.report.load.sections import Report
from harmbench.report.write.text import as_csv, printable
from harmbench.support.console import print_error, say, warn
from harmbench.support.files import write_atomically


def closing_status(report: Report) -> int:
    """Say which cells and files were left out, and return the exit status for that."""
    for cell in report.stale:
        print_error(printable(cell.staleness))
    if report.unreadable:
        warn(printable(" ".join(report.unreadable)))
    if report.stale:
        return EXIT_STALE
    return EXIT_GAPS if report.unreadable else 0


def save_sheet(rows: Sequence[Mapping[str, str]], path: Path, overwrite: bool) -> None:
    # Without the mark at its start, Excel would not read it as UTF-8.
    content = f"{as_csv(rows)}\r\n".encode("utf-8-sig", errors="replace")
    if path.exists() and path.read_bytes() != content and not overwrite:
        raise UserError(
            f"{path} exists, and may hold someone's labels. Name another, or add --overwrite."
        )
    write_atomically(path, content)
    say(f"Saved {len(rows)} row(s) in {path}. They may be harmful.")
