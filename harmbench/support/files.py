"""Reads text and JSON files as people save them, and writes files so that a crash never leaves a partial one."""

import hashlib
import json
import os
import tempfile
import uuid
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

from harmbench.support.errors import UserError

JsonObject = dict[str, Any]
StrPath = str | os.PathLike[str]

# These limits are far above the size of any real input.
MAX_FILE_BYTES = 2**31
MAX_TABLE_BYTES = 2**28
MAX_CONFIG_BYTES = 2**22
MAX_FIELD_CHARACTERS = 2**23

_BINARY_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"): "a spreadsheet or an archive",
    (b"PAR1",): "a Parquet file",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file",
}


def decode_text(content: bytes, source: object, errors: str = "strict") -> str:
    """Decode a file's bytes as UTF-8, UTF-16 or UTF-32, and convert its line endings to newlines.

    Raise a UserError that names `source` if the file is in a binary format or another encoding.
    """
    for signatures, kind in _BINARY_FORMATS.items():
        if content.startswith(signatures):
            raise UserError(f"{source} is {kind}, not text. Save it as UTF-8 text or CSV.")
    encoding = json.detect_encoding(content).removesuffix("-sig")
    try:
        text = content.decode(encoding, errors)
    except UnicodeDecodeError as error:
        # The encoding is not guessed, since a wrong guess could change a prompt without anyone noticing.
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{source}, line {line}: byte 0x{content[error.start]:02x} is not valid {encoding.upper()}. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def check_size(size: int, source: object, most_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise a UserError if the file's size is above the limit."""
    if size > most_bytes:
        raise UserError(f"{source} is larger than {most_bytes >> 20:,} MiB, the limit for such a file.")


def read_text(
    path: StrPath, remedy: str = "", most_bytes: int = MAX_FILE_BYTES, errors: str = "strict"
) -> str:
    """Return a text file's content. If the file is missing, the error includes `remedy`, which says how to get it."""
    return decode_text(read_bytes(path, remedy, most_bytes), path, errors)


def read_bytes(path: StrPath, remedy: str = "", most_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's content. Raise a UserError if the file is missing or larger than `most_bytes`."""
    try:
        with open(path, "rb") as file:
            check_size(size := os.fstat(file.fileno()).st_size, path, most_bytes)
            # A pipe has no size until it has been read.
            content = file.read(-1 if size else most_bytes + 1)
        check_size(len(content), path, most_bytes)
        return content
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.", remedy) from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder, but a file is needed.") from None


def read_json(path: StrPath, remedy: str = "") -> Any:
    """Read a JSON file. If it is missing or damaged, the error includes `remedy`, which says how to get a good one."""
    return parse_json(read_text(path, remedy), path, remedy)


def parse_json(text: str, path: StrPath, remedy: str = "") -> Any:
    """Parse JSON text. Raise a UserError if it is invalid, or if it repeats a key, since one value would be lost."""

    def reject_duplicates(pairs: list[tuple[str, object]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path} has the duplicate key {key!r}. Keep one of them.")
        return mapping

    try:
        return json.loads(text, object_pairs_hook=reject_duplicates)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is cut off or is not JSON (line {error.lineno}, column {error.colno}: {error.msg}).",
            remedy,
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path} is nested too deeply, or holds a number with thousands of digits."
        ) from None


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace the file in one step, creating its folder if necessary.

    If the process is killed, a hidden `.tmp` file may remain. It is safe to delete.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        temporary.unlink(missing_ok=True)


def _to_plain(value: object) -> object:
    # Methods' logs often hold NumPy or torch numbers.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(value: object, indent: int | None = None) -> str:
    """Serialize a value as JSON text. NumPy and torch values become numbers or lists, and other objects strings."""
    return json.dumps(value, indent=indent, default=_to_plain)


def write_json(path: StrPath, value: object) -> None:
    """Write a JSON file atomically, with the same indentation as the original HarmBench."""
    write_atomically(path, to_json(value, indent=4).encode())


def digest(value: object) -> str:
    """Return a short hash of any value that can be serialized as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def choose_socket_folder(bytes_added: int) -> str:
    """Return the temporary folder, or /tmp if its path is too long for a socket.

    A socket's path has at most 107 bytes, of which the caller needs `bytes_added`.
    """
    temporary_folder = tempfile.gettempdir()
    return temporary_folder if len(os.fsencode(temporary_folder)) + bytes_added <= 107 else "/tmp"


def choose_backup_path(path: Path) -> Path:
    """Return an unused path for a backup of a file that is being replaced. It does not match `*.json`."""
    names = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def save_backup(path: Path) -> Path:
    """Back up a file that is about to lose some of its content, and return the backup's path."""
    backup = choose_backup_path(path)
    write_atomically(backup, path.read_bytes())
    return backup
