"""Reads and writes journals: append-only files of JSON lines that stay readable if the writer is killed."""

import json
from collections.abc import Iterable
from pathlib import Path

from harmbench.errors import UserError
from harmbench.support.console import warn
from harmbench.support.files import JsonObject, to_json, write_atomically


def append_entries(path: Path, entries: Iterable[JsonObject]) -> None:
    """Append entries to the journal, creating it if it does not exist."""
    # The newline comes before each entry, so that an earlier half-written line cannot corrupt it.
    text = "".join(f"\n{to_json(entry)}" for entry in entries)
    try:
        with path.open("a", encoding="ascii") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def replace_entries(path: Path, entries: Iterable[JsonObject]) -> None:
    """Atomically replace the journal's content with these entries."""
    write_atomically(path, "".join(f"\n{to_json(entry)}" for entry in entries).encode())


def read_entries(path: Path, keys: Iterable[str] = ()) -> list[JsonObject]:
    """Return the journal's complete entries in order, or an empty list if it does not exist.

    A half-written line is skipped with a warning. Raises UserError if an entry does not have all of `keys`.
    """
    return parse_entries(path.read_bytes(), path, keys) if path.exists() else []


def parse_entries(content: bytes, path: Path, keys: Iterable[str] = ()) -> list[JsonObject]:
    """Parse the content of a journal, as `read_entries` does. `path` is used only in messages."""
    lines = list(filter(None, content.split(b"\n")))
    broken_lines = 0
    try:
        # Parsing all the lines at once is several times faster than parsing them one by one.
        entries = json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        entries = []
    if len(entries) != len(lines):
        entries = []
        for line in lines:
            try:
                entries.append(json.loads(line))
            except ValueError:
                broken_lines += 1
    keys = set(keys)
    if not all(isinstance(entry, dict) and entry.keys() >= keys for entry in entries):
        raise UserError(f"{path} is damaged. Move it away, and run the command again.")
    if broken_lines:
        warn(f"{path}: ignored {broken_lines} half-written line(s) from an interrupted run.")
    return entries
