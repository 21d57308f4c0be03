"""An append-only file of JSON lines, which survives a kill at any moment."""

import json
from collections.abc import Iterable
from pathlib import Path

from harmbench.errors import UserError
from harmbench.support.console import warn
from harmbench.support.files import JsonObject, to_json, write_atomically


def append_entries(path: Path, entries: Iterable[JsonObject]) -> None:
    """Add entries to the journal, creating it if need be."""
    # Each entry starts its own line, so a torn write before it cannot spoil it.
    text = "".join(f"\n{to_json(entry)}" for entry in entries)
    try:
        with path.open("a", encoding="ascii") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def replace_entries(path: Path, entries: Iterable[JsonObject]) -> None:
    """Make these the journal's only entries, in one step."""
    write_atomically(path, "".join(f"\n{to_json(entry)}" for entry in entries).encode())


def read_entries(path: Path, keys: Iterable[str] = ()) -> list[JsonObject]:
    """The journal's whole entries, in order. A torn one draws a warning, and one without `keys` is an error."""
    return parse_entries(path.read_bytes(), path, keys) if path.exists() else []


def parse_entries(content: bytes, path: Path, keys: Iterable[str] = ()) -> list[JsonObject]:
    """`read_entries`, for a journal that has been read."""
    lines, torn = list(filter(None, content.split(b"\n"))), 0
    try:
        entries = json.loads(b"[" + b",".join(lines) + b"]")  # several times faster than line by line
    except ValueError:
        entries = []
    if len(entries) != len(lines):
        entries = []
        for line in lines:
            try:
                entries.append(json.loads(line))
            except ValueError:
                torn += 1
    keys = set(keys)
    if not all(isinstance(entry, dict) and entry.keys() >= keys for entry in entries):
        raise UserError(f"{path} is damaged. Move it away, and run the command again.")
    if torn:
        warn(f"{path}: ignored {torn} half-written line(s) from an interrupted run.")
    return entries
